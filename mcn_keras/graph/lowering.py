"""Our layers, and grouped convolutions, rewritten as small models of stock Keras layers."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from mcn_keras.graph.copier import set_weights
from mcn_keras.layers import (
    BatchNorm,
    FastConv2D,
    GraphLevel,
    GroupedConv2D,
    LocallyConnected1D,
    LocallyConnected2D,
    MCNBlock,
    NamedClasses,
)
from mcn_keras.layers.activations import EXACT_EXPONENT
from mcn_keras.layers.geometry import half_padding, matches_same_padding
from mcn_keras.layers.types import Nonlinearity

type Convolution = layers.Conv1D | layers.Conv2D | layers.Conv3D

CHANNELS_LAST = {"data_format": "channels_last"}


def lower(layer: keras.Operation, x: object) -> keras.Model | None:
    """A stock model that computes `layer(x)` for inference, or `None` if it needs no rewriting."""
    rewrite = REWRITES.get(type(layer))
    if rewrite is None or (rewrite is _stock_grouped and not _is_grouped(layer)):
        return None
    inputs = keras.tree.map_structure(lambda t: keras.Input(batch_shape=t.shape), x)
    return keras.Model(inputs, rewrite(layer, inputs))


def _is_grouped(layer: Convolution) -> bool:
    return layer.groups > 1 and layer.data_format == "channels_last"


class _StockBlock:
    """Stands in for a block in `MCNBlock.call`, and computes each part with stock layers."""

    def __init__(self, block: MCNBlock) -> None:
        self.block, self.operators = block, block.get_operators()
        self.sigma, self.gamma, self.activation = block.sigma, block.gamma, block.activation
        self.normalize, self.unpack = block.normalize, block.unpack

    def apply(self, operator: str, x: KerasTensor, training: None = None) -> KerasTensor:
        strides = self.block.operator_strides["LW" if operator in ("L", "W") else operator]
        weights = [self.operators[operator], self.operators[f"{operator}_bias"]]
        x, padding = _pad(x, weights[0].shape[:-2], strides, f"{self.block.name}_{operator}")
        return _linear(x, weights, f"{self.block.name}_{operator}", strides, padding)

    def apply_L_and_W(self, x: KerasTensor, training: None) -> list[KerasTensor]:
        return [self.apply("L", x), self.apply("W", x)]

    def apply_gamma(self, z: KerasTensor) -> KerasTensor:
        name = f"{self.block.name}_gamma"
        alpha, beta = float(self.operators["alpha"]), float(self.operators["beta"])
        if self.gamma is keras.activations.exponential:
            # `bounded_exp`, with its 8 moved into the bias before and the scale after.
            z = layers.Rescaling(alpha, -EXACT_EXPONENT, name=f"{name}_alpha")(z)
            ceiling = layers.Activation("softsign", name=f"{name}_ceiling")(z)
            z = layers.Minimum(name=f"{name}_bound")([z, ceiling])
            beta *= math.exp(EXACT_EXPONENT)
        else:
            z = layers.Rescaling(alpha, name=f"{name}_alpha")(z)
        gamma = cast(Nonlinearity, self.gamma)
        return layers.Rescaling(beta, name=f"{name}_beta")(self.activate(gamma, z))

    def activate(self, activation: Nonlinearity, x: KerasTensor) -> KerasTensor:
        if isinstance(activation, layers.Layer):
            return _with_weights(activation.from_config(activation.get_config()), x, activation)
        if activation is keras.activations.leaky_relu:
            return layers.LeakyReLU(self.block.negative_slope)(x)
        if activation is keras.activations.relu:
            return layers.ReLU()(x)
        return x if activation is keras.activations.linear else layers.Activation(activation)(x)

    def norm(self, x: KerasTensor, training: None) -> KerasTensor:
        return _stock_parent(self.block.norm, x)


def _block(block: MCNBlock, inputs: KerasTensor | Sequence[KerasTensor]) -> KerasTensor:
    return MCNBlock.call(cast(MCNBlock, _StockBlock(block)), inputs)


def _stock_parent(layer: BatchNorm | FastConv2D, x: KerasTensor) -> KerasTensor:
    stock = layers.BatchNormalization if isinstance(layer, BatchNorm) else layers.Conv2D
    return _with_weights(stock.from_config(layer.get_config()), x, layer)


def _activation(layer: NamedClasses, x: KerasTensor) -> KerasTensor:
    return layers.Activation(layer.activation, name=layer.name)(x)


def _locally_connected(
    layer: LocallyConnected1D | LocallyConnected2D, x: KerasTensor
) -> KerasTensor:
    kernel, *bias = layer.get_weights()
    shape = layer.compute_output_shape(x.shape)[1:]
    is_first = layer.data_format == "channels_first"
    bias = [
        b.reshape(layer.filters, -1).T if is_first else b.reshape(-1, layer.filters) for b in bias
    ]
    x = _unshared(
        _gathered(layers.Flatten(**CHANNELS_LAST)(x), layer.windows), [kernel, *bias], layer.name
    )
    x = layers.Reshape(shape)(layers.Permute((2, 1))(x) if is_first else x)
    return layers.Activation(layer.activation)(x)


def _graph_level(layer: GraphLevel, x: KerasTensor) -> KerasTensor:
    first, bias, second, offset = map(ops.convert_to_numpy, layer.node_weights())
    x = _unshared(_gathered(x, layer.windows), [first, bias], f"{layer.name}_units")
    x = _unshared(layers.Activation(layer.activation)(x), [second[..., None], offset], layer.name)
    return layers.Flatten(**CHANNELS_LAST)(x)


def _gathered(x: KerasTensor, windows: np.ndarray) -> KerasTensor:
    return ops.take(ops.pad(x, ((0, 0), (0, 1))), windows, axis=1)


def _unshared(x: KerasTensor, weights: list[np.ndarray], name: str) -> KerasTensor:
    places, _, filters = weights[0].shape
    bias_axes = "pf" if len(weights) > 1 else None
    layer = layers.EinsumDense("bpk,pkf->bpf", (places, filters), bias_axes=bias_axes, name=name)
    return _with_weights(layer, x, weights)


def _our_grouped(layer: GroupedConv2D, x: KerasTensor) -> KerasTensor:
    strides = (layer.strides,) * 2
    x, padding = _pad(x, (layer.kernel_size,) * 2, strides, layer.name)
    return _split_groups(layer, x, strides, padding)


def _stock_grouped(layer: Convolution, x: KerasTensor) -> KerasTensor:
    x = _split_groups(layer, x, layer.strides, layer.padding, dilation_rate=layer.dilation_rate)
    linear = layer.activation is keras.activations.linear
    return x if linear else layers.Activation(layer.activation)(x)


def _split_groups(
    layer: Convolution | GroupedConv2D,
    x: KerasTensor,
    strides: tuple[int, ...],
    padding: str,
    **options: object,
) -> KerasTensor:
    kernel, *bias = layer.get_weights()
    channels, size = x.shape[-1], kernel.shape[-2]
    if size == 1 and len(strides) == 2 and strides[0] == strides[1]:
        kernel = kernel.reshape(*kernel.shape[:2], channels, -1)
        depthwise = layers.DepthwiseConv2D(
            kernel.shape[:2],
            strides,
            padding,
            depth_multiplier=kernel.shape[-1],
            use_bias=bool(bias),
            name=layer.name,
            **options,
        )
        return _with_weights(depthwise, x, [kernel, *bias])
    parts = []
    by_group = zip(*(np.split(w, layer.groups, axis=-1) for w in (kernel, *bias)), strict=True)
    for group, weights in enumerate(by_group):
        name = f"{layer.name}_group{group + 1}"
        part = _channels(x, group * size, (group + 1) * size, f"{name}_slice")
        parts.append(_linear(part, list(weights), name, strides, padding, **options))
    return layers.Concatenate(name=layer.name)(parts) if len(parts) > 1 else parts[0]


def _channels(x: KerasTensor, start: int, stop: int, name: str) -> KerasTensor:
    if len(x.shape) != 4:
        return x[..., start:stop]
    # No stock layer slices channels, but cropping "channels first" cuts the last two axes.
    return layers.Cropping2D(((0, 0), (start, x.shape[-1] - stop)), "channels_first", name=name)(x)


def _pad(
    x: KerasTensor, kernel_size: tuple[int, ...], strides: tuple[int, ...], name: str
) -> tuple[KerasTensor, str]:
    if matches_same_padding(x.shape[1:-1], kernel_size, strides):
        return x, "same"
    rank, margins = len(kernel_size), half_padding(kernel_size)
    kind = getattr(layers, f"ZeroPadding{rank}D")
    return kind(margins[0] if rank == 1 else margins, **CHANNELS_LAST, name=f"{name}_pad")(
        x
    ), "valid"


def _linear(
    x: KerasTensor,
    weights: list[np.ndarray],
    name: str,
    strides: tuple[int, ...],
    padding: str,
    **options: object,
) -> KerasTensor:
    *kernel_size, _, filters = weights[0].shape
    options |= {"use_bias": len(weights) > 1, "kernel_initializer": "zeros", "name": name}
    if not kernel_size:
        return _with_weights(layers.Dense(filters, **options), x, weights)
    kind = getattr(layers, f"Conv{len(kernel_size)}D")
    layer = kind(filters, kernel_size, strides, padding, **CHANNELS_LAST, **options)
    return _with_weights(layer, x, weights)


def _with_weights(
    layer: layers.Layer, x: KerasTensor, source: layers.Layer | list[np.ndarray]
) -> KerasTensor:
    y = layer(x)
    set_weights(layer, source if isinstance(source, list) else source.get_weights())
    return y


REWRITES: dict[type, Callable[..., KerasTensor]] = {
    MCNBlock: _block,
    BatchNorm: _stock_parent,
    FastConv2D: _stock_parent,
    NamedClasses: _activation,
    LocallyConnected1D: _locally_connected,
    LocallyConnected2D: _locally_connected,
    GraphLevel: _graph_level,
    GroupedConv2D: _our_grouped,
    **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), _stock_grouped),
}
