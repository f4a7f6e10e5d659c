"""What each column of a table is for: its files, labels, split, group or inputs."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from mcn_keras.data.dataset import Reading
from mcn_keras.data.image_files import has_image_suffix, split_in
from mcn_keras.data.labels import implied_task
from mcn_keras.data.listed_files import FileFinder
from mcn_keras.data.table_files import OneColumn, as_cells, numbers_in, read_table, with_header
from mcn_keras.suggest import did_you_mean, some_of

LABEL = re.compile(r"(labels?|class(es)?|target|category|y)(_?(name|id))?")
GROUP = re.compile(r"(group|patient|subject|site)(_?id)?")
ID = re.compile(r"(.*_)?id|index|unnamed:_\d+")
FILE = re.compile(r"(?!unnamed).*(id|image|img|file|name|path|photo|picture).*|1")
SAMPLE = 30


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


@dataclass
class Table:
    """Text cells, whose index says where each row is from. `used` columns have a role already.

    `split` is the one that a table such as `test.csv` is named for, and its images lie in.
    """

    name: str
    cells: pd.DataFrame
    has_header: bool
    finder: FileFinder
    reading: Reading
    file_column: str = ""
    split: str | None = None
    split_of_file: pd.Series | None = None
    used: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)

    @classmethod
    def open(
        cls, given: Path | pd.DataFrame, reading: Reading, with_partners: bool = True
    ) -> "Table":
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
    def _read(cls, path: Path, finder: FileFinder, reading: Reading) -> "Table":
        raw = read_table(path).rename(index=lambda line: f"{path.name}, line {line}")
        cells, has_header = with_header(raw)
        # A header of words alone may be the first id and its label.
        if has_header and raw.shape[1] == 2 and finder.candidates(raw.iat[0, 0]) and raw.iat[0, 0]:
            cells, has_header = with_header(raw, is_first_a_file=True)
        name = path.resolve().parent.name if split_in(path.stem) == "train" else path.stem
        return cls(name, cells, has_header, finder, reading)

    def _add_partners(self, path: Path) -> None:
        """`train.csv` brings in the `val.csv` and `test.csv` beside it."""
        if (own := split_in(path.stem)) != "train":
            self.split = own
            return
        parts = {"train": self.cells}
        start, *end = re.split("train(?:ing)?", path.name, maxsplit=1, flags=re.IGNORECASE)
        for other in sorted(path.parent.iterdir()) if end else ():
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
            names = column.str.lower() if column.str.isalpha().all() else np.char.mod("%.15g", flat)
            return task, np.asarray(names, str)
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
