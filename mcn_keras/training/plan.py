"""What each recipe chooses where the user does not, and its optimizer."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import keras
import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.batches import Sampler
from mcn_keras.graph.frozen import has_frozen_backbone, is_trained, learning_layers
from mcn_keras.graph.names import in_head
from mcn_keras.inference import can_calibrate
from mcn_keras.layers import MCNBlock
from mcn_keras.models.registry import REGISTRY
from mcn_keras.training.devices import Device, detect_device, open_strategy
from mcn_keras.training.optimizers import Adam, Muon, NesterovSGD
from mcn_keras.training.settings import AUGMENTATION, Settings, Values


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
# How much longer a run must be to make up for it.
WITHOUT_DISTILLATION = 1.15
# Each step passes over them all, and positions must be exact in float32.
MAX_ANSWERS = 2**25
MIN_STEPS, MAX_EPOCHS = 400, 40
ADAM_STEPS, ADAM_EPOCHS, ADAM_RATE, ADAM_DECAY = 2500, (10, 40), 0.01, 1.0
PAPER_EPOCHS, PAPER_L2 = 300, 3.5e-3


@dataclass(frozen=True)
class Plan:
    """The settings that `fit` needs, with nothing left open."""

    recipe: str
    optimizer: str
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    precision: str
    jit_compile: bool
    label_smoothing: float = 0.0
    weight_decay: float = 0.0
    shift: int = 0
    cutout: int = 0
    jitter: float = 0.0
    flip: bool = False
    hard_share: float = 1.0
    first_share: float = 1.0
    distillation: float = 0.0
    strategy: str = "single"
    sync_batch_norm: bool = False
    steps_per_execution: int = 1
    keep_best: bool = False

    @property
    def changes_pixels(self) -> bool:
        return bool(self.shift or self.cutout or self.jitter)

    def sampler(self, rows: int) -> Sampler:
        shares = self.hard_share, self.first_share
        return Sampler(rows, self.batch_size, self.seed, self.shift, self.flip, *shares)

    def describe(self) -> list[str]:
        strategy = open_strategy(self.strategy)
        place = "a TPU" if strategy.name == "tpu" else detect_device().name
        lines = [
            f"{self.epochs} epochs of the {self.recipe} recipe on {place} "
            f"({keras.backend.backend()}, {self.precision}).",
            *strategy.describe(),
        ]
        if self.flip:
            lines.append("Training images are mirrored half of the time (see --no-flip).")
        if self.hard_share < 1 and self.epochs > 1:
            lines.append(
                f"After the first, each shows the hardest {self.hard_share:.0%} of the data."
            )
        return lines

    def settings(self) -> Values:
        return {key: value for key, value in vars(self).items() if hasattr(Settings, key)}


def make_plan(
    settings: Settings,
    dataset: Dataset,
    model: keras.Model,
    device: Device | None = None,
    family: str | None = None,
) -> Plan:
    """`family` is that of a model in the registry, and by default follows from the model's name."""
    device, strategy = device or detect_device(), open_strategy(settings.strategy)
    _refuse_unused(settings, dataset, model)
    if family is None:
        family = REGISTRY[model.name].family if model.name in REGISTRY else ""
    choose = _paper_choices if settings.recipe == "paper" else _fast_choices
    # bfloat16 would round a table's values, and on a CPU some stock layers learn badly in it.
    is_mixed = dataset.has_images and (device.kind != "cpu" or not _trains_stock_layers(model))
    precision = "mixed_bfloat16" if strategy.name == "tpu" else device.precision
    values = {
        "flip": dataset.mirror and dataset.task != "regression",
        "precision": precision if is_mixed else "float32",
        "jit_compile": device.jit_compile,
        # A step on vectors costs less than the call that starts it.
        "steps_per_execution": 1 if dataset.has_images else 16,
        **choose(settings, dataset, model, family),
    }
    values |= {key: x for key, x in settings.given().items() if key in Plan.__dataclass_fields__}
    # TensorFlow's strategies cannot run inside XLA; on a TPU they compile each step themselves.
    values["jit_compile"] &= strategy.name == "single" or keras.backend.backend() == "jax"
    if strategy.name != "single" or keras.backend.backend() == "torch":
        values["steps_per_execution"] = 1
    size = min(values["batch_size"], len(dataset.train))
    if size < strategy.replicas or (size % strategy.replicas and size == settings.batch_size):
        raise ValueError(
            f"A batch of {size} cannot be split evenly over {strategy.replicas} devices."
        )
    values["batch_size"] = size - size % strategy.replicas
    for key in ("shift", "cutout"):
        if values.get(key, 0) >= min(dataset.input_shape[:2]):
            raise ValueError(
                f"{key}={values[key]} is too much for images of {dataset.input_shape}."
            )
    if values.get("distillation") and _answers(dataset) > MAX_ANSWERS:
        raise ValueError(
            f"distillation keeps a probability for each image and class, at most {MAX_ANSWERS:,}. "
            f"This data has {_answers(dataset):,}."
        )
    return Plan(**values)


