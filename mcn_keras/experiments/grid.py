"""What an experiment is: cells to run at a scale, and a way to show their results."""

import fnmatch
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mcn_keras.experiments.records import Figures, Summaries
from mcn_keras.report.pages import Section
from mcn_keras.suggest import did_you_mean
from mcn_keras.training.run_folder import differences

SCALES = ("paper", "gpu", "cpu", "smoke")


@dataclass(frozen=True, kw_only=True)
class Cell(ABC):
    """One run. It starts from the model of its `base`, if it has one."""

    row: str
    column: str
    seed: int = 0
    base: "Cell | None" = None

    @property
    def name(self) -> str:
        return f"{self.row}/{self.column}"

    @property
    def key(self) -> tuple[str, str, int]:
        return self.row, self.column, self.seed

    @property
    def fingerprint(self) -> str:
        """Results belong together only if this is the same."""
        return json.dumps(self.settings(), sort_keys=True)

    def with_seed(self, seed: int) -> "Cell":
        return replace(self, seed=seed, base=self.base and self.base.with_seed(seed))

    def starts_from(self, other: "Cell") -> bool:
        return self.base is not None and (
            self.base.key == other.key or self.base.starts_from(other)
        )

    def folder(self, root: Path) -> Path:
        return root / self.row / self.column / f"seed{self.seed}"

    @abstractmethod
    def settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def estimate_seconds(self) -> float: ...

    @abstractmethod
    def run(self, root: Path, data: str, verbose: bool) -> Figures:
        """Starts or goes on in `folder(root)`. If that is finished, only reads it."""


def check_settings(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    if changes := differences({key: stored.get(key) for key in wanted}, wanted):
        raise FileExistsError(f"{folder} holds another run: {changes}. Move it away.")


class Experiment(NamedTuple):
    """`cells` lists a scale's cells in order, each base before what starts from it.

    `dataset` is empty if the cells make their own data. `seeds` has the number of seeds for a
    scale and a row, where that is not 1.
    """

    title: str
    dataset: str
    cells: Callable[[str], Sequence[Cell]]
    sections: Callable[[Summaries], list[Section]]
    seeds: dict[tuple[str, str], int] = {}  # noqa: RUF012

    def chosen(self, scale: str, patterns: Sequence[str], seeds: int | None) -> list[Cell]:
        """The cells that match, with first seeds first, so that a short budget fills the grid."""
        cells = self.cells(scale)
        names = {name for pattern in patterns or ["*"] for name in _matching(pattern, cells)}
        seeded = [
            cell.with_seed(seed)
            for cell in cells
            if cell.name in names
            for seed in range(seeds or self.seeds.get((scale, cell.row), 1))
        ]
        return sorted(seeded, key=lambda cell: cell.seed)


def _matching(pattern: str, cells: Sequence[Cell]) -> list[str]:
    names, pattern = [cell.name for cell in cells], pattern.strip().lower()
    for candidate in (pattern, f"{pattern.rstrip('/')}/*", f"*/{pattern}"):
        if found := fnmatch.filter(names, candidate):
            return found
    rows, columns = (
        ", ".join(dict.fromkeys(x)) for x in zip(*(c.key[:2] for c in cells), strict=True)
    )
    raise ValueError(
        f"No cell matches {pattern!r}.{did_you_mean(pattern, names)} A cell is ROW/COLUMN. "
        f"Rows: {rows}. Columns: {columns}."
    )
