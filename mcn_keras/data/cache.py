"""Decoded images on disk, so that files are decoded once and memory stays flat."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from mcn_keras.data.dataset import ImageShape
from mcn_keras.data.images import DECODE_THREADS, ImageFile, pixel_limit, read_image
from mcn_keras.data.parallel import map_ahead

# Raise this when `read_image` starts to give other pixels.
DECODER_VERSION = 1


@dataclass(frozen=True)
class CachedPixels:
    path: Path
    shape: ImageShape

    def __getitem__(self, rows: Any) -> np.ndarray:
        # A mapping kept open would count every page it has touched as this process's memory.
        return np.asarray(np.memmap(self.path, "uint8", "r").reshape(-1, *self.shape)[rows])


def cache_root() -> Path:
    return Path(os.environ.get("MCN_CACHE_DIR") or platformdirs.user_cache_dir("mcn-keras"))


def cached_images(
    origin: str, shape: ImageShape, keys: Sequence[str], files: Callable[[], Iterable[ImageFile]]
) -> CachedPixels:
    """The images of `files()` at `shape`. Only those with a new key are decoded.

    Args:
        origin: Names the collection; its outdated copy is deleted.
        keys: For each file, a text that changes when the file does.
    """
    folder = cache_root() / "images" / _digest([origin, shape, DECODER_VERSION])
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    current = CachedPixels(folder / f"{_digest(list(keys))}.pixels", shape)
    with FileLock(folder / "lock"):
        if current.path.exists() and current.path.stat().st_size == len(keys) * math.prod(shape):
            return current
        outdated = [path for path in folder.glob("*.pixels") if path != current.path]
        known = {
            key: (CachedPixels(path, shape), row)
            for path in outdated
            for row, key in enumerate(json.loads(path.with_suffix(".json").read_text()))
        }
        _write(current, keys, files(), known)
        for path in outdated:
            path.unlink()
            path.with_suffix(".json").unlink()
    return current


def _write(
    target: CachedPixels,
    keys: Sequence[str],
    files: Iterable[ImageFile],
    known: dict[str, tuple[CachedPixels, int]],
) -> None:
    folder, needed = target.path.parent, len(keys) * math.prod(target.shape)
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
            return read_image(file, target.shape).tobytes()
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
        target.path.with_suffix(".json").write_text(json.dumps(list(keys)))
        draft.replace(target.path)
    finally:
        draft.unlink(missing_ok=True)


class UnreadableImages(ValueError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n  ".join(["These images cannot be read:", *problems]))
        self.problems = problems


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
