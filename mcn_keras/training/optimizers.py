"""The recipes' optimizers."""

import math
from typing import Any, override

import keras
from keras import ops

from mcn_keras.layers.types import Config, Tensor

# Keller Jordan's quintic, which trades exact convergence for a steep start.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
SET_RATE = "set_rate"

type Rate = float | keras.optimizers.schedules.LearningRateSchedule


def orthogonalize(matrix: Tensor, dtype: str = "float32", steps: int = 3) -> Tensor:
    """Keeps a matrix's singular vectors, and moves its singular values towards 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = ops.cast(matrix * ops.rsqrt(_squared_norm(matrix) + 1e-30), dtype)
    a, b, c = NEWTON_SCHULZ
    identity = ops.eye(min(matrix.shape), dtype=dtype)
    for _ in range(steps):
        gram = ops.matmul(ops.transpose(x), x) if tall else ops.matmul(x, ops.transpose(x))
        polynomial = a * identity + b * gram + c * ops.matmul(gram, gram)
        x = ops.matmul(x, polynomial) if tall else ops.matmul(polynomial, x)
    return ops.cast(x, matrix.dtype)


def _dense(gradient: Tensor, variable: keras.Variable) -> Tensor:
    # Reshaping also densifies TensorFlow's row-wise gradients, such as an embedding's.
    return ops.reshape(
        ops.convert_to_tensor(gradient, variable.dtype, sparse=False), variable.shape
    )


def _squared_norm(x: Tensor) -> Tensor:
    return ops.sum(ops.square(x))


class _Optimizer(keras.optimizers.Optimizer):
    """With `settable`, setting the rate replaces its schedule, where Keras would raise."""

    def __init__(self, learning_rate: Rate, settable: bool = False, **kwargs: Any) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        is_schedule = isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule)
        self.set_rate = None
        if settable and is_schedule:
            self.set_rate = self.add_variable(
                (), keras.initializers.Constant(-1), "float32", name=SET_RATE
            )

    @property
    def learning_rate(self) -> Tensor:
        rate = super().learning_rate
        if self.set_rate is None:
            return rate
        return ops.where(self.set_rate < 0, rate, ops.convert_to_tensor(self.set_rate))

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        if self.set_rate is None:
            keras.optimizers.Optimizer.learning_rate.fset(self, rate)
        else:
            self.set_rate.assign(rate)

    @override
    def get_config(self) -> Config:
        return super().get_config() | ({} if self.set_rate is None else {"settable": True})


@keras.saving.register_keras_serializable(package="mcn_keras")
class Adam(_Optimizer, keras.optimizers.Adam):
    """Keras's Adam, whose schedule can be `settable`."""


