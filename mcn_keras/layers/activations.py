"""The block's two nonlinearities."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import keras
from keras import ops

from mcn_keras.layers.types import Tensor

if TYPE_CHECKING:
    import tensorflow as tf

EXACT_EXPONENT = 8.0


def bounded_exp(exponent: Tensor) -> Tensor:
    """`exp` up to 8. Beyond, it keeps rising smoothly towards e^9, which float16 can hold."""
    # softsign(v) lies above v for v < 0 and below it for v > 0, so the minimum switches at 8.
    ceiling = EXACT_EXPONENT + ops.softsign(exponent - EXACT_EXPONENT)
    return ops.exp(ops.minimum(exponent, ceiling))


def leaky_relu(x: Tensor, slope: float) -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return ops.leaky_relu(x, slope)
    y = _tensorflow_leaky_relu(x.dtype, slope)(x)
    y.set_shape(x.shape)
    return y


# One function for all shapes: TensorFlow never frees a graph in which a custom gradient was traced.
@functools.cache
def _tensorflow_leaky_relu(dtype: "tf.DType", slope: float) -> Callable[[Tensor], Tensor]:
    import tensorflow as tf

    # TensorFlow's own gradient reads the input, which its graph optimizer then tries to fuse away;
    # it fails, and gives up every other fusion too. The output has the same sign.
    @tf.custom_gradient
    def forward(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        y = tf.nn.leaky_relu(x, slope)
        return y, lambda dy: tf.raw_ops.LeakyReluGrad(gradients=dy, features=y, alpha=slope)

    return tf.function(forward, [tf.TensorSpec(None, dtype)], autograph=False)
