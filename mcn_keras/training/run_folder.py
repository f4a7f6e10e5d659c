"""The folder that a run writes: locking it, knowing its run again, and closing it."""

import itertools
import json
import platform
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import filelock
import keras
import numpy as np
import tomli_w

from mcn_keras.data.load import save_splits
from mcn_keras.files import replacing
from mcn_keras.inference import PathLike
from mcn_keras.logger import Logger
from mcn_keras.runs import CONFIG, MODEL, RECORD, checksum, inputs_checksum
from mcn_keras.signals import signals
from mcn_keras.training.checkpoints import CHECKPOINTS, HISTORY, LOGS, Journal
from mcn_keras.training.devices import detect_device, open_strategy
from mcn_keras.training.settings import Settings, Values, stored_config
from mcn_keras.training.setup import Job, Setup
from mcn_keras.version import __version__

FORMAT = 2
METRICS, SPLITS = "metrics.json", "splits.npz"
REPORT, SAVED_MODEL, LOCK = "report.html", "saved_model", ".lock"
RUNS = Path("runs")
# A run may go on with other devices, and with its files moved: fingerprints stand for those.
OF_THE_DEVICE = ("strategy", "jit_compile", "steps_per_execution")
FREE_TO_CHANGE = (RECORD, *OF_THE_DEVICE, "data", "weights")


class Work(NamedTuple):
    """A setup, the contents of its `config.toml`, and the folder for it if one is chosen yet."""

    setup: Setup
    config: Values
    out: Path | None


def find_work(
    job: Job, prepare: Callable[[Job], Setup], out: PathLike | None, say: Logger, **facts: str
) -> Work:
    """Prepares a job. `facts` are whatever else defines it.

    If it was left unfinished, in `out` or else under `runs/`, it takes from there the settings
    that were found and the rows of its splits.
    """
    folder, passed_over = Path(out).expanduser() if out else None, []

    def prepared(job: Job, given: Settings, folder: Path | None) -> Work:
        setup = prepare(job)
        return Work(setup, _describe(setup, given, facts), folder)

    check_available(folder)
    for old in [folder] if folder else sorted(RUNS.glob("*")):
        stored = stored_config(old)
        if not stored or is_finished(old) or not checkpoint_files(old):
            continue
        if folder or (f"-{_safe(job.source.name)}" in old.name or job.command == "grow"):
            try:
                work = prepared(
                    _resumed(job, old, stored, is_named=bool(folder)), job.settings, old
                )
                _check_same(old, stored, work)
                if folder or _is_free(old):
                    break
            except (FileExistsError, ValueError) as error:
                if folder:
                    raise
                passed_over += [f"Not going on: {error}".partition(" Repeat its")[0]]
    else:
        say(*passed_over[-3:])
        work = prepared(job, job.settings, folder)
    say(*work.setup.start.dataset.notes, *work.setup.start.notes)
    return work


def _resumed(job: Job, folder: Path, stored: Values, is_named: bool) -> Job:
    given, record = job.settings.given(), stored[RECORD]
    if record["format"] > FORMAT:
        raise ValueError(f"{folder} was written by a newer mcn-keras. Upgrade to go on with it.")
    # Only a model of the user's own may move.
    asked = {
        k: x
        for k, x in given.items()
        if k not in FREE_TO_CHANGE and (k != "model" or not job.model)
    }
    before = {key: stored.get(key) for key in asked} | {"command": record.get("command")}
    _refuse_changes(folder, stored, differences(before, asked | {"command": job.command}))
    # Format 1 does not say what was given, so only a folder that is named is taken at its word.
    was_given = record.get("given", ["data", "limit"] if is_named else stored)
    found = {k: x for k, x in stored.items() if k not in (RECORD, *OF_THE_DEVICE, *was_given)}
    return replace(job, settings=Settings.parse(found | given), splits=folder / SPLITS)


def _describe(setup: Setup, given: Settings, facts: dict[str, str]) -> Values:
    backend, strategy = keras.backend.backend(), open_strategy(setup.settings.strategy)
    dataset, weights = setup.start.dataset, setup.start.weights
    fingerprints = {
        "the class names": checksum(
            [np.frombuffer(json.dumps(dataset.class_names).encode(), "uint8")]
        )
    }
    for name, split in (("training", dataset.train), ("validation", dataset.validation)):
        fingerprints[f"the {name} images"] = inputs_checksum(split)
        fingerprints[f"the {name} labels"] = checksum([split.labels])
    fingerprints["the starting model"] = "random" if weights is None else checksum(weights)
    record = {
        "format": FORMAT,
        "command": setup.job.command,
        "given": list(given.given()),
        "device": detect_device().name,
        "strategy": strategy.name,
        "replicas": strategy.replicas,
        "backend": backend,
        "fingerprints": fingerprints | setup.job.overrides.fingerprints() | facts,
        "versions": {
            "mcn_keras": __version__,
            "keras": keras.__version__,
            backend: __import__(backend).__version__,
            "numpy": np.__version__,
            "pillow": version("pillow"),
            "python": platform.python_version(),
        },
    }
    return setup.settings.given() | {RECORD: record}


def is_finished(folder: Path) -> bool:
    has_results = (folder / MODEL).exists() or (folder / METRICS).exists()
    return has_results and not ((folder / CHECKPOINTS).exists() and stored_config(folder))


