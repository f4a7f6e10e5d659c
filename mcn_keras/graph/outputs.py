"""What a model takes, and what its output means."""

from collections.abc import Iterator
from typing import Any, Literal

import keras
from keras import KerasTensor, layers, ops

from mcn_keras.graph.copier import without_activation
from mcn_keras.graph.names import PREDICTIONS, VALUES
from mcn_keras.graph.trace import LINEAR_LAYERS, Call, Graph, is_graph, tensors_in
from mcn_keras.layers.named_classes import NamedClasses
from mcn_keras.layers.types import Tensor

type OutputKind = Literal["softmax", "sigmoid", "logits", "values"]


def class_names_of(model: keras.Model) -> tuple[str, ...] | None:
    """Reads the names that a classifier carries for its outputs.

    Args:
        model: Any model.

    Returns:
        The names in the order of the outputs, or `None` if the model has none.

    Example:

    ```python
    assert "cat" in mcn.class_names_of(mcn.create_model("mcn_small", weights="cifar10"))
    ```
    """
    last = model.layers[-1]
    if isinstance(last, keras.Model):
        return class_names_of(last)
    names = getattr(last if isinstance(last, NamedClasses) else model, "class_names", None)
    return tuple(names) if names else None


def check_single_path(model: keras.Model) -> None:
    if not is_graph(model) or (len(model.inputs), len(model.outputs)) != (1, 1):
        raise ValueError(
            f"{model.name!r} must be a built Functional or Sequential model with one input and "
            "one output."
        )


def single_output(model: keras.Model, x: Tensor) -> Tensor:
    """The inference output, whether the model wraps its input and output in lists or dicts."""
    if not isinstance(model, keras.Sequential):
        x = keras.tree.pack_sequence_as(model.input, [x])
    return keras.tree.flatten(model(x, training=False))[0]


def image_shape_of(model: keras.Model) -> tuple[Any, Any, int] | None:
    """`(height, width, channels)` if the model takes images. The sizes may be unknown."""
    check_single_path(model)
    shape = model.inputs[0].shape
    return shape[1:] if len(shape) == 4 and shape[-1] in (1, 3) else None


def output_kind(model: keras.Model) -> OutputKind:
    """`"values"` where nothing marks the output as class scores: features, or a regression."""
    if len(model.outputs[0].shape) != 2:
        return "values"
    operations = list(_operations(model))
    deciding = next((op for op in reversed(operations) if not _passes_through(op)), None)
    if kind := _squashing(deciding):
        return kind
    return "logits" if operations[-1].name == PREDICTIONS or class_names_of(model) else "values"


def is_regression(model: keras.Model) -> bool:
    """Whether it ends as the regressions that we train do."""
    return any(operation.name == VALUES for operation in _operations(model))


def _operations(model: keras.Model) -> Iterator[keras.Operation]:
    for operation in model.layers if isinstance(model, keras.Sequential) else model.operations:
        yield from _operations(operation) if is_graph(operation) else [operation]


def _passes_through(operation: keras.Operation) -> bool:
    """Whether it leaves the values as they are at inference."""
    if isinstance(operation, layers.Activation):
        return operation.activation is keras.activations.linear
    return type(operation).__name__ in (
        "Reshape",
        "Flatten",
        "Squeeze",
        "Identity",
        "Dropout",
        "Cast",
    )


def _squashing(operation: keras.Operation) -> OutputKind | None:
    activation = getattr(getattr(operation, "activation", None), "__name__", "")
    name = activation or type(operation).__name__.lower()
    kinds: dict[str, OutputKind] = {"softmax": "softmax", "sigmoid": "sigmoid"}
    return "logits" if name.replace("_", "") == "logsoftmax" else kinds.get(name)


def names_for(model: keras.Model, data_names: tuple[str, ...]) -> tuple[str, ...]:
    """The model's class names. One that has none takes the data's, or else its own numbers."""
    by_number = set(data_names) < set(labels_of(model))
    return labels_of(model) if class_names_of(model) or by_number else data_names


def labels_of(model: keras.Model) -> tuple[str, ...]:
    """A name for each column of `as_probabilities`: its number, if the model carries none."""
    count = max(model.outputs[0].shape[-1], 2)
    names = class_names_of(model)
    return names if names and len(names) == count else tuple(map(str, range(count)))


def as_probabilities(output: Tensor, kind: OutputKind) -> Tensor:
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
    last = call = graph.producer(output)
    while call and _passes_through(call.operation):
        call = graph.producer(call.inputs[0])
    layer: keras.Operation = call and call.operation
    activation = getattr(layer, "activation", keras.activations.linear)
    is_own_call = isinstance(layer, layers.Activation | layers.ReLU) or (
        _squashing(layer) and not hasattr(layer, "activation")
    )
    is_fused = isinstance(layer, LINEAR_LAYERS) and activation is not keras.activations.linear
    counts = _squashing(layer) or len(output.shape) == 2
    if call is None or not (counts and (is_own_call or is_fused)):
        return graph, last.inputs[0] if last and last.operation.name == PREDICTIONS else output
    if is_own_call:
        return graph, call.inputs[0]
    linear = without_activation(layer, call.inputs[0].shape)
    inner = KerasTensor(call.output.shape, call.output.dtype)
    outer = layers.Activation(activation, dtype=layer.dtype_policy, name=f"{layer.name}_activation")
    pair = [Call(linear, call.args, call.kwargs, inner), Call(outer, (inner,), {}, call.output)]
    calls = [new for old in graph.calls for new in (pair if old is call else [old])]
    return Graph(graph.input, calls, graph.output), inner
