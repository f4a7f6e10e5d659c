"""`reproduce`: running an experiment's cells, and reporting on those that have run."""

import gc
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import filelock

from mcn_keras.experiments.catalogue import find_experiment
from mcn_keras.experiments.classifiers import check_data
from mcn_keras.experiments.grid import SCALES, Cell
from mcn_keras.experiments.records import (
    RESULTS,
    Figures,
    Record,
    add_records,
    read_records,
    summarize,
)
from mcn_keras.inference import PathLike
from mcn_keras.logger import Logger
from mcn_keras.report.pages import write_experiment
from mcn_keras.signals import signals
from mcn_keras.training import run_folder
from mcn_keras.training.devices import describe_hardware, detect_device
from mcn_keras.training.settings import check_seeds


@dataclass(frozen=True)
class Reproduction:
    """`left` names the chosen cells that are still to run, once for each seed."""

    folder: Path
    records: list[Record]
    left: list[str]


@signals.heeded()
def reproduce(
    experiment: str,
    scale: str | None = None,
    out: PathLike | None = None,
    *,
    data: PathLike | None = None,
    cells: str | Sequence[str] | None = None,
    seeds: int | None = None,
    minutes: float | None = None,
    merge: PathLike | Sequence[PathLike] | None = None,
    train: bool = True,
    verbose: bool = True,
) -> Reproduction:
    """Runs the cells that `out` lacks, and writes its `results.csv` and `report.html`.

    Args:
        experiment: `figure2`, `table1`, `table2`, `locality` or `compositional`.
        scale: `paper`, `gpu`, `cpu` or `smoke`. Default: `cpu`, or `gpu` on an accelerator.
        out: The folder. Default: `runs/EXPERIMENT-SCALE`. Several processes may share it.
        data: A local copy of the experiment's CIFAR, as for `train`. Default: that of TFDS.
        cells: Only these: rows, columns, or shell-style patterns of `ROW/COLUMN`.
        seeds: How many times to run each cell. Default: the scale's own number.
        minutes: Starts only the cells that are expected to end within this time.
        merge: Folders or `results.csv` files from other machines, whose rows are added first.
        train: `False` only merges, estimates and reports.
        verbose: Whether to show progress.

    Returns:
        A `Reproduction`, with its `folder`, its `records`, and the cells that are `left`.

    Example:

    ```python
    mcn.reproduce("table1", "smoke", cells="resnet18/alone")
    ```
    """
    deadline, say = time.monotonic() + 60 * (minutes or math.inf), Logger(verbose)
    name, scale = experiment.lower(), scale or ("cpu" if detect_device().kind == "cpu" else "gpu")
    grid = find_experiment(name)
    _check_options(scale, seeds, minutes)
    if data and not grid.dataset:
        raise ValueError(f"{name} makes its own data, so data cannot be given.")
    patterns = [x for text in _listed(cells) for x in text.split(",") if x.strip()]
    chosen = grid.chosen(scale, patterns, seeds)
    book = _Book(Path(out or f"runs/{name}-{scale}").expanduser(), name, scale)
    merged = [x for path in _listed(merge) for x in book.checked(Path(path).expanduser())]
    source = os.fspath(data or ("digits" if scale == "smoke" else grid.dataset))

    pending = book.pending(chosen, merged)
    if train and pending and grid.dataset and scale != "smoke":
        check_data(source, grid.dataset)
    book.folder.mkdir(parents=True, exist_ok=True)
    added = add_records(book.path, merged)
    if merged:
        say(f"Merged {added} results; {len(merged) - added} were here already.")
    try:
        if pending:
            say(f"{grid.title}, at {scale} scale: {len(pending)} runs to go. Timing a few steps.")
            runner = _Runner(book, source, pending, deadline, say)
            if train:
                runner.run()
    finally:
        records, report = book.records(), book.folder / run_folder.REPORT
        write_experiment(report, grid.title, scale, grid.sections(summarize(records)), records)
    left = [cell.name for cell in book.pending(chosen)]
    say(f"Results: {book.path}", f"Report:  {report}")
    return Reproduction(book.folder, records, left)


def _listed(value: PathLike | Sequence[PathLike] | None) -> list[str]:
    items = [value] if isinstance(value, str | os.PathLike) else value or []
    return [os.fspath(item) for item in items]


def _check_options(scale: str, seeds: int | None, minutes: float | None) -> None:
    if scale not in SCALES:
        raise ValueError(f"scale must be one of {', '.join(SCALES)}, not {scale!r}.")
    if seeds is not None:
        check_seeds(seeds)
    if minutes is not None and not minutes > 0:
        raise ValueError(f"minutes must be above 0, not {minutes}.")


