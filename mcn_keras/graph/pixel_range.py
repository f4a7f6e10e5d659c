"""The first layer of a model that takes pixels in its data's own range, such as 0-4095."""

import keras
import numpy as np

from mcn_keras.graph.copier import Copier
from mcn_keras.graph.names import PIXEL_RANGE
from mcn_keras.graph.outputs import class_names_of
from mcn_keras.graph.trace import trace

type PixelRange = tuple[float, float]


def pixel_range_of(model: keras.Model) -> PixelRange | None:
    for layer in model.layers[:2]:
        if layer.name == PIXEL_RANGE:
            ends = ((value - layer.offset) / layer.scale for value in (0, 255))
            return tuple(float(f"{end:.12g}") + 0.0 for end in ends)  # type: ignore[return-value]
    return None


def in_own_range(model: keras.Model, pixels: np.ndarray) -> np.ndarray:
    """Pixels of 0-255 as the model takes them."""
    low, high = pixel_range_of(model) or (0, 255)
    return pixels if (low, high) == (0, 255) else np.float32(low + pixels * ((high - low) / 255))  # type: ignore[return-value]


def with_pixel_range(model: keras.Model, pixel_range: PixelRange | None) -> keras.Model:
    """A copy of a model for 0-255 that takes this range instead."""
    if not pixel_range:
        return model
    (low, high), graph = pixel_range, trace(model)
    scale, inputs = 255 / (high - low), graph.new_input()
    layer = keras.layers.Rescaling(scale, -low * scale, dtype="float32", name=PIXEL_RANGE)
    return _like(model, inputs, graph.replay(layer(keras.tree.flatten(inputs)[0]), Copier()))


def without_pixel_range(model: keras.Model) -> keras.Model:
    """The same model for 0-255, which is what batches and decoded files hold."""
    if not pixel_range_of(model):
        return model
    graph = trace(model)
    inputs, first = graph.new_input(), graph.calls[0]
    known = {id(first.output): keras.tree.flatten(inputs)[0]}
    return _like(model, inputs, graph.replay(inputs, Copier(), known))


def _like(model: keras.Model, inputs: object, outputs: object) -> keras.Model:
    copy = keras.Model(inputs, outputs, name=model.name)
    if names := class_names_of(model):
        copy.class_names = names
    return copy
