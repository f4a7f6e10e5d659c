"""Convolution to a few output positions as two matrix products: pick the patches, then weigh them.

oneDNN's kernel gradient runs far below the machine's rate when each row of output is this short.
"""

import functools
import math

import numpy as np
from keras import ops

from mcn_keras.layers.geometry import strided_size
from mcn_keras.layers.types import Tensor

MAX_OUTPUT_POSITIONS = 16


def is_faster(size: tuple[int, ...], strides: tuple[int, ...], filters: int) -> bool:
    # Picking costs `positions / filters` of what weighing does.
    few_outputs = math.prod(strided_size(size, strides)) <= MAX_OUTPUT_POSITIONS
    return few_outputs and math.prod(size) <= filters // 2


@functools.cache
def _picker(
    size: tuple[int, ...],
    kernel_size: tuple[int, ...],
    strides: tuple[int, ...],
    before: tuple[int, ...],
) -> np.ndarray:
    """A row for each tap of each output position, with a 1 at the input position that it reads."""
    starts = np.array(list(np.ndindex(*strided_size(size, strides)))) * strides - before
    reads = starts[:, None] + np.array(list(np.ndindex(*kernel_size)))
    positions = np.array(list(np.ndindex(*size)))
    return (reads.reshape(-1, 1, len(size)) == positions).all(axis=-1).astype("float32")


def patch_convolve(
    x: Tensor, kernel: Tensor, strides: tuple[int, ...], before: tuple[int, ...]
) -> Tensor:
    """`before` is the padding at the start of each axis."""
    *kernel_size, channels, filters = kernel.shape
    size, weights = tuple(x.shape[1:-1]), ops.reshape(kernel, (-1, filters))
    picker = ops.array(_picker(size, tuple(kernel_size), strides, before), x.dtype)
    patches = ops.matmul(picker, ops.reshape(x, (-1, math.prod(size), channels)))
    y = ops.matmul(ops.reshape(patches, (-1, weights.shape[0])), weights)
    return ops.reshape(y, (-1, *strided_size(size, strides), filters))
