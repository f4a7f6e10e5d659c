"""A `tf.data.Dataset` or a `PyDataset`, read once into arrays."""

import hashlib
import tempfile
from collections.abc import Iterator
from typing import Protocol, runtime_checkable

import keras
import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.data.cache import cache_root

MAX_STREAM_BYTES = 16 * 2**30


@runtime_checkable
class TFDataset(Protocol):
    """`tf.data.Dataset`, without importing TensorFlow."""

    def cardinality(self) -> int: ...

    def as_numpy_iterator(self) -> Iterator[object]: ...


type Stream = TFDataset | keras.utils.PyDataset


def read_stream(stream: Stream) -> dict[str, ArrayLike]:
    """Rows are put in an order of their own, since a stream may shuffle anew each time it is read,
    and its splits must not change."""
    cache_root().mkdir(parents=True, exist_ok=True)
    labels: list[np.ndarray] = []
    digests: list[bytes] = []
    # Both copies lie in files that have no name, so they take no memory and leave nothing behind.
    with (
        tempfile.TemporaryFile(dir=cache_root()) as spool,
        tempfile.TemporaryFile(dir=cache_root()) as ordered,
    ):
        first = None
        for x, y in _rows(stream):
            first = (x, y) if first is None else first
            if (x.shape, y.shape) != (first[0].shape, first[1].shape):
                raise ValueError(
                    f"Row {len(labels)} has an input of shape {x.shape} and a label of {y.shape}, "
                    f"but row 0 has {first[0].shape} and {first[1].shape}. Pad or resize them."
                )
            if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in (x, y)):
                raise ValueError(f"Row {len(labels)} of the dataset has NaN or infinite values.")
            spool.write(content := x.astype(first[0].dtype).tobytes())
            labels.append(y)
            digests.append(hashlib.sha1(content + repr(y.tolist()).encode()).digest())
            if spool.tell() > MAX_STREAM_BYTES:
                raise ValueError(
                    f"The dataset is past the limit of {MAX_STREAM_BYTES // 2**30} GiB. If it "
                    "repeats, remove that; keep that many images as a folder."
                )
        if first is None:
            raise ValueError("The dataset is empty.")
        order = np.argsort(digests, kind="stable")
        for row in order:
            spool.seek(row * first[0].nbytes)
            ordered.write(spool.read(first[0].nbytes))
        ordered.flush()
        inputs = np.memmap(ordered, first[0].dtype, "r", shape=(len(order), *first[0].shape))
    names = getattr(stream, "class_names", None)
    arrays = {"x_train": inputs, "y_train": np.stack(labels)[order]}
    return arrays | ({"class_names": names} if names else {})


def _rows(stream: Stream) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    items: Iterator[object]
    if isinstance(stream, keras.utils.PyDataset):
        count = stream.num_batches
        is_endless, items = count is None, (stream[index] for index in range(count or 0))
    else:
        is_endless, items = stream.cardinality() == -1, stream.as_numpy_iterator()
    if is_endless:
        raise ValueError("The dataset must be finite, but it never ends. Remove its `repeat`.")
    is_batched, row = None, 0
    for item in items:
        if (
            not isinstance(item, tuple | list)
            or len(item) != 2
            or any(isinstance(x, dict | tuple) for x in item)
        ):
            raise ValueError(
                "The dataset must give (inputs, labels): two arrays, with no dictionaries and no "
                "sample weights."
            )
        x, y = map(np.asarray, item)
        if x.dtype.kind not in "buif":
            raise ValueError(f"The dataset's inputs must be numbers, but have dtype {x.dtype}.")
        if is_batched is None:
            # A single input is a vector, or has a label that is not as long as it is.
            is_batched = isinstance(stream, keras.utils.PyDataset) or (
                x.ndim > 1 and y.shape[:1] == x.shape[:1]
            )
        if is_batched and len(x) != len(y):
            raise ValueError(f"The batch at row {row} has {len(x)} inputs but {len(y)} labels.")
        yield from zip(x, map(np.asarray, y), strict=True) if is_batched else [(x, y)]
        row += len(x)
