"""The zoo's plain convolution."""

import keras

from mcn_keras.layers.convolution import add_bias, convolve
from mcn_keras.layers.types import Tensor


@keras.saving.register_keras_serializable(package="mcn_keras")
class FastConv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, by the block's faster paths where they apply.

    They apply to a channels-last convolution with `padding="same"` and no strides, dilation or
    groups.

    Args:
        filters: The output's channels.
        kernel_size: The kernel's size, or its height and width.
        **kwargs: The other arguments of `keras.layers.Conv2D`.

    Example:

    ```python
    layer = mcn.layers.FastConv2D(64, 3, padding="same")
    assert layer(keras.Input((8, 8, 32))).shape == (None, 8, 8, 64)
    ```
    """

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        options = (self.padding, self.strides, self.dilation_rate, self.groups, self.data_format)
        if options != ("same", (1, 1), (1, 1), 1, "channels_last"):
            return super().call(inputs)
        outputs = convolve(inputs, self.kernel, self.strides, training)
        return self.activation(add_bias(outputs, self.bias) if self.use_bias else outputs)
