"""What a run writes while it trains: checkpoints, `history.csv` and TensorBoard's logs."""

import csv
import json
import time
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mcn_keras.data.batches import Epoch
from mcn_keras.files import replacing
from mcn_keras.graph.trace import all_layers
from mcn_keras.training.callbacks import Arrays
from mcn_keras.training.optimizers import SET_RATE

HISTORY, LOGS, CHECKPOINTS = "history.csv", "logs", "checkpoints"
SECONDS_BETWEEN_CHECKPOINTS = 60.0
MAX_TIME_ON_CHECKPOINTS = 0.03

type History = dict[str, list[Any]]
type Variables = dict[str, keras.Variable]


def epochs_in(history: History) -> int:
    return len(history.get("loss", []))


def joined(first: History, second: History) -> History:
    """A figure that some epochs lack is `None` there."""
    blanks = [None] * epochs_in(first), [None] * epochs_in(second)
    return {key: first.get(key, blanks[0]) + second.get(key, blanks[1]) for key in first | second}


@dataclass(frozen=True)
class Checkpoint:
    """All that a stage needs in order to go on. Its weights went through `kept` epochs."""

    epoch: Epoch
    step: int
    confidence: np.ndarray
    answers: np.ndarray
    history: History
    variables: Arrays
    kept: int
    seconds: float = 0.0

    def write(self, path: Path, seconds: float) -> None:
        facts = {key: getattr(self, key) for key in ("step", "history", "kept")}
        facts |= {"epoch": self.epoch.number, "seconds": seconds, "variables": list(self.variables)}
        with replacing(path) as file:
            np.savez(
                file,
                *self.variables.values(),
                facts=json.dumps(facts),
                order=self.epoch.order,
                mirrored=self.epoch.mirrored,
                confidence=self.confidence,
                answers=self.answers,
            )

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path, allow_pickle=False) as stored:
                facts = json.loads(stored["facts"].item())
                variables = {
                    key: stored[f"arr_{i}"] for i, key in enumerate(facts.pop("variables"))
                }
                if "sums" in stored:  # Format 1: the images, their loss and their right answers.
                    variables |= {
                        f"metric/{i}": x for i, x in enumerate(stored["sums"][[1, 0, 2, 0]])
                    }
                    facts["kept"] = facts["epoch"]
                epoch = Epoch(facts.pop("epoch"), stored["order"], stored["mirrored"])
                memory = {key: stored[key] for key in ("confidence", "answers")}
                return cls(epoch, variables=variables, **memory, **facts)
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it to start again.") from None


def layer_variables(
    model: keras.Model, copies: Mapping[keras.Layer, keras.Layer] = {}
) -> Variables:
    """What training changes in the model, or in its `copies`: weights, statistics, random states.

    The keys are places, since Keras numbers the layers of a model that is built again differently.
    """
    found: Variables = {}
    for place, original in enumerate(all_layers(model)):
        layer = copies.get(original, original)
        frozen = set() if layer.trainable else set(map(id, layer.weights))
        found |= {
            f"layer{place}/{i}": v for i, v in enumerate(layer.variables) if id(v) not in frozen
        }
    return found


def optimizer_variables(optimizer: keras.optimizers.Optimizer) -> Variables:
    numbered = [variable for variable in optimizer.variables if variable.name != SET_RATE]
    rate = {f"optimizer/{SET_RATE}": x for x in optimizer.variables if x.name == SET_RATE}
    return {f"optimizer/{i}": variable for i, variable in enumerate(numbered)} | rate


def values_of(variables: Variables) -> Arrays:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Variables, values: Arrays) -> None:
    """Sets the variables that have a value. A frozen backbone's dropout may have none."""
    for name, variable in variables.items():
        if name in values:
            variable.assign(values[name])
        elif variable.trainable and name.startswith("layer"):
            raise ValueError(f"The checkpoint holds nothing for {variable.path}.")


class Journal:
    """A run is a series of `fit` calls, its stages, each with a checkpoint of its own.

    To resume, a run simply starts again: finished stages return at once, from their checkpoints,
    and whatever was decided between them is decided the same way. `history` spans the stages.
    """

    def __init__(self, folder: Path, writes: bool) -> None:
        self.folder, self.writes, self.stage = folder, writes, 0
        self.history: History = {}
        self._started = self._saved = time.perf_counter()
        self._saving_seconds = self._earlier_seconds = 0.0
        self._boards: dict[str, Any] = {}
        self._columns: list[str] = []

    @property
    def seconds(self) -> float:
        """The time spent on the run, over all its starts."""
        return self._earlier_seconds + time.perf_counter() - self._started

    @property
    def _checkpoint(self) -> Path:
        return self.folder / CHECKPOINTS / f"stage{self.stage}.npz"

    def next_stage(self) -> Checkpoint | None:
        self.stage += 1
        if not self._checkpoint.exists():
            return None
        checkpoint = Checkpoint.read(self._checkpoint)
        self._earlier_seconds = checkpoint.seconds
        for row in zip(*checkpoint.history.values(), strict=True):
            self.log(dict(zip(checkpoint.history, row, strict=True)))
        return checkpoint

    def is_due(self, at_epoch_end: bool) -> bool:
        wait = self._saving_seconds / MAX_TIME_ON_CHECKPOINTS
        wait = wait if at_epoch_end else max(wait, SECONDS_BETWEEN_CHECKPOINTS)
        return time.perf_counter() - self._saved >= wait

    def save(self, make: Callable[[], Checkpoint]) -> None:
        start, checkpoint = time.perf_counter(), make()
        if self.writes:
            checkpoint.write(self._checkpoint, self.seconds)
        self._saved = time.perf_counter()
        self._saving_seconds = self._saved - start

    def log(self, logs: dict[str, Any]) -> None:
        self.history = joined(self.history, {key: [value] for key, value in logs.items()})
        if not self.writes:
            return
        # Keras's own TensorBoard callback needs TensorFlow.
        from tensorboard.summary import Writer

        epoch, self._columns = epochs_in(self.history), self._columns or ["epoch", *logs]
        with (self.folder / HISTORY).open("a", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, self._columns, extrasaction="ignore")
            if epoch == 1:
                table.writeheader()
            table.writerow(logs | {"epoch": epoch})
        for key, value in logs.items():
            name = "validation" if key.startswith("val_") else "train"
            if name not in self._boards:
                self._boards[name] = Writer(str(self.folder / LOGS / name))
            if isinstance(value, float):
                self._boards[name].add_scalar(f"epoch_{key.removeprefix('val_')}", value, epoch)
        for board in self._boards.values():
            board.flush()

    def close(self) -> None:
        for board in self._boards.values():
            board.close()
