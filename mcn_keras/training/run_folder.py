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
from contextlib import ExitStack, closing, contextmanager, suppress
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
from mcn_keras.training.signals import end_by, handling
from mcn_keras.training.strategies import open_strategy
from mcn_keras.version import __version__

FORMAT = 1
CONFIG, MODEL, METRICS = "config.toml", "model.keras", "metrics.json"
REPORT, SAVED_MODEL, LOCK = "report.html", "saved_model", ".lock"
# A run may go on with other devices, and with its files moved: fingerprints stand for those.
FREE_TO_CHANGE = ("strategy", "jit_compile", "data", "weights")

type Config = dict[str, Any]
type PathOrNone = str | os.PathLike[str] | None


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
    if not stored_config(folder) and any(not x.name.startswith(".") for x in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose a new or empty folder for the run.")


def identity(config: Config) -> dict[str, Any]:
    """What must be the same for two starts to be one run."""
    record = config[RECORD]
    # Only a model of one's own has an input scale, and its file may move too.
    free = (RECORD, *FREE_TO_CHANGE, *(["model"] if "input_scale" in config else []))
    settings = {key: value for key, value in config.items() if key not in free}
    return {"command": record.get("command"), **settings, **record.get("fingerprints", {})}


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    # A fingerprint's key is a phrase, and its value would tell the reader nothing.
    return "; ".join(
        f"{key} changed"
        if " " in key
        else f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        for key in changed
    )


def checkpoint_files(folder: Path) -> list[Path]:
    return sorted((folder / CHECKPOINTS).glob("[!.]*"))


def check_same(folder: Path, config: Config) -> None:
    """Refuses a folder unless it holds nothing to lose, or the work that `config` describes."""
    check_available(folder)
    if not (stored := stored_config(folder)) or not checkpoint_files(folder):
        return
    if stored[RECORD]["format"] > FORMAT:
        raise ValueError(f"{folder} was written by a newer mcn-keras. Upgrade to go on with it.")
    if changes := differences(identity(stored), identity(config)):
        kind = "a search" if stored[RECORD].get("command") == "tune" else "an unfinished run"
        raise FileExistsError(
            f"{folder} holds {kind} that differs from this one: {changes}. Repeat its settings to "
            "go on with it, or choose another folder."
        )


def _lock(folder: Path) -> Any:
    try:
        return filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another process is training in {folder}.") from None


def _default_folder(name: str, config: Config, held: ExitStack, say: Narrator) -> Path:
    """The folder under `runs/` where this work was left unfinished, or else a new one."""
    name, runs, passed_over = re.sub(r"[^\w.-]+", "_", name), Path("runs"), []
    for folder in sorted(runs.glob(f"{name}*")):
        if (stored := stored_config(folder)) and not is_finished(folder):
            if changes := differences(identity(stored), identity(config)):
                passed_over.append(f"Not going on with {folder}: {changes}.")
                continue
            with suppress(FileExistsError):
                held.enter_context(_lock(folder))
                return folder
    say(*passed_over[-3:])
    runs.mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = runs / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            held.enter_context(_lock(folder))
            break
    return folder


@contextmanager
def claim(out: PathOrNone, default_name: str, config: Config, say: Narrator) -> Iterator[Path]:
    """Holds a folder against other processes, writes its config, and explains an early stop."""
    with ExitStack() as held:
        folder = Path(out).expanduser() if out else _default_folder(default_name, config, held, say)
        if out:
            check_available(folder)
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(_lock(folder))
        check_same(folder, config)
        with replacing(folder / CONFIG) as file:
            tomli_w.dump(config, file)
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        try:
            with handling(end_by):
                yield folder
        except (KeyboardInterrupt, SystemExit):
            say(f"Stopped. The work so far is kept in {folder}. Run the same command to go on.")
            raise


@contextmanager
def occupy(out: PathOrNone, default_name: str, config: Config, say: Narrator) -> Iterator[Journal]:
    """A run's journal, which only the chief writes. Leaving without an error finishes the run."""
    strategy = open_strategy(config["strategy"])
    if strategy.processes > 1 and not out:
        raise ValueError("With several processes, --out must name a folder that they all can read.")
    with ExitStack() as held:
        folder, is_claimed = Path(out or "").expanduser(), not strategy.is_chief
        try:
            if strategy.is_chief:
                folder = held.enter_context(claim(out, default_name, config, say))
                is_claimed = True
        finally:
            # The others would wait for ever for a chief that has given up.
            is_claimed = all(strategy.gather(is_claimed))
        if not is_claimed:
            raise ValueError(f"The chief could not use {folder}. Its own error says why.")
        if strategy.processes > 1:
            _check_agreement(folder, config)
        if strategy.is_chief:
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
    sizes = [path.stat().st_size for path in checkpoint_files(folder)]
    for facts, complaint in (
        (identity(config), "were not given the same settings and data"),
        (sizes, f"do not see the same checkpoints: {folder} must be shared between them"),
    ):
        if len(set(strategy.gather(zlib.crc32(json.dumps(facts).encode()) // 2))) > 1:
            raise ValueError(f"The processes {complaint}.")


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    with replacing(folder / METRICS) as file:
        file.write(json.dumps(metrics, indent=2).encode() + b"\n")
