"""Image files to pixels. `deploy/preprocess.py` does the same inside a SavedModel."""

import os
import re
import statistics
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from PIL import ImageFile as Decoding

from mcn_keras.data.dataset import InputShape, Store
from mcn_keras.data.pixel_range import PixelRange, find_range, sample_of, to_bytes, usual_range

type ImageFile = str | Path | IO[bytes]

# Formats that Pillow decodes itself. EPS, which it hands to Ghostscript, is left out.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".avif", ".ppm", ".pgm", ".heic", ".heif"),
)
MAGIC = re.compile(rb"\xff\xd8|\x89PNG|RIFF|II[*+]|MM\0[*+]|BM|GIF8|P[1-6]\s|....ftyp", re.DOTALL)
TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), start=2))
# A drawing whose darkest part is lighter than this would vanish on white.
NEARLY_WHITE = 224
MAX_PIXELS = 250_000_000
MAX_DEFAULT_SIZE, SURVEYED = 224, 64
DECODE_THREADS = min(os.cpu_count() or 1, 16)


@contextmanager
def pixel_limit() -> Iterator[None]:
    """Lets `MAX_PIXELS` rule, since Pillow's own limit refuses 200-megapixel photos."""
    previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous


def _open(file: ImageFile) -> Decoding.ImageFile:
    try:
        image = Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        import pillow_heif

        pillow_heif.register_heif_opener()
        image = Image.open(file, formats=["HEIF"])
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width}x{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    return image


def is_image(path: str) -> bool:
    """Whether a file starts as an image does, whatever its name."""
    with suppress(OSError, SyntaxError, ValueError), open(path, "rb") as file:  # noqa: PTH123
        if MAGIC.match(file.read(8)):
            with pixel_limit():
                return bool(_open(file))
    return False


def read_image(
    file: ImageFile, shape: InputShape, pixel_range: PixelRange | None = None
) -> np.ndarray:
    """A file's first frame as a person sees it, upright and on white, stretched to `shape`."""
    try:
        with _open(file) as stored:
            values = _deep_values(stored, file)
            stored.load()
            image: Image.Image = stored
            if values is not None:
                image = Image.fromarray(to_bytes(values, pixel_range or usual_range(values)))
            # Pillow's own `exif_transpose` writes the tags back, and fails on odd ones.
            with suppress(SyntaxError, struct.error, KeyError, TypeError):
                image = image.transpose(TURNS[stored.getexif()[0x0112]])
            return conform(image, shape)
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image in one of the formats {', '.join(FORMATS)}, HEIC") from None
    except (OSError, SyntaxError, EOFError, RuntimeError) as error:
        raise ValueError(str(error)) from error


def _deep_values(image: Decoding.ImageFile, file: ImageFile) -> np.ndarray | None:
    """The values of an image that is not yet loaded, if they are not bytes."""
    if image.mode[0] in "IF":
        return np.asarray(image)
    if image.mode != "RGB" or "RGB;16" not in str(image.tile[:1]):
        return None

    # Pillow keeps the high byte of 16-bit colour; told the other byte order, it keeps the low one.
    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return swapped(args[0]), *args[1:]
        return "RGB;16L" if args == "RGB;16B" else "RGB;16B"

    high = np.asarray(image).astype("uint16")
    with _open(file) as again:
        again.tile = [tile._replace(args=swapped(tile.args)) for tile in again.tile]
        return high << 8 | np.asarray(again)


def conform(image: Image.Image, shape: InputShape) -> np.ndarray:
    height, width, channels = shape
    if image.has_transparency_data:
        drawing = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), drawing)
        if np.asarray(image).min() >= NEARLY_WHITE:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), drawing)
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


def survey(files: Sequence[ImageFile]) -> tuple[InputShape, bool, PixelRange | None]:
    """From a sample: the shape to train at, whether any image has colour, and the range of those
    whose pixels are not bytes, unless that is the range which `read_image` assumes."""
    sizes, modes, deep = [], set(), []
    with pixel_limit():
        for file in files[:: max(1, len(files) // SURVEYED)]:
            # Decoding names every unreadable file.
            with suppress(OSError, SyntaxError, ValueError, EOFError), _open(file) as image:
                sizes.append(image.size)
                modes.add(Image.getmodebase(image.mode))
                if (values := _deep_values(image, file)) is not None:
                    deep.append(sample_of(values))
    colour, found = bool(modes - {"L"}), find_range(deep) if deep else None
    is_float = any(values.dtype.kind == "f" for values in deep)
    found = None if found == (0, 1 if is_float else 65535) else found
    if len(set(sizes)) == 1 and max(sizes[0]) <= MAX_DEFAULT_SIZE:
        return (sizes[0][1], sizes[0][0], 3), colour, found
    side = min(statistics.median_low(map(max, sizes or [(1, 1)])), MAX_DEFAULT_SIZE)
    return (side, side, 3), colour, found
