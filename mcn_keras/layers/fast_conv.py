"""The zoo's plain convolution."""

import keras

from mcn_keras.layers.convolution import Tensor, add_bias, convolve


@keras.saving.register_keras_serializable(package="mcn_keras")
class FastConv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, by the block's faster paths where they apply."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        options = (self.padding, self.strides, self.dilation_rate, self.groups, self.data_format)
        if options != ("same", (1, 1), (1, 1), 1, "channels_last"):
            return super().call(inputs)
        outputs = convolve(inputs, self.kernel, self.strides, training)
        return self.activation(add_bias(outputs, self.bias) if self.use_bias else outputs)
