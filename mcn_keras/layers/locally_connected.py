"""Convolutions without weight sharing, with the arguments and weights that Keras 2 gave them."""

import math
from typing import ClassVar, cast

import keras
import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from mcn_keras.layers import geometry
from mcn_keras.layers.geometry import PerAxis, Shape, Size
from mcn_keras.layers.types import Activation, Config, Constraint, Initializer, Regularizer, Tensor
from mcn_keras.layers.windows import apply_to_windows

MAX_WEIGHTS = 2**31 - 1
PARTS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class _LocallyConnected(keras.layers.Layer):
    rank: ClassVar[int]

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        strides: PerAxis = 1,
        padding: str = "valid",
        data_format: str | None = None,
        activation: Activation = None,
        use_bias: bool = True,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        activity_regularizer: Regularizer = None,
        kernel_constraint: Constraint = None,
        bias_constraint: Constraint = None,
        implementation: int = 1,
        **kwargs: object,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.filters = geometry.positive_int("filters", filters)
        self.kernel_size, self.strides = (
            geometry.per_axis(name, geometry.positive_ints(name, value), self.rank)
            for name, value in (("kernel_size", kernel_size), ("strides", strides))
        )
        self.padding = str(padding).lower()
        self.data_format = str(data_format or keras.config.image_data_format()).lower()
        self.implementation, self.use_bias = implementation, use_bias
        for name, allowed in (
            ("padding", ("valid", "same")),
            ("data_format", ("channels_last", "channels_first")),
            ("implementation", (1, 2, 3)),
        ):
            if (value := getattr(self, name)) not in allowed:
                raise ValueError(f"`{name}` must be one of {allowed}. Received: {name}={value!r}")
        self.activation = keras.activations.get(activation)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    @property
    def _channels_first(self) -> bool:
        return self.data_format == "channels_first"

    def _split(self, shape: Shape) -> tuple[Size, int]:
        """The spatial size and the channels."""
        if len(shape) != self.rank + 2 or None in shape[1:]:
            raise ValueError(
                f"{type(self).__name__} has weights for each position, so it needs {self.rank + 1} "
                f"known axes after the batch. Received an input of shape {shape}."
            )
        known = cast(Size, shape)
        return (known[2:], known[1]) if self._channels_first else (known[1:-1], known[-1])

    def _output_size(self, size: Size) -> Size:
        if self.padding == "valid":
            starts = tuple(n - k + 1 for n, k in zip(size, self.kernel_size, strict=True))
            if min(starts) < 1:
                raise ValueError(f"kernel_size={self.kernel_size} does not fit an input of {size}.")
            size = starts
        return geometry.strided_size(size, self.strides)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        size = self._output_size(self._split(tuple(input_shape))[0])
        axes = (self.filters, *size) if self._channels_first else (*size, self.filters)
        return (input_shape[0], *axes)

    def build(self, input_shape: Shape) -> None:
        size, channels = self._split(tuple(input_shape))
        places = self._output_size(size)
        shape = (math.prod(places), math.prod(self.kernel_size) * channels, self.filters)
        if math.prod(shape) > MAX_WEIGHTS:
            raise ValueError(
                f"A kernel of shape {shape} is over the limit of {MAX_WEIGHTS:,} weights."
            )
        self.windows = self._windows(size, channels, places).reshape(shape[:2])
        self.kernel = self._add("kernel", shape)
        self.bias = self._add("bias", (*places, self.filters)) if self.use_bias else None
        self._input_shape: Shape = (None, *input_shape[1:])
        self.input_spec = keras.InputSpec(shape=self._input_shape)

    def _add(self, name: str, shape: Size) -> keras.Variable:
        parts = {part: getattr(self, f"{name}_{part}") for part in PARTS}
        return self.add_weight(shape, name=name, **parts)

    def _windows(self, size: Size, channels: int, places: Size) -> np.ndarray:
        """Which entries of a flattened input each position reads, in the kernel's order."""
        count = channels * math.prod(size)
        entries = np.arange(count, dtype="int32")
        if self._channels_first:
            entries = np.moveaxis(entries.reshape(channels, *size), 0, -1)
        extras = [
            max((out - 1) * stride + k - n, 0)
            for out, stride, k, n in zip(places, self.strides, self.kernel_size, size, strict=True)
        ]
        margins = [(extra // 2, extra - extra // 2) for extra in extras]
        padded = np.pad(entries.reshape(*size, channels), [*margins, (0, 0)], constant_values=count)
        windows = sliding_window_view(padded, self.kernel_size, tuple(range(self.rank)))
        windows = windows[tuple(slice(None, None, stride) for stride in self.strides)]
        return windows if self._channels_first else np.moveaxis(windows, self.rank, -1)

    def call(self, inputs: Tensor) -> Tensor:
        shape = self.compute_output_shape(self._input_shape)[1:]
        flat = ops.reshape(inputs, (-1, math.prod(cast(Size, self._input_shape[1:]))))
        y = apply_to_windows(flat, self.windows, self.kernel)
        y = ops.transpose(y, (2, 1, 0) if self._channels_first else (2, 0, 1))
        y = ops.reshape(y, (-1, *shape))
        if self.use_bias:
            # Keras 2 reshapes a channels-first bias too, where one might expect a transposition.
            y = y + ops.reshape(self.bias, shape)
        return self.activation(y)

    def get_config(self) -> Config:
        plain = ("filters", "kernel_size", "strides", "padding", "data_format", "use_bias")
        config = {key: getattr(self, key) for key in (*plain, "implementation")}
        config["activation"] = keras.activations.serialize(self.activation)
        for part, module in PARTS.items():
            for key in (f"kernel_{part}", f"bias_{part}"):
                config[key] = module.serialize(getattr(self, key))
        return super().get_config() | config


@keras.saving.register_keras_serializable(package="mcn_keras")
class LocallyConnected1D(_LocallyConnected):
    """`Conv1D` with a kernel and a bias for each output position.

    The input's length must be known. The weights are laid out as in `LocallyConnected2D`.

    Args:
        filters: The output's channels.
        kernel_size: The window's length.
        strides: The step between windows.
        **kwargs: The other arguments of `LocallyConnected2D`.

    Example:

    ```python
    layer = mcn.LocallyConnected1D(16, 3)
    assert layer(keras.Input((10, 4))).shape == (None, 8, 16)
    ```
    """

    rank = 1


@keras.saving.register_keras_serializable(package="mcn_keras")
class LocallyConnected2D(_LocallyConnected):
    """`Conv2D` with a kernel and a bias for each output position.

    The arguments are those of `Conv2D`, without dilation and groups. The input's size must be
    known.

    Args:
        filters: The output's channels.
        kernel_size: The window's size, or its height and width.
        strides: The step between windows, or one for each axis.
        padding: `"valid"` or `"same"`.
        data_format: `"channels_last"` or `"channels_first"`. Default: Keras's setting.
        activation: The activation of the output, if any.
        use_bias: Whether to add a bias.
        kernel_initializer: Initializer of the kernel.
        bias_initializer: Initializer of the bias.
        kernel_regularizer: Regularizer of the kernel.
        bias_regularizer: Regularizer of the bias.
        activity_regularizer: Regularizer of the output.
        kernel_constraint: Constraint on the kernel.
        bias_constraint: Constraint on the bias.
        implementation: 1, 2 or 3. It changes nothing: the weights are always laid out as Keras 2's
            default did, with a kernel of `(positions, window entries, filters)`.
        **kwargs: The base layer's arguments, such as `name` and `dtype`.

    Example:

    ```python
    layer = mcn.LocallyConnected2D(16, (3, 3))
    assert layer(keras.Input((8, 8, 3))).shape == (None, 6, 6, 16)
    assert layer.kernel.shape == (36, 27, 16)
    ```
    """

    rank = 2
