"""What a run writes while it trains: checkpoints, `history.csv` and TensorBoard's logs."""

import csv
import signal
import time
from pathlib import Path
from typing import Any

from mcn_keras.training.checkpoints import Arrays, Checkpoint, History, Progress
from mcn_keras.training.progress import Narrator
from mcn_keras.training.signals import end_by

HISTORY, LOGS, CHECKPOINTS = "history.csv", "logs", "checkpoints"
SECONDS_BETWEEN_CHECKPOINTS = 60.0
MAX_TIME_ON_CHECKPOINTS = 0.03


class Journal:
    """A run is a series of `fit` calls, its stages, each with a checkpoint of its own.

    To resume, a run simply starts again: finished stages return at once, from their checkpoints,
    and whatever was decided between them is decided the same way.
    """

    def __init__(self, folder: Path, say: Narrator, writes: bool) -> None:
        self.folder, self.say, self.writes = folder, say, writes
        self.stage, self.signal = 0, 0
        self._started = self._saved = time.perf_counter()
        self._saving_seconds = self._earlier_seconds = 0.0
        self._boards: dict[str, Any] = {}

    @property
    def seconds(self) -> float:
        """The time spent on the run, over all its starts."""
        return self._earlier_seconds + time.perf_counter() - self._started

    @property
    def _checkpoint(self) -> Path:
        return self.folder / CHECKPOINTS / f"stage{self.stage}.npz"

    def next_stage(self, first_epoch: int) -> Checkpoint | None:
        self.stage += 1
        if not self._checkpoint.exists():
            return None
        checkpoint = Checkpoint.read(self._checkpoint)
        self._earlier_seconds = checkpoint.seconds
        for number, logs in enumerate(_by_epoch(checkpoint.progress.history), first_epoch):
            self.log(number, logs)
        return checkpoint

    def is_due(self, at_epoch_end: bool = False) -> bool:
        wait = self._saving_seconds / MAX_TIME_ON_CHECKPOINTS
        wait = wait if at_epoch_end else max(wait, SECONDS_BETWEEN_CHECKPOINTS)
        return bool(self.signal) or time.perf_counter() - self._saved >= wait

    def save(self, progress: Progress, variables: Arrays) -> None:
        start = time.perf_counter()
        if self.writes:
            Checkpoint(progress, variables, self.seconds).write(self._checkpoint)
        self._saved = time.perf_counter()
        self._saving_seconds = self._saved - start

    def log(self, epoch: int, logs: dict[str, float]) -> None:
        if not self.writes:
            return
        # Keras's own TensorBoard callback needs TensorFlow.
        from tensorboard.summary import Writer

        with (self.folder / HISTORY).open("a" if epoch else "w", newline="") as file:
            table = csv.DictWriter(file, ["epoch", *logs])
            if not epoch:
                table.writeheader()
            table.writerow({"epoch": epoch + 1, **logs})
        for key, value in logs.items():
            name = "validation" if key.startswith("val_") else "train"
            if name not in self._boards:
                self._boards[name] = Writer(str(self.folder / LOGS / name))
            self._boards[name].add_scalar(f"epoch_{key.removeprefix('val_')}", value, epoch + 1)
        for board in self._boards.values():
            board.flush()

    def close(self) -> None:
        for board in self._boards.values():
            board.close()

    def defer(self, number: int) -> None:
        """Notes a signal, for the steps to stop at. A second Ctrl-C acts at once."""
        if self.signal and number == signal.SIGINT:
            end_by(number)
        self.signal = number


def _by_epoch(history: History) -> list[dict[str, float]]:
    return [dict(zip(history, row, strict=True)) for row in zip(*history.values(), strict=True)]
