"""The one place where layers are copied."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from mcn_keras.graph.trace import Call, trace
from mcn_keras.layers.geometry import Shape
from mcn_keras.layers.types import Config


class Copier:
    """An `apply` for `Graph.run` that calls copies of the layers, with their weights.

    A shared layer stays shared, and names are made unique. `changes` gives what differs in the
    configuration of a call's copy.
    """

    def __init__(self, changes: Callable[[Call], Config] = lambda call: {}) -> None:
        self.changes = changes
        self.copies: dict[keras.Operation, keras.Operation] = {}
        self._names: set[str] = set()

    def __call__(self, call: Call, *args: object, **kwargs: object) -> Any:
        original = call.operation
        if original in self.copies:
            return self.copies[original](*args, **kwargs)
        is_layer = isinstance(original, layers.Layer)
        # Opening `base(x, training=False)` must not set its statistics moving.
        pinned = call.inference_only and isinstance(original, layers.BatchNormalization)
        changes = {"trainable": original.trainable and not pinned} if is_layer else {}
        changes |= self.changes(call)
        copy = self.copies[original] = self.blank_copy(original, **changes)
        output = copy(*args, **kwargs)
        if is_layer and copy is not original:
            set_weights(copy, self.weights_for(call))
            copy.trainable = changes["trainable"]
        return output

    def weights_for(self, call: Call) -> list[np.ndarray]:
        return call.operation.get_weights()

    def unique(self, name: str) -> str:
        candidate, number = name, 1
        while candidate in self._names:
            number += 1
            candidate = f"{name}_{number}"
        self._names.add(candidate)
        return candidate

    def blank_copy(self, operation: keras.Operation, /, **changes: Any) -> keras.Operation:
        """A new layer with the same configuration but for `changes`, and no weights yet."""
        if isinstance(operation, layers.Lambda):
            return operation  # It has no state, and its config would lose the function's globals.
        changes["name"] = self.unique(changes.get("name", operation.name))
        try:
            config = operation.get_config()
            if "activation" in config and callable(getattr(operation, "activation", None)):
                config["activation"] = operation.activation  # It may have no registered name.
            return type(operation).from_config(config | changes)
        except (NotImplementedError, TypeError) as error:
            raise ValueError(
                f"Layer {operation.name!r} cannot be copied: {type(operation).__name__} needs a "
                "`get_config` that its constructor accepts."
            ) from error


def copy_model(model: keras.Model, copier: Copier | None = None) -> keras.Model:
    """The same function from new layers, with nested models opened."""
    graph = trace(model)
    inputs = graph.new_input()
    return keras.Model(inputs, graph.replay(inputs, copier or Copier()), name=model.name)


def without_activation(layer: layers.Layer, input_shape: Shape) -> layers.Layer:
    """A built copy of a dense or convolutional layer that stops before its activation."""
    linear = Copier().blank_copy(layer, activation=None)
    linear.build(input_shape)
    set_weights(linear, layer.get_weights())
    return linear


def set_weights(layer: layers.Layer, weights: list[np.ndarray]) -> None:
    if weights:
        layer.set_weights(weights)
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
