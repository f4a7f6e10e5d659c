"""The two recipes: what each chooses when the user does not, and its optimizer."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.batches import Sampler
from mcn_keras.training.device import Device
from mcn_keras.training.optimizers import LossScaleOptimizer, Muon, NesterovSGD
from mcn_keras.training.settings import Settings
from mcn_keras.training.strategies import open_strategy


class Pace(NamedTuple):
    """`passes` is over all the images: an epoch of the hardest ones counts for its share."""

    passes: float
    hard_share: float = 1.0
    rate_scale: float = 3.0
    jitter: float = 0.0
    side_per_shift: int = 16
    distillation: float = 0.0


PACES = {"mcn_small": Pace(5), "mcn_fast": Pace(12)}
PACE_OTHERWISE, PACE_FROM_WEIGHTS = Pace(20), Pace(10)
# For training from scratch on many images, chosen on a validation split of CIFAR-10.
LARGE_DATA = 20_000
LARGE_DATA_PACES = {
    "mcn_small": Pace(3.8, hard_share=0.4, rate_scale=3.8, side_per_shift=32, distillation=0.5),
    "mcn_fast": Pace(12.5, hard_share=0.5, rate_scale=5.8, jitter=0.2, distillation=0.7),
}
PIXELS_A_STEP = 2**21
FINE_TUNING_RATE = 0.004
# Each step passes over them all, and positions must be exact in float32.
MAX_ANSWERS = 2**25
MIN_STEPS, MAX_EPOCHS = 400, 40
PAPER_EPOCHS, PAPER_L2 = 300, 3.5e-3


@dataclass(frozen=True)
class Plan:
    """The settings that `fit` needs, with nothing left open."""

    recipe: str
    optimizer: str
    epochs: int
    batch_size: int
    learning_rate: float
    label_smoothing: float
    shift: int
    cutout: int
    flip: bool
    seed: int
    precision: str
    jit_compile: bool
    weight_decay: float = 0.0
    jitter: float = 0.0
    hard_share: float = 1.0
    distillation: float = 0.0
    strategy: str = "single"
    sync_batch_norm: bool = False

    @property
    def changes_pixels(self) -> bool:
        return bool(self.shift or self.cutout or self.jitter)

    def sampler(self, images: int) -> Sampler:
        return Sampler(images, self.batch_size, self.seed, self.shift, self.flip, self.hard_share)

    def describe(self, device: Device) -> list[str]:
        strategy = open_strategy(self.strategy)
        place = "a TPU" if strategy.name == "tpu" else device.name
        lines = [
            f"{self.epochs} epochs of the {self.recipe} recipe on {place} "
            f"({keras.backend.backend()}, {self.precision}).",
            *strategy.describe(),
        ]
        if self.hard_share < 1 and self.epochs > 1:
            lines.append(
                f"After the first, each shows the hardest {self.hard_share:.0%} of the images."
            )
        return lines

    def resolve(self, settings: Settings) -> Settings:
        chosen = {key: value for key, value in vars(self).items() if key != "optimizer"}
        return replace(settings, **chosen)


def make_plan(settings: Settings, dataset: Dataset, device: Device, family: str = "") -> Plan:
    given, strategy = settings.given(), open_strategy(settings.strategy)
    # TensorFlow's strategies cannot run inside XLA; on a TPU they compile each step themselves.
    may_compile = strategy.name == "single" or keras.backend.backend() == "jax"
    choose = _paper_choices if settings.recipe == "paper" else _fast_choices
    values = {
        "flip": dataset.mirror,
        "cutout": 0,
        "precision": "mixed_bfloat16" if strategy.name == "tpu" else device.precision,
        "jit_compile": device.jit_compile,
        **choose(settings, dataset, family),
    }
    values |= {key: given[key] for key in Plan.__dataclass_fields__ if key in given}
    values["jit_compile"] &= may_compile
    size = min(values["batch_size"], len(dataset.train))
    if size < strategy.replicas or (size % strategy.replicas and size == settings.batch_size):
        raise ValueError(
            f"A batch of {size} cannot be split evenly over {strategy.replicas} devices."
        )
    values["batch_size"] = size - size % strategy.replicas
    for key in ("shift", "cutout"):
        if values[key] >= min(dataset.image_shape[:2]):
            raise ValueError(
                f"{key}={values[key]} is too much for images of {dataset.image_shape}."
            )
    if values.get("distillation") and _answers(dataset) > MAX_ANSWERS:
        raise ValueError(
            f"distillation keeps a probability for each image and class, at most {MAX_ANSWERS:,}. "
            f"This data has {_answers(dataset):,}."
        )
    return Plan(**values)


def _answers(dataset: Dataset) -> int:
    return len(dataset.train) * len(dataset.class_names)


def _paper_choices(settings: Settings, dataset: Dataset, family: str) -> dict[str, Any]:
    shared = {"batch_size": 100, "label_smoothing": 0.0, "shift": min(dataset.image_shape[:2]) // 8}
    if family == "depth_study":
        # The paper names no optimizer here. Its rate suits Adam, which the authors' script lists.
        return shared | {"optimizer": "adam", "epochs": 250, "learning_rate": 1e-4}
    if family == "locality":
        return shared | {"optimizer": "sgd_by_tenths", "epochs": 60, "learning_rate": 0.1}
    return shared | {
        "optimizer": "sgd",
        "epochs": PAPER_EPOCHS,
        "learning_rate": 0.01,
        "weight_decay": PAPER_L2,
    }


def _fast_choices(settings: Settings, dataset: Dataset, family: str) -> dict[str, Any]:
    count, (height, width, _) = len(dataset.train), dataset.image_shape
    frozen = bool(settings.freeze_backbone)
    pretrained = bool(settings.weights) or settings.input_scale is not None
    # Small datasets need small batches to get enough steps, and large images to fit in memory.
    most = 64 if family == "resnext29" else min(256, PIXELS_A_STEP // (height * width))
    if frozen:
        # On cached features, the optimizer costs as much as a batch of 256.
        most = 512 if count >= 40_000 else 256
    batch_size = min(settings.batch_size or _power_of_two(min(most, count // 20)), count)
    steps_per_epoch = count // batch_size
    paces = LARGE_DATA_PACES if count >= LARGE_DATA and not (pretrained or frozen) else PACES
    pace = paces.get(settings.model or "", PACE_FROM_WEIGHTS if pretrained else PACE_OTHERWISE)
    share = settings.hard_share or pace.hard_share
    usual = max(pace.passes, min(math.ceil(MIN_STEPS / steps_per_epoch), MAX_EPOCHS))
    epochs = settings.epochs or 1 + round((usual - 1) / share)
    passes = 1 + (epochs - 1) * share
    # Muon's steps add up like a random walk, so their size falls with the root of their number.
    rate = min(0.2, pace.rate_scale / math.sqrt(passes * steps_per_epoch))
    if pretrained and not frozen:
        rate /= 10  # Larger steps would wipe out what the weights have learnt.
    # The more often an image is seen, the more it must vary.
    side, may_vary = min(height, width), dataset.mirror and not frozen
    shift = side // pace.side_per_shift if passes <= 16 else side // 16 * 2
    return {
        "optimizer": "muon",
        "epochs": epochs,
        "hard_share": share,
        "distillation": pace.distillation if _answers(dataset) <= MAX_ANSWERS // 16 else 0.0,
        "batch_size": batch_size,
        "learning_rate": float(f"{rate:.3g}"),
        "label_smoothing": 0.2,
        # Without shifts, a frozen backbone needs to see each image only once.
        "shift": 0 if frozen else shift,
        "jitter": pace.jitter if may_vary else 0.0,
        "cutout": side // 16 * 6 if may_vary and passes > MAX_EPOCHS else 0,
    }


def fine_tuning_plan(first: Plan, epochs: int, dataset: Dataset) -> Plan:
    height, width, _ = dataset.image_shape
    size = min(first.batch_size, _power_of_two(PIXELS_A_STEP // (height * width)))
    replicas = open_strategy(first.strategy).replicas
    return replace(
        first,
        optimizer="muon",
        epochs=epochs,
        hard_share=1.0,
        distillation=0.0,
        batch_size=max(size - size % replicas, replicas),
        learning_rate=FINE_TUNING_RATE,
        shift=min(height, width) // 16,
        seed=first.seed + 1,
    )


def _power_of_two(most: int) -> int:
    return 2 ** int(math.log2(max(most, 16)))


def make_optimizer(plan: Plan, steps: int) -> keras.optimizers.Optimizer:
    optimizer = _unscaled_optimizer(plan, steps)
    is_float16 = plan.precision == "mixed_float16"
    return LossScaleOptimizer(optimizer) if is_float16 else optimizer


def _unscaled_optimizer(plan: Plan, steps: int) -> keras.optimizers.Optimizer:
    schedules = keras.optimizers.schedules
    if plan.optimizer == "adam":
        return keras.optimizers.Adam(
            plan.learning_rate, epsilon=1e-8, weight_decay=plan.weight_decay or None
        )
    if plan.optimizer == "sgd":
        # The authors' ten drops, at the same shares of a shorter or longer run.
        drops = np.linspace(20, 280, 10).astype(int) * steps / PAPER_EPOCHS
        rates = [plan.learning_rate * 0.7**drop for drop in range(11)]
        boundaries = [math.ceil(step) - 1 for step in drops]
        return NesterovSGD(
            schedules.PiecewiseConstantDecay(boundaries, rates), l2=plan.weight_decay
        )
    if plan.optimizer == "sgd_by_tenths":
        # Poggio et al. drop the rate after 40 and 50 of their 60 epochs.
        boundaries = [math.ceil(steps * sixths / 6) - 1 for sixths in (4, 5)]
        rates = [plan.learning_rate / 10**drop for drop in range(3)]
        return NesterovSGD(
            schedules.PiecewiseConstantDecay(boundaries, rates), l2=plan.weight_decay
        )
    schedule = schedules.PolynomialDecay(plan.learning_rate, steps, 0.0)
    return Muon(
        schedule,
        # Adam's steps do not shrink as gradients get noisier, so small batches need smaller ones.
        adam_ratio=0.2 * min(plan.batch_size / 256, 1),
        matmul_dtype="bfloat16" if "bfloat16" in plan.precision else "float32",
        weight_decay=plan.weight_decay or None,
    )
