"""A Lipschitz bound that holds, by carrying each value's range and slope through the layers.

Theorem 3's constant does not: `W + L` may cancel, and its proof drops `gamma`, which is Lipschitz
only on a bounded domain.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import activations, layers
from numpy.typing import ArrayLike

from mcn_keras.graph.affine import affine_of
from mcn_keras.graph.copier import without_activation
from mcn_keras.graph.folding import simplify
from mcn_keras.graph.precision import exact_products, float32_policy
from mcn_keras.graph.trace import Call, tensors_in, trace
from mcn_keras.layers.types import Nonlinearity, Tensor
from mcn_keras.models.files import ModelOrPath, load_model

# Each activation's steepest slope; and for those with a dip, its depth.
SLOPES = {
    **dict.fromkeys((activations.linear, activations.relu, activations.tanh), 1.0),
    **dict.fromkeys((activations.softplus, activations.softsign, activations.elu), 1.0),
    **{activations.sigmoid: 0.25, activations.silu: 1.1, activations.gelu: 1.13},
}
DIPS = {activations.silu: -0.28, activations.gelu: -0.171}
LINEAR = (
    "Dense",
    "EinsumDense",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "DepthwiseConv1D",
    "DepthwiseConv2D",
)
# These rise with each input, and no faster than they would if fed the inputs' slopes.
RISING = ("Add", "Average", "Concatenate", "Maximum", "Flatten", "Reshape", "Permute", "Identity")
RISING_FAMILIES = ("Pooling", "ZeroPadding", "Cropping")
# For rounding in the bound's own float32 sums.
MARGIN = 1.0001


@dataclass(frozen=True)
class _Reach:
    """For each entry of a tensor: its range, and its most change for a unit change of the input."""

    low: np.ndarray
    high: np.ndarray
    slope: np.ndarray

    def __post_init__(self) -> None:
        # A later maximum could swallow a NaN.
        if not all(np.isfinite(part).all() for part in (self.low, self.high, self.slope)):
            raise OverflowError


def lipschitz_bound(model: ModelOrPath, low: ArrayLike = -1.0, high: ArrayLike = 1.0) -> float:
    """Bounds how fast a model's output can change with its input.

    The bound is for inference, and loosens quickly with depth.

    Args:
        model: Blocks, and the usual layers around them, with one input of known size.
        low: The lower corner of the domain: a number, or an array shaped like one input.
        high: The upper corner.

    Returns:
        An `L` with `max|f(x) - f(y)| <= L * max|x - y|` for all inputs between `low` and `high`.
        Past float32's range it is `inf`.

    Example:

    ```python
    bound = mcn.theory.lipschitz_bound(mcn.models.DenseMCN(inputs=4, units=4), low=0, high=1)
    ```
    """
    graph = trace(simplify(load_model(model)))
    first, *others = tensors_in(graph.input)
    if others or None in first.shape[1:]:
        raise ValueError(f"The model must have one input of known size, not {graph.input}.")
    shape = (1, *first.shape[1:])
    try:
        low, high = (np.broadcast_to(np.asarray(x, "float32"), shape).copy() for x in (low, high))
    except ValueError:
        raise ValueError(f"`low` and `high` must be numbers, or of shape {shape[1:]}.") from None
    if not (np.isfinite(high - low) & (low <= high)).all():
        raise ValueError("`low` and `high` must be finite, with low <= high.")
    try:
        with float32_policy(), exact_products(), np.errstate(over="ignore", invalid="ignore"):
            outputs = graph.replay(_Reach(low, high, np.ones_like(low)), _step)
    except OverflowError:
        return math.inf
    return MARGIN * max(float(output.slope.max()) for output in keras.tree.flatten(outputs))


def steepest_slope(activation: Nonlinearity, negative_slope: float = 0.2) -> float:
    if activation is activations.leaky_relu:
        return max(negative_slope, 1)
    if activation not in SLOPES:
        name = getattr(activation, "__name__", type(activation).__name__)
        raise ValueError(f"No Lipschitz constant is known for the activation {name}.")
    return SLOPES[activation]


def _run(layer: Callable[..., Tensor], *args: object, **kwargs: object) -> np.ndarray:
    def as_tensor(item: object) -> object:
        return keras.ops.convert_to_tensor(item) if isinstance(item, np.ndarray) else item

    return keras.ops.convert_to_numpy(layer(*keras.tree.map_structure(as_tensor, args), **kwargs))


def _step(call: Call, *args: Any, **kwargs: object) -> _Reach:
    layer, x, name = call.operation, args[0], type(call.operation).__name__
    is_stock = type(layer).__module__.startswith("keras.")

    def through(part: str, operation: keras.Operation = layer) -> np.ndarray:
        return _run(
            operation, *keras.tree.map_structure(lambda x: getattr(x, part, x), args), **kwargs
        )

    if affine := affine_of(call):
        ends = [(end * affine.scale + affine.shift).astype("float32") for end in (x.low, x.high)]
        return _Reach(
            np.minimum(*ends), np.maximum(*ends), x.slope * np.abs(affine.scale, dtype="float32")
        )
    is_adapted = getattr(layer, "lora_enabled", False) or getattr(layer, "quantization_mode", None)
    if is_stock and name in LINEAR and not is_adapted:
        return _activated(layer.activation, _linear(layer, x))
    if type(layer) is layers.Activation:
        return _activated(layer.activation, x)
    if type(layer) is layers.Softmax:
        return _activated(activations.softmax, x)
    if type(layer) is layers.LeakyReLU or (type(layer) is layers.ReLU and not layer.threshold):
        left = layer.negative_slope
        slope = np.where(x.high <= 0, left, np.where(x.low >= 0, 1, max(left, 1)))
        return _Reach(through("low"), through("high"), x.slope * slope.astype("float32"))
    if type(layer) is layers.Minimum:
        return _Reach(through("low"), through("high"), through("slope", layers.Maximum()))
    if is_stock and _only_rises(call):
        return _Reach(through("low"), through("high"), through("slope"))
    raise ValueError(f"No Lipschitz bound is known for {layer.name!r}, a {name}.")


def _only_rises(call: Call) -> bool:
    name = type(call.operation).__name__
    if isinstance(call.operation, layers.Layer):
        has_constants = len(call.inputs) < len(keras.tree.flatten(call.args))
        return not has_constants and (name in RISING or any(x in name for x in RISING_FAMILIES))
    # A constant among the arguments would be added to the slope.
    constants = [*call.args[1:], *call.kwargs.values()]
    is_zero_padding = name == "Pad" and all(x is None for x in constants)
    return len(call.inputs) == 1 and (name in ("Take", "GetItem") or is_zero_padding)


def _linear(layer: layers.Layer, x: _Reach) -> _Reach:
    copy = without_activation(layer, x.low.shape)
    kernel, *bias = layer.get_weights()
    middle = _run(copy, (x.low + x.high) / 2)
    copy.set_weights([np.abs(kernel), *map(np.zeros_like, bias)])
    radius = MARGIN * _run(copy, (x.high - x.low) / 2)
    return _Reach(middle - radius, middle + radius, _run(copy, x.slope))


def _activated(activation: Nonlinearity, x: _Reach) -> _Reach:
    if activation is activations.softmax:
        # A row of its Jacobian sums to 2 p (1 - p) in absolute value.
        slope = np.broadcast_to(x.slope.max() / 2, x.slope.shape).astype("float32")
        return _Reach(np.zeros_like(slope), np.ones_like(slope), slope)
    low, high = _run(activation, x.low), _run(activation, x.high)
    steepest = high if activation is activations.exponential else steepest_slope(activation)
    if activation in DIPS:
        low, high = np.where(x.low < 0, np.float32(DIPS[activation]), low), np.maximum(low, high)
    return _Reach(low, high, x.slope * steepest)
