"""The block's two nonlinearities."""

from collections.abc import Callable

import keras
from keras import ops

from mcn_keras.layers.convolution import Tensor

EXACT_EXPONENT = 8.0


def bounded_exp(exponent: Tensor) -> Tensor:
    """`exp` up to 8. Beyond, it keeps rising smoothly towards e^9, which float16 can hold."""
    # softsign(v) lies above v for v < 0 and below it for v > 0, so the minimum switches at 8.
    ceiling = EXACT_EXPONENT + ops.softsign(exponent - EXACT_EXPONENT)
    return ops.exp(ops.minimum(exponent, ceiling))


def leaky_relu(x: Tensor, slope: float) -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return ops.leaky_relu(x, slope)
    import tensorflow as tf

    # TensorFlow's own gradient reads the input, which its graph optimizer then tries to fuse away;
    # it fails, and gives up every other fusion too. The output has the same sign.
    @tf.custom_gradient
    def forward(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        y = tf.nn.leaky_relu(x, slope)
        return y, lambda dy: tf.raw_ops.LeakyReluGrad(gradients=dy, features=y, alpha=slope)

    return forward(x)
