"""Everything that a call of `fit` needs in order to go on, as one file without code in it."""

import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np

from mcn_keras.data.batches import Epoch
from mcn_keras.graph.trace import all_layers

type History = dict[str, list[float]]
type Arrays = dict[str, np.ndarray]


@dataclass
class Progress:
    """How far training has come. `sums` are the `Tally` of the epoch's first `step` steps."""

    epoch: Epoch
    confidence: np.ndarray
    answers: np.ndarray
    step: int = 0
    sums: np.ndarray = field(default_factory=lambda: np.zeros(3))
    history: History = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    variables: Arrays
    seconds: float

    def write(self, path: Path) -> None:
        epoch, progress = self.progress.epoch, self.progress
        facts = {
            "epoch": epoch.number,
            "step": progress.step,
            "history": progress.history,
            "seconds": self.seconds,
            "variables": list(self.variables),
        }
        with replacing(path) as file:
            np.savez(
                file,
                *self.variables.values(),
                facts=json.dumps(facts),
                order=epoch.order,
                mirrored=epoch.mirrored,
                confidence=progress.confidence,
                answers=progress.answers,
                sums=progress.sums,
            )

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path, allow_pickle=False) as stored:
                facts = json.loads(stored["facts"].item())
                epoch = Epoch(facts["epoch"], stored["order"], stored["mirrored"])
                memory = stored["confidence"], stored["answers"]
                progress = Progress(epoch, *memory, facts["step"], stored["sums"], facts["history"])
                variables = {name: stored[f"arr_{i}"] for i, name in enumerate(facts["variables"])}
                return cls(progress, variables, facts["seconds"])
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it to start again.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Writes a file that appears whole or not at all, even through a crash or a full disk."""
    draft = path.with_name(f".writing-{path.name}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def changing_variables(model: keras.Model, whole: keras.Model) -> dict[str, keras.Variable]:
    """What training changes: weights, statistics, random states and the optimizer's variables.

    `model` is `whole`, a part of it or a copy. The keys are places in `whole`, since Keras numbers
    the layers of a model that is built again differently.
    """
    found, places = {}, {layer.name: place for place, layer in enumerate(all_layers(whole))}
    for layer in all_layers(model):
        frozen = set() if layer.trainable else set(map(id, layer.weights))
        for number, variable in enumerate(layer.variables):
            if id(variable) not in frozen:
                found[f"layer{places[layer.name]}/{number}"] = variable
    optimizer = getattr(model, "optimizer", None)
    return found | {f"optimizer/{i}": v for i, v in enumerate(getattr(optimizer, "variables", []))}


def values_of(variables: dict[str, Any]) -> Arrays:
    return {name: np.array(variable.numpy()) for name, variable in variables.items()}


def assign(variables: dict[str, Any], values: Arrays) -> None:
    """Sets the variables that have a value. Cached features leave a backbone's dropout without."""
    for name, variable in variables.items():
        if name in values:
            variable.assign(values[name])
        elif variable.trainable and not name.startswith("optimizer"):
            raise ValueError(f"The checkpoint holds nothing for {variable.path}.")
