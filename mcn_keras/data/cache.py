"""Decoded images on disk, so that files are decoded once and memory stays flat."""

import hashlib
import json
import math
import mmap
import os
import shutil
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from mcn_keras.data.dataset import InputShape, Rows
from mcn_keras.data.images import DECODE_THREADS, ImageFile, pixel_limit, read_image
from mcn_keras.data.parallel import map_ahead

# Raise this when `read_image` starts to give other pixels.
DECODER_VERSION = 1


class CachedPixels:
    """Keeps its file open, so that it outlives another process's update of the cache."""

    def __init__(self, path: Path, shape: InputShape) -> None:
        self.shape, self.descriptor = shape, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        # A mapping kept open would count every page it has touched as this process's memory.
        mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapping, "uint8").reshape(-1, *self.shape)[rows]


def cache_root() -> Path:
    return Path(os.environ.get("MCN_CACHE_DIR") or platformdirs.user_cache_dir("mcn-keras"))


def cached_images(
    origin: str, shape: InputShape, keys: Sequence[str], files: Callable[[], Iterable[ImageFile]]
) -> CachedPixels:
    """The images of `files()` at `shape`. Only those with a new key are decoded.

    Args:
        origin: Names the collection; its outdated copy is deleted.
        keys: For each file, a text that changes when the file does.
    """
    folder = cache_root() / "images" / _digest([origin, shape, DECODER_VERSION])
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    current = folder / f"{_digest(list(keys))}.pixels"
    with FileLock(folder / "lock"):
        if not (current.exists() and current.stat().st_size == len(keys) * math.prod(shape)):
            outdated = [path for path in folder.glob("*.pixels") if path != current]
            _write(current, shape, keys, files(), _rows_by_key(outdated, shape))
            for path in outdated:
                with suppress(PermissionError):  # Windows keeps a file that a run has open.
                    path.unlink()
                    path.with_suffix(".json").unlink()
        return CachedPixels(current, shape)


def _rows_by_key(paths: list[Path], shape: InputShape) -> dict[str, tuple[CachedPixels, int]]:
    known: dict[str, tuple[CachedPixels, int]] = {}
    for path in paths:
        pixels, keys = CachedPixels(path, shape), json.loads(path.with_suffix(".json").read_text())
        known |= {key: (pixels, row) for row, key in enumerate(keys)}
    return known


def _write(
    target: Path,
    shape: InputShape,
    keys: Sequence[str],
    files: Iterable[ImageFile],
    known: dict[str, tuple[CachedPixels, int]],
) -> None:
    folder, needed = target.parent, len(keys) * math.prod(shape)
    if needed > shutil.disk_usage(folder).free:
        raise OSError(
            f"The decoded images need {needed / 1e9:.1f} GB in {folder}. Free that much, set "
            "MCN_CACHE_DIR to another disk, or choose a smaller image size."
        )

    def pixels_or_problem(item: tuple[str, ImageFile]) -> bytes | str:
        key, file = item
        if key in known:
            pixels, row = known[key]
            return pixels[[row]].tobytes()
        try:
            return read_image(file, shape).tobytes()
        except ValueError as error:
            return f"{file if isinstance(file, Path) else key}: {error}"

    problems, draft = [], folder / "draft"
    try:
        with draft.open("wb") as output, pixel_limit():
            items = zip(keys, files, strict=True)
            for result in map_ahead(pixels_or_problem, items, DECODE_THREADS, chunk=16):
                if isinstance(result, str):
                    problems.append(result)
                else:
                    output.write(result)
        if problems:
            raise UnreadableImages(problems)
        target.with_suffix(".json").write_text(json.dumps(list(keys)))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


class UnreadableImages(ValueError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n  ".join(["These images cannot be read:", *problems]))
        self.problems = problems


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
