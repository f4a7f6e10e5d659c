"""Cells that are runs of `mcn train` or `mcn grow`."""

import functools
import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mcn_keras.data import Dataset, Split
from mcn_keras.data.load import open_source, split_source
from mcn_keras.experiments.grid import Cell, check_settings
from mcn_keras.experiments.records import Figures
from mcn_keras.graph.counting import count_multiply_adds
from mcn_keras.graph.precision import float32_policy
from mcn_keras.inference import score
from mcn_keras.models.files import load_model
from mcn_keras.models.registry import create_model, find_entry
from mcn_keras.training import Settings, run_folder, train, train_deeper
from mcn_keras.training.devices import describe_hardware, detect_device
from mcn_keras.training.fit import fit
from mcn_keras.training.plan import make_plan
from mcn_keras.training.settings import Overrides, stored_config

CLASSES = {"cifar10": 10, "cifar100": 100}
SHAPE, TRAINING_IMAGES, TEST_IMAGES = (32, 32, 3), 50_000, 10_000
SCORED_TRAINING_IMAGES = 5000
# A forward pass's share of a training step's time, and a run's tracing in first steps.
FORWARD_SHARE, TRACES = 0.35, 3
# Larger steps would make timing them slow on a CPU, or run it out of memory.
MAX_TIMED_MULTIPLY_ADDS = 10**11


@dataclass(frozen=True, kw_only=True)
class Training(Cell):
    """`network` and `recipe` hold fields of `Settings`. The model of a `base` is frozen."""

    network: dict[str, Any]
    recipe: dict[str, Any]

    def settings(self) -> dict[str, Any]:
        return self.network | self.recipe | ({"freeze_backbone": True} if self.base else {})

    def run(self, root: Path, data: str, verbose: bool) -> Figures:
        folder, wanted = self.folder(root), self.settings()
        if not run_folder.is_finished(folder):
            options = {"strategy": "single", "saved_model": False, "keep_splits": True}
            base = self.base.folder(root) if self.base else None
            self._train(base, data=data, out=folder, verbose=verbose, **wanted, **options)
        stored = stored_config(folder) or {}
        check_settings(folder, stored, wanted)
        metrics = json.loads((folder / run_folder.METRICS).read_text(encoding="utf-8"))
        figures = {
            key: metrics[key]
            for key in ("test_accuracy", "test_loss", "parameters", "train_seconds")
        }
        # An epoch's running mean would depend on the recipe's length and augmentation.
        seen = _as_published(data, stored.get("limit"), stored.get("validation_share"))
        loss = score(load_model(folder), seen.train.sample(SCORED_TRAINING_IMAGES, 0)).loss
        return Figures(**figures, train_loss=loss, hardware=describe_hardware())

    def _train(self, base: Path | None, **options: Any) -> None:
        train(weights=base, seed=self.seed, **options)

    def estimate_seconds(self) -> float:
        settings = Settings.parse(self.network | self.recipe)
        work = _multiply_adds(Settings.parse(self.network))
        timed = Settings.parse(
            self.recipe | {"model": self._timed_model, "width": settings.width, "epochs": 1}
        )
        tracing, step = _time_steps(timed)
        frozen = (1 - FORWARD_SHARE) * self._frozen_multiply_adds()
        shown = (settings.limit or TRAINING_IMAGES) * (settings.epochs or 1)
        scored = 0 if settings.limit else 2 * TEST_IMAGES
        return TRACES * tracing + step * ((work - frozen) * shown + FORWARD_SHARE * work * scored)

    @property
    def _timed_model(self) -> str:
        """One model of each family is timed, and the others' times follow their arithmetic."""
        family = find_entry(self.network["model"]).family
        return {"depth_study": "mcn9", "locality": self.network["model"]}.get(family, family)

    def _frozen_multiply_adds(self) -> int:
        if isinstance(self.base, Training) and "freeze_backbone" in self.settings():
            return _multiply_adds(Settings.parse(self.base.network))
        return 0


@dataclass(frozen=True, kw_only=True)
class Growth(Training):
    """Adds a block to its base, and trains it all. `network` is one that costs about as much."""

    def settings(self) -> dict[str, Any]:
        return self.recipe

    @property
    def run_seed(self) -> int:
        """After a dropped block, the base's seed would only draw that block again."""
        return self.base.run_seed + 100 if isinstance(self.base, Growth) else self.seed

    def _train(self, base: Path | None, **options: Any) -> None:
        train_deeper(str(base), max_blocks=1, seed=self.run_seed, **options)


def _as_published(data: str, limit: int | None, validation_share: float | None) -> Dataset:
    return split_source(replace(open_source(data), keep_splits=True), None, limit, validation_share)


def check_data(data: str, wanted: str) -> None:
    """Results are filed under the paper's dataset, so no other may stand in for it."""
    found = _as_published(data, None, 0)
    sizes = len(found.train) + len(found.validation), len(found.test), len(found.class_names)
    expected = TRAINING_IMAGES, TEST_IMAGES, CLASSES[wanted]
    if (*sizes, found.image_shape) != (*expected, SHAPE):
        form = "{:,} training and {:,} test images of {} classes, shaped {}"
        raise ValueError(
            f"This experiment needs {wanted}: {form.format(*expected, SHAPE)}. {data} has "
            f"{form.format(*sizes, found.image_shape)}. Only the smoke scale takes other data."
        )


def _build(settings: Settings) -> keras.Model:
    with float32_policy():
        return create_model(settings.model or "", width=settings.width or 1, style=settings.style())


@functools.cache
def _multiply_adds(network: Settings) -> int:
    return count_multiply_adds(_build(network))


@functools.cache
def _time_steps(settings: Settings) -> tuple[float, float]:
    """On noise: the seconds of the first step, and later ones' for each forward multiply-add."""
    model, device = _build(settings), detect_device()
    work, size = count_multiply_adds(model), settings.batch_size or 100
    if device.kind == "cpu":
        size = min(size, max(MAX_TIMED_MULTIPLY_ADDS // work, 2))
    steps = 4 if device.kind == "cpu" else 30
    random, count = np.random.default_rng(0), size * (steps + 1)
    noise = Split.whole(random.integers(0, 256, (count, *SHAPE), "uint8"), np.arange(count) % 10)
    dataset = Dataset("noise", tuple("0123456789"), SHAPE, noise, noise.sample(0, 0), noise, True)
    plan = make_plan(replace(settings, batch_size=size, strategy="single"), dataset, model)
    ends = [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: ends.append(time.perf_counter())
    )
    fit(model, dataset, plan, Overrides([clock]))
    return ends[1] - ends[0], (ends[-1] - ends[1]) / (steps * size * work)