def _refuse_unused(settings: Settings, dataset: Dataset, model: keras.Model) -> None:
    if not dataset.has_images:
        settings.refuse([*AUGMENTATION, "image_size", "input_scale"], f"for {dataset.noun}")
    if dataset.task != "classification":
        settings.refuse(["hard_share", "distillation"], f"for the task {dataset.task}")
    if settings.keep_best and not len(dataset.validation):
        raise ValueError("keep_best needs validation data to judge each epoch by.")
    if dataset.task == "regression":
        settings.refuse(["label_smoothing"], "for a regression")
    if model.outputs[0].shape[-1] == 1:
        settings.refuse(["distillation"], "for a model with one output")


def _trains_stock_layers(model: keras.Model) -> bool:
    """Whether a model that is not from the registry has convolutions or the like to train."""
    own = (x for x in learning_layers(model) if x.trainable and not in_head(x))
    return model.name not in REGISTRY and any(type(x).__module__.startswith("keras.") for x in own)


def _answers(dataset: Dataset) -> int:
    return len(dataset.train) * len(dataset.class_names)


def _paper_choices(settings: Settings, dataset: Dataset, model: keras.Model, family: str) -> Values:
    shared = {"batch_size": 100, "shift": min(dataset.input_shape[:2]) // 8 * _may_move(dataset)}
    if family == "depth_study":
        # The paper names no optimizer here. Its rate suits Adam, which the authors' script lists.
        return shared | {"optimizer": "adam", "epochs": 250, "learning_rate": 1e-4}
    if family == "locality":
        return shared | {"optimizer": "sgd_by_tenths", "epochs": 60, "learning_rate": 0.1}
    sgd = {"optimizer": "sgd", "learning_rate": 0.01, "weight_decay": PAPER_L2}
    return shared | sgd | {"epochs": PAPER_EPOCHS}


def _may_move(dataset: Dataset) -> bool:
    """A regression's target may be a position."""
    return dataset.has_images and dataset.task != "regression"


def _fast_choices(settings: Settings, dataset: Dataset, model: keras.Model, family: str) -> Values:
    frozen = (
        has_frozen_backbone(model) if settings.freeze_backbone is None else settings.freeze_backbone
    )
    pretrained = frozen or is_trained(model)
    # Muon keeps each kernel's size, which does no harm only where a normalisation follows.
    kinds = MCNBlock, keras.layers.BatchNormalization
    is_normalized = any(isinstance(layer, kinds) for layer in learning_layers(model))
    if not dataset.has_images or family == "tabular" or not (is_normalized or family):
        return _adam_choices(settings, dataset, pretrained and not frozen)
    count, (height, width, _) = len(dataset.train), dataset.input_shape
    classifies = dataset.task == "classification"
    # Small datasets need small batches to get enough steps, and large images to fit in memory.
    most = 64 if family == "resnext29" else min(256, PIXELS_A_STEP // (height * width))
    if frozen:
        # On cached features, the optimizer costs as much as a batch of 256.
        most = 512 if count >= 40_000 else 256
    batch_size = min(settings.batch_size or _power_of_two(min(most, count // 20)), count)
    steps_per_epoch = count // batch_size
    paces = LARGE_DATA_PACES if count >= LARGE_DATA and classifies and not pretrained else PACES
    pace = paces.get(model.name, PACE_FROM_WEIGHTS if pretrained else PACE_OTHERWISE)
    share = settings.hard_share or pace.hard_share
    usual = max(pace.passes, min(math.ceil(MIN_STEPS / steps_per_epoch), MAX_EPOCHS))
    epochs = settings.epochs or 1 + round((usual - 1) / share)
    passes = 1 + (epochs - 1) * share
    # Muon's steps add up like a random walk, so their size falls with the root of their number.
    rate = min(0.2, pace.rate_scale / math.sqrt(passes * steps_per_epoch))
    if pretrained and not frozen:
        rate /= 10  # Larger steps would wipe out what the weights have learnt.
    # The more often an image is seen, the more it must vary. Without shifts, a frozen backbone
    # needs to see each image only once.
    side, may_move = min(height, width), _may_move(dataset) and not frozen
    shift = side // pace.side_per_shift if passes <= 16 else side // 16 * 2
    may_distil = _answers(dataset) <= MAX_ANSWERS // 16 and model.outputs[0].shape[-1] > 1
    return {
        "optimizer": "muon",
        "epochs": epochs,
        "hard_share": share,
        "distillation": pace.distillation * may_distil,
        "batch_size": batch_size,
        "learning_rate": float(f"{rate:.3g}"),
        # Smoothing teaches a timidity that only calibration undoes.
        "label_smoothing": 0.2 * (classifies and can_calibrate(model)),
        "shift": shift * may_move,
        "jitter": pace.jitter * (may_move and dataset.mirror),
        "cutout": side // 16 * 6 * (may_move and dataset.mirror and passes > MAX_EPOCHS),
    }


def _adam_choices(settings: Settings, dataset: Dataset, is_delicate: bool) -> Values:
    count, has_images = len(dataset.train), dataset.has_images
    most = min(256, PIXELS_A_STEP // math.prod(dataset.input_shape[:-1]))
    batch_size = min(settings.batch_size or _power_of_two(min(most, count // 40)), count)
    epochs = np.clip(math.ceil(ADAM_STEPS / (count // batch_size)), *ADAM_EPOCHS)
    return {
        "optimizer": "adam_to_zero",
        "epochs": int(epochs),
        "batch_size": batch_size,
        "learning_rate": (0.002 if has_images else ADAM_RATE) / (10 if is_delicate else 1),
        "weight_decay": 0.0 if has_images or is_delicate else ADAM_DECAY,
        # A small, noisy table is learnt by heart within a few epochs.
        "keep_best": not (has_images or settings.epochs) and len(dataset.validation) > 0,
        "shift": min(dataset.input_shape[:2]) // 16 * _may_move(dataset),
    }


def for_plain_fit(plan: Plan, is_length_given: bool) -> Plan:
    """`fit` needs epochs of one length, and plain targets leave no room for distillation."""
    share = (1 + (plan.epochs - 1) * plan.hard_share) / plan.epochs
    epochs = plan.epochs
    if plan.distillation and not is_length_given:
        epochs = round(epochs * WITHOUT_DISTILLATION)
    return replace(plan, epochs=epochs, hard_share=share, first_share=share, distillation=0.0)


def fine_tuning_plan(first: Plan, epochs: int, dataset: Dataset) -> Plan:
    pixels, has_images = math.prod(dataset.input_shape[:-1]), dataset.has_images
    size = min(first.batch_size, _power_of_two(PIXELS_A_STEP // pixels))
    replicas = open_strategy(first.strategy).replicas
    return replace(
        first,
        optimizer="muon" if has_images else "adam_to_zero",
        epochs=epochs,
        hard_share=1.0,
        distillation=0.0,
        batch_size=max(size - size % replicas, replicas),
        learning_rate=FINE_TUNING_RATE if has_images else ADAM_RATE / 10,
        shift=min(dataset.input_shape[:2]) // 16 * _may_move(dataset),
        seed=first.seed + 1,
    )


def _power_of_two(most: int) -> int:
    return 2 ** int(math.log2(max(most, 16)))


def create_optimizer(plan: Plan, steps: int) -> keras.optimizers.Optimizer:
    schedules, rate = keras.optimizers.schedules, plan.learning_rate
    decay, to_zero = plan.weight_decay or None, schedules.PolynomialDecay(rate, steps, 0.0)
    if plan.optimizer == "muon":
        return Muon(
            to_zero,
            # Adam's steps do not shrink as gradients get noisier, so small batches need less.
            adam_ratio=0.2 * min(plan.batch_size / 256, 1),
            matmul_dtype="bfloat16" if "bfloat16" in plan.precision else "float32",
            weight_decay=decay,
            settable=True,
        )
    if plan.optimizer == "adam_to_zero":
        return Adam(to_zero, weight_decay=decay, settable=True)
    if plan.optimizer == "adam":
        return keras.optimizers.Adam(rate, epsilon=1e-8, weight_decay=decay)
    # The authors' ten drops, at the same shares of a shorter or longer run.
    drops, factor = np.linspace(20, 280, 10).astype(int) * steps / PAPER_EPOCHS, 0.7
    if plan.optimizer == "sgd_by_tenths":
        # Poggio et al. drop the rate after 40 and 50 of their 60 epochs.
        drops, factor = np.array([4, 5]) * steps / 6, 0.1
    rates = [rate * factor**drop for drop in range(len(drops) + 1)]
    schedule = schedules.PiecewiseConstantDecay([math.ceil(step) - 1 for step in drops], rates)
    return NesterovSGD(schedule, l2=plan.weight_decay, settable=True)
