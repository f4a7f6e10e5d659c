"""What an input is known by, whatever its name or place: a hash, and for an image a thumbnail."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

SIDE = 8
THUMBNAIL_SIZE = SIDE * SIDE * 3


@dataclass(frozen=True)
class Marks:
    """An entry for each row of a store.

    Attributes:
        hashes: Of each file's bytes, or each array's.
        thumbnails: For images, each one's 8 x 8 x 3 pixels in a row.
        files: The paths, where the rows are files.
        groups: The hash of the group that the user gave each row, such as its patient, or 0.
    """

    hashes: np.ndarray
    thumbnails: np.ndarray | None = None
    files: Sequence[str] = ()
    groups: np.ndarray | None = None


def hash_of(content: bytes | np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def hashes_of(contents: Iterable[bytes | np.ndarray]) -> np.ndarray:
    return np.fromiter(map(hash_of, contents), "uint64")


def thumbnails_of(images: np.ndarray) -> np.ndarray:
    """The mean colour of each cell of a grid over each image."""
    rows = _per_cell(images.shape[1])
    bands = _in_cells(images[..., :3]).sum(axis=2, dtype=np.min_scalar_type(255 * rows))
    cells = _in_cells(bands.swapaxes(1, 2)).mean(axis=2).swapaxes(1, 2) / rows
    cells = np.broadcast_to(cells + 0.5, (len(images), SIDE, SIDE, 3))
    return cells.astype("uint8").reshape(-1, THUMBNAIL_SIZE)


def _per_cell(size: int) -> int:
    return size // SIDE if size % SIDE == 0 else max(size // SIDE + 1, SIDE)


def _in_cells(x: np.ndarray) -> np.ndarray:
    """Splits axis 1 into equal cells, repeating some of its lines where it does not divide."""
    size, count = x.shape[1], SIDE * _per_cell(x.shape[1])
    x = x if count == size else x[:, np.arange(1, 2 * count, 2) * size // (2 * count)]
    return x.reshape(len(x), SIDE, -1, *x.shape[2:])


def array_marks(inputs: np.ndarray) -> Marks:
    hashes = hashes_of(map(np.ascontiguousarray, inputs))
    if inputs.ndim == 4:
        chunks = np.array_split(inputs, 1 + inputs.size // 2**20)
        return Marks(hashes, np.concatenate([thumbnails_of(x) for x in chunks if len(x)]))
    # Equal rows of a table are separate observations, and so get a hash each.
    earlier: Counter[int] = Counter()
    for row, value in enumerate(hashes.tolist()):
        hashes[row] = value ^ earlier[value]
        earlier[value] += 1
    return Marks(hashes)
