"""Decoded images on disk, so that files are decoded once and memory stays flat."""

import hashlib
import io
import json
import math
import mmap
import os
import shutil
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs
from filelock import FileLock

from mcn_keras.data.dataset import InputShape, Rows
from mcn_keras.data.images import DECODE_THREADS, ImageFile, pixel_limit, read_image
from mcn_keras.data.marks import THUMBNAIL_SIZE, Marks, hash_of, thumbnails_of
from mcn_keras.data.parallel import map_ahead
from mcn_keras.data.pixel_range import PixelRange

# Raise this when `read_image` starts to give other pixels.
DECODER_VERSION = 2
# An image's entry in the index. `check` is the checksum of its pixels and of the fields before it.
ENTRY = np.dtype(
    [("key", "<u8"), ("hash", "<u8"), ("thumbnail", "u1", THUMBNAIL_SIZE), ("check", "<u4")]
)
CHECKED_ROWS = 32


class CachedPixels:
    """Keeps its file open, so that it outlives another process's update of the cache."""

    def __init__(self, path: Path, shape: InputShape) -> None:
        self.shape, self.descriptor = shape, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        # A mapping kept open would count every page it has touched as this process's memory.
        mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        whole = len(mapping) - len(mapping) % math.prod(self.shape)
        return np.frombuffer(mapping, "uint8", whole).reshape(-1, *self.shape)[rows]


def cache_root() -> Path:
    return Path(os.environ.get("MCN_CACHE_DIR") or platformdirs.user_cache_dir("mcn-keras"))


def cached_images(
    origin: str,
    shape: InputShape,
    keys: Sequence[str],
    files: Callable[[], Iterable[ImageFile]],
    pixel_range: PixelRange | None = None,
) -> tuple[CachedPixels, Marks]:
    """The images of `files()` at `shape`. Only those with a new key, or damaged, are decoded.

    Args:
        origin: Names the collection; its outdated copy is deleted.
        keys: For each file, a text that changes when the file does.
    """
    folder = cache_root() / "images" / digest([origin, shape])
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    decoding = repr([DECODER_VERSION, pixel_range])
    current = folder / f"{digest([decoding, *keys])}.pixels"
    with FileLock(folder / "lock"):
        if not _Entry(current, shape).is_whole(len(keys)):
            earlier = [_Entry(path, shape) for path in folder.glob("*.pixels")]
            _write(current, shape, pixel_range, decoding, keys, files(), earlier)
            for path in folder.glob("*.*"):
                if path.stem != current.stem:
                    with suppress(PermissionError):  # Windows keeps a file that a run has open.
                        path.unlink()
        entry = _Entry(current, shape)
        return entry.pixels, Marks(np.array(entry.index["hash"]), entry.index["thumbnail"])


class _Entry:
    """A collection's pixels and their index, or as much of them as is there."""

    def __init__(self, path: Path, shape: InputShape) -> None:
        self.index: np.ndarray = np.zeros(0, ENTRY)
        with suppress(OSError, ValueError):
            index = path.with_suffix(".index")
            count = min(
                path.stat().st_size // math.prod(shape), index.stat().st_size // ENTRY.itemsize
            )
            self.pixels = CachedPixels(path, shape)
            self.index = np.memmap(index, ENTRY, "r", shape=count).view(np.ndarray)

    def row(self, row: int) -> tuple[bytes, bytes] | None:
        """An image's pixels and index entry, if they are undamaged."""
        pixels, entry = self.pixels[[row]].tobytes(), self.index[row].tobytes()
        return (pixels, entry) if entry == _with_check(entry[:-4], pixels) else None

    def is_whole(self, count: int) -> bool:
        rows = np.linspace(0, count - 1, CHECKED_ROWS).astype(int)
        return len(self.index) == count and all(map(self.row, rows))


def _with_check(fields: bytes, pixels: bytes) -> bytes:
    # A share of the pixels shows a lost or shifted block, and costs next to nothing.
    return fields + zlib.crc32(pixels[::61], zlib.crc32(fields)).to_bytes(4, "little")


def _write(
    target: Path,
    shape: InputShape,
    pixel_range: PixelRange | None,
    decoding: str,
    keys: Sequence[str],
    files: Iterable[ImageFile],
    earlier: list[_Entry],
) -> None:
    folder, needed = target.parent, len(keys) * math.prod(shape)
    if needed > shutil.disk_usage(folder).free:
        raise OSError(
            f"The decoded images need {needed / 1e9:.1f} GB in {folder}. Free that much, set "
            "MCN_CACHE_DIR to another disk, or choose a smaller image size."
        )
    known = {
        key: (old, row) for old in earlier for row, key in enumerate(old.index["key"].tolist())
    }

    def row_or_problem(item: tuple[str, ImageFile]) -> tuple[bytes, bytes] | str:
        name, file = item
        key = hash_of((decoding + name).encode(errors="backslashreplace"))
        if key in known and (kept := _Entry.row(*known[key])):
            return kept
        try:
            content = (
                file.getvalue() if isinstance(file, io.BytesIO) else Path(str(file)).read_bytes()
            )
            image = read_image(io.BytesIO(content), shape, pixel_range)
        except (ValueError, OSError) as error:
            return f"{file if isinstance(file, str) else name}: {getattr(error, 'strerror', error)}"
        fields = (
            np.array([key, hash_of(content)], "<u8").tobytes()
            + thumbnails_of(image[None]).tobytes()
        )
        return (pixels := image.tobytes()), _with_check(fields, pixels)

    problems, drafts = [], (folder / "draft", folder / "draft-index")
    try:
        with drafts[0].open("wb") as pixels, drafts[1].open("wb") as index, pixel_limit():
            items = zip(keys, files, strict=True)
            for result in map_ahead(row_or_problem, items, DECODE_THREADS, chunk=16):
                if isinstance(result, str):
                    problems.append(result)
                else:
                    pixels.write(result[0])
                    index.write(result[1])
        if problems:
            raise UnreadableImages(problems)
        drafts[1].replace(target.with_suffix(".index"))
        drafts[0].replace(target)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


class UnreadableImages(ValueError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n  ".join(["These images cannot be read:", *problems]))
        self.problems = problems


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
