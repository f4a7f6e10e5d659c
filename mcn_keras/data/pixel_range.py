"""Pixels that are not bytes: finding one range for a data set, and scaling it to 0-255."""

from collections.abc import Iterable

import numpy as np

from mcn_keras.graph.pixel_range import PixelRange

USUAL_TOPS = (1, 255, 1023, 4095, 16383, 65535)


def find_range(images: Iterable[np.ndarray]) -> PixelRange:
    """A usual range if the values fill a quarter of it, or else their own, less a few outliers."""
    low, high, are_whole, are_floats = np.inf, -np.inf, True, False
    for image in images:
        values = sample_of(image).astype(float)
        if len(values := values[np.isfinite(values)]):
            ends = np.quantile(values, (1e-4, 1 - 1e-4), method="nearest")
            low, high = min(low, float(ends[0])), max(high, float(ends[1]))
            are_whole &= not (values % 1).any()
            are_floats |= image.dtype.kind in "bf"
    # Resizing in floating point overshoots a little.
    tops = (x for x in USUAL_TOPS[not are_floats :] if -x / 500 <= low and high <= x + x / 500)
    top = next(tops, None)
    if top and (high - low >= top / 4 or (are_whole and top <= 255)):
        return 0.0, float(top)
    return low, high if high > low else low + 1


def sample_of(image: np.ndarray) -> np.ndarray:
    """Some of the values. The step is odd and no multiple of 3, so that it meets each channel."""
    return image.flat[:: 1 + 6 * (image.size // 600_000)]


def usual_range(values: np.ndarray) -> PixelRange:
    """What a file's values are taken to span where no range is known."""
    if values.dtype.kind == "f":
        return 0, 1 if np.nanmax(values) <= 1 else 255
    # A 16-bit value's high byte.
    return (127.5, 65407.5) if values.itemsize == 2 or values.max() > 255 else (0, 255)


def to_bytes(values: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    low, high = pixel_range
    scaled = np.nan_to_num((values.astype("float32") - low) * (255 / (high - low)))
    return np.rint(scaled.clip(0, 255)).astype("uint8")
