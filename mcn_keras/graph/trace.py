"""A model's graph as a flat list of calls, read through Keras's public interface."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
from keras import KerasTensor, layers, tree

LINEAR_LAYERS = (
    *(layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D),
    *(layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D),
)

type Values = dict[int, Any]
"""What each placeholder stands for, by its id."""


def tensors_in(structure: object) -> list[KerasTensor]:
    return [item for item in tree.flatten(structure) if isinstance(item, KerasTensor)]


@dataclass(eq=False)
class Call:
    """One use of a layer or operation. Its tensors are placeholders that only name the edges."""

    operation: keras.Operation
    args: tuple[object, ...]
    kwargs: dict[str, object]
    output: Any
    inference_only: bool = False

    @property
    def inputs(self) -> list[KerasTensor]:
        return tensors_in((self.args, self.kwargs))

    def run(self, *args: object, **kwargs: object) -> Any:
        return self.operation(*args, **kwargs)


@dataclass
class Graph:
    input: Any
    calls: list[Call]
    output: Any

    @cached_property
    def _producers(self) -> dict[int, Call]:
        return {id(tensor): call for call in self.calls for tensor in tensors_in(call.output)}

    @cached_property
    def _readers(self) -> Counter[int]:
        return Counter(map(id, tensors_in([[call.inputs for call in self.calls], self.output])))

    def producer(self, tensor: KerasTensor) -> Call | None:
        return self._producers.get(id(tensor))

    def readers(self, tensor: KerasTensor) -> int:
        return self._readers[id(tensor)]

    def new_input(self) -> Any:
        return tree.map_structure(_input_like, self.input)

    def run(
        self, inputs: object, apply: Callable[..., object], known: Values | None = None
    ) -> Values:
        """Runs `apply(call, *args, **kwargs)` for each call whose output is not yet `known`."""
        values = dict(zip(map(id, tensors_in(self.input)), tree.flatten(inputs), strict=True))
        values |= known or {}
        for call in self.calls:
            keys = list(map(id, tree.flatten(call.output)))
            if keys[0] not in values:
                result = apply(call, *_fill(call.args, values), **_fill(call.kwargs, values))
                values.update(zip(keys, tree.flatten(result), strict=True))
        return values

    def replay(
        self, inputs: object, apply: Callable[..., object], known: Values | None = None
    ) -> Any:
        """The output of `run`."""
        return _fill(self.output, self.run(inputs, apply, known))

    def shapes_for(self, input_shape: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
        """Each placeholder's shape, by its id, for an input of a given shape."""
        source = KerasTensor(input_shape, tensors_in(self.input)[0].dtype)
        values = self.run(source, lambda call, *a, **k: _output_spec(call.operation, a, k))
        return {key: value.shape for key, value in values.items()}

    def up_to(self, output: object) -> "Graph":
        """The part of the graph that computes `output`."""
        needed, calls = set(map(id, tensors_in(output))), []
        for call in reversed(self.calls):
            if needed & set(map(id, tensors_in(call.output))):
                needed.update(map(id, call.inputs))
                calls.append(call)
        return Graph(self.input, calls[::-1], output)

    def trunk(self) -> Iterator[KerasTensor]:
        """The tensors that every path from the input to the output passes through."""
        unread = Counter({id(x): self.readers(x) for x in tensors_in(self.input)})
        yield from tensors_in(self.input)
        for call in self.calls:
            outputs = tensors_in(call.output)
            unread -= Counter(map(id, call.inputs))
            if not unread and len(outputs) == 1:
                yield outputs[0]
            unread += Counter({id(x): self.readers(x) for x in outputs})


def _fill(structure: object, values: Values) -> Any:
    return tree.map_structure(lambda item: values.get(id(item), item), structure)


def _output_spec(
    operation: keras.Operation, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    spec = operation.compute_output_spec(*args, **kwargs)
    return tree.map_structure(lambda x: KerasTensor(x.shape, x.dtype), spec)


def is_graph(model: object) -> bool:
    """Whether it is a Functional model, or a Sequential one that knows its input."""
    if isinstance(model, keras.Sequential):
        return hasattr(model, "inputs")
    return isinstance(model, keras.Model) and isinstance(model, keras.Function)


def trace(model: keras.Model, expand: Callable[..., keras.Model | None] | None = None) -> Graph:
    """The model's calls in order, with nested models opened. The model is not touched.

    `expand(layer, *args)` may return a model to stand for that call.
    """
    if not is_graph(model):
        raise ValueError(
            "This needs a Functional model, or a Sequential one with an input shape: a subclassed "
            f"or unbuilt model has no graph to read. Received: {type(model).__name__}"
        )
    calls: list[Call] = []

    def visit(operation: keras.Operation, *args: object, **kwargs: object) -> Any:
        first = len(calls)
        output = open_up(operation, *args, **kwargs)
        # Keras also writes `training=False` where a call's default is that.
        if kwargs.get("training") is False and is_graph(operation):
            for call in calls[first:]:
                call.inference_only = True
        return output

    def open_up(operation: keras.Operation, *args: object, **kwargs: object) -> Any:
        x = args[0] if args else kwargs.get("inputs")
        if isinstance(operation, keras.Sequential):
            for layer in operation.layers:
                x = visit(layer, x)
            return x
        nested = operation if is_graph(operation) else expand and expand(operation, x)
        if not nested:
            return _record(calls, operation, args, kwargs)
        return _own_calls(nested).replay(x, lambda call, *a, **k: visit(call.operation, *a, **k))

    source = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    inputs = tree.map_structure(_input_like, source)
    return Graph(inputs, calls, visit(model, inputs))


def _own_calls(model: keras.Model) -> Graph:
    calls: list[Call] = []
    # A bare wrapper, because `clone_model` would rebuild a subclass and a compiled optimizer.
    stubs = keras.models.clone_model(
        keras.Model(model.input, model.output),
        clone_function=lambda operation: operation,
        call_function=lambda operation, *args, **kwargs: _record(calls, operation, args, kwargs),
    )
    return Graph(stubs.input, calls, stubs.output)


class _Stub(keras.Operation):
    """Gives placeholders an origin, since calling the real layer would add a node to it."""

    spec: Any

    def compute_output_spec(self, *inputs: KerasTensor) -> Any:
        return self.spec


def _record(
    calls: list[Call],
    operation: keras.Operation,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> Any:
    stub = _Stub()
    stub.spec = _output_spec(operation, args, kwargs)
    calls.append(Call(operation, args, kwargs, stub.symbolic_call(*tensors_in((args, kwargs)))))
    return calls[-1].output


def _input_like(tensor: KerasTensor) -> KerasTensor:
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype, name=tensor.name)


def all_layers(model: keras.Model) -> Iterator[keras.layers.Layer]:
    """The model's layers, with nested models opened."""
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            yield from all_layers(layer)
        else:
            yield layer
