"""What a model takes, and what its output means."""

from typing import Any, Literal

import keras
from keras import KerasTensor, layers, ops

from mcn_keras.models.files import class_names_of
from mcn_keras.models.graph import (
    LINEAR_LAYERS,
    Call,
    Copier,
    Graph,
    all_layers,
    is_graph,
    set_weights,
    tensors_in,
)
from mcn_keras.models.heads import PREDICTIONS

RESHAPING = (layers.Reshape, layers.Flatten, layers.Identity)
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
    last = next(x for x in reversed(list(all_layers(model))) if not isinstance(x, RESHAPING))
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


def open_activation(graph: Graph) -> tuple[Graph, KerasTensor]:
    """The graph with its final activation as a call of its own, and what that activation reads.

    Without one, that is the output. A feature map's activation counts only if it is a softmax
    or a sigmoid.
    """
    output = tensors_in(graph.output)[0]
    call = graph.producer(output)
    while call and isinstance(call.operation, RESHAPING):
        call = graph.producer(call.inputs[0])
    if call is None:
        return graph, output
    layer = call.operation
    activation = getattr(layer, "activation", None)
    gives_probabilities = type(layer).__name__ in ("Softmax", "Sigmoid", "LogSoftmax")
    gives_probabilities |= activation in (keras.activations.softmax, keras.activations.sigmoid)
    if not gives_probabilities and len(output.shape) > 2:
        return graph, output
    if (gives_probabilities and activation is None) or isinstance(
        layer, layers.Activation | layers.ReLU
    ):
        return graph, call.inputs[0]
    if activation in (None, keras.activations.linear) or not isinstance(layer, LINEAR_LAYERS):
        return graph, output
    linear = Copier().copy(layer, activation=None)
    linear.build(call.inputs[0].shape)
    set_weights(linear, layer.get_weights())
    inner = KerasTensor(call.output.shape, call.output.dtype)
    outer = layers.Activation(activation, dtype=layer.dtype_policy, name=f"{layer.name}_activation")
    pair = [Call(linear, call.args, call.kwargs, inner), Call(outer, (inner,), {}, call.output)]
    calls = [new for old in graph.calls for new in (pair if old is call else [old])]
    return Graph(graph.input, calls, graph.output), inner
