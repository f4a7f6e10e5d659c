"""Pieces that several architectures share."""

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.layers import BatchNorm, FastConv2D
from mcn_keras.layers.geometry import half_padding


def scaled(filters: int, width: float) -> int:
    return max(1, round(filters * width))


def he_initializer() -> keras.initializers.Initializer:
    return keras.initializers.VarianceScaling(2.0, "fan_out", "uniform")


def normalize(
    images: KerasTensor, mean: float | np.ndarray = 120.0, spread: float | np.ndarray = 64.0
) -> KerasTensor:
    """Centres 0-255 pixels. The defaults suit photographs in general."""
    scale, offset = np.divide(1, spread).tolist(), np.divide(-mean, spread).tolist()
    return layers.Rescaling(scale, offset, name="scale")(images)


def conv(
    x: KerasTensor, filters: int, name: str, size: int = 3, strides: int = 1, bias: bool = False
) -> KerasTensor:
    """A convolution padded by half its kernel at any stride."""
    padding = "same"
    if strides > 1 and size > 1:
        x = layers.ZeroPadding2D(half_padding((size, size)), name=f"{name}_pad")(x)
        padding = "valid"
    return FastConv2D(
        filters,
        size,
        strides,
        padding,
        use_bias=bias,
        kernel_initializer=he_initializer(),
        name=name,
    )(x)


def norm_relu(x: KerasTensor, name: str, negative_slope: float = 0.0) -> KerasTensor:
    x = BatchNorm(name=f"{name}_bn")(x)
    return layers.ReLU(negative_slope=negative_slope, name=f"{name}_relu")(x)


def conv_norm_relu(
    x: KerasTensor, filters: int, name: str, size: int = 3, strides: int = 1, bias: bool = False
) -> KerasTensor:
    return norm_relu(conv(x, filters, name, size, strides, bias), name)


def halve(x: KerasTensor, name: str) -> KerasTensor:
    # "same" rounds odd sizes up, as the strided convolutions do, so every tap stays alignable.
    return layers.MaxPooling2D(2, padding="same", name=name)(x)
