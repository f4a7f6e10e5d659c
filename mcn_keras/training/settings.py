"""A run's settings, and their TOML form."""

import math
import os
import tomllib
import typing
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from mcn_keras.models.input_scale import SCALES
from mcn_keras.models.style import BlockStyle
from mcn_keras.suggest import did_you_mean

CHOICES = {
    "recipe": ("fast", "paper"),
    "strategy": ("auto", "single", "mirrored", "multi-worker", "tpu"),
    "input_scale": tuple(SCALES),
    "precision": ("float32", "mixed_bfloat16", "mixed_float16"),
}
RANGES = {
    "epochs": (1, 100_000),
    "fine_tune_epochs": (0, 100_000),
    "seed": (0, 2**32 - 1),
    "limit": (2, math.inf),
    "image_size": (4, 2048),
    "batch_size": (2, 65_536),
    "learning_rate": (0, math.inf),
    "weight_decay": (0, 1),
    "label_smoothing": (0, 0.9),
    "shift": (0, 512),
    "cutout": (0, 2048),
    "jitter": (0, 1),
    "hard_share": (0.05, 1),
    "distillation": (0, 0.95),
    "validation_share": (0, 0.9),
}
MAX_SEEDS = 100
# The table of config.toml that describes a run, and sets nothing.
RECORD = "record"


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run. `None` leaves a value to the recipe, the data or the device.

    Attributes:
        model: A name from `list_models`, or a `.keras` file to append an MCN head to.
        data: `digits`, a TFDS name, an `.npz` file or an image folder.
        recipe: `fast`, or `paper` for the authors' optimizer and schedule.
        limit: The most training images to use.
        image_size: The side to resize images to. Default: their own, up to 224 for photos.
        weights: A `.keras` file or run folder to start from, or `imagenet`.
        freeze_backbone: Whether to train only the head. Default: for your own model, and for
            photos with no `model`.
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
        validation_share: The share of the training split to validate on.
        strategy: `auto`, `single`, `mirrored`, `multi-worker` or `tpu`. `batch_size` is global.
        sync_batch_norm: Whether TensorFlow's replicas normalise over the global batch, as JAX's
            always do.
    """

    model: str | None = None
    data: str = "digits"
    recipe: str = "fast"
    epochs: int | None = None
    seed: int = 0
    limit: int | None = None
    image_size: int | None = None
    weights: str | None = None
    freeze_backbone: bool | None = None
    fine_tune_epochs: int = 0
    input_scale: str | None = None
    width: float | None = None
    blocks: int | None = None
    max_share: float | None = None
    taps: int | None = None
    kernel_size: int | None = None
    gamma_scale: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    label_smoothing: float | None = None
    shift: int | None = None
    cutout: int | None = None
    jitter: float | None = None
    flip: bool | None = None
    hard_share: float | None = None
    distillation: float | None = None
    validation_share: float | None = None
    precision: str | None = None
    jit_compile: bool | None = None
    strategy: str = "auto"
    sync_batch_norm: bool = False

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Settings":
        """Checks and converts values as people type them. `None` keeps the default."""
        kinds = {f.name: (typing.get_args(f.type) or (f.type,))[0] for f in fields(cls)}
        parsed = {}
        for typed_key, value in values.items():
            key = typed_key.lower().replace("-", "_")
            if key not in kinds:
                raise ValueError(f"There is no setting {typed_key!r}.{did_you_mean(key, kinds)}")
            if value is not None:
                parsed[key] = _checked(key, _converted(key, value, kinds[key]))
        settings = cls(**parsed)
        settings.style()  # Checks those fields.
        return settings

    def style(self) -> BlockStyle:
        return BlockStyle(**{field.name: getattr(self, field.name) for field in fields(BlockStyle)})

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


def check_seeds(seeds: int) -> None:
    if not 1 <= seeds <= MAX_SEEDS:
        raise ValueError(f"seeds must be between 1 and {MAX_SEEDS}, not {seeds}.")


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a TOML file, or in a run folder's `config.toml`."""
    path = Path(path).expanduser()
    path = path / "config.toml" if path.is_dir() else path
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        record = values.pop(RECORD, None)
        if isinstance(record, dict) and record.get("command", "train") != "train":
            raise ValueError(
                f"it records `mcn {record['command']}`, which `mcn train` cannot replay."
            )
        return Settings.parse(values).given()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _converted(key: str, value: Any, kind: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and kind is bool:
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    elif isinstance(value, str) and kind is not str:
        try:
            value = float(value)
        except ValueError:
            raise ValueError(f"{key} must be a number, not {value!r}.") from None
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    accepted, wanted = {
        int: (Integral, "a whole number"),
        float: (Real, "a number"),
        bool: (bool, "true or false"),
        str: (str, "text"),
    }[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"{key} must be {wanted}, not {value!r}.")
    return kind(value)


def _checked(key: str, value: Any) -> Any:
    if key in CHOICES:
        value = value.strip().lower()
        if key == "strategy":
            value = value.replace("_", "-")
        if value not in CHOICES[key]:
            raise ValueError(f"{key} must be one of {', '.join(CHOICES[key])}, not {value!r}.")
    if key in RANGES:
        low, high = RANGES[key]
        if not (low <= value <= high and math.isfinite(value)):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise ValueError(f"{key} must be {bounds}, not {value}.")
    return value
