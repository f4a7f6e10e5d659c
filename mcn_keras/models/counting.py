"""A model's size, in parameters and in arithmetic."""

import math

import keras

from mcn_keras.models.graph import trace


def count_parameters(weights: list[keras.Variable]) -> int:
    """As PyTorch and the paper count them: without running statistics."""
    return sum(math.prod(w.shape) for w in weights if not w.name.startswith("moving_"))


def count_multiply_adds(model: keras.Model) -> int:
    """Those of the convolutions and dense layers on one input, computed directly."""
    return sum(
        math.prod(call.output.shape[1:-1]) * math.prod(weight.shape)
        for call in trace(model).calls
        for weight in getattr(call.operation, "weights", [])
        if weight.name.endswith("kernel")
    )