@keras.saving.register_keras_serializable(package="mcn_keras")
class Muon(_Optimizer):
    """Muon for convolution kernels that feed a normalisation, and Adam for all other weights.

    A kernel turns along its orthogonalised momentum and keeps its norm, so `learning_rate` is a
    step relative to the kernel's size and no weight decay is needed. (`keras.optimizers.Muon`
    leaves convolutions to AdamW.)

    Args:
        learning_rate: The kernels' rate, or a schedule.
        momentum: The kernels' Nesterov momentum.
        adam_ratio: Adam's rate, as a multiple of `learning_rate`.
        matmul_dtype: The precision of the orthogonalisation, for which bfloat16 is enough.

    Example:

    ```python
    model.compile(mcn.training.Muon(0.1), "sparse_categorical_crossentropy")
    ```
    """

    def __init__(
        self,
        learning_rate: Rate = 0.1,
        momentum: float = 0.6,
        adam_ratio: float = 0.2,
        matmul_dtype: str = "float32",
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        if not 0 <= momentum < 1:
            raise ValueError(f"`momentum` must be in [0, 1). Received: {momentum=}")
        self.momentum, self.adam_ratio, self.matmul_dtype = momentum, adam_ratio, matmul_dtype

    @override
    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._momentums = [self.add_variable_from_reference(v, "momentum") for v in variables]
        self._squares = [
            None
            if len(v.shape) > 2 and v.shape[-1] > 1
            else self.add_variable_from_reference(v, "square")
            for v in variables
        ]
        self._is_kernel = [v.name.endswith("kernel") for v in variables]

    @override
    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        index = self._get_variable_index(variable)
        gradient = _dense(gradient, variable)
        rate = ops.cast(learning_rate, variable.dtype)
        buffer, square = self._momentums[index], self._squares[index]
        if square is not None:
            self._adam(gradient, variable, rate, buffer, square)
            return
        velocity = buffer * self.momentum + gradient
        self.assign(buffer, velocity)
        lookahead = gradient + self.momentum * velocity
        if self._is_kernel[index]:
            self._turn_kernel(lookahead, variable, rate)
        else:
            # A bias for each position, say, must be free to grow. Its steps have Adam's size.
            size = ops.sqrt(ops.mean(ops.square(lookahead))) + 1e-12
            self.assign_sub(variable, rate * self.adam_ratio * lookahead / size)

    def _turn_kernel(self, lookahead: Tensor, kernel: keras.Variable, rate: Tensor) -> None:
        filters = kernel.shape[-1]
        lookahead = ops.reshape(lookahead, (-1, filters))
        direction = ops.reshape(orthogonalize(lookahead, self.matmul_dtype), kernel.shape)
        # The floor lets a kernel that starts at zero leave it.
        squared = ops.maximum(_squared_norm(kernel), 1e-4)
        moved = kernel - direction * (rate * ops.sqrt(squared) / math.sqrt(filters))
        self.assign(kernel, moved * ops.sqrt(squared / (_squared_norm(moved) + 1e-30)))

    def _adam(
        self,
        gradient: Tensor,
        variable: keras.Variable,
        rate: Tensor,
        mean: keras.Variable,
        square: keras.Variable,
    ) -> None:
        step = ops.cast(self.iterations + 1, variable.dtype)
        new_mean = 0.9 * mean + 0.1 * gradient
        new_square = 0.99 * square + 0.01 * ops.square(gradient)
        self.assign(mean, new_mean)
        self.assign(square, new_square)
        rate = rate * self.adam_ratio * ops.sqrt(1 - 0.99**step) / (1 - 0.9**step)
        self.assign_sub(variable, rate * new_mean / (ops.sqrt(new_square) + 1e-7))

    @override
    def get_config(self) -> Config:
        own = {key: getattr(self, key) for key in ("momentum", "adam_ratio", "matmul_dtype")}
        return super().get_config() | own


@keras.saving.register_keras_serializable(package="mcn_keras")
class NesterovSGD(_Optimizer):
    """PyTorch's Nesterov SGD, which the authors used.

    Its L2 term passes through the momentum, and so acts ten times more strongly than the same
    `weight_decay` does in `keras.optimizers.SGD`.
    """

    def __init__(
        self, learning_rate: Rate = 0.01, momentum: float = 0.9, l2: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum, self.l2 = momentum, l2

    @override
    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._momentums = [self.add_variable_from_reference(v, "momentum") for v in variables]

    @override
    def update_step(
        self, gradient: Tensor, variable: keras.Variable, learning_rate: Tensor
    ) -> None:
        buffer = self._momentums[self._get_variable_index(variable)]
        gradient = _dense(gradient, variable) + self.l2 * variable
        rate = ops.cast(learning_rate, variable.dtype)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            # In place: the lines below would hold several more copies of the weights.
            tf.raw_ops.ResourceApplyMomentum(
                var=variable.handle,
                accum=buffer.value.handle,
                lr=rate,
                grad=gradient,
                momentum=ops.cast(self.momentum, variable.dtype),
                use_nesterov=True,
            )
            return
        velocity = buffer * self.momentum + gradient
        self.assign(buffer, velocity)
        self.assign_sub(variable, rate * (gradient + self.momentum * velocity))

    @override
    def get_config(self) -> Config:
        return super().get_config() | {"momentum": self.momentum, "l2": self.l2}


@keras.saving.register_keras_serializable(package="mcn_keras")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Skips a step on every replica if any overflowed. On TensorFlow, Keras asks only the first."""

    @override
    def check_finite(self, grads: list[Tensor]) -> Tensor:
        finite = super().check_finite(grads)
        if keras.backend.backend() != "tensorflow":
            return finite
        import tensorflow as tf

        overflowed = 1 - ops.cast(finite, "float32")
        return tf.distribute.get_replica_context().all_reduce("SUM", overflowed) == 0
