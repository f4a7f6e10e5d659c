"""Convolution of a small feature map as four matrix products, through its Fourier transform.

With one shared row and column of zeros, a padded 3x3 convolution of an n x n map is a cyclic one
of size n + 1. In the Fourier basis that takes about 1.5 (n + 1)^2 multiplications for each pair
of channels, not 9 n^2: 3.9 times fewer on 4x4 maps and 4.8 times on 8x8. Winograd's F(4x4, 3x3)
saves as much, but is too badly conditioned for bfloat16; the Fourier basis is orthogonal.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from keras import ops

from mcn_keras.layers.types import Tensor

MAX_POSITIONS = 256
MAX_TRANSFORMED_WEIGHTS = 2**27
# What moving one transformed activation or weight through memory costs, in multiply-adds.
ACTIVATION_TRAFFIC, WEIGHT_TRAFFIC = 55, 70


def is_faster(batch: int, size: tuple[int, ...], kernel_shape: tuple[int, ...]) -> bool:
    """Whether this path beats a CPU's direct convolution, by a model fitted to timings."""
    *kernel_size, channels, filters = kernel_shape
    positions, pairs = math.prod(size), channels * filters
    # On a side of 1, the direct path drops two taps in three.
    if positions > MAX_POSITIONS or min(size) <= max(kernel_size) // 2:
        return False
    products = 1.5 * math.prod(n + k // 2 for n, k in zip(size, kernel_size, strict=True))
    activations = batch * (channels + filters) * (positions + ACTIVATION_TRAFFIC)
    cost = products * (pairs * (batch + WEIGHT_TRAFFIC) + activations)
    # The direct path loses efficiency as its rows get shorter.
    direct = batch * (positions + 4) * math.prod(kernel_size) * pairs
    return cost < direct and products * pairs <= MAX_TRANSFORMED_WEIGHTS


class Transforms(NamedTuple):
    """`y = output @ ((input @ x) * (kernel @ w))`, for one channel with its positions flattened."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


@functools.cache
def transforms(size: tuple[int, ...], kernel_size: tuple[int, ...]) -> Transforms:
    period = np.add(size, np.array(kernel_size) // 2)
    positions = np.array(list(np.ndindex(*size)))
    offsets = np.array(list(np.ndindex(*kernel_size))) - (np.array(kernel_size) - 1) // 2
    rows = []
    for frequency in np.ndindex(*period):
        conjugate = tuple(-np.array(frequency) % period)
        if conjugate < frequency:
            continue
        angles = 2 * np.pi * np.array(frequency) / period
        if conjugate == frequency:
            wave = np.cos(positions @ angles)
            rows.append((wave, np.cos(offsets @ angles), wave / period.prod()))
            continue
        # A complex product in three real ones, on axes 120 degrees apart so that none is favoured.
        for phase in 2 * np.pi * np.arange(3) / 3:
            rows.append(
                (
                    np.cos(positions @ angles + phase),
                    np.cos(offsets @ angles - phase),
                    np.cos(positions @ angles - phase) * 8 / (3 * period.prod()),
                )
            )
    inputs, kernels, outputs = (np.array(part, "float32") for part in zip(*rows, strict=True))
    return Transforms(inputs, kernels, outputs.T)


def spectral_convolve(x: Tensor, kernel: Tensor) -> Tensor:
    *kernel_size, channels, filters = kernel.shape
    size = tuple(x.shape[1:-1])
    to_x, to_kernel, to_y = (ops.array(t, x.dtype) for t in transforms(size, tuple(kernel_size)))
    positions, products = math.prod(size), to_x.shape[0]
    x = ops.transpose(ops.reshape(x, (-1, positions, channels)), (1, 0, 2))
    x = ops.reshape(ops.matmul(to_x, ops.reshape(x, (positions, -1))), (products, -1, channels))
    kernel = ops.matmul(to_kernel, ops.reshape(kernel, (-1, channels * filters)))
    y = ops.matmul(x, ops.reshape(kernel, (products, channels, filters)))
    y = ops.reshape(ops.matmul(to_y, ops.reshape(y, (products, -1))), (positions, -1, filters))
    return ops.reshape(ops.transpose(y, (1, 0, 2)), (-1, *size, filters))
