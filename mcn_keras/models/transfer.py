"""Trained weights, and copying them between models that share a backbone."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.graph.names import HEAD_PREFIX, INPUT_UNITS, LOGITS, OUTPUT_UNITS, in_head
from mcn_keras.graph.outputs import check_single_path, class_names_of
from mcn_keras.models import imagenet
from mcn_keras.models.files import load_model

CIFAR10, SHIPPED = "cifar10", Path(__file__).parents[1] / "weights"


@dataclass(frozen=True)
class Trained:
    """A trained model's arrays by layer name, in the model's order."""

    name: str
    layers: dict[str, list[np.ndarray]]
    input_shape: tuple[int | None, ...] | None
    class_names: tuple[str, ...] | None = None
    units: dict[str, tuple[ArrayLike, ArrayLike]] = field(default_factory=dict)

    @property
    def classes(self) -> int | None:
        return len(self.layers[LOGITS][-1]) if LOGITS in self.layers else None

    @property
    def has_imagenet_stem(self) -> bool:
        return "stem" in self.layers and self.layers["stem"][0].shape[0] == 7


type Weights = str | os.PathLike[str] | Trained


def means_imagenet(weights: Weights | None) -> bool:
    """Whether it is `"imagenet"`, or a local copy of that file or of its folder."""
    if weights is None or isinstance(weights, Trained):
        return False
    path = Path(weights).expanduser()
    return weights == "imagenet" or path.suffix == ".safetensors" or (path / imagenet.FILE).exists()


def open_weights(weights: Weights, model_name: str) -> Trained:
    if isinstance(weights, Trained):
        return weights
    if weights == CIFAR10:
        weights = _shipped_file(model_name)
    if means_imagenet(weights):
        path = imagenet.download() if weights == "imagenet" else Path(weights).expanduser()
        found = imagenet.read_layers(path / imagenet.FILE if path.is_dir() else path)
        return Trained("resnet18", found, (224, 224, 3))
    model = load_model(weights)
    found = {layer.name: layer.get_weights() for layer in model.layers if layer.weights}
    units = {
        x.name: (x.scale, x.offset) for x in model.layers if x.name in (INPUT_UNITS, OUTPUT_UNITS)
    }
    check_single_path(model)
    return Trained(model.name, found, model.inputs[0].shape[1:], class_names_of(model), units)


def _shipped_file(model_name: str) -> Path:
    files = {path.stem.split("-")[0]: path for path in sorted(SHIPPED.glob(f"*-{CIFAR10}.keras"))}
    if model_name not in files:
        raise ValueError(
            f"CIFAR-10 weights come with {' and '.join(files)} only, not {model_name}. Give a "
            ".keras file or an hf:// address."
        )
    return files[model_name]


def copy_weights(
    source: Trained, target: keras.Model, class_names: Sequence[str] | None
) -> list[str]:
    """Copies by layer name, and returns the names of the layers left untrained.

    The whole backbone must fit. The head is copied up to its first layer that does not, since
    later ones would read features that they never saw; the classifier only for the same classes.
    """
    stored = {name: [array.shape for array in arrays] for name, arrays in source.layers.items()}
    wanted = {x.name: [tuple(w.shape) for w in x.weights] for x in target.layers if x.weights}
    backbone = [name for name in wanted | stored if not name.startswith(HEAD_PREFIX)]
    for name in backbone:
        if stored.get(name) != wanted.get(name):
            raise ValueError(
                f"The weights of {source.name!r} do not fit the backbone of {target.name!r}: layer "
                f"{name!r} has {stored.get(name, 'nothing')} in the file and "
                f"{wanted.get(name, 'nothing')} in the model. The family, the width and the "
                "images' channels must be the same."
            )
    if source.class_names and class_names and source.class_names != tuple(class_names):
        stored.pop(LOGITS, None)
    head, stored_head = ([n for n in names if n not in backbone] for names in (wanted, stored))
    fitting = 0
    for name, old in zip(head, stored_head, strict=False):
        if (name, wanted[name]) != (old, stored[old]):
            break
        fitting += 1
    for name in backbone + head[:fitting]:
        target.get_layer(name).set_weights(source.layers[name])
    for layer in target.layers:
        # Weights mean something only in the units that they were trained in.
        if layer.name in source.units and not (in_head(layer) and head[fitting:]):
            layer.scale, layer.offset = source.units[layer.name]
    return head[fitting:]
