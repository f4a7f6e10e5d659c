"""The folder that a run writes: claiming it, knowing its run again, and closing it."""

import itertools
import json
import os
import platform
import re
import shutil
import tomllib
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np
import tomli_w

from mcn_keras.training.checkpoints import replacing
from mcn_keras.training.journal import CHECKPOINTS, HISTORY, LOGS, Journal
from mcn_keras.training.progress import Narrator
from mcn_keras.training.settings import RECORD, Settings
from mcn_keras.training.strategies import open_strategy
from mcn_keras.version import __version__

FORMAT = 1
CONFIG, MODEL, METRICS = "config.toml", "model.keras", "metrics.json"
REPORT, SAVED_MODEL, LOCK = "report.html", "saved_model", ".lock"
# A run may go on with other devices, and with its files moved: fingerprints stand for those.
FREE_TO_CHANGE = ("strategy", "jit_compile", "data", "weights")

Config = dict[str, Any]
PathOrNone = str | os.PathLike[str] | None


def describe_run(
    settings: Settings, device_name: str, command: str, fingerprints: dict[str, str]
) -> Config:
    """The contents of `config.toml`."""
    backend, strategy = keras.backend.backend(), open_strategy(settings.strategy)
    record = {
        "format": FORMAT,
        "command": command,
        "device": device_name,
        "strategy": strategy.name,
        "replicas": strategy.replicas,
        "backend": backend,
        "fingerprints": fingerprints,
        "versions": {
            "mcn_keras": __version__,
            "keras": keras.__version__,
            backend: __import__(backend).__version__,
            "numpy": np.__version__,
            "pillow": version("pillow"),
            "python": platform.python_version(),
        },
    }
    return settings.given() | {RECORD: record}


def stored_config(folder: Path) -> Config | None:
    """The folder's `config.toml`, if a run wrote it."""
    try:
        config = tomllib.loads((folder / CONFIG).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    return config if "format" in config.get(RECORD, {}) else None


def is_finished(folder: Path) -> bool:
    has_results = (folder / MODEL).exists() or (folder / METRICS).exists()
    return has_results and not ((folder / CHECKPOINTS).exists() and stored_config(folder))


def check_available(out: PathOrNone) -> None:
    """Allows a new or empty folder, or one whose run is unfinished."""
    if not out or not (folder := Path(out).expanduser()).exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. A run needs a folder.")
    if is_finished(folder):
        raise FileExistsError(f"{folder} already holds a finished run. Choose another folder.")
    stored = stored_config(folder)
    if stored and stored[RECORD].get("command") == "tune":
        raise FileExistsError(f"{folder} holds a search. Choose another folder for the run.")
    if not stored and any(not x.name.startswith(".") for x in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose a new or empty folder for the run.")


def identity(config: Config) -> dict[str, Any]:
    """What must be the same for two starts to be one run."""
    record = config[RECORD]
    settings = {key: value for key, value in config.items() if key not in (RECORD, *FREE_TO_CHANGE)}
    return {"command": record.get("command"), **settings, **record.get("fingerprints", {})}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [
        f"{key} changed"
        if " " in key
        else f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]


def _check_same_run(folder: Path, config: Config) -> None:
    stored = stored_config(folder)
    if not stored or not any((folder / CHECKPOINTS).glob("*.npz")):
        return
    if stored[RECORD]["format"] > FORMAT:
        raise ValueError(f"{folder} was written by a newer mcn-keras. Upgrade to go on with it.")
    if changes := differences(identity(stored), identity(config)):
        raise FileExistsError(
            f"{folder} holds an unfinished run that differs from this one: {'; '.join(changes)}. "
            "Repeat its settings to go on with it, or choose another folder."
        )


def lock(folder: Path) -> Any:
    try:
        return filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another process is training in {folder}.") from None


def _default_folder(name: str, config: Config, held: ExitStack) -> Path:
    """The folder under `runs/` where this run was left unfinished, or else a new one."""
    name, runs = re.sub(r"[^\w.-]+", "_", name), Path("runs")
    for folder in sorted(runs.glob(f"{name}*")):
        stored = stored_config(folder)
        if stored and not is_finished(folder) and identity(stored) == identity(config):
            try:
                held.enter_context(lock(folder))
            except FileExistsError:
                continue
            return folder
    runs.mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = runs / (name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        held.enter_context(lock(folder))
        break
    return folder


@contextmanager
def occupy(out: PathOrNone, default_name: str, config: Config, say: Narrator) -> Iterator[Journal]:
    """Holds a run's folder against other processes. Leaving without an error finishes the run."""
    strategy = open_strategy(config["strategy"])
    if strategy.processes > 1 and not out:
        raise ValueError("With several processes, --out must name a folder that they all can read.")
    with ExitStack() as held:
        folder = Path(out).expanduser() if out else _default_folder(default_name, config, held)
        if out and strategy.is_chief:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(lock(folder))
        check_available(folder)
        _check_same_run(folder, config)
        if strategy.processes > 1:
            _check_agreement(folder, config)
        if strategy.is_chief:
            with replacing(folder / CONFIG) as file:
                tomli_w.dump(config, file)
            (folder / CHECKPOINTS).mkdir(exist_ok=True)
            # The journal writes these again from the checkpoints.
            shutil.rmtree(folder / LOGS, ignore_errors=True)
            (folder / HISTORY).unlink(missing_ok=True)
        yield held.enter_context(closing(Journal(folder, say, strategy.is_chief)))
        if strategy.is_chief:
            (folder / CHECKPOINTS).rename(folder / f".writing-{CHECKPOINTS}")
            for leftover in folder.glob(".writing-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        strategy.gather(0)  # A worker that left now would bring down the chief.


def _check_agreement(folder: Path, config: Config) -> None:
    strategy = open_strategy(config["strategy"])
    sizes = sorted(path.stat().st_size for path in (folder / CHECKPOINTS).glob("*.npz"))
    for facts, complaint in (
        (identity(config), "were not given the same settings and data"),
        (sizes, f"do not see the same checkpoints: {folder} must be shared between them"),
    ):
        if len(set(strategy.gather(zlib.crc32(json.dumps(facts).encode()) // 2))) > 1:
            raise ValueError(f"The processes {complaint}.")


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with replacing(folder / METRICS) as file:
        file.write(json.dumps(metrics, indent=2).encode() + b"\n")
