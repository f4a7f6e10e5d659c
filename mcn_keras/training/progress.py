"""What a run shows while it trains."""

import time
from datetime import timedelta
from typing import Any

import keras
from rich import progress
from rich.console import Console


class Narrator:
    """Prints lines as they are: names and paths are never read as markup."""

    def __init__(self, verbose: bool) -> None:
        self.console = Console(quiet=not verbose, markup=False, highlight=False, emoji=False)

    def __call__(self, *lines: str) -> None:
        for line in lines:
            self.console.print(line, soft_wrap=True)


class ProgressBar(keras.callbacks.Callback):
    """One bar for the whole run, and a line an epoch. Both give the time left."""

    async_safe = True

    def __init__(self, say: Narrator) -> None:
        super().__init__()
        self.say = say
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=say.console,
            transient=True,
            refresh_per_second=2,
            disable=not (say.console.is_terminal or say.console.is_jupyter) or say.console.quiet,
        )

    def __enter__(self) -> "ProgressBar":
        self.task = self.bar.add_task("compiling", total=None)
        self.started: float | None = None
        self.bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.title = f"epoch {epoch + 1}/{self.params['epochs']}"

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.started = self.started or time.perf_counter()
        self.bar.update(
            self.task,
            total=self.params["epochs"] * self.params["steps"],
            advance=1,
            description=f"{self.title}  loss {logs['loss']:.3f}",
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        now = time.perf_counter()
        left = (now - (self.started or now)) / (epoch + 1) * (self.params["epochs"] - epoch - 1)
        line = f"{self.title}  loss {logs['loss']:.3f}  accuracy {logs['accuracy']:.1%}"
        if "val_accuracy" in logs:
            line += f"  validation {logs['val_accuracy']:.1%}"
        self.say(f"{line}  {timedelta(seconds=round(left))} left")
