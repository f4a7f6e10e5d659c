"""Batch normalisation with TensorFlow's fused kernel."""

import keras

from mcn_keras.layers.types import Tensor


@keras.saving.register_keras_serializable(package="mcn_keras")
class BatchNorm(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`, with the paper's momentum and epsilon as defaults.

    Keras 3 builds it from elementwise float32 operations, which TensorFlow does not fuse without
    XLA. This layer calls the fused kernel, several times faster on a CPU.

    Args:
        momentum: The momentum of the moving mean and variance.
        epsilon: What is added to the variance, to avoid dividing by zero.
        **kwargs: The other arguments of `keras.layers.BatchNormalization`.

    Example:

    ```python
    y = mcn.layers.BatchNorm()(keras.random.normal((4, 8, 8, 16)), training=True)
    ```
    """

    def __init__(self, momentum: float = 0.9, epsilon: float = 1e-5, **kwargs: object) -> None:
        super().__init__(momentum=momentum, epsilon=epsilon, **kwargs)

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if mask is not None or not self._can_fuse(inputs):
            return super().call(inputs, training=training, mask=mask)
        import tensorflow as tf

        if len(inputs.shape) != 4:
            as_map = tf.reshape(inputs, (-1, 1, 1, inputs.shape[-1]))
            outputs = tf.reshape(self._fused(as_map, training), tf.shape(inputs))
            return tf.ensure_shape(outputs, inputs.shape)
        return self._fused(inputs, training)

    def _fused(self, inputs: Tensor, training: bool | None) -> Tensor:
        import tensorflow as tf

        channels = inputs.shape[-1]
        scale = self.gamma.value if self.scale else tf.ones(channels)
        offset = self.beta.value if self.center else tf.zeros(channels)
        fused = tf.compat.v1.nn.fused_batch_norm
        if not (training and self.trainable):
            moving = self.moving_mean.value, self.moving_variance.value
            return fused(inputs, scale, offset, *moving, self.epsilon, is_training=False)[0]
        outputs, mean, variance = fused(inputs, scale, offset, epsilon=self.epsilon)
        # The kernel returns the unbiased variance; Keras tracks the biased one.
        count = tf.cast(tf.size(inputs, tf.int64) // channels, "float32")
        variance *= (count - 1) / count
        for average, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            average.assign(average * self.momentum + value * (1 - self.momentum))
        return outputs

    def _can_fuse(self, inputs: Tensor) -> bool:
        return (
            keras.backend.backend() == "tensorflow"
            and self.axis in (-1, len(inputs.shape) - 1)
            and self.variable_dtype == "float32"
            and self.compute_dtype in ("float32", "bfloat16", "float16")
            and inputs.dtype == self.compute_dtype
            and not (self.synchronized or getattr(self, "renorm", False))
        )
