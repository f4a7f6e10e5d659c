"""The MCN block (Xie et al., "Maximum-and-Concatenation Networks", ICML 2020)."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, cast

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from mcn_keras.layers import geometry
from mcn_keras.layers.activations import bounded_exp, leaky_relu
from mcn_keras.layers.batch_norm import BatchNorm
from mcn_keras.layers.convolution import add_bias, convolve
from mcn_keras.layers.geometry import PerAxis, Shape
from mcn_keras.layers.types import (
    Activation,
    Config,
    Initializer,
    Nonlinearity,
    Regularizer,
    Tensor,
)

type Shapes = Shape | Sequence[Shape]
type Index = EllipsisType | tuple[EllipsisType, slice]


@keras.saving.register_keras_serializable(package="mcn_keras")
class MCNBlock(keras.layers.Layer):
    """Equation 2: `[L(x); gamma(A~(x0)) + max(W(x), sigma(A(skip)))]`.

    Call it on `[x, skip, x0]`, or on one tensor that serves as all three. On vectors the four
    operators are dense; on channels-last 1-D, 2-D and 3-D feature maps they are convolutions
    padded by half their kernel. The output has `linear_filters + max_filters` channels.

    Args:
        linear_filters: Channels of `L`.
        max_filters: Channels of `W`, `A` and `A~`.
        kernel_size: Kernel of `L` and `W`, and the default for the other two.
        strides: Strides of `L` and `W`. They set the output's size, `ceil(size / strides)`.
        normalize: Whether batch normalisation and `activation` follow the concatenation.
        sigma: The activation inside the maximum.
        gamma: The `f` of `gamma(z) = beta * f(alpha * z)`: `"exp"`, any Keras activation, or
            `None` to leave out that branch and its weights.
        activation: The activation after the normalisation.
        negative_slope: The slope used where an activation is `"leaky_relu"`.
        skip_kernel_size: Kernel of `A`.
        x0_kernel_size: Kernel of `A~`.
        skip_strides: Strides of `A`; inferred from the sizes by default.
        x0_strides: Strides of `A~`; inferred from the sizes by default.
        alpha_initializer: Initializer of the scalar `alpha`, or its starting value.
        beta_initializer: Initializer of the scalar `beta`, or its starting value.
        kernel_initializer: Initializer of the kernels.
        bias_initializer: Initializer of the biases.
        kernel_regularizer: Regularizer of the kernels.
        bias_regularizer: Regularizer of the biases.
        **kwargs: The base layer's arguments, such as `name` and `dtype`.

    Example:

    ```python
    x, skip, x0 = keras.Input((8, 8, 32)), keras.Input((16, 16, 16)), keras.Input((32, 32, 3))
    y = mcn.MCNBlock(linear_filters=16, max_filters=48)([x, skip, x0])
    assert y.shape == (None, 8, 8, 64)
    ```
    """

    def __init__(
        self,
        linear_filters: int = 128,
        max_filters: int = 256,
        kernel_size: PerAxis = 3,
        strides: PerAxis = 1,
        normalize: bool = True,
        *,
        sigma: Activation = "leaky_relu",
        gamma: Activation = "exp",
        activation: Activation = "leaky_relu",
        negative_slope: float = 0.15,
        skip_kernel_size: PerAxis | None = None,
        x0_kernel_size: PerAxis | None = None,
        skip_strides: PerAxis | None = None,
        x0_strides: PerAxis | None = None,
        alpha_initializer: Initializer | float = 0.01,
        beta_initializer: Initializer | float = 0.01,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer = None,
        bias_regularizer: Regularizer = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        if not negative_slope >= 0:
            raise ValueError(f"`negative_slope` must be at least 0. Received: {negative_slope=}")
        self.linear_filters = geometry.positive_int("linear_filters", linear_filters)
        self.max_filters = geometry.positive_int("max_filters", max_filters)
        self.kernel_size = geometry.positive_ints("kernel_size", kernel_size)
        self.strides = geometry.positive_ints("strides", strides)
        self.skip_kernel_size = _optional_ints("skip_kernel_size", skip_kernel_size)
        self.x0_kernel_size = _optional_ints("x0_kernel_size", x0_kernel_size)
        self.skip_strides = _optional_ints("skip_strides", skip_strides)
        self.x0_strides = _optional_ints("x0_strides", x0_strides)
        self.normalize = normalize
        self.negative_slope = float(negative_slope)
        self.sigma = keras.activations.get(sigma)
        self.gamma = None if gamma is None else _get_gamma(gamma)
        self.activation = keras.activations.get(activation)
        self.alpha_initializer = _get_initializer(alpha_initializer)
        self.beta_initializer = _get_initializer(beta_initializer)
        self.kernel_initializer = _get_initializer(kernel_initializer)
        self.bias_initializer = _get_initializer(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        if normalize:
            self.norm = BatchNorm(dtype=self.dtype_policy, trainable=self.trainable, name="norm")

    def call(self, inputs: Tensor | Sequence[Tensor], training: bool | None = None) -> Tensor:
        x, skip, x0 = self.unpack(inputs)
        L_x, W_x = self.apply_L_and_W(x, training)
        lower = ops.maximum(W_x, self.activate(self.sigma, self.apply("A", skip, training)))
        if self.gamma is not None:
            lower = ops.add(self.apply_gamma(self.apply("A_tilde", x0, training)), lower)
        y = ops.concatenate([L_x, lower], axis=-1)
        if self.normalize:
            y = self.activate(self.activation, self.norm(y, training=training))
        return y

    # `call` computes through the next five methods. Folding supplies its own, made of stock
    # layers, and runs the same `call`.

    def unpack(self, inputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
        x, skip, x0 = _three(inputs, keras.tree.is_nested(inputs))
        # The sizes may differ from those at `build`, and a size of 1 would broadcast unnoticed.
        size = geometry.strided_size(tuple(x.shape[1:-1]), self.operator_strides["LW"])
        for name, tensor, operator in (("skip", skip, "A"), ("x0", x0, "A_tilde")):
            if strides := self.operator_strides.get(operator):
                geometry.aligning_strides(name, tuple(tensor.shape), size, strides)
        return x, skip, x0

    def apply(self, operator: str, x: Tensor, training: bool | None) -> Tensor:
        kernel, bias = self._weights_of(operator)
        return add_bias(convolve(x, kernel, self.operator_strides[operator], training), bias)

    def apply_L_and_W(self, x: Tensor, training: bool | None) -> list[Tensor]:
        return ops.split(self.apply("LW", x, training), [self.linear_filters], axis=-1)

    def apply_gamma(self, z: Tensor) -> Tensor:
        # The gradients of alpha and beta sum over every element, which overflows float16.
        dtype = "float32" if self.compute_dtype == "float16" else self.compute_dtype
        alpha, beta, z = (ops.cast(value, dtype) for value in (self.alpha, self.beta, z))
        if self.gamma is keras.activations.exponential:
            return ops.cast(beta * bounded_exp(alpha * z), self.compute_dtype)
        gamma = cast(Nonlinearity, self.gamma)
        return ops.cast(beta * self.activate(gamma, alpha * z), self.compute_dtype)

    def activate(self, activation: Nonlinearity, x: Tensor) -> Tensor:
        if activation is keras.activations.leaky_relu:
            return leaky_relu(x, self.negative_slope)
        return activation(x)

    def build(self, input_shape: Shapes) -> None:
        x, skip, x0 = _three_shapes(input_shape)
        self.operator_strides = self._resolve_strides(input_shape)
        self._add_operator("LW", x, "kernel_size", self.linear_filters + self.max_filters)
        self._add_operator("A", skip, "skip_kernel_size", self.max_filters)
        if self.gamma is not None:
            self._add_operator("A_tilde", x0, "x0_kernel_size", self.max_filters)
            self.alpha = self.add_weight((), self.alpha_initializer, name="alpha", autocast=False)
            self.beta = self.add_weight((), self.beta_initializer, name="beta", autocast=False)
        output_shape = self.compute_output_shape(input_shape)
        lower_shape = (*output_shape[:-1], self.max_filters)
        parts = [(self.sigma, lower_shape), (self.gamma, lower_shape)]
        if self.normalize:
            parts += [(self.norm, output_shape), (self.activation, output_shape)]
        for part, shape in parts:
            if isinstance(part, keras.layers.Layer) and not part.built:
                part.build(shape)
                part.trainable = self.trainable

    def compute_output_shape(self, input_shape: Shapes) -> Shape:
        x = _three_shapes(input_shape)[0]
        size = geometry.strided_size(
            x[1:-1], geometry.per_axis("strides", self.strides, len(x) - 2)
        )
        return (x[0], *size, self.linear_filters + self.max_filters)

    def _resolve_strides(self, input_shape: Shapes) -> dict[str, tuple[int, ...]]:
        x, skip, x0 = _three_shapes(input_shape)
        if len(x) == 2 and self.strides != 1:
            raise ValueError(f"Vectors of shape {x} cannot be strided. Received: {self.strides=}")
        size = self.compute_output_shape(input_shape)[1:-1]
        shared = None if _is_list_of_shapes(input_shape) else self.strides
        strides = {
            "LW": geometry.per_axis("strides", self.strides, len(size)),
            "A": geometry.aligning_strides("skip", skip, size, self.skip_strides or shared),
        }
        if self.gamma is not None:
            strides["A_tilde"] = geometry.aligning_strides(
                "x0", x0, size, self.x0_strides or shared
            )
        return strides

    def _add_operator(self, operator: str, shape: Shape, size_option: str, filters: int) -> None:
        size = getattr(self, size_option) or self.kernel_size
        shapes = {
            "kernel": (*geometry.per_axis(size_option, size, len(shape) - 2), shape[-1], filters),
            "bias": (filters,),
        }
        for kind, weight_shape in shapes.items():
            initializer = getattr(self, f"{kind}_initializer")
            if isinstance(initializer, keras.initializers.Initializer):
                # One instance repeats its draw, which would start A and A~ equal.
                initializer = initializer.clone()
            name, regularizer = f"{operator}_{kind}", getattr(self, f"{kind}_regularizer")
            weight = self.add_weight(weight_shape, initializer, regularizer=regularizer, name=name)
            setattr(self, name, weight)

    def _weights_of(self, operator: str) -> tuple[keras.Variable, keras.Variable]:
        return getattr(self, f"{operator}_kernel"), getattr(self, f"{operator}_bias")

    def _storage(self) -> dict[str, tuple[keras.Variable, Index]]:
        """Each public array's variable, and its index there."""
        if not self.built:
            raise ValueError(f"Block {self.name!r} has no weights yet: call it on an input first.")
        split = self.linear_filters
        places: dict[str, tuple[str, Index]] = {
            "L": ("LW", np.s_[..., :split]),
            "W": ("LW", np.s_[..., split:]),
            "A": ("A", ...),
        }
        storage: dict[str, tuple[keras.Variable, Index]] = {}
        if self.gamma is not None:
            places["A_tilde"] = ("A_tilde", ...)
            storage |= {"alpha": (self.alpha, ...), "beta": (self.beta, ...)}
        for key, (operator, index) in places.items():
            kernel, bias = self._weights_of(operator)
            storage |= {key: (kernel, index), f"{key}_bias": (bias, index)}
        return storage

    def get_operators(self) -> dict[str, np.ndarray]:
        """Copies of `L`, `W`, `A`, `A_tilde`, each one's `*_bias`, `alpha` and `beta`."""
        return {
            key: np.array(np.asarray(variable.numpy())[index])
            for key, (variable, index) in self._storage().items()
        }

    def set_operators(self, **arrays: ArrayLike) -> None:
        """Sets any of the arrays that `get_operators` returns. A bad one changes nothing."""
        storage = self._storage()
        updates: dict[str, np.ndarray] = {}
        for key, array in arrays.items():
            if key not in storage:
                raise ValueError(f"Operators are named {sorted(storage)}. Received: {key!r}")
            variable, index = storage[key]
            part = updates.setdefault(variable.name, np.array(variable.numpy()))[index]
            if np.shape(array) != part.shape:
                raise ValueError(
                    f"`{key}` must have shape {part.shape}. Received: {np.shape(array)}"
                )
            part[...] = array
        for name, value in updates.items():
            getattr(self, name).assign(value)

    @keras.layers.Layer.dtype_policy.setter
    def dtype_policy(self, policy: keras.DTypePolicy | str) -> None:
        # Keras does not hand a changed policy down to sublayers.
        keras.layers.Layer.dtype_policy.fset(self, policy)
        if self.normalize:
            self.norm.dtype_policy = policy

    def get_config(self) -> Config:
        plain = ("linear_filters", "max_filters", "kernel_size", "strides", "normalize")
        plain_options = ("negative_slope", "skip_kernel_size", "x0_kernel_size")
        config = {
            key: getattr(self, key)
            for key in (*plain, *plain_options, "skip_strides", "x0_strides")
        }
        for key in ("sigma", "gamma", "activation"):
            value = getattr(self, key)
            config[key] = None if value is None else keras.activations.serialize(value)
        for kind in ("alpha", "beta", "kernel", "bias"):
            key = f"{kind}_initializer"
            config[key] = keras.initializers.serialize(getattr(self, key))
        for key in ("kernel_regularizer", "bias_regularizer"):
            config[key] = keras.regularizers.serialize(getattr(self, key))
        return super().get_config() | config