class _Book:
    """The folder of one experiment at one scale."""

    def __init__(self, folder: Path, experiment: str, scale: str) -> None:
        self.folder, self.experiment, self.scale = folder, experiment, scale
        self.path = folder / RESULTS
        cells = find_experiment(experiment).cells(scale)
        self.fingerprints = {cell.name: cell.fingerprint for cell in cells}
        if folder.exists() and not folder.is_dir():
            raise FileExistsError(f"{folder} is a file. An experiment needs a folder.")
        if not self.path.exists() and any(folder.glob("[!.]*")):
            raise FileExistsError(f"{folder} is not empty, and has no {RESULTS}. Choose another.")

    def records(self) -> list[Record]:
        return self.checked(self.path) if self.path.exists() else []

    def checked(self, path: Path) -> list[Record]:
        records = read_records(path)
        for record in records:
            name = f"{record.row}/{record.column}"
            if (record.experiment, record.scale) != (self.experiment, self.scale):
                raise ValueError(
                    f"{path} holds {record.experiment} at {record.scale} scale, not "
                    f"{self.experiment} at {self.scale} scale."
                )
            if record.settings != self.fingerprints.get(name):
                raise ValueError(
                    f"{path} ran {name} with {record.settings}, but this version of mcn-keras "
                    f"runs it with {self.fingerprints.get(name, 'nothing')}."
                )
        return records

    def add(self, cell: Cell, figures: Figures) -> None:
        add_records(
            self.path, [Record(self.experiment, self.scale, *cell.key, figures, cell.fingerprint)]
        )

    def has_model(self, cell: Cell) -> bool:
        return run_folder.is_finished(cell.folder(self.folder))

    def pending(self, cells: Sequence[Cell], merged: Sequence[Record] = ()) -> list[Cell]:
        """The cells without a result, each after the bases whose model is not here."""
        done = {record.key for record in (*self.records(), *merged)}
        found: dict[tuple[str, str, int], Cell] = {}

        def add(cell: Cell) -> None:
            if cell.base and not self.has_model(cell.base):
                add(cell.base)
            found.setdefault(cell.key, cell)

        for cell in cells:
            if cell.key not in done:
                add(cell)
        return list(found.values())


class _Runner:
    def __init__(
        self, book: _Book, data: str, cells: list[Cell], deadline: float, say: Logger
    ) -> None:
        self.book, self.data, self.chosen = book, data, cells
        self.deadline, self.say = deadline, say
        self.estimates = {cell.key: cell.estimate_seconds() for cell in cells}
        # Estimates are corrected by how the runs so far compared with theirs.
        self.expected = self.taken = 60.0
        for cell in cells:
            say(f"  {_title(cell):40}{_clock(self._seconds(cell)):>10}")
        say(f"About {_clock(sum(self.estimates.values()))} in all.")

    def _seconds(self, cell: Cell) -> float:
        return self.estimates[cell.key] * self.taken / self.expected

    def run(self) -> None:
        while ready := self._ready():
            # Another process holds each of them, so there is nothing to do but wait.
            if not any(map(self._try, ready)):
                time.sleep(1)
        if left := [self._seconds(cell) for cell in self._left()]:
            self.say(
                f"{len(left)} runs did not fit in the time. The shortest needs about "
                f"{_clock(min(left))}. Run the same command to go on."
            )

    def _left(self) -> list[Cell]:
        return [cell for cell in self.book.pending(self.chosen) if cell.key in self.estimates]

    def _ready(self) -> list[Cell]:
        return [
            cell
            for cell in self._left()
            if (cell.base is None or self.book.has_model(cell.base))
            and time.monotonic() + self._seconds(cell) <= self.deadline
        ]

    def _try(self, cell: Cell) -> bool:
        folder = cell.folder(self.book.folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(folder.with_name(f".{folder.name}.lock")).acquire(
                blocking=False
            )
        except filelock.Timeout:
            return False
        with held:
            if any(other.key == cell.key for other in self._ready()):
                self._run(cell)
        return True

    def _run(self, cell: Cell) -> None:
        book, start = self.book, time.monotonic()
        is_fresh = not cell.folder(book.folder).exists()
        self.say(
            "", f"{_title(cell)} (about {_clock(sum(map(self._seconds, self._left())))} to go)"
        )
        try:
            book.add(cell, cell.run(book.folder, self.data, not self.say.console.quiet))
        except FloatingPointError:
            self.say("It diverged. So it is recorded, with whatever would start from it.")
            for lost in (cell, *(other for other in self.chosen if other.starts_from(cell))):
                book.add(lost, Figures.diverged(describe_hardware()))
            return
        finally:
            gc.collect()
        if is_fresh:
            self.expected += self.estimates[cell.key]
            self.taken += time.monotonic() - start


def _title(cell: Cell) -> str:
    return f"{cell.name}, seed {cell.seed}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
