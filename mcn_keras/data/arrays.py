"""NumPy arrays, `.npz` files and scikit-learn's digits."""

import functools
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.data.dataset import InputShape, Source, Split
from mcn_keras.data.images import Conformed
from mcn_keras.data.labels import check_finite, read_labels
from mcn_keras.data.pixel_range import PixelRange, find_range, to_bytes

MAX_NPZ_BYTES = 16 * 2**30
MIN_OBLONG_SIDE = 16
SUFFIX_OF_SPLIT = {"train": "train", "validation": "val", "test": "test"}
KEYS = {f"{axis}_{suffix}" for axis in "xy" for suffix in SUFFIX_OF_SPLIT.values()}


def digits_source(task: str | None = None) -> Source:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    parts = train_test_split(
        digits.images * (255 / 16),
        digits.target,
        test_size=0.2,
        random_state=0,
        stratify=digits.target,
    )
    arrays = dict(zip(("x_train", "x_test", "y_train", "y_test"), parts, strict=True))
    return replace(array_source(arrays, "digits", task), named=True)


def npz_source(path: Path, task: str | None = None, series: bool | None = None) -> Source:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MAX_NPZ_BYTES:
            raise ValueError(
                f"it unpacks to {size / 2**30:.0f} GiB, past the limit of "
                f"{MAX_NPZ_BYTES // 2**30} GiB; keep that much data as an image folder"
            )
        with np.load(path, allow_pickle=False) as stored:
            arrays = {key: _read_member(stored, key) for key in stored}
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as an .npz file: {error}") from error
    return array_source(arrays, path.stem, task, series)


def _read_member(stored: Mapping[str, np.ndarray], key: str) -> ArrayLike:
    if _canonical(key) not in KEYS | {"class_names"}:
        return ()
    try:
        return stored[key]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"{key} holds Python objects, and loading those could run code. Save numbers, "
            "or text as np.array(names, dtype=str)"
        ) from None


def _canonical(key: str) -> str:
    return key.lower().replace("_validation", "_val").replace("_valid", "_val")


def array_source(
    given: Mapping[str, ArrayLike],
    name: str = "arrays",
    task: str | None = None,
    series: bool | None = None,
) -> Source:
    arrays = {_canonical(key): value for key, value in given.items()}
    splits = {
        split: suffix
        for split, suffix in SUFFIX_OF_SPLIT.items()
        if {f"x_{suffix}", f"y_{suffix}"} & arrays.keys()
    }
    needed = [f"{axis}_{suffix}" for suffix in splits.values() or ["train"] for axis in "xy"]
    if missing := [key for key in needed if key not in arrays]:
        raise ValueError(f"{name} lacks {' and '.join(missing)}. It holds: {', '.join(given)}.")

    notes: list[str] = []
    raw_x, raw_y = (
        {f"{a}_{s}": _as_array(arrays, f"{a}_{s}") for s in splits.values()} for a in "xy"
    )
    for (x_key, x), (y_key, y) in zip(raw_x.items(), raw_y.items(), strict=True):
        if not (x.size and x.ndim and y.ndim):
            raise ValueError(f"{x_key} is empty: it has shape {x.shape}, and {y_key} {y.shape}.")
        if len(x) != len(y):
            raise ValueError(
                f"{x_key} has {len(x)} rows but {y_key} has {len(y)}, so row "
                f"{min(len(x), len(y))} has no partner."
            )
    first_key = next(iter(raw_x))
    of_images = _are_images(raw_x[first_key], series, notes)
    inputs = {k: (_as_images if of_images else as_features)(x, k) for k, x in raw_x.items()}
    own_range = _range_of(inputs) if of_images else None
    if own_range == (0, 1):
        notes.append("The pixels lay in 0-1 and were multiplied by 255. The model takes 0-255.")
    first = inputs[first_key]
    sizes = {key: x.shape[1 : 3 if of_images else None] for key, x in inputs.items()}
    for key, size in sizes.items():
        if size != sizes[first_key]:
            raise ValueError(
                f"{key} has inputs of size {size}, but {first_key} of {sizes[first_key]}."
            )
    labels = read_labels(raw_y, arrays.get("class_names"), task, of_images)

    @functools.cache
    def converted(key: str, pixel_range: PixelRange | None) -> np.ndarray:
        return _in_bytes(inputs[key], pixel_range or own_range) if of_images else inputs[key]

    def read(split: str, shape: InputShape, pixel_range: PixelRange | None) -> Split:
        x, y = converted(f"x_{splits[split]}", pixel_range), labels.arrays[f"y_{splits[split]}"]
        return Split.whole(Conformed(x, shape), y)

    shape = (*first.shape[1:3], min(first.shape[3], 3)) if of_images else first.shape[1:]
    # Grayscale sets are mostly handwriting and scans, where left and right matter.
    mirror = of_images and shape[-1] > 1 and labels.task != "regression"
    facts = (labels.named, mirror, notes + labels.notes, False, labels.task, labels.one_hot)
    found = None if own_range in ((0, 1), (0, 255)) else own_range
    return Source(name, labels.names, shape, list(splits), read, *facts, pixel_range=found)


