"""What a model takes, and what its output means."""

from typing import Any, Literal

import keras
from keras import ops

from mcn_keras.models.files import class_names_of
from mcn_keras.models.graph import all_layers, is_graph
from mcn_keras.models.heads import PREDICTIONS

OutputKind = Literal["softmax", "sigmoid", "logits", "values"]


def check_single_path(model: keras.Model) -> None:
    if not is_graph(model) or (len(model.inputs), len(model.outputs)) != (1, 1):
        raise ValueError(
            f"{model.name!r} must be a built Functional or Sequential model with one input and "
            "one output."
        )


def image_shape_of(model: keras.Model) -> tuple[Any, Any, int] | None:
    """`(height, width, channels)` if the model takes images. The sizes may be unknown."""
    check_single_path(model)
    shape = model.inputs[0].shape
    return shape[1:] if len(shape) == 4 and shape[-1] in (1, 3) else None


def output_kind(model: keras.Model) -> OutputKind:
    """`"values"` where nothing marks the output as class scores: features, or a regression."""
    if len(model.outputs[0].shape) != 2:
        return "values"
    last = list(all_layers(model))[-1]
    activation = getattr(last, "activation", None)
    if activation is keras.activations.softmax or isinstance(last, keras.layers.Softmax):
        return "softmax"
    if activation is keras.activations.sigmoid:
        return "sigmoid"
    return "logits" if last.name == PREDICTIONS or class_names_of(model) else "values"


def labels_of(model: keras.Model) -> tuple[str, ...]:
    """A name for each column of `as_probabilities`: its number, if the model carries none."""
    count = max(model.outputs[0].shape[-1], 2)
    names = class_names_of(model)
    return names if names and len(names) == count else tuple(map(str, range(count)))


def as_probabilities(output: Any, kind: OutputKind) -> Any:
    """A float32 column for each class. A single output is the second of two classes."""
    output = ops.cast(output, "float32")
    binary = output.shape[-1] == 1
    if kind not in ("softmax", "sigmoid"):
        output = ops.sigmoid(output) if binary else ops.softmax(output)
    return ops.concatenate([1 - output, output], axis=-1) if binary else output
