"""Theorem 9: at a local minimum, the squared loss is that of a linear regression."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from mcn_keras.graph.counting import count_parameters
from mcn_keras.graph.precision import computing_in, exact_products
from mcn_keras.graph.trace import Call, Graph, trace
from mcn_keras.layers import GraphLevel, MCNBlock
from mcn_keras.layers.types import Tensor
from mcn_keras.models.files import ModelOrPath, load_model

MAX_ENTRIES = 50_000_000
# Weaker directions of the Jacobian are float32's rounding.
MIN_SINGULAR_SHARE = 1e-5


class Projection(NamedTuple):
    """Means over the samples of a squared distance from the targets.

    Attributes:
        loss: That of the model's answers.
        residual: That of the span of `D`, the Jacobian by all the weights, of which the paper
            takes some. It equals the loss where the gradient is zero, and is lower elsewhere.
        residual_with_features: That of the span of `D` and the blocks' outputs. Part (ii) says
            that this too is the loss, if no `W` reads an earlier block's linear channels.
    """

    loss: float
    residual: float
    residual_with_features: float


def projection_residual(model: ModelOrPath, x: ArrayLike, y: ArrayLike) -> Projection:
    """Compares a network's squared loss with that of Theorem 9's linear regression.

    Args:
        model: A small network on vectors that ends in a linear `Dense` or a `GraphLevel`.
        x: The inputs, a row for each sample.
        y: Their targets.

    Returns:
        A `Projection`: the `loss`, the `residual` that is left after projecting the targets on the
        Jacobian's span, and the `residual_with_features`, which adds the blocks' outputs to that
        span. The first two are equal where the gradient is zero.

    Example:

    ```python
    x, y = mcn.theory.targets.figure4().sample(200)
    found = mcn.theory.projection_residual(mcn.models.DenseMCN(inputs=4, units=4), x, y)
    assert found.residual <= found.loss
    ```
    """
    network = load_model(model)
    graph = trace(network)
    last = graph.calls[-1].operation
    is_linear = isinstance(last, GraphLevel) or (
        isinstance(last, keras.layers.Dense) and last.activation is keras.activations.linear
    )
    if not (is_linear and last.trainable) or len(network.outputs[0].shape) != 2:
        raise ValueError("Theorem 9 needs a model that ends in a trainable, linear Dense layer.")
    x, y = np.asarray(x, "float32"), np.asarray(y, float)
    if (
        x.shape[1:] != network.inputs[0].shape[1:]
        or not len(x)
        or y.size != len(x) * network.outputs[0].shape[1]
    ):
        raise ValueError(
            f"The model maps {network.inputs[0].shape} to {network.outputs[0].shape}. Received "
            f"x of shape {x.shape} and y of shape {y.shape}."
        )
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError("x and y must be finite.")
    if (entries := y.size * count_parameters(network.trainable_weights)) > MAX_ENTRIES:
        raise ValueError(
            f"The Jacobian would have {entries:,} entries; the limit is {MAX_ENTRIES:,}. Use "
            "fewer samples or a smaller model."
        )
    with computing_in("float32", network), exact_products():
        return _project(network, graph, x, y)


def _project(network: keras.Model, graph: Graph, x: np.ndarray, y: np.ndarray) -> Projection:
    values = graph.run(ops.convert_to_tensor(x), Call.run)
    features = [
        np.kron(
            ops.convert_to_numpy(values[id(call.output)]).reshape(len(x), -1),
            np.eye(y.size // len(x)),
        )
        for call in graph.calls
        if isinstance(call.operation, MCNBlock)
    ]
    # The answers lie in the span of the last layer's columns, so the errors project as y does.
    errors = y.ravel() - ops.convert_to_numpy(network(x, training=False)).ravel()
    jacobian = _jacobian(network, x)
    lengths = (
        errors @ errors,
        _left(jacobian, errors),
        _left(np.hstack([jacobian, *features]), errors),
    )
    return Projection(*(float(length) / len(x) for length in lengths))


def _left(basis: np.ndarray, vector: np.ndarray) -> float:
    basis = basis.astype(float)
    basis /= np.maximum(np.linalg.norm(basis, axis=0), 1e-30)
    rest = vector - basis @ np.linalg.lstsq(basis, vector, MIN_SINGULAR_SHARE)[0]
    return float(rest @ rest)


def _jacobian(model: keras.Model, x: np.ndarray) -> np.ndarray:
    """A row for each sample and output. Sample by sample, it costs no more than its size."""
    weights = [ops.convert_to_tensor(weight.numpy()) for weight in model.trainable_variables]
    fixed = [ops.convert_to_tensor(weight.numpy()) for weight in model.non_trainable_variables]

    def answer(values: Sequence[Tensor], sample: Tensor) -> Tensor:
        return model.stateless_call(values, fixed, sample[None], training=False)[0][0]

    if keras.backend.backend() == "jax":
        import jax

        parts = jax.vmap(jax.jacrev(answer), (None, 0))(weights, x)
    elif keras.backend.backend() == "torch":
        import torch

        def of(sample: Tensor) -> tuple[Tensor, ...]:
            return torch.autograd.functional.jacobian(lambda *w: answer(w, sample), tuple(weights))

        parts = map(torch.stack, zip(*map(of, ops.convert_to_tensor(x)), strict=True))
    else:
        import tensorflow as tf

        def gradients(sample: tf.Tensor) -> list[tf.Tensor]:
            output = answer(weights, sample)
            rows = [
                tf.gradients(y, weights, unconnected_gradients="zero") for y in tf.unstack(output)
            ]
            return [
                tf.stack(list(map(tf.convert_to_tensor, part))) for part in zip(*rows, strict=True)
            ]

        dtypes = [weight.dtype for weight in weights]
        parts = tf.function(
            lambda: tf.map_fn(gradients, tf.constant(x), fn_output_signature=dtypes),
            autograph=False,
        )()
    rows = len(x) * model.outputs[0].shape[1]
    return np.hstack([ops.convert_to_numpy(part).reshape(rows, -1) for part in parts])
