"""Running a model at another precision for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import keras

from mcn_keras.graph.names import INPUT_UNITS, LOGITS, OUTPUT_UNITS, PREDICTIONS, VALUES
from mcn_keras.graph.trace import all_layers

ALWAYS_FLOAT32 = (INPUT_UNITS, LOGITS, PREDICTIONS, OUTPUT_UNITS, VALUES)


@contextmanager
def computing_in(precision: str, model: keras.Model) -> Iterator[None]:
    """Changes the policy of all but the ends, and restores it. The weights stay float32."""
    previous = {
        layer: layer.dtype_policy
        for layer in all_layers(model)
        if layer.name not in ALWAYS_FLOAT32
        and layer.variable_dtype == "float32"
        and not isinstance(layer, keras.layers.InputLayer)
        and not _is_preprocessing(layer)
    }
    for layer in previous:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in previous.items():
            layer.dtype_policy = policy


def _is_preprocessing(layer: keras.layers.Layer) -> bool:
    """TensorFlow's image transforms have no bfloat16 kernels."""
    return ".preprocessing." in type(layer).__module__ and not isinstance(
        layer, keras.layers.Rescaling
    )


@contextmanager
def exact_products() -> Iterator[None]:
    """On accelerators, JAX and TensorFlow round the factors of a float32 product by default."""
    with ExitStack() as stack:
        if keras.backend.backend() == "jax":
            import jax

            stack.enter_context(jax.default_matmul_precision("highest"))
        elif keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            enable = tf.config.experimental.enable_tensor_float_32_execution
            stack.callback(enable, tf.config.experimental.tensor_float_32_execution_enabled())
            enable(False)
        yield


@contextmanager
def float32_policy() -> Iterator[None]:
    """Layers made inside are float32, whatever the global policy."""
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