def _as_array(arrays: Mapping[str, ArrayLike], key: str) -> np.ndarray:
    value = arrays[key]
    if isinstance(value, list | tuple):
        for row, item in enumerate(value):
            if np.shape(item) != np.shape(value[0]):
                raise ValueError(
                    f"Row {row} of {key} has shape {np.shape(item)}, but row 0 has "
                    f"{np.shape(value[0])}. Pad or resize them to one shape."
                )
    return np.asarray(value)


def _are_images(x: np.ndarray, series: bool | None, notes: list[str]) -> bool:
    """Three axes may be grayscale images, or series with several channels."""
    if series and x.ndim != 3:
        raise ValueError(f"Series must have shape (rows, steps, channels), not {x.shape}.")
    if x.ndim != 3 or series is not None:
        return x.ndim > 2 and not series
    short, long = sorted(x.shape[1:])
    if short == long or (x.dtype == np.uint8 and short > 3):
        return True
    as_pixels = (
        short >= MIN_OBLONG_SIDE and x.dtype.kind in "buif" and 0 <= x.min() <= x.max() <= 255
    )
    kinds = ("series", "--no-series") if not as_pixels else ("grayscale images", "--series")
    notes.append("Inputs of shape {} were taken for {} (see {}).".format(x.shape[1:], *kinds))
    return bool(as_pixels)


def as_features(x: np.ndarray, key: str) -> np.ndarray:
    """Vectors or series, as float32."""
    try:
        x = x.astype(float) if x.dtype.kind not in "buif" else x
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} must hold numbers, and as many in each row: {error}") from None
    check_finite(x, key)
    return np.asarray(x[:, None] if x.ndim == 1 else x, "float32")


def _as_images(images: np.ndarray, key: str) -> np.ndarray:
    images = _channels_last(images, key)
    if images.dtype.kind == "f" and not np.isfinite([images.min(), images.max()]).all():
        first = next(i for i, image in enumerate(images) if not np.isfinite(image).all())
        raise ValueError(f"{key} has NaN or infinite pixels, first in row {first}.")
    return images


def _channels_last(images: np.ndarray, key: str) -> np.ndarray:
    if images.dtype.kind not in "buif":
        raise ValueError(f"{key} must hold numbers, but has dtype {images.dtype}.")
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[-1] in (1, 3, 4):
        return images
    if images.ndim == 4 and images.shape[1] in (1, 3):
        return images.transpose(0, 2, 3, 1)
    raise ValueError(
        f"{key} must have shape (images, height, width) or (images, height, width, 1, 3 or 4 "
        f"channels), but has shape {images.shape}."
    )


def _range_of(arrays: Mapping[str, np.ndarray]) -> PixelRange:
    """That of the first array, which the others must roughly share."""
    ranges = {
        key: (0, 255) if x.dtype == np.uint8 else find_range(np.array_split(x, min(len(x), 64)))
        for key, x in arrays.items()
    }
    (first_key, first), *_ = ranges.items()
    for key, other in ranges.items():
        if not 1 / 10 < (other[1] - other[0]) / (first[1] - first[0]) < 10:
            raise ValueError(
                f"{key} has pixels from {other[0]:g} to {other[1]:g}, but {first_key} from "
                f"{first[0]:g} to {first[1]:g}. Put all images on one scale."
            )
    return first


def _in_bytes(images: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if images.dtype == np.uint8:
        return np.ascontiguousarray(images)
    result = np.empty(images.shape, "uint8")
    for start in range(0, len(images), 256):
        result[start : start + 256] = to_bytes(images[start : start + 256], pixel_range or (0, 255))
    return result
