"""How a linear operator is computed."""

from collections.abc import Sequence
from typing import Any

from keras import ops

from mcn_keras.layers.geometry import half_padding, matches_same_padding

Tensor = Any


def convolve(x: Tensor, kernel: Tensor, strides: Sequence[int]) -> Tensor:
    """A channels-last convolution padded by half its kernel; on vectors, a matrix product."""
    kernel_size = tuple(kernel.shape[:-2])
    if not kernel_size:
        return ops.matmul(x, kernel)
    padding = "same"
    if not matches_same_padding(tuple(x.shape[1:-1]), kernel_size, strides):
        x, padding = ops.pad(x, ((0, 0), *half_padding(kernel_size), (0, 0))), "valid"
    return ops.conv(x, kernel, tuple(strides), padding, data_format="channels_last")
