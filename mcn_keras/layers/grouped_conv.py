"""A grouped convolution that needs no XLA."""

from typing import cast

import keras
from keras import ops

from mcn_keras.layers import geometry
from mcn_keras.layers.convolution import convolve
from mcn_keras.layers.types import Config, Initializer, Tensor


@keras.saving.register_keras_serializable(package="mcn_keras")
class GroupedConv2D(keras.layers.Layer):
    """A channels-last grouped convolution without bias, padded by half its kernel.

    Keras compiles its own grouped convolution with XLA on TensorFlow, which is slow on a CPU
    and which TF Serving refuses by default. There, this layer runs one convolution per group.

    Args:
        filters: The output's channels.
        groups: The number of groups. It must divide both `filters` and the input's channels.
        kernel_size: The side of the square kernel.
        strides: The stride along both axes.
        kernel_initializer: Initializer of the kernel.
        **kwargs: The base layer's arguments, such as `name` and `dtype`.

    Example:

    ```python
    layer = mcn.layers.GroupedConv2D(64, groups=8, strides=2)
    assert layer(keras.Input((16, 16, 32))).shape == (None, 8, 8, 64)
    ```
    """

    def __init__(
        self,
        filters: int,
        groups: int,
        kernel_size: int = 3,
        strides: int = 1,
        kernel_initializer: Initializer = "glorot_uniform",
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = geometry.positive_int("filters", filters)
        self.groups = geometry.positive_int("groups", groups)
        self.kernel_size = geometry.positive_int("kernel_size", kernel_size)
        self.strides = geometry.positive_int("strides", strides)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.input_spec = keras.InputSpec(ndim=4)

    def build(self, input_shape: geometry.Shape) -> None:
        channels = cast(int, input_shape[-1])
        if channels % self.groups or self.filters % self.groups:
            raise ValueError(
                f"`groups` must divide the {channels} input channels and the {self.filters} "
                f"filters. Received: groups={self.groups}"
            )
        shape = (self.kernel_size, self.kernel_size, channels // self.groups, self.filters)
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel")

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        strides = (self.strides, self.strides)
        if keras.backend.backend() != "tensorflow":
            return convolve(x, self.kernel, strides)
        parts = zip(*(ops.split(t, self.groups, axis=-1) for t in (x, self.kernel)), strict=True)
        return ops.concatenate(
            [convolve(part, kernel, strides, training) for part, kernel in parts], axis=-1
        )

    def compute_output_shape(self, input_shape: geometry.Shape) -> geometry.Shape:
        size = geometry.strided_size(input_shape[1:-1], (self.strides, self.strides))
        return (input_shape[0], *size, self.filters)

    def get_config(self) -> Config:
        return super().get_config() | {
            "filters": self.filters,
            "groups": self.groups,
            "kernel_size": self.kernel_size,
            "strides": self.strides,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
        }
