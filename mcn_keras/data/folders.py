"""Folders of class folders, with or without train, val and test above them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mcn_keras.data.cache import cached_images
from mcn_keras.data.dataset import InputShape, Source, Split
from mcn_keras.data.images import SUFFIXES, survey

SPLIT_OF_FOLDER = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Made by archivers, editors, Windows and network drives. Names that start with a dot count too.
LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}

type FilesByClass = dict[str, list[Path]]


def image_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image under `folder`, at any depth, in a fixed order."""
    real = folder.resolve()
    if real in above:  # A link back to a parent.
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from image_files(Path(entry), above | {real})
        elif _is_image(entry):
            yield Path(entry)


def folder_source(root: Path) -> Source:
    notes: list[str] = []
    splits = _find_splits(root, notes)
    first_split, first = next(iter(splits.items()))
    numbered = all(name.isdecimal() for name in first)
    class_names = tuple(sorted(first, key=lambda name: (int(name) if numbered else 0, name)))
    for split, classes in splits.items():
        if unknown := sorted(classes.keys() - first.keys()):
            raise ValueError(
                f"The {split} folder of {root} has classes that {first_split} lacks: {unknown}."
            )
    label_of = {name: label for label, name in enumerate(class_names)}

    def read(split: str, shape: InputShape) -> Split:
        files = [file for files in splits[split].values() for file in files]
        labels = [label_of[name] for name, files in splits[split].items() for _ in files]
        keys = [_fingerprint(file, root) for file in files]
        pixels = cached_images(f"{root.resolve()}:{split}", shape, keys, lambda: files)
        return Split.whole(pixels, np.array(labels))

    everything = [file for files in first.values() for file in files]
    shape, colour = survey(everything[:: max(1, len(everything) // 64)])
    name = root.resolve().name
    return Source(name, class_names, shape, list(splits), read, True, colour, notes, is_folder=True)


def _find_splits(root: Path, notes: list[str]) -> dict[str, FilesByClass]:
    folders = [Path(entry) for entry in _entries(root) if entry.is_dir()]
    # "train" may just as well be a class beside "car": a split has class folders of its own.
    named = _split_names(folders)
    first = next(iter(named), root)
    if not any(entry.is_dir() for folder in named for entry in _entries(folder)):
        if len(named) > 1 and len(named) == len(folders):
            raise ValueError(f"{first} has no class folders. Give each class a folder in it.")
        return {"train": _find_classes(root, notes)}
    others = [f.name for f in folders if f not in named and any(image_files(f))]
    if others and len(named) == 1:
        raise ValueError(
            f"In {root}, {first.name!r} could be a split or, like {others[0]!r}, a class. "
            f"Rename it, or pass {first} itself."
        )
    if others:
        notes.append(f"Left out, since they are not train, val or test: {', '.join(others)}.")
    splits = {}
    for split in ("train", "validation", "test"):
        found = [folder for folder in named if named[folder] == split]
        if len(found) > 1:
            raise ValueError(f"{found[0]} and {found[1]} both look like the {split} split.")
        if found and split != "train" and not any(e.is_dir() for e in _entries(found[0])):
            notes.append(f"{found[0]} has no class folders, and so no labels. It was left out.")
        elif found:
            splits[split] = _find_classes(_unwrapped(found[0]), notes)
    return splits


def _split_names(folders: list[Path]) -> dict[Path, str]:
    """Folders named for a split. Names like `training_set` count only where they come in pairs."""
    exact = {
        f: SPLIT_OF_FOLDER[f.name.lower()] for f in folders if f.name.lower() in SPLIT_OF_FOLDER
    }
    loose = {
        folder: SPLIT_OF_FOLDER[word.lower()]
        for folder in folders
        for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", folder.name)
        if word.lower() in SPLIT_OF_FOLDER
    }
    return loose if len(set(loose.values())) > max(1, len(set(exact.values()))) else exact


def _unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves `train/train/`."""
    is_doubled = [entry.name for entry in _entries(folder)] == [folder.name]
    inner = folder / folder.name
    return inner if is_doubled and any(entry.is_dir() for entry in _entries(inner)) else folder


def _find_classes(folder: Path, notes: list[str]) -> FilesByClass:
    classes: FilesByClass = {}
    loose = 0
    for entry in _entries(folder):
        if not entry.is_dir():
            loose += _is_image(entry)
        elif files := list(image_files(Path(entry), frozenset([folder.resolve()]))):
            classes.setdefault(_class_name(entry.name), []).extend(files)
        else:
            notes.append(f"{entry.path} holds no images, and was left out.")
    if not classes:
        raise ValueError(f"{folder} has no class folders with images. Give each class a folder.")
    if loose:
        notes.append(f"{loose} images lie in {folder} outside any class, and were left out.")
    return classes


def _class_name(folder_name: str) -> str:
    # macOS writes "é" as two characters, other systems as one.
    return unicodedata.normalize("NFC", os.fsencode(folder_name).decode(errors="backslashreplace"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name.lower() not in LITTER]
    return sorted(kept, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return Path(entry.name).suffix.lower() in SUFFIXES


def _fingerprint(file: Path, root: Path) -> str:
    try:
        status = file.stat()
    except OSError:  # Decoding names it, together with any other unreadable file.
        return f"{file.relative_to(root)}:missing"
    return f"{file.relative_to(root)}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
