"""What a user can give a run: settings, their TOML form, and Keras objects."""

import math
import os
import tomllib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import keras
import numpy as np
import pydantic
from pydantic import BeforeValidator, Field

from mcn_keras.data.dataset import Dataset
from mcn_keras.data.load import label_text
from mcn_keras.models.style import BlockStyle
from mcn_keras.runs import CONFIG, RECORD, config_of
from mcn_keras.suggest import did_you_mean

MAX_SEEDS = 100
STYLE = tuple(field.name for field in fields(BlockStyle))
AUGMENTATION = ("shift", "cutout", "jitter", "flip")
# The values that ask for nothing, and so are never refused.
NEUTRAL = {"hard_share": 1, "width": 1, "strategy": "auto", "data": "digits"} | dict.fromkeys(
    (*AUGMENTATION, "distillation", "label_smoothing", "weight_decay", "fine_tune_epochs"), 0
)

type Values = dict[str, Any]
type Loss = keras.losses.Loss | str | Callable[..., Any]
type Metric = keras.metrics.Metric | str | Callable[..., Any]
type Optimizer = keras.optimizers.Optimizer | str
type ClassWeight = Mapping[int, float] | Mapping[str, float]


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_a_flag)]
Float = Annotated[float, BeforeValidator(_not_a_flag), Field(allow_inf_nan=False)]
AnyCase = BeforeValidator(lambda value: str(value).strip().lower())
Dashed = BeforeValidator(lambda value: str(value).strip().lower().replace("_", "-"))


