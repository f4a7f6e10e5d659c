"""Finding the image that a cell of a table names: by its path, or by its name or id alone."""

import functools
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mcn_keras.data.image_files import entries, has_image_suffix, split_in
from mcn_keras.suggest import some_of

MAX_DEPTH = 5


class FileFinder:
    """The images in the table's folder and below it."""

    def __init__(self, base: Path) -> None:
        self.base = str(base.resolve())

    @functools.cached_property
    def _by_key(self) -> dict[str, list[str]]:
        found, level = defaultdict(list), [self.base]
        for _ in range(MAX_DEPTH):
            folders, level = level, []
            for folder in folders:
                with suppress(PermissionError):
                    for entry in entries(folder):
                        if entry.is_dir():
                            level.append(entry.path)
                        elif has_image_suffix(entry.name):
                            found[_key(entry.name)].append(entry.path)
        return found

    def candidates(self, cell: str) -> list[str]:
        typed = cell.replace("\\", "/")
        path = os.path.normpath(os.path.join(self.base, os.path.expanduser(typed)))  # noqa: PTH111, PTH118
        if os.path.isfile(path):  # noqa: PTH113
            return [path]
        *folders, name = typed.split("/")
        found = self._by_key.get(_key(name), [])
        # A path from another machine, or from one folder up, still ends as ours does.
        for count in range(len(folders), 0, -1) if len(found) > 1 else ():
            ending = os.sep + os.sep.join(folders[-count:]).lower()  # noqa: PTH118
            if inside := [x for x in found if x.rpartition(os.sep)[0].lower().endswith(ending)]:
                found = inside
                break
        if folders and len(found) == 1 and not _lies_in(found[0], folders[-1]):
            # A namesake in another class's folder is another image.
            return [] if self._has_folder(folders[-1]) else found
        return [x for x in found if name in (Path(x).name, Path(x).stem)] or found

    def _has_folder(self, name: str) -> bool:
        return name.lower() in self._folder_names

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {x.split(os.sep)[-2].lower() for paths in self._by_key.values() for x in paths}  # noqa: PTH206

    def resolve(
        self, cells: Sequence[str], places: Sequence[str], hints: Sequence[str], split: str
    ) -> list[str]:
        """A file for each cell. Namesakes are told apart by the split, and by the row's label."""
        choices = [
            self._narrowed(self.candidates(x), hint, split)
            for x, hint in zip(cells, hints, strict=True)
        ]
        uses = Counter(x.rpartition(os.sep)[0] for found in choices for x in found)
        files, missing, unclear = [], [], []
        for cell, place, found in zip(cells, places, choices, strict=True):
            # Of several folders, the one that holds more of the table's files is meant.
            ranked = sorted(((uses[x.rpartition(os.sep)[0]], x) for x in found), reverse=True)
            if not found:
                missing.append(f"{cell or 'an empty cell'} ({place})")
            elif len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
                unclear.append(f"{cell} could be {ranked[1][1]} or {ranked[0][1]}")
            else:
                files.append(ranked[0][1])
        if missing:
            raise MissingFiles(self.base, missing)
        if unclear:
            raise ValueError(f"{some_of(unclear, separator='; ')}. Give the folder in the table.")
        return files

    def _narrowed(self, found: list[str], label: str, split: str) -> list[str]:
        if len(found) > 1:
            splits = [split_in(x[len(self.base) :].rpartition(os.sep)[0]) for x in found]
            found = [x for x, own in zip(found, splits, strict=True) if own == split] or found
        return [x for x in found if len(found) > 1 and _lies_in(x, label)] or found


class MissingFiles(FileNotFoundError):
    def __init__(self, base: str, problems: list[str]) -> None:
        super().__init__(
            "\n  ".join([f"These {len(problems)} images are not in {base}:", *problems])
        )
        self.base, self.problems = base, problems


def _lies_in(file: str, folder: str) -> bool:
    return file.lower().rpartition(os.sep)[0].endswith(os.sep + folder.lower())


def _key(name: str) -> str:
    """What is left of a name when a spreadsheet has dropped its zeros, or a person its suffix."""
    stem = name.rpartition(".")[0] if has_image_suffix(name) else name.removesuffix(".0")
    return unicodedata.normalize("NFC", stem).lower().lstrip("0")