def check_available(folder: Path | None) -> None:
    """Allows a new or empty folder, or one whose run is unfinished."""
    if not folder or not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. A run needs a folder.")
    if is_finished(folder):
        raise FileExistsError(f"{folder} already holds a finished run. Choose another folder.")
    if not stored_config(folder) and any(not x.name.startswith(".") for x in folder.iterdir()):
        raise FileExistsError(f"{folder} is not empty. Choose a new or empty folder for the run.")


def _identity(config: Values) -> Values:
    """What must be the same for two starts to be one run."""
    record, is_own = config[RECORD], "width" not in config  # A model of one's own may move too.
    settings = {
        k: x for k, x in config.items() if k not in FREE_TO_CHANGE and (k != "model" or not is_own)
    }
    return {"command": record.get("command"), **settings, **record.get("fingerprints", {})}


def differences(old: Values, new: Values) -> str:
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


def _check_same(folder: Path, stored: Values, work: Work) -> None:
    old, new = _identity(stored), _identity(config := work.config)
    dataset = work.setup.start.dataset
    for name, split in (("training", dataset.train), ("validation", dataset.validation)):
        # Format 1's growth held its labels in 64 bits where it had matched them by name.
        if old.get(key := f"the {name} labels") == checksum([split.labels.astype("int64")]):
            old[key] = new[key]
    # A setting that was found only now is one that the folder's version did not have.
    known = {*old, *config[RECORD]["given"], *config[RECORD]["fingerprints"]}
    _refuse_changes(folder, stored, differences(old, {k: x for k, x in new.items() if k in known}))


def _refuse_changes(folder: Path, stored: Values, changes: str) -> None:
    if changes:
        kind = "a search" if stored[RECORD].get("command") == "tune" else "an unfinished run"
        raise FileExistsError(
            f"{folder} holds {kind} that differs from this one: {changes}. Repeat its settings to "
            "go on with it, or choose another folder."
        )


def _lock(folder: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(f"Another process is training in {folder}.") from None


def _is_free(folder: Path) -> bool:
    with suppress(FileExistsError), _lock(folder):
        return True
    return False


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)


def _new_folder(name: str) -> Path:
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = RUNS / _safe(name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@contextmanager
def lock(work: Work, default_name: str, say: Logger) -> Iterator[Path]:
    """Holds a folder against other processes, writes its config, and explains an early stop."""
    folder = work.out or _new_folder(default_name)
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(folder):
        check_available(folder)  # Another process may have used it since `find_work`.
        if (stored := stored_config(folder)) and checkpoint_files(folder):
            _check_same(folder, stored, work)
        with replacing(folder / CONFIG) as file:
            tomli_w.dump(work.config, file)
        with replacing(folder / SPLITS) as file:
            save_splits(work.setup.start.dataset, file)
        (folder / CHECKPOINTS).mkdir(exist_ok=True)
        try:
            yield folder
        except (KeyboardInterrupt, SystemExit):
            say(f"Stopped. The work so far is kept in {folder}. Run the same command to go on.")
            raise


@contextmanager
def open_journal(work: Work, default_name: str, say: Logger) -> Iterator[Journal]:
    """A run's journal, which only the chief writes. Leaving without an error finishes the run."""
    strategy = open_strategy(work.config["strategy"])
    if strategy.processes > 1 and not work.out:
        raise ValueError("With several processes, --out must name a folder that they all can read.")
    with ExitStack() as held:
        folder, is_locked = work.out or Path(), not strategy.is_chief
        try:
            if strategy.is_chief:
                folder, is_locked = held.enter_context(lock(work, default_name, say)), True
        finally:
            # The others would wait for ever for a chief that has given up.
            is_locked = all(strategy.gather(is_locked))
        if not is_locked:
            raise ValueError(f"The chief could not use {folder}. Its own error says why.")
        if strategy.processes > 1:
            _check_agreement(folder, work.config)
        if strategy.is_chief:
            # The journal writes these again from the checkpoints.
            shutil.rmtree(folder / LOGS, ignore_errors=True)
            (folder / HISTORY).unlink(missing_ok=True)
        yield held.enter_context(closing(Journal(folder, strategy.is_chief)))
        signals.stop_if_told()
        if strategy.is_chief:
            (folder / CHECKPOINTS).rename(folder / f".writing-{CHECKPOINTS}")
            for leftover in folder.glob(".writing-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        strategy.gather(0)  # A worker that left now would bring down the chief.


def _check_agreement(folder: Path, config: Values) -> None:
    strategy = open_strategy(config["strategy"])
    sizes = [path.stat().st_size for path in checkpoint_files(folder)]
    for facts, complaint in (
        (_identity(config), "were not given the same settings and data"),
        (sizes, f"do not see the same checkpoints: {folder} must be shared between them"),
    ):
        if (
            len(set(strategy.gather(zlib.crc32(json.dumps(facts, sort_keys=True).encode()) // 2)))
            > 1
        ):
            raise ValueError(f"The processes {complaint}.")


def write_metrics(folder: Path, metrics: Values) -> None:
    with replacing(folder / METRICS) as file:
        file.write(json.dumps(metrics, indent=2).encode() + b"\n")
