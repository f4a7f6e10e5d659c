"""An experiment's `results.csv`: a row for each cell and seed, and their means."""

import csv
import io
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import filelock

from mcn_keras.files import replacing

RESULTS = "results.csv"


@dataclass(frozen=True)
class Figures:
    """What a cell measured. A regression has no accuracy, and a diverged run NaN for each score."""

    test_accuracy: float | None
    test_loss: float
    train_loss: float
    parameters: int
    train_seconds: float
    hardware: str

    @classmethod
    def diverged(cls, hardware: str) -> "Figures":
        return cls(math.nan, math.nan, math.nan, 0, 0.0, hardware)


@dataclass(frozen=True)
class Record:
    experiment: str
    scale: str
    row: str
    column: str
    seed: int
    figures: Figures
    settings: str

    @property
    def key(self) -> tuple[str, str, int]:
        return self.row, self.column, self.seed


COLUMNS = (
    *("experiment", "scale", "row", "column", "seed"),
    *(field.name for field in fields(Figures)),
    "settings",
)


@dataclass(frozen=True)
class Mean:
    """A mean over seeds, and their standard deviation if there are several."""

    value: float
    spread: float | None = None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Mean":
        known = [value for value in values if value is not None] or [math.nan]
        if not all(map(math.isfinite, known)):  # The surviving seeds alone would flatter the cell.
            return cls(math.nan)
        return cls(statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None)

    def point(self, x: float, factor: float = 1) -> tuple[float, float, float]:
        return x, factor * self.value, factor * (self.spread or 0)

    def text(self, form: str, factor: float = 1) -> str:
        if math.isnan(self.value):
            return "diverged"
        spread = "" if self.spread is None else f" ± {factor * self.spread:{form}}"
        return f"{factor * self.value:{form}}{spread}"


@dataclass(frozen=True)
class Summary:
    seeds: int
    test_accuracy: Mean
    test_loss: Mean
    train_loss: Mean
    parameters: int
    train_seconds: float
    hardware: str


type Summaries = dict[tuple[str, str], Summary]


def summarize(records: Iterable[Record]) -> Summaries:
    grouped = defaultdict(list)
    for record in records:
        grouped[record.row, record.column].append(record.figures)
    return {
        cell: Summary(
            len(runs),
            Mean.of(run.test_accuracy for run in runs),
            Mean.of(run.test_loss for run in runs),
            Mean.of(run.train_loss for run in runs),
            max(run.parameters for run in runs),
            statistics.fmean(run.train_seconds for run in runs),
            "; ".join(dict.fromkeys(run.hardware for run in runs)),
        )
        for cell, runs in grouped.items()
    }


def read_records(path: Path) -> list[Record]:
    """The rows of a `results.csv`, or of the one in a folder."""
    path = path / RESULTS if path.is_dir() else path
    try:
        table = csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig")), restval="")
        header, rows = table.fieldnames or [], list(table)
    except (UnicodeDecodeError, csv.Error):
        raise ValueError(f"{path} is not a CSV file in UTF-8.") from None
    if missing := [name for name in COLUMNS if name not in header]:
        raise ValueError(
            f"{path} is not the comma-separated {RESULTS} of `mcn reproduce`: it has no column "
            f"{missing[0]!r}."
        )
    records = []
    for number, row in enumerate(rows, start=1):
        try:
            if any(row[name].strip() for name in COLUMNS):
                records.append(_parsed({name: row[name].strip() for name in COLUMNS}))
        except ValueError as error:
            raise ValueError(f"{path}, row {number}: {error}") from None
    return records


def _parsed(row: dict[str, str]) -> Record:
    figures = Figures(
        float(row["test_accuracy"]) if row["test_accuracy"] else None,
        float(row["test_loss"]),
        float(row["train_loss"]),
        int(row["parameters"]),
        float(row["train_seconds"]),
        row["hardware"],
    )
    if abs((figures.test_accuracy or 0) - 0.5) > 0.5:
        raise ValueError(f"test_accuracy must be from 0 to 1, not {figures.test_accuracy}.")
    place = row["experiment"], row["scale"], row["row"], row["column"]
    return Record(*place, int(row["seed"]), figures, row["settings"])


def add_records(path: Path, new: Iterable[Record]) -> int:
    """Adds the cells and seeds that the file lacks, and counts them. Processes may share it."""
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        records = {record.key: record for record in read_records(path)} if path.exists() else {}
        before = len(records)
        for record in new:
            records.setdefault(record.key, record)
        text = io.StringIO()
        table = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
        table.writeheader()
        table.writerows(vars(record) | asdict(record.figures) for record in records.values())
        with replacing(path) as file:
            file.write(text.getvalue().encode())
    return len(records) - before
