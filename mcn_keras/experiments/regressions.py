"""Cells that fit a network to a target function, by a random search over Adam's settings."""

import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from mcn_keras.data.dataset import Dataset, Split
from mcn_keras.experiments.grid import Cell, check_settings
from mcn_keras.experiments.records import Figures
from mcn_keras.files import replacing
from mcn_keras.graph.counting import count_parameters
from mcn_keras.graph.precision import float32_policy
from mcn_keras.models import TreeNetwork, match_parameters
from mcn_keras.models.files import save_model
from mcn_keras.theory import Target
from mcn_keras.training import run_folder
from mcn_keras.training.devices import describe_hardware
from mcn_keras.training.fit import fit
from mcn_keras.training.plan import make_plan
from mcn_keras.training.settings import Overrides, Settings

type Data = tuple[np.ndarray, np.ndarray]
MAX_VALIDATION_SAMPLES = 10_000


class Search(NamedTuple):
    """A trial is `rounds` rounds of `shown` samples; a smaller dataset is repeated to fill them."""

    trials: int
    rounds: int
    shown: int
    batch_sizes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Regression(Cell):
    """Losses are mean squared errors, as shares of the variance of the training targets."""

    target: Target
    build: Callable[[int], keras.Model]
    parameters: int
    samples: int
    search: Search

    def settings(self) -> dict[str, Any]:
        return {"parameters": self.parameters, "samples": self.samples, **self.search._asdict()}

    def run(self, root: Path, data: str, verbose: bool) -> Figures:
        folder = self.folder(root)
        if run_folder.is_finished(folder):
            stored = json.loads((folder / run_folder.METRICS).read_text(encoding="utf-8"))
            check_settings(folder, stored.pop("settings"), json.loads(self.fingerprint))
            return Figures(**stored)
        start, (train, validation, test) = time.perf_counter(), self.splits()
        model = self._best_model(folder, train, validation)
        figures = Figures(
            None,
            _error(model, test),
            _error(model, train),
            count_parameters(model.weights),
            round(time.perf_counter() - start, 2),
            describe_hardware(),
        )
        run_folder.write_metrics(folder, asdict(figures) | {"settings": self.settings()})
        return figures

    def splits(self) -> list[Data]:
        counts = self.samples, min(self.samples, MAX_VALIDATION_SAMPLES), self.samples
        splits = [self.target.sample(n, 3 * self.seed + i) for i, n in enumerate(counts)]
        mean, spread = splits[0][1].mean(), splits[0][1].std()
        return [(x, (y - mean) / spread) for x, y in splits]

    def _best_model(self, folder: Path, train: Data, validation: Data) -> keras.Model:
        import keras_tuner

        from mcn_keras.tuning import oracles

        space = keras_tuner.HyperParameters()
        space.Float("learning_rate", 0.003, 0.1, sampling="log")
        space.Float("final_share", 0.003, 0.3, sampling="log")
        space.Int("rounds_between_decays", 1, max(self.search.rounds // 3, 1))
        space.Choice("batch_size", list(self.search.batch_sizes))

        def new_model(seed: int) -> keras.Model:
            keras.utils.set_random_seed(seed)
            with float32_policy():
                return match_parameters(self.build, self.parameters)

        def score(name: str, values: dict[str, Any]) -> dict[str, float]:
            model, loss = new_model(seed := 1000 * self.seed + int(name)), math.inf
            with suppress(FloatingPointError):
                _train(model, train, self.search, seed, **values)
                loss = _error(model, validation)
            with replacing(folder / f"trial{name}.npz") as file:
                np.savez(file, *model.get_weights())
            return {"val_loss": loss if math.isfinite(loss) else 1e30, "trial": int(name)}

        objective = keras_tuner.Objective("val_loss", "min")
        make = functools.partial(
            oracles.make_oracle, "random", space, objective, self.search.trials, 0, self.seed
        )
        folder.mkdir(parents=True, exist_ok=True)
        trials = oracles.run_search(make, folder / "keras_tuner", score)
        best = min((figures for _, figures in trials), key=lambda figures: figures["val_loss"])
        files = {int(path.stem.removeprefix("trial")): path for path in folder.glob("trial*.npz")}
        model = new_model(self.seed)
        with np.load(files[int(best["trial"])], allow_pickle=False) as stored:
            model.set_weights(list(stored.values()))
        save_model(model, folder / "best.keras")
        return model

    def estimate_seconds(self) -> float:
        search, (compiling, step) = self.search, _time_steps()
        steps = search.rounds * search.shown * np.mean([1 / size for size in search.batch_sizes])
        return search.trials * (compiling + float(steps) * step)


def _train(
    model: keras.Model,
    data: Data,
    search: Search,
    seed: int,
    learning_rate: float,
    final_share: float,
    rounds_between_decays: int,
    batch_size: int,
    clock: Sequence[keras.callbacks.Callback] = (),
) -> None:
    (x, y), decays = data, max((search.rounds - 1) // rounds_between_decays, 1)
    rows = np.arange(search.shown) % len(x)
    shown = Split(x.astype("float32"), y[rows].astype("float32"), rows)
    nothing = shown.subset(rows[:0])
    dataset = Dataset(
        "target", ("y",), x.shape[1:], shown, nothing, nothing, False, task="regression"
    )
    schedule = keras.callbacks.LearningRateScheduler(
        lambda number: learning_rate * final_share ** (number // rounds_between_decays / decays)
    )
    settings = Settings(
        epochs=search.rounds,
        batch_size=batch_size,
        seed=seed,
        jit_compile=keras.backend.backend() != "torch",
        strategy="single",
    )
    given = Overrides([schedule, *clock], loss="mse", optimizer="adam")
    fit(model, dataset, make_plan(settings, dataset, model), given)


def _error(model: keras.Model, data: Data) -> float:
    errors = keras.ops.convert_to_numpy(model(data[0])) - data[1]
    return float(np.square(errors, dtype=float).mean())


@functools.cache
def _time_steps() -> tuple[float, float]:
    """The seconds to compile, and those of a step."""
    steps, size = 1000, 100
    data = np.zeros((size, 8), "float32"), np.zeros((size, 1), "float32")
    times = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: times.append(time.perf_counter())
    )
    _train(
        TreeNetwork(8, 16), data, Search(1, 2, steps * size, (size,)), 0, 0.01, 1, 1, size, [clock]
    )
    first, second = np.diff(times).tolist()
    return max(first - second, 0), second / steps
