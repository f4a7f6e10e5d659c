"""Which normalisations can move, exactly, into the weights of the layers before them."""

from typing import NamedTuple

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.graph.trace import LINEAR_LAYERS, Call, Graph
from mcn_keras.layers.types import Config

MONOTONIC_LAYERS = (layers.Maximum, layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)


class Affine(NamedTuple):
    """`x * scale + shift`, channel by channel."""

    scale: np.ndarray
    shift: np.ndarray

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)


type Plan = dict[Call, Affine]


class Absorption:
    """The calls that can be dropped, and the map that each absorbing call takes on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.dropped: set[Call] = set()
        self.absorbed: Plan = {}
        for call in graph.calls:
            affine = affine_of(call)
            if affine and (plan := self._push(call.inputs[0], affine)):
                self.dropped.add(call)
                for target, part in plan.items():
                    earlier = self.absorbed.get(target)
                    self.absorbed[target] = earlier.then(part) if earlier else part

    def _push(self, tensor: KerasTensor, affine: Affine) -> Plan | None:
        call = self.graph.producer(tensor)
        if call is None or self.graph.readers(tensor) > 1:
            return None
        layer, inputs = call.operation, call.inputs
        kind, (scale, shift) = stock_kind(call), affine
        if getattr(layer, "data_format", "channels_last") != "channels_last":
            return None
        if call in self.dropped:
            return self._push(inputs[0], affine)
        if kind is layers.Rescaling:
            return {call: affine}
        if kind in LINEAR_LAYERS:
            is_plain = not (getattr(layer, "lora_enabled", False) or layer.quantization_mode)
            return (
                {call: affine}
                if is_plain and layer.activation is keras.activations.linear
                else None
            )
        if kind is layers.Concatenate and layer.axis in (-1, len(tensor.shape) - 1):
            cuts = np.cumsum([x.shape[-1] for x in inputs])[:-1]
            return self._push_each(inputs, list(map(Affine, *(np.split(a, cuts) for a in affine))))
        if any(x.shape[-1] != tensor.shape[-1] for x in inputs):
            return None
        if kind is layers.Add:
            unshifted = Affine(scale, np.zeros_like(shift))
            return self._push_each(inputs, [affine] + [unshifted] * (len(inputs) - 1))
        # A negative scale would turn a maximum into a minimum.
        if (scale >= 0).all() and (
            kind in MONOTONIC_LAYERS or (_is_ray(layer) and not shift.any())
        ):
            return self._push_each(inputs, [affine] * len(inputs))
        return None

    def _push_each(self, tensors: list[KerasTensor], affines: list[Affine]) -> Plan | None:
        merged: Plan = {}
        for tensor, affine in zip(tensors, affines, strict=True):
            if (plan := self._push(tensor, affine)) is None:
                return None
            merged |= plan
        return merged


def stock_kind(call: Call) -> type:
    """The call's class; for the `keras.ops` of Equation 2, the layer that does the same."""
    operation, inputs = call.operation, call.inputs
    if isinstance(operation, layers.Layer) or not type(operation).__module__.startswith("keras."):
        return type(operation)
    name = type(operation).__name__
    same_shapes = len(inputs) == 2 and inputs[0].shape == inputs[1].shape
    all_tensors = len(inputs) == len(keras.tree.flatten(call.args)) > 1
    if (name in ("Add", "Maximum") and same_shapes) or (name == "Concatenate" and all_tensors):
        return getattr(layers, name)
    return type(operation)


def affine_of(call: Call) -> Affine | None:
    layer = call.operation
    if type(layer) is layers.Rescaling:
        scale, shift = np.asarray(layer.scale, float), np.asarray(layer.offset, float)
        if scale.ndim > 1 or shift.ndim > 1 or call.output.shape[-1] is None:
            return None
    elif type(layer) is layers.BatchNormalization and layer.axis in (
        -1,
        len(call.output.shape) - 1,
    ):
        gamma = _array(layer.gamma) if layer.scale else 1.0
        beta = _array(layer.beta) if layer.center else 0.0
        scale = gamma / np.sqrt(_array(layer.moving_variance) + layer.epsilon)
        shift = beta - _array(layer.moving_mean) * scale
    else:
        return None
    return Affine(*(np.broadcast_to(part, call.output.shape[-1:]) for part in (scale, shift)))


def absorb(call: Call, affine: Affine) -> tuple[Config, list[np.ndarray]]:
    """The changes to its configuration, and the weights, with which a call applies `affine`."""
    layer = call.operation
    if own := affine_of(call):
        scale, shift = own.then(affine)
        return {"scale": scale.tolist(), "offset": shift.tolist()}, []
    kernels = layer.get_weights()
    bias = kernels.pop() if layer.use_bias else 0.0
    depthwise = isinstance(layer, layers.DepthwiseConv1D | layers.DepthwiseConv2D)
    scale = affine.scale.reshape(kernels[-1].shape[-2:] if depthwise else -1)
    kernels[-1] = kernels[-1] * scale.astype("float32")
    return {"use_bias": True}, [*kernels, bias * affine.scale + affine.shift]


def _is_ray(layer: keras.Operation) -> bool:
    """Whether `layer(s * x) == s * layer(x)` for s >= 0."""
    if type(layer) is layers.ReLU:
        return layer.max_value is None and not layer.threshold
    return type(layer) is layers.LeakyReLU


def _array(variable: keras.Variable) -> np.ndarray:
    return np.asarray(variable.numpy(), float)