def _optional_ints(name: str, value: PerAxis | None) -> PerAxis | None:
    return None if value is None else geometry.positive_ints(name, value)


def _get_gamma(gamma: Activation) -> Nonlinearity:
    return keras.activations.get("exponential" if gamma == "exp" else gamma)


def _get_initializer(value: Initializer | float) -> keras.initializers.Initializer:
    if isinstance(value, int | float):
        return keras.initializers.Constant(value)
    return keras.initializers.get(value)


def _three(inputs: Any, is_list: bool) -> tuple[Any, ...]:
    if not is_list:
        return (inputs,) * 3
    if len(inputs) != 3 or isinstance(inputs, dict):
        raise ValueError(f"MCNBlock takes one tensor or the list [x, skip, x0]. Received: {inputs}")
    return tuple(inputs)


def _is_list_of_shapes(input_shape: Shapes) -> bool:
    return isinstance(input_shape, dict) or any(map(keras.tree.is_nested, input_shape))


def _three_shapes(input_shape: Shapes) -> tuple[Shape, ...]:
    shapes = tuple(map(tuple, _three(input_shape, _is_list_of_shapes(input_shape))))
    if len({len(shape) for shape in shapes}) > 1 or not 2 <= len(shapes[0]) <= 5:
        raise ValueError(
            "`x`, `skip` and `x0` must all be vectors, or all 1-D, 2-D or 3-D feature maps. "
            f"Received shapes: {shapes}"
        )
    if any(shape[-1] is None for shape in shapes):
        raise ValueError(f"The last (channel) axis must be known. Received shapes: {shapes}")
    return shapes
