"""A table as data: one of files and their labels, or one of numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from mcn_keras.data.arrays import SUFFIX_OF_SPLIT, array_source
from mcn_keras.data.dataset import InputShape, Reading, Source, Split
from mcn_keras.data.image_files import SPLITS, has_image_suffix, read_files, split_in
from mcn_keras.data.images import survey
from mcn_keras.data.labels import implied_task, read_labels
from mcn_keras.data.listed_files import FileFinder, MissingFiles
from mcn_keras.data.marks import hash_of
from mcn_keras.data.pixel_range import PixelRange
from mcn_keras.data.table_files import OneColumn, as_cells, numbers_in, read_table, with_header
from mcn_keras.suggest import did_you_mean, some_of

LABEL = re.compile(r"(labels?|class(es)?|target|category|y)(_?(name|id))?")
GROUP = re.compile(r"(group|patient|subject|site)(_?id)?")
ID = re.compile(r"(.*_)?id|index|unnamed:_\d+")
FILE = re.compile(r"(?!unnamed).*(id|image|img|file|name|path|photo|picture).*|1")
SAMPLE = 30


def table_source(given: Path | pd.DataFrame, reading: Reading) -> Source:
    table = _Table.open(given, reading)
    split_of = table.splits()
    group, columns = table.group_column(), table.label_columns()
    is_blank = (table.cells[columns] == "").all(axis=1)
    for split in set(split_of) - {"train"}:
        if is_blank[split_of == split].all():
            table.notes.append(f"The {split} rows have no labels, and were left out.")
            table.cells, split_of = table.cells[split_of != split], split_of[split_of != split]
    rows = {x: table.cells[split_of == x] for x in SPLITS if (split_of == x).any()}
    task, values = table.labels(columns)
    y = {split: values[(split_of == split).to_numpy()] for split in rows}
    names = columns if task != "classification" or len(columns) > 1 else None
    names = table.tags or names
    groups = {
        split: np.array([hash_of(x.casefold().encode()) * bool(x) for x in part[group]], "uint64")
        for split, part in rows.items()
        if group
    }
    build = _of_files if table.file_column else _of_numbers
    source = build(table, rows, y, names, task, groups, columns)
    notes = [*table.notes, *source.notes]
    return replace(
        source, name=table.name, notes=notes, keep_splits=not (table.file_column or group)
    )


type Parts = dict[str, pd.DataFrame]
type Arrays = dict[str, np.ndarray]


def _of_files(
    table: "_Table",
    rows: Parts,
    y: Arrays,
    names: list[str] | None,
    task: str,
    groups: Arrays,
    columns: list[str],
) -> Source:
    files, missing = {}, []
    for split, part in rows.items():
        cells, hints = part[table.file_column].tolist(), part[columns[0]].tolist()
        try:
            files[split] = table.finder.resolve(cells, part.index.tolist(), hints, split)
        except MissingFiles as error:
            missing += error.problems
    if missing:
        raise MissingFiles(table.finder.base, missing)
    labels = read_labels({f"the {split} labels": x for split, x in y.items()}, names, task, True)

    def read(split: str, shape: InputShape, pixel_range: PixelRange | None) -> Split:
        origin, own = (
            f"{table.finder.base}:{table.name}:{split}",
            labels.arrays[f"the {split} labels"],
        )
        return read_files(origin, files[split], own, shape, pixel_range, groups.get(split))

    shape, colour, pixel_range = survey(next(iter(files.values())))
    source = Source(
        table.name, labels.names, shape, list(rows), read, labels.named, notes=labels.notes
    )
    mirror = colour and task != "regression"
    return replace(source, mirror=mirror, task=task, is_folder=True, pixel_range=pixel_range)


def _of_numbers(
    table: "_Table",
    rows: Parts,
    y: Arrays,
    names: list[str] | None,
    task: str,
    groups: Arrays,
    columns: list[str],
) -> Source:
    inputs = table.input_columns()
    arrays: dict[str, np.ndarray | list[str]] = {"class_names": names} if names else {}
    for split, part in rows.items():
        arrays[f"x_{SUFFIX_OF_SPLIT[split]}"] = table.numbers(part[inputs])
        arrays[f"y_{SUFFIX_OF_SPLIT[split]}"] = y[split]
    source = array_source(arrays, table.name, task)

    def read(split: str, shape: InputShape, _: PixelRange | None) -> Split:
        found = source.read(split, shape)
        return replace(found, marks=replace(found.found_marks(), groups=groups.get(split)))

    return replace(source, reader=read, columns=tuple(inputs) if table.has_header else ())


def read_inputs(given: Path | pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """The rows of a table of numbers, for a model that was trained on these columns."""
    table = _Table.open(given, Reading(columns=tuple(columns)), with_partners=False)
    return table.numbers(table.cells[table.input_columns()])


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


@dataclass
class _Table:
    """Text cells, whose index says where each row is from. `used` columns have a role already."""

    name: str
    cells: pd.DataFrame
    has_header: bool
    finder: FileFinder
    reading: Reading
    file_column: str = ""
    split_of_file: pd.Series | None = None
    used: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)

    @classmethod
    def open(
        cls, given: Path | pd.DataFrame, reading: Reading, with_partners: bool = True
    ) -> "_Table":
        if isinstance(given, pd.DataFrame):
            cells = as_cells(given).rename(index="row {}".format)
            table = cls("table", cells, True, FileFinder(Path()), reading)
        else:
            table = cls._read(given, FileFinder(given.parent), reading)
        if table.cells.empty:
            raise ValueError(f"{table.name} has no rows.")
        if repeated := table.cells.columns[table.cells.columns.duplicated()].tolist():
            raise ValueError(f"{table.name} has two columns called {repeated[0]!r}.")
        table.file_column = "" if reading.columns else table._find_file_column()
        table.used.add(table.file_column)
        if isinstance(given, Path) and with_partners:
            table._add_partners(given)
        return table

    @classmethod
    def _read(cls, path: Path, finder: FileFinder, reading: Reading) -> "_Table":
        raw = read_table(path).rename(index=lambda line: f"{path.name}, line {line}")
        cells, has_header = with_header(raw)
        # A header of words alone may be the first id and its label.
        if has_header and raw.shape[1] == 2 and finder.candidates(raw.iat[0, 0]) and raw.iat[0, 0]:
            cells, has_header = with_header(raw, is_first_a_file=True)
        name = path.resolve().parent.name if split_in(path.stem) else path.stem
        return cls(name, cells, has_header, finder, reading)

    def _add_partners(self, path: Path) -> None:
        """`train.csv` brings in the `val.csv` and `test.csv` beside it."""
        if not (own := split_in(path.stem)):
            return
        parts = {own: self.cells}
        start, *end = re.split("train(?:ing)?", path.name, maxsplit=1, flags=re.IGNORECASE)
        for other in sorted(path.parent.iterdir()) if own == "train" and end else ():
            word = other.name.removeprefix(start).removesuffix(end[0])
            split = split_in(word) if word.isalpha() and other.is_file() else None
            if split and split not in parts and other.name == start + word + end[0]:
                parts[split] = self._partner(other)
        self.cells = pd.concat(parts.values()).fillna("")[self.cells.columns]
        self.split_of_file = pd.Series(
            np.repeat(list(parts), list(map(len, parts.values()))), self.cells.index
        )

    def _partner(self, path: Path) -> pd.DataFrame:
        try:
            return self._read(path, self.finder, self.reading).cells
        except OneColumn:
            self.notes.append(f"{path.name} has no labels, and was left out.")
            return self.cells.iloc[:0]

    def _find_file_column(self) -> str:
        sample = self.cells.iloc[:: max(1, len(self.cells) // SAMPLE)]
        for name, column in sample.items():
            if column.map(has_image_suffix).mean() > 0.5:
                return str(name)
        ids = (
            x for x in sample if FILE.fullmatch(_plain(x)) and sample[x].nunique() > len(sample) / 2
        )
        for name in ids:
            # Numbers beside many other numbers are a table of measurements.
            is_measured = numbers_in(sample[name]).notna().all() and (
                (numbers_in(sample[name]) % 1).any()
                or (sample.shape[1] > 4 and not re.search("im(a?g)|file|photo", _plain(name)))
            )
            if not is_measured and sample[name].map(self.finder.candidates).map(bool).mean() > 0.5:
                return str(name)
        return ""

    def _free(self) -> list[str]:
        return [name for name in self.cells if name not in self.used]

    def _chosen(self, wanted: str) -> list[str]:
        """The columns that the user gave by name, or by number from 1."""
        by_name, names = {_plain(x): x for x in self.cells}, list(self.cells)
        chosen = []
        for part in [wanted] if _plain(wanted) in by_name else map(str.strip, wanted.split(",")):
            if _plain(part) in by_name:
                chosen.append(by_name[_plain(part)])
            elif part.isdecimal() and 1 <= int(part) <= len(names):
                chosen.append(names[int(part) - 1])
            else:
                raise ValueError(
                    f"{self.name} has no column {part!r}.{did_you_mean(part, names)} It has "
                    f"{some_of(names, most=12)}."
                )
        if self.file_column in chosen:
            raise ValueError(f"Column {self.file_column} of {self.name} holds its files.")
        return chosen

    def _unclaimed(self) -> list[str]:
        claimed = self._chosen(self.reading.label) if self.reading.label else []
        return [name for name in self._free() if name not in claimed]

    def splits(self) -> pd.Series:
        for name in self._unclaimed():
            values = self.cells[name].unique()
            is_titled = _plain(name) in ("split", "set", "subset", "partition")
            if len(values) > 8 or LABEL.fullmatch(_plain(name)):
                continue
            split_of = self.cells[name].map({x: split_in(x) for x in values})
            if split_of.notna().all() and (is_titled or len(self._free()) > 1):
                self.used.add(name)
                return split_of
            if is_titled and split_of.notna().any():
                place = split_of.index[split_of.isna()][0]
                raise ValueError(
                    f"{place}: {self.cells.at[place, name]!r} is not train, val or test."
                )
        return (
            pd.Series("train", self.cells.index)
            if self.split_of_file is None
            else self.split_of_file
        )

    def group_column(self) -> str | None:
        wanted = self.reading.group
        if wanted and wanted.lower() == "none":
            return None
        found = (
            self._chosen(wanted)
            if wanted
            else [x for x in self._unclaimed() if GROUP.fullmatch(_plain(x))]
        )
        if len(found) > 1:
            raise ValueError(
                f"Choose the column whose rows stay together with --group: {some_of(found)}."
            )
        if not found or len(self._free()) == 1 or found[0] in self.reading.columns:
            return None
        self.used.add(found[0])
        self.notes.append(f"Rows with the same {found[0]} stay in one split (see --group).")
        return found[0]

    def label_columns(self) -> list[str]:
        free = [x for x in self._free() if x not in self.reading.columns]
        free = [x for x in free if not ID.fullmatch(_plain(x))] or free
        titled = [name for name in self._free() if LABEL.fullmatch(_plain(name))]
        if self.reading.label:
            found = self._chosen(self.reading.label)
        elif not free:
            raise ValueError(f"{self.name} has no column of labels.")
        elif titled or len(free) == 1:
            found = (titled or free)[:1]
        elif not self.file_column:
            found = free[-1:]
        elif (self.cells[free].apply(numbers_in).isin([0, 1]) | (self.cells[free] == "")).all(
            axis=None
        ):
            found = free
        elif not self.has_header:
            found = free[:1]
        else:
            raise ValueError(
                f"Choose the labels of {self.name} with --label: {some_of(free, most=12)}."
            )
        if not self.reading.label and len(free) > len(found):
            self.notes.append(f"The labels are column {found[0]} (see --label).")
        self.used.update(found)
        return found

    def labels(self, columns: list[str]) -> tuple[str, np.ndarray]:
        """The task, and a class name or a row of numbers for each row."""
        cells, task = self.cells[columns], self.reading.task
        column = cells[columns[0]]
        if task == "multilabel" and len(columns) == 1:
            tags = column.str.replace(
                r"\s*[|;,]\s*" if column.str.contains("[|;,]").any() else r"\s+", "|", regex=True
            )
            marked = tags.str.get_dummies("|").drop(columns="", errors="ignore")
            self.tags = list(marked)
            return task, marked.to_numpy(float)
        if len(blank := cells.index[(cells == "").any(axis=1)]):
            raise ValueError(f"These rows have no label: {some_of(blank, separator='; ')}.")
        # Fractions with a typing error or a unit among them are no class names.
        has_fractions = column.str.fullmatch(r"\W*[\d ,.]*\d[.,]\d+\D{0,6}").mean() > 0.5
        is_text = numbers_in(column).isna().any() and not has_fractions
        if len(columns) == 1 and task != "regression" and is_text:
            if not self.reading.label and column.nunique() > max(0.9 * len(column), 10):
                raise ValueError(
                    f"Nearly every row of {self.name} has its own {columns[0]}, so those are no "
                    "classes. Choose the labels with --label."
                )
            return "classification", column.to_numpy(str)
        values = self.numbers(cells)
        flat = values[:, 0] if len(columns) == 1 else values
        task = task or implied_task(flat, ", ".join(columns), keep_classes=bool(self.file_column))
        if task == "classification" and len(columns) == 1:
            # Codes such as -1 and 1, or 10, 20 and 30, are names like any other.
            is_truth = column.str.isalpha().all()
            return task, column.str.lower().to_numpy(str) if is_truth else np.char.mod(
                "%.15g", flat
            )
        return task, flat

    def input_columns(self) -> list[str]:
        if self.reading.columns and self.has_header:
            by_name = {_plain(name): name for name in self.cells}
            if lacking := [x for x in self.reading.columns if _plain(x) not in by_name]:
                raise ValueError(f"{self.name} lacks the model's inputs {some_of(lacking)}.")
            return [by_name[_plain(name)] for name in self.reading.columns]
        ids = [
            x
            for x in self._free()
            if ID.fullmatch(_plain(x)) and self.cells[x].nunique() > len(self.cells) / 2
        ]
        if not (inputs := [name for name in self._free() if name not in ids]):
            raise ValueError(
                f"{self.name} has no inputs: no numbers, and no images in {self.finder.base} that "
                "its ids would name."
            )
        if ids:
            self.notes.append(f"Not used as inputs, since they only name the rows: {some_of(ids)}.")
        return inputs

    def numbers(self, cells: pd.DataFrame) -> np.ndarray:
        values = cells.apply(numbers_in).to_numpy(float)
        if not (valid := np.isfinite(values)).all():
            row, column = np.argwhere(~valid)[0]
            raise ValueError(
                f"{cells.index[row]}: column {cells.columns[column]} holds "
                f"{cells.iat[row, column]!r}, but must hold a plain number, such as 1234.5."
            )
        return values
