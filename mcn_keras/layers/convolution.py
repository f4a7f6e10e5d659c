"""How a linear operator is computed: the same function by whichever path is fastest."""

from collections.abc import Sequence

import keras
from keras import ops

from mcn_keras.layers import patches, spectral
from mcn_keras.layers.geometry import half_padding, matches_same_padding
from mcn_keras.layers.hardware import cpu_has_bfloat16, on_cpu
from mcn_keras.layers.types import Tensor

# What `fit` uses unless told otherwise.
USUAL_BATCH = 32


def convolve(
    x: Tensor, kernel: Tensor, strides: Sequence[int], training: bool | None = None
) -> Tensor:
    """A channels-last convolution padded by half its kernel; on vectors, a matrix product."""
    size, kernel_size = tuple(x.shape[1:-1]), tuple(kernel.shape[:-2])
    if not kernel_size:
        return ops.matmul(x, kernel)
    strides, margins = tuple(strides), half_padding(kernel_size)
    use_same = matches_same_padding(size, kernel_size, strides)
    if all(isinstance(n, int) for n in size):
        # A server's batch, of unknown size, is often a single image.
        batch = x.shape[0] if isinstance(x.shape[0], int) else USUAL_BATCH if training else 1
        # Accelerators' own convolutions, and PyTorch's, beat anything made of matrix products.
        is_own_faster = not on_cpu() or keras.backend.backend() == "torch"
        by_products = not is_own_faster and x.shape[-1] == kernel.shape[-2]
        # oneDNN's kernel gradient is slower than a plain product's.
        if by_products and training and max(*kernel_size, *strides) == 1:
            rows = ops.matmul(
                ops.reshape(x, (-1, x.shape[-1])), ops.reshape(kernel, kernel.shape[-2:])
            )
            return ops.reshape(rows, (-1, *size, kernel.shape[-1]))
        if by_products and max(strides) == 1 and spectral.is_faster(batch, size, kernel.shape):
            return spectral.spectral_convolve(x, kernel)
        taps, margins = zip(*map(_live_taps, size, kernel_size, strides), strict=True)
        if any(tap != slice(0, k) for tap, k in zip(taps, kernel_size, strict=True)):
            kernel, use_same = kernel[taps], False
        if (
            by_products
            and max(kernel_size) > 1
            and patches.is_faster(size, strides, kernel.shape[-1])
        ):
            return patches.patch_convolve(x, kernel, strides, tuple(first for first, _ in margins))
    # Left to pad a shallow volume itself, oneDNN gets its bfloat16 kernel gradient wrong.
    if len(size) == 3 and not (isinstance(size[0], int) and size[0] >= kernel_size[0]):
        use_same = False
    if not use_same:
        x = ops.pad(x, ((0, 0), *margins, (0, 0)))
    padding = "same" if use_same else "valid"
    dtype = keras.backend.standardize_dtype(x.dtype)
    # Emulating bfloat16, TensorFlow and PyTorch round each partial sum, for seven times the error.
    if dtype == "bfloat16" and on_cpu() and not cpu_has_bfloat16():
        x, kernel = ops.cast(x, "float32"), ops.cast(kernel, "float32")
    return ops.cast(ops.conv(x, kernel, strides, padding, data_format="channels_last"), dtype)


def add_bias(x: Tensor, bias: keras.Variable) -> Tensor:
    # `ops.add` picks TensorFlow's BiasAdd, whose gradient a CPU sums in bfloat16: over a batch of
    # feature maps, most of it is rounded away.
    return x + ops.convert_to_tensor(bias)


def _live_taps(n: int, k: int, stride: int) -> tuple[slice, tuple[int, int]]:
    """Along one axis: the kernel taps that ever meet data, and the padding that they need.

    Dropping the others saves work, and oneDNN leaves their bfloat16 gradients uninitialised.
    """
    before, last_start = (k - 1) // 2, (n - 1) // stride * stride
    first, stop = max(0, before - last_start), min(k, n + before)
    return slice(first, stop), (before - first, max(0, last_start + stop - before - n))
