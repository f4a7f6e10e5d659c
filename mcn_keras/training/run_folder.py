"""The folder that a run writes."""

import csv
import itertools
import json
import os
import platform
import re
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np
import tomli_w

from mcn_keras.training.settings import RECORD, Settings
from mcn_keras.version import __version__

FORMAT = 1
CONFIG, MODEL, METRICS, HISTORY = "config.toml", "model.keras", "metrics.json", "history.csv"
REPORT, SAVED_MODEL, LOGS, LOCK = "report.html", "saved_model", "logs", ".lock"


def _new_folder(*words: str) -> Path:
    """Makes `runs/NAME`, or `runs/NAME-2` and so on if that exists."""
    name = re.sub(r"[^\w.-]+", "_", "-".join(words))
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs") / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def check_available(out: str | os.PathLike[str] | None) -> None:
    """Allows a new or empty folder, or one whose run stopped before it had a model."""
    if not out or not (folder := Path(out).expanduser()).exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. A run needs a folder.")
    if (folder / MODEL).exists() or (folder / METRICS).exists():
        raise FileExistsError(f"{folder} already holds a finished run. Choose another folder.")
    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    if names and not (names <= {CONFIG, HISTORY, LOGS} and is_run_config(folder / CONFIG)):
        raise FileExistsError(f"{folder} is not empty. Choose a new or empty folder for the run.")


def is_run_config(config: Path) -> bool:
    try:
        return "format" in tomllib.loads(config.read_text(encoding="utf-8")).get(RECORD, {})
    except (OSError, ValueError):
        return False


@contextmanager
def occupy(out: str | os.PathLike[str] | None, *default_name: str) -> Iterator[Path]:
    """Holds a run's folder against other processes, and clears the logs of an unfinished run."""
    folder = Path(out).expanduser() if out else _new_folder(*default_name)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another process is training in {folder}.") from None
    with lock:
        check_available(folder)
        shutil.rmtree(folder / LOGS, ignore_errors=True)
        yield folder


def write_config(
    folder: Path, settings: Settings, device_name: str, command: str = "train"
) -> None:
    backend = keras.backend.backend()
    record = {
        "format": FORMAT,
        "command": command,
        "device": device_name,
        "backend": backend,
        "versions": {
            "mcn_keras": __version__,
            "keras": keras.__version__,
            backend: __import__(backend).__version__,
            "numpy": np.__version__,
            "pillow": version("pillow"),
            "python": platform.python_version(),
        },
    }
    text = tomli_w.dumps(settings.given() | {RECORD: record})
    (folder / CONFIG).write_text(text, encoding="utf-8")


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    (folder / METRICS).write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")


class EpochLog(keras.callbacks.Callback):
    """Writes `history.csv` and TensorBoard's logs. Keras's own callback needs TensorFlow."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.writers: dict[str, Any] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        from tensorboard.summary import Writer

        self.writers = {
            name: Writer(str(self.folder / LOGS / name)) for name in ("train", "validation")
        }

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with (self.folder / HISTORY).open("a" if epoch else "w", newline="") as file:
            table = csv.DictWriter(file, ["epoch", *logs])
            if not epoch:
                table.writeheader()
            table.writerow({"epoch": epoch + 1, **logs})
        for key, value in logs.items():
            writer = self.writers["validation" if key.startswith("val_") else "train"]
            writer.add_scalar(f"epoch_{key.removeprefix('val_')}", value, epoch + 1)
        for writer in self.writers.values():
            writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        for writer in self.writers.values():
            writer.close()
