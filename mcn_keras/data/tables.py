"""A table as data: one of files and their labels, or one of numbers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mcn_keras.data.arrays import SUFFIX_OF_SPLIT, array_source
from mcn_keras.data.dataset import InputShape, Reading, Source, Split
from mcn_keras.data.image_files import SPLITS, read_files
from mcn_keras.data.images import survey
from mcn_keras.data.labels import read_labels
from mcn_keras.data.listed_files import MissingFiles
from mcn_keras.data.marks import hash_of
from mcn_keras.data.pixel_range import PixelRange
from mcn_keras.data.table_columns import Table


class _Part(NamedTuple):
    """One split's rows."""

    cells: pd.DataFrame
    labels: np.ndarray
    groups: np.ndarray | None


def table_source(given: Path | pd.DataFrame, reading: Reading) -> Source:
    table = Table.open(given, reading)
    split_of = table.splits()
    group, columns = table.group_column(), table.label_columns()
    is_blank = (table.cells[columns] == "").all(axis=1)
    for split in sorted(set(split_of) - {"train"}):
        if is_blank[split_of == split].all():
            table.notes.append(f"The {split} rows have no labels, and were left out.")
            table.cells, split_of = table.cells[split_of != split], split_of[split_of != split]
    task, labels = table.labels(columns)
    names = table.tags or (columns if task != "classification" or len(columns) > 1 else None)
    parts = {}
    for split in SPLITS:
        if (rows := (split_of == split).to_numpy()).any():
            cells = table.cells[rows]
            parts[split] = _Part(cells, labels[rows], _hashes(cells[group]) if group else None)
    source = (_of_files if table.file_column else _of_numbers)(table, parts, names, task)
    notes, is_kept = [*table.notes, *source.notes], not (table.file_column or group)
    return replace(source, notes=notes, keep_splits=is_kept)


def _hashes(groups: pd.Series) -> np.ndarray:
    return np.array([hash_of(x.casefold().encode()) if x else 0 for x in groups], "uint64")


def _of_files(table: Table, parts: dict[str, _Part], names: list[str] | None, task: str) -> Source:
    files, missing, finder = {}, [], table.finder
    for split, part in parts.items():
        cells, hints = part.cells[table.file_column], list(map(str, part.labels))
        try:
            files[split] = finder.resolve(
                list(cells), list(cells.index), hints, table.split or split
            )
        except MissingFiles as error:
            missing += error.problems
    if missing:
        raise MissingFiles(finder.base, missing)
    labels = read_labels({split: part.labels for split, part in parts.items()}, names, task, True)

    def read(split: str, shape: InputShape, pixel_range: PixelRange | None) -> Split:
        origin, own = f"{finder.base}:{table.name}:{split}", labels.arrays[split]
        return read_files(origin, files[split], own, shape, pixel_range, parts[split].groups)

    shape, colour, pixel_range = survey(next(iter(files.values())))
    facts = labels.named, colour and task != "regression", labels.notes, True, task
    return Source(table.name, labels.names, shape, list(parts), read, *facts, False, pixel_range)


def _of_numbers(
    table: Table, parts: dict[str, _Part], names: list[str] | None, task: str
) -> Source:
    inputs = table.input_columns()
    arrays: dict[str, np.ndarray | list[str]] = {"class_names": names} if names else {}
    for split, part in parts.items():
        arrays[f"x_{SUFFIX_OF_SPLIT[split]}"] = table.numbers(part.cells[inputs])
        arrays[f"y_{SUFFIX_OF_SPLIT[split]}"] = part.labels
    source = array_source(arrays, table.name, task)

    def read(split: str, shape: InputShape, _: PixelRange | None) -> Split:
        found = source.read(split, shape)
        return replace(found, marks=replace(found.found_marks(), groups=parts[split].groups))

    return replace(source, reader=read, columns=tuple(inputs) if table.has_header else ())


def read_inputs(given: Path | pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """The rows of a table of numbers, for a model that was trained on these columns."""
    table = Table.open(given, Reading(columns=tuple(columns)), with_partners=False)
    return table.numbers(table.cells[table.input_columns()])
