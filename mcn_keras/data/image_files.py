"""Finding the image files under a folder, and reading a list of them as a split."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mcn_keras.data.cache import cache_root, cached_images
from mcn_keras.data.dataset import InputShape, Split
from mcn_keras.data.images import SUFFIXES, is_image
from mcn_keras.data.pixel_range import PixelRange

# Made by archivers, editors, Windows and network drives. Names that start with a dot count too.
LITTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"),
    *("thumbs.db", "desktop.ini"),
}
SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
SPLITS = ("train", "validation", "test")


def split_in(name: str) -> str | None:
    """The split that a name speaks of, such as `seg_train`, `TestSet` or `val2017`."""
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    stems = (re.sub(r"(set|data|images|split)$", "", word) for word in words)
    return next(filter(None, map(SPLIT_OF_WORD.get, stems)), None)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, in a fixed order, without litter and without our own output."""
    with os.scandir(folder) as found:
        kept = [x for x in found if x.name[0] != "." and x.name.lower() not in LITTER]
    return sorted((x for x in kept if not (x.is_dir() and _is_ours(x.path))), key=lambda x: x.name)


def _is_ours(folder: str) -> bool:
    path = Path(folder)
    if path.name == "runs" and any(_is_ours(x) for x in map(str, path.iterdir())):
        return True
    is_run = (path / "config.toml").is_file() and b"[record]" in (path / "config.toml").read_bytes()
    is_grid = (path / "results.csv").exists() and (path / "report.html").exists()
    return is_run or is_grid or (path.name == cache_root().name and path == cache_root().resolve())


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def image_files(
    folder: str | Path, skipped: list[str], above: frozenset[str] = frozenset()
) -> Iterator[str]:
    """Every image under `folder`, at any depth. Other files are added to `skipped`."""
    real = os.path.realpath(folder)
    if real in above:  # A link back to a parent.
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from image_files(entry.path, skipped, above | {real})
        # One that is only named like an image is reported when it cannot be decoded.
        elif has_image_suffix(entry.name) or (entry.is_file() and is_image(entry.path)):
            yield entry.path
        else:
            refuse_broken_link(entry)
            skipped.append(entry.path)


def refuse_broken_link(entry: os.DirEntry[str]) -> None:
    if entry.is_symlink() and not (path := Path(entry)).exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is not there.")


def read_files(
    origin: str,
    files: Sequence[str],
    labels: np.ndarray,
    shape: InputShape,
    pixel_range: PixelRange | None,
    groups: np.ndarray | None = None,
) -> Split:
    keys = list(map(_fingerprint, files))
    pixels, marks = cached_images(origin, shape, keys, lambda: files, pixel_range)
    return Split.whole(pixels, labels, replace(marks, files=files, groups=groups))


def _fingerprint(file: str) -> str:
    try:
        status = os.stat(file)  # noqa: PTH116  # A `Path` for each file would take as long again.
    except OSError:  # Decoding names it, together with any other unreadable file.
        return f"{file}:missing"
    return f"{file}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
