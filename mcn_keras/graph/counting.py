"""A model's size, in parameters and in arithmetic."""

import math

import keras
import numpy as np

from mcn_keras.graph.trace import Call, trace
from mcn_keras.layers import LocallyConnected1D, LocallyConnected2D


def _parameters(weights: list[keras.Variable]) -> list[keras.Variable]:
    """As PyTorch and the paper count them: without running statistics."""
    return [weight for weight in weights if not weight.name.startswith("moving_")]


def count_parameters(weights: list[keras.Variable]) -> int:
    return sum(math.prod(w.shape) for w in _parameters(weights))


def count_nonzero_parameters(weights: list[keras.Variable]) -> int:
    return sum(int(np.count_nonzero(w.numpy())) for w in _parameters(weights))


def count_multiply_adds(model: keras.Model) -> int:
    """Those of the convolutions and dense layers on one input, computed directly."""
    return sum(
        _uses(call) * math.prod(weight.shape)
        for call in trace(model).calls
        for weight in getattr(call.operation, "weights", [])
        if weight.name.endswith("kernel")
    )


def _uses(call: Call) -> int:
    is_unshared = isinstance(call.operation, LocallyConnected1D | LocallyConnected2D)
    return 1 if is_unshared else math.prod(call.output.shape[1:-1])