@pydantic.dataclasses.dataclass(frozen=True, config=pydantic.ConfigDict(extra="forbid"))
class Settings:
    """Everything that decides a run. `None` leaves a value to the recipe, the data or the device.

    Attributes:
        model: A name from `list_models`, or a `.keras` file.
        data: `digits`, a TFDS name, an image folder, a table, an archive or an `.npz` file.
        label: A table's columns of labels; for nested class folders, `top` or `leaf`.
        group: A table's column whose rows stay in one split, or `none`.
        keep_splits: Whether given splits stay whole even where they repeat one another. Default:
            for TFDS and arrays, and not for your own files.
        task: `classification`, `multilabel` or `regression`. Default: found from the labels.
        series: Whether an array with three axes holds series, and not grayscale images.
        head: Whether your own model gets an MCN head. Default: unless it has one, or is ours.
        recipe: `fast`, or `paper` for the authors' optimizer and schedule.
        limit: The most training images to use.
        image_size: The side to resize images to. Default: their own, up to 224 for photos.
        weights: A `.keras` file or run folder to start from, or `imagenet`.
        freeze_backbone: Whether to train only the head. Default: under a new head on your
            trained model, and for photos with no `model`.
        fine_tune_epochs: Further epochs with the frozen backbone unfrozen.
        input_scale: The pixels that your own model takes. Default: found from the model.
        width: A factor on the model's channels.
        blocks, max_share, taps, kernel_size, gamma_scale: See `BlockStyle`.
        weight_decay: Decoupled, except that the paper's SGD takes it as its L2 term.
        shift: The most pixels by which a training image is moved.
        cutout: The side of a square that is greyed over in each training image.
        jitter: The most by which a training image's contrast and brightness change.
        flip: Whether training images are mirrored. Default: only colour images.
        hard_share: The share of the images that each epoch after the first shows: those that the
            model was least sure of.
        distillation: The share of an image's target that is the model's own last answer for it,
            at the end of training. It rises from 0.
        keep_best: Whether to end with the epoch of the lowest validation loss, and not the last.
            Default: for vectors and series, unless `epochs` is given.
        validation_share: The share of the training split to validate on.
        strategy: `auto`, `single`, `mirrored`, `multi-worker` or `tpu`. `batch_size` is global.
        sync_batch_norm: Whether TensorFlow's replicas normalise over the global batch, as JAX's
            always do.
    """

    model: str | None = None
    data: str = "digits"
    recipe: Annotated[Literal["fast", "paper"], AnyCase] = "fast"
    epochs: Int | None = Field(default=None, ge=1, le=100_000)
    seed: Int = Field(default=0, ge=0, lt=2**32)
    limit: Int | None = Field(default=None, ge=2)
    image_size: Int | None = Field(default=None, ge=4, le=2048)
    weights: str | None = None
    freeze_backbone: bool | None = None
    fine_tune_epochs: Int = Field(default=0, ge=0, le=100_000)
    input_scale: Annotated[Literal["0-255", "0-1", "tf", "torch", "caffe"], AnyCase] | None = None
    width: Float | None = None
    blocks: Int | None = None
    max_share: Float | None = None
    taps: Int | None = None
    kernel_size: Int | None = None
    gamma_scale: Float | None = None
    batch_size: Int | None = Field(default=None, ge=2, le=65_536)
    learning_rate: Float | None = Field(default=None, ge=0)
    weight_decay: Float | None = Field(default=None, ge=0, le=10)
    label_smoothing: Float | None = Field(default=None, ge=0, le=0.9)
    shift: Int | None = Field(default=None, ge=0, le=512)
    cutout: Int | None = Field(default=None, ge=0, le=2048)
    jitter: Float | None = Field(default=None, ge=0, le=1)
    flip: bool | None = None
    hard_share: Float | None = Field(default=None, ge=0.05, le=1)
    distillation: Float | None = Field(default=None, ge=0, le=0.95)
    validation_share: Float | None = Field(default=None, ge=0, le=0.9)
    precision: Annotated[Literal["float32", "mixed_bfloat16", "mixed_float16"], AnyCase] | None = (
        None
    )
    jit_compile: bool | None = None
    strategy: Annotated[Literal["auto", "single", "mirrored", "multi-worker", "tpu"], Dashed] = (
        "auto"
    )
    sync_batch_norm: bool = False
    task: Annotated[Literal["classification", "multilabel", "regression"], AnyCase] | None = None
    series: bool | None = None
    head: bool | None = None
    keep_best: bool | None = None
    label: Annotated[str, BeforeValidator(label_text)] | None = None
    group: Annotated[str, BeforeValidator(label_text)] | None = None
    keep_splits: bool | None = None
    steps_per_execution: Int | None = Field(default=None, ge=1, le=1000)

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> "Settings":
        """Checks and converts values as people type them. `None` keeps the default."""
        known, plain = [field.name for field in fields(cls)], dict[str, Any]()
        for typed_key, value in values.items():
            if (key := typed_key.lower().replace("-", "_")) not in known:
                raise ValueError(f"There is no setting {typed_key!r}.{did_you_mean(key, known)}")
            value = value.item() if isinstance(value, np.generic) else value
            if value is not None:
                plain[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
        try:
            settings = cls(**plain)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key, rule = str(problem["loc"][0]), problem["msg"].partition("Input ")[2]
            raise ValueError(f"{key} {rule or problem['msg']}. Received: {plain[key]!r}") from None
        settings.style()  # Checks those fields.
        return settings

    def style(self) -> BlockStyle:
        return BlockStyle(**{key: getattr(self, key) for key in STYLE})

    def given(self) -> Values:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Names those of these settings that were given, and would do nothing."""
        if unused := [key for key in keys if getattr(self, key) not in (None, NEUTRAL.get(key))]:
            raise ValueError(f"{', '.join(unused)} cannot be set {reason}.")


@dataclass(frozen=True)
class Overrides:
    """The user's own Keras objects."""

    callbacks: Sequence[keras.callbacks.Callback] = ()
    metrics: Sequence[Metric] = ()
    class_weight: ClassWeight | None = None
    loss: Loss | None = None
    optimizer: Optimizer | None = None

    @classmethod
    def take(cls, options: Values) -> "Overrides":
        """Removes them from `options`, and checks them."""
        given = {x.name: value for x in fields(cls) if (value := options.pop(x.name, None))}
        given |= {
            key: keras.tree.flatten(given[key]) for key in given.keys() & {"callbacks", "metrics"}
        }
        self = cls(**given)
        if wrong := [x for x in self.callbacks if not isinstance(x, keras.callbacks.Callback)]:
            raise ValueError(f"`callbacks` must be Keras callbacks. Received: {wrong[0]!r}")
        for metric in self.metrics:
            if metric not in ("accuracy", "acc"):
                keras.metrics.get(metric)
        keras.losses.get(self.loss), keras.optimizers.get(self.optimizer)
        return self

    def fingerprints(self) -> dict[str, str]:
        def describe(x: Any) -> object:
            config = (
                x.get_config()
                if isinstance(x, keras.optimizers.Optimizer | keras.losses.Loss)
                else {}
            )
            return kind_of(x), {
                key: value for key, value in config.items() if key not in ("name", "fn")
            }

        facts = {
            "the loss": self.loss and describe(self.loss),
            "the optimizer": self.optimizer and describe(self.optimizer),
            "the metrics": [kind_of(metric) for metric in self.metrics],
            "the class weights": sorted(map(str, (self.class_weight or {}).items())),
        }
        return {key: f"{zlib.crc32(repr(x).encode()):08x}" for key, x in facts.items() if x}

    def weights_by_class(self, dataset: Dataset) -> np.ndarray | None:
        if not self.class_weight:
            return None
        if dataset.task != "classification" or not isinstance(self.class_weight, Mapping):
            raise ValueError("`class_weight` must be a dict, and needs the task classification.")
        names, weights = dataset.class_names, np.ones(len(dataset.class_names), "float32")
        for key, weight in self.class_weight.items():
            if key not in (*names, *range(len(names))) or not 0 <= weight < math.inf:
                raise ValueError(
                    f"`class_weight` must map classes (0 to {len(names) - 1}, or their names) to "
                    f"weights of at least 0. Received: {key!r}: {weight!r}"
                )
            weights[names.index(key) if isinstance(key, str) else int(key)] = weight
        return weights


def kind_of(x: object) -> str:
    return x if isinstance(x, str) else getattr(x, "__name__", type(x).__name__)


def check_seeds(seeds: int) -> None:
    if not 1 <= seeds <= MAX_SEEDS:
        raise ValueError(f"seeds must be between 1 and {MAX_SEEDS}, not {seeds}.")


def read_config(path: str | os.PathLike[str]) -> Values:
    """The settings in a TOML file, or in a run folder's `config.toml`."""
    path = Path(path).expanduser()
    path = path / CONFIG if path.is_dir() else path
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        record = values.pop(RECORD, None)
        if isinstance(record, dict) and record.get("command", "train") != "train":
            raise ValueError(
                f"it records `mcn {record['command']}`, which `mcn train` cannot replay."
            )
        if isinstance(record, dict) and record.get("format") == 1:
            values = _from_format_1(values | {RECORD: record})
        return Settings.parse({k: x for k, x in values.items() if k != RECORD}).given()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def stored_config(folder: Path) -> Values | None:
    """The folder's `config.toml`, if a run wrote it."""
    if not (config := config_of(folder)):
        return None
    return _from_format_1(config) if config[RECORD]["format"] == 1 else config


def _from_format_1(config: Values) -> Values:
    """It classified images, and gave a head to every model of the user's own."""
    added: Values = {"task": "classification", "series": False}
    if "input_scale" in config and config[RECORD].get("command") != "grow":
        added["head"] = True
    return added | config
