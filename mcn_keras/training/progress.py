"""What a run shows while it trains."""

import time
from collections.abc import Iterable, Iterator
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

    def new_bar(self) -> progress.Progress:
        interactive = self.console.is_terminal or self.console.is_jupyter
        return progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("left"),
            console=self.console if interactive else Console(quiet=True),
            transient=True,
            refresh_per_second=2,
            disable=not interactive or self.console.quiet,
        )

    def track(self, items: Iterable[Any], total: int) -> Iterator[Any]:
        with self.new_bar() as bar:
            yield from bar.track(items, total, description="")


class ProgressBar(keras.callbacks.Callback):
    """One bar for the whole of `fit`, and a line an epoch. Both give the time left."""

    async_safe = True

    def __init__(self, say: Narrator) -> None:
        super().__init__()
        self.say, self.bar = say, say.new_bar()
        self.task = self.bar.add_task("compiling", total=None)
        self.first_step_ended: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.bar.start()

    def on_train_end(self, logs: Any = None) -> None:
        self.bar.stop()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.title = f"epoch {epoch + 1}/{self.params['epochs']}"

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.first_step_ended = self.first_step_ended or time.perf_counter()
        description = f"{self.title}  loss {logs['loss']:.3f}"
        self.bar.update(self.task, total=self.params["steps"], advance=1, description=description)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        now, done = time.perf_counter(), self.bar.tasks[0].completed
        left = (now - (self.first_step_ended or now)) * (self.params["steps"] / done - 1)
        line = f"{self.title}  loss {logs['loss']:.3f}  accuracy {logs['accuracy']:.1%}"
        if "val_accuracy" in logs:
            line += f"  validation {logs['val_accuracy']:.1%}"
        self.say(f"{line}  {timedelta(seconds=round(left))} left")
