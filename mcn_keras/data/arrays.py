"""NumPy arrays, `.npz` files and scikit-learn's digits."""

import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mcn_keras.data.dataset import ImageShape, Source, Split
from mcn_keras.data.images import Conformed

MAX_NPZ_BYTES = 16 * 2**30
SUFFIX_OF_SPLIT = {"train": "train", "validation": "val", "test": "test"}
KEYS = {f"{axis}_{suffix}" for axis in "xy" for suffix in SUFFIX_OF_SPLIT.values()}


def digits_source() -> Source:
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
    return replace(array_source(arrays, "digits"), named=True)


def npz_source(path: Path) -> Source:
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
    return array_source(arrays, path.stem)


def _read_member(stored: Any, key: str) -> np.ndarray | None:
    if _canonical(key) not in KEYS | {"class_names"}:
        return None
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


def array_source(given: Mapping[str, Any], name: str = "arrays") -> Source:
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
    images = as_images({f"x_{s}": arrays[f"x_{s}"] for s in splits.values()}, notes)
    labels = {f"y_{s}": _as_labels(arrays[f"y_{s}"], f"y_{s}") for s in splits.values()}
    for (x_key, x), (y_key, y) in zip(images.items(), labels.items(), strict=True):
        if len(x) != len(y):
            raise ValueError(f"{x_key} has {len(x)} images but {y_key} has {len(y)} labels.")
    (first_key, first), *others = images.items()
    for key, x in others:
        if x.shape[1:3] != first.shape[1:3]:
            raise ValueError(
                f"{key} has images of size {x.shape[1:3]}, but {first_key} of {first.shape[1:3]}."
            )
    named = "class_names" in arrays or any(y.dtype.kind == "U" for y in labels.values())
    class_names, labels = _number_classes(labels, arrays.get("class_names"))

    def read(split: str, shape: ImageShape) -> Split:
        suffix = splits[split]
        return Split.whole(Conformed(images[f"x_{suffix}"], shape), labels[f"y_{suffix}"])

    height, width, channels = first.shape[1:]
    shape = (height, width, min(channels, 3))
    # Grayscale sets are mostly handwriting and scans, where left and right matter.
    return Source(name, class_names, shape, list(splits), read, named, channels > 1, notes)


def as_images(arrays: Mapping[str, Any], notes: list[str]) -> dict[str, np.ndarray]:
    """Arrays of images in any usual layout and scale, as channels-last uint8."""
    shaped = {key: _channels_last(np.asarray(value), key) for key, value in arrays.items()}
    unit = [key for key, images in shaped.items() if _has_unit_scale(images, key)]
    if unit and len(unit) < len(shaped):
        raise ValueError(f"Only {' and '.join(unit)} lies in 0-1; put all images on one scale.")
    if unit:
        notes.append("The pixels lay in 0-1 and were multiplied by 255. The model takes 0-255.")
    return {key: _to_bytes(images, 255 if unit else 1) for key, images in shaped.items()}


def _channels_last(images: np.ndarray, key: str) -> np.ndarray:
    if images.dtype.kind not in "buif":
        raise ValueError(f"{key} must hold numbers, but has dtype {images.dtype}.")
    if images.size == 0:
        raise ValueError(f"{key} is empty: it has shape {images.shape}.")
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


def _has_unit_scale(images: np.ndarray, key: str) -> bool:
    if images.dtype == np.uint8:
        return False
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        first = next(i for i, image in enumerate(images) if not np.isfinite(image).all())
        raise ValueError(f"{key} has NaN or infinite pixels, first in image {first}.")
    # Resizing in floating point overshoots a little.
    unit = images.dtype.kind in "bf" and high <= 1.001
    if low < (-0.001 if unit else -0.499) or high >= 255.5:
        raise ValueError(
            f"{key} has pixels from {low:g} to {high:g}. Give raw pixels, 0-255: the model "
            "normalises them itself."
        )
    return unit


def _to_bytes(images: np.ndarray, scale: int) -> np.ndarray:
    if images.dtype == np.uint8:
        return np.ascontiguousarray(images)
    result = np.empty(images.shape, "uint8")
    for start in range(0, len(images), 256):
        result[start : start + 256] = np.rint(images[start : start + 256] * np.float32(scale))
    return result


def _as_labels(value: Any, key: str) -> np.ndarray:
    labels = np.asarray(value)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "buif":
        one_hot = ((labels == 1).sum(axis=1) == 1) & ((labels != 0).sum(axis=1) == 1)
        if not one_hot.all():
            raise ValueError(
                f"{key} has shape {labels.shape}, but its row {one_hot.argmin()} is not one-hot."
            )
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"{key} must hold one label an image, but has shape {labels.shape}.")
    if labels.dtype.kind not in "buif":
        return _as_text(labels)
    valid = np.isfinite(labels) & (labels >= 0) & (labels < 2**31) & (labels == np.floor(labels))
    if not valid.all():
        first = valid.argmin()
        raise ValueError(
            f"{key}[{first}] is {labels[first]}, out of range: labels are whole numbers from 0."
        )
    return labels.astype("int64")


def _as_text(values: np.ndarray) -> np.ndarray:
    return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)


def _number_classes(
    labels: dict[str, np.ndarray], given_names: Any
) -> tuple[tuple[str, ...], dict[str, np.ndarray]]:
    """The class names, and the labels as positions among them."""
    is_text = {values.dtype.kind == "U" for values in labels.values()}
    if len(is_text) > 1:
        raise ValueError(f"{' and '.join(labels)} must all be numbers or all be names.")
    first_key, first = next(iter(labels.items()))
    if given_names is not None:
        names, origin = _as_text(np.ravel(given_names)).tolist(), "class_names"
        if len(set(names)) < len(names):
            raise ValueError(f"class_names repeats {max(names, key=names.count)!r}.")
    elif is_text == {True}:
        names, origin = np.unique(first).tolist(), first_key
    else:
        count, used = int(first.max()) + 1, len(np.unique(first))
        if first_key == "y_train" and count > 2 * used:
            raise ValueError(
                f"y_train has {used} different labels, yet they reach {count - 1}, which is out of "
                "range. Number the classes from 0, or add class_names."
            )
        names, origin = [str(number) for number in range(min(count, 2**20))], first_key
    position = {name: index for index, name in enumerate(names)}
    numbered = {}
    for key, values in labels.items():
        numbers = (
            np.array([position.get(v, len(names)) for v in values]) if True in is_text else values
        )
        if numbers.max() >= len(names):
            row = int((numbers >= len(names)).argmax())
            raise ValueError(
                f"{key}[{row}] is {values[row].item()!r}, out of range for the {len(names)} "
                f"classes of {origin} (0 to {len(names) - 1})."
            )
        numbered[key] = numbers
    return tuple(names), numbered
