"""Image files to pixels. `deploy/preprocess.py` does the same inside a SavedModel."""

import os
import statistics
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from mcn_keras.data.dataset import InputShape, Store

type ImageFile = Path | IO[bytes]

# Formats that Pillow decodes itself. EPS, which it hands to Ghostscript, is left out.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
# HEIC cannot be read, but an iPhone's photos must be named as such, not skipped in silence.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".ppm", ".pgm", ".heic", ".heif"),
}
MAX_PIXELS = 250_000_000
MAX_DEFAULT_SIZE = 224
DECODE_THREADS = min(os.cpu_count() or 1, 16)


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Lets `MAX_PIXELS` rule, since Pillow's own limit refuses 200-megapixel photos."""
    previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous


def read_image(file: ImageFile, shape: InputShape) -> np.ndarray:
    """A file's first frame as a person sees it, upright and on white, stretched to `shape`."""
    try:
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width}x{image.height} is past the limit of {MAX_PIXELS:,} pixels"
                )
            ImageOps.exif_transpose(image, in_place=True)
            return conform(image, shape)
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image in one of the formats {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(str(error)) from error


def conform(image: Image.Image, shape: InputShape) -> np.ndarray:
    height, width, channels = shape
    if image.mode.startswith("I"):
        values = np.asarray(image)
        is_deep = image.mode != "I" or values.max() > 255
        image = Image.fromarray((values >> (8 if is_deep else 0)).clip(0, 255).astype("uint8"))
    elif image.mode == "F":
        values = np.asarray(image)
        image = Image.fromarray(values * 255 if values.max() <= 1 else values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    image = image.resize((width or image.width, height or image.height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(image.height, image.width, channels)


@dataclass(frozen=True)
class Conformed:
    """An array of images, converted batch by batch so that enlarging it takes no memory."""

    images: Store
    shape: InputShape

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        batch = self.images[rows]
        if batch.shape[1:] == self.shape:
            return batch
        planes = batch[..., 0] if batch.shape[-1] == 1 else batch
        converted = [conform(Image.fromarray(image), self.shape) for image in planes]
        return np.array(converted, "uint8").reshape(-1, *self.shape)


def survey(files: Iterable[ImageFile]) -> tuple[InputShape, bool]:
    """From a sample's headers: the shape to train at, and whether any image has colour."""
    sizes, colour = [], False
    with pixel_limit():
        for file in files:
            try:
                with Image.open(file, formats=FORMATS) as image:
                    sizes.append(image.size)
                    colour |= Image.getmodebase(image.mode) != "L"
            except (OSError, SyntaxError, ValueError):
                continue  # Decoding names every unreadable file.
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_DEFAULT_SIZE:
        return (sizes[0][1], sizes[0][0], 3), colour
    side = min(statistics.median_low(map(max, sizes or [(1, 1)])), MAX_DEFAULT_SIZE)
    return (side, side, 3), colour
