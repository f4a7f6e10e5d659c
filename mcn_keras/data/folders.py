"""Folders of class folders, with or without train, val and test above them."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mcn_keras.data.dataset import InputShape, Source, Split
from mcn_keras.data.image_files import (
    SPLITS,
    entries,
    has_image_suffix,
    image_files,
    read_files,
    refuse_broken_link,
    split_in,
)
from mcn_keras.data.images import survey
from mcn_keras.data.labels import in_order, same_spelling
from mcn_keras.data.pixel_range import PixelRange
from mcn_keras.suggest import some_of

LEVELS = ("top", "leaf")
PLAIN_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}

type FilesByClass = dict[str, list[str]]


def folder_source(root: Path, level: str = "top") -> Source:
    finder, root = _Finder(level), root.resolve()
    splits = finder.splits(root)
    notes, paths = finder.notes, [path for classes in splits.values() for path in classes]
    names = same_spelling(_class_names(splits), notes)
    name_of = dict(zip(paths, names, strict=True))
    first_split, first = next(iter(splits.items()))
    class_names = in_order({name_of[path] for path in first})
    for split, classes in splits.items():
        if unknown := sorted({name_of[path] for path in classes} - set(class_names)):
            raise ValueError(
                f"The {split} folder of {root} has classes that {first_split} lacks: {unknown}."
            )
    if skipped := [os.path.relpath(path, root) for path in finder.skipped]:
        notes.append(f"Skipped {len(skipped)} files that are not images: {some_of(skipped)}.")
    if finder.is_nested:
        notes.append("Subfolders count as their class. With --label leaf, each would be a class.")
    label_of = {name: label for label, name in enumerate(class_names)}

    def read(split: str, shape: InputShape, pixel_range: PixelRange | None) -> Split:
        files = [file for files in splits[split].values() for file in files]
        labels = [label_of[name_of[path]] for path in splits[split]]
        repeated = np.repeat(labels, [len(files) for files in splits[split].values()])
        return read_files(f"{root}:{split}", files, repeated, shape, pixel_range)

    shape, colour, pixel_range = survey([file for files in first.values() for file in files])
    facts = {"mirror": colour, "is_folder": True, "pixel_range": pixel_range, "keep_splits": False}
    return Source(root.name, class_names, shape, list(splits), read, notes=notes, **facts)  # type: ignore[arg-type]


def _class_names(splits: dict[str, FilesByClass]) -> list[str]:
    """Each folder's own name, or its whole path where one split has several of that name."""
    counts = Counter((split, Path(path).name) for split in splits for path in splits[split])
    shared = {name for (_, name), count in counts.items() if count > 1}
    paths = (path for classes in splits.values() for path in classes)
    names = (path if Path(path).name in shared else Path(path).name for path in paths)
    return [os.fsencode(name).decode(errors="backslashreplace") for name in names]


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def has_class_folders(root: Path) -> bool:
    folders = subfolders(root)
    named = _split_names(folders)
    is_flat = any(split_in(folder.name) == "train" for folder in folders) and len(folders) <= 3
    return any(map(subfolders, named)) or (len(folders) > 1 and not is_flat)


def unwrapped(root: Path) -> Path:
    """The data itself, where an archive or a repository has put a folder around it."""
    folders = subfolders(root)
    if _split_names(folders) or any(has_image_suffix(x.name) for x in entries(root)):
        return root
    if len(folders) == 1 and subfolders(folders[0]):
        return unwrapped(folders[0])
    if len(folders) <= 5:
        # Beside the data there may be code and pictures, but no second set of splits.
        splits = {folder: _split_names(subfolders(folder)) for folder in folders}
        inner = [x for x, named in splits.items() if len(named) > 1 and any(map(subfolders, named))]
        return inner[0] if len(inner) == 1 else root
    return root


def _split_names(folders: list[Path]) -> dict[Path, str]:
    """Folders named for a split. A name like `train_set` needs a partner, or folders in it."""
    loose = {folder: split for folder in folders if (split := split_in(folder.name))}
    exact = {folder: x for folder, x in loose.items() if folder.name.lower() in PLAIN_SPLITS}
    if len(set(loose.values())) > max(1, len(set(exact.values()))):
        return loose
    return exact or {x: name for x, name in loose.items() if name == "train" and subfolders(x)}


@dataclass
class _Finder:
    level: str
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    is_nested: bool = False

    def splits(self, root: Path) -> dict[str, FilesByClass]:
        folders = subfolders(root)
        # "train" may just as well be a class beside "car": a split has class folders of its own.
        named = _split_names(folders)
        first = next(iter(named), root)
        if not any(map(subfolders, named)):
            if len(named) > 1 and len(named) == len(folders):
                raise ValueError(
                    f"{first} has no class folders. Give each class a folder in it, or pass a "
                    "table of files and labels."
                )
            return {"train": self.classes(root)}
        others = [f.name for f in folders if f not in named and any(image_files(f, []))]
        if others and len(named) == 1:
            raise ValueError(
                f"In {root}, {first.name!r} could be a split or, like {others[0]!r}, a class. "
                f"Rename it, or pass {first} itself."
            )
        if others:
            self.notes.append(
                f"Left out, since they are not train, val or test: {some_of(others)}."
            )
        splits = {}
        for split in SPLITS:
            found = [folder for folder in named if named[folder] == split]
            if len(found) > 1:
                raise ValueError(f"{found[0]} and {found[1]} both look like the {split} split.")
            if not found:
                continue
            # Unpacking an archive often leaves `train/train/`.
            inner = folder = found[0]
            if [entry.name for entry in entries(folder)] == [folder.name]:
                inner = folder / folder.name
            if subfolders(inner):
                splits[split] = self.classes(inner)
            elif split == "train":
                splits[split] = self.classes(folder)
            else:
                self.notes.append(
                    f"{folder} has no class folders, and so no labels. It was left out."
                )
        return splits

    def classes(self, folder: Path) -> FilesByClass:
        """The files of each class folder, by its path from `folder`."""
        classes: FilesByClass = {}
        loose, start = 0, len(str(folder)) + 1
        for entry in entries(folder):
            if not entry.is_dir():
                refuse_broken_link(entry)
                loose += has_image_suffix(entry.name)
                continue
            files = list(image_files(entry.path, self.skipped, frozenset([str(folder.resolve())])))
            if not files:
                self.notes.append(f"{entry.path} holds no images, and was left out.")
            elif self.level == "top":
                classes[entry.name] = files
                self.is_nested |= os.sep in files[0][len(entry.path) + 1 :]
            for file in files if self.level == "leaf" else ():
                classes.setdefault(
                    file[start:].rpartition(os.sep)[0].replace(os.sep, "/"), []
                ).append(file)
        if not classes:
            raise ValueError(
                f"{folder} has no class folders with images. Give each class a folder."
            )
        if loose:
            self.notes.append(
                f"{loose} images lie in {folder} outside any class, and were left out."
            )
        return classes
