"""A folded model's forward pass, laid out for a server's CPU. This imports TensorFlow."""

import math
from collections.abc import Callable
from functools import partial

import keras
import tensorflow as tf
from keras import layers

from mcn_keras.graph.outputs import single_output
from mcn_keras.graph.trace import Call, trace
from mcn_keras.layers import spectral

# oneDNN rearranges a variable kernel for every request, and a constant one only once. But a
# server holds several copies of each constant while it loads.
MAX_CONSTANT_WEIGHTS = 2**24
LARGE_BATCH = 32


def _fits_constants(folded: keras.Model, views: int) -> bool:
    return views * sum(math.prod(w.shape) for w in folded.weights) <= MAX_CONSTANT_WEIGHTS


def has_two_paths(folded: keras.Model, views: int) -> bool:
    any_batch = folded.inputs[0].shape[0] is None
    return any_batch and _fits_constants(folded, views) and any(map(_gains, trace(folded).calls))


def fast_output(folded: keras.Model, views: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """`single_output`, with constant weights, and with the Fourier path for large batches."""
    if not _fits_constants(folded, views):
        return partial(single_output, folded)
    # Read while tracing, the variables would be saved beside their constants.
    values = [weight.numpy() for weight in folded.weights]
    graph = trace(folded) if has_two_paths(folded, views) else None

    def output(x: tf.Tensor) -> tf.Tensor:
        constants = list(zip(folded.weights, map(tf.constant, values), strict=True))
        with keras.StatelessScope(constants, initialize_variables=False):
            if graph is None:
                return single_output(folded, x)
            # A kernel that enters a branch is no longer a constant, so small batches take none.
            # For a large batch, their path idles on one image: oneDNN mishandles empty ones.
            is_large = tf.shape(x)[0] >= LARGE_BATCH
            small = single_output(folded, x[: tf.where(is_large, 1, LARGE_BATCH)])
            return tf.cond(
                is_large, lambda: keras.tree.flatten(graph.replay(x, _apply))[0], lambda: small
            )

    return output


def _gains(call: Call) -> bool:
    layer = call.operation
    if type(layer) is not layers.Conv2D or None in (size := call.inputs[0].shape[1:3]):
        return False
    options = (layer.padding, layer.strides, layer.dilation_rate, layer.data_format)
    is_plain = options == ("same", (1, 1), (1, 1), "channels_last")
    return is_plain and spectral.is_faster(LARGE_BATCH, size, tuple(layer.kernel.shape))


def _apply(call: Call, *args: object, **kwargs: object) -> tf.Tensor:
    layer = call.operation
    if not _gains(call):
        return layer(*args, **kwargs)
    y = spectral.spectral_convolve(args[0], tf.convert_to_tensor(layer.kernel))
    return layer.activation(tf.nn.bias_add(y, layer.bias) if layer.use_bias else y)
