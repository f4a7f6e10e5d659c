"""Lines and progress bars for the user."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


class Logger:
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

    def track[T](self, items: Iterable[T], total: int) -> Iterator[T]:
        with self.new_bar() as bar:
            yield from bar.track(items, total, description="")


QUIET = Logger(False)


@contextmanager
def no_retracing_warnings() -> Iterator[None]:
    """TensorFlow counts the traces of all Keras models together, and so warns of a series."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in record.getMessage()

    logging.getLogger("tensorflow").addFilter(is_wanted)
    try:
        yield
    finally:
        logging.getLogger("tensorflow").removeFilter(is_wanted)
