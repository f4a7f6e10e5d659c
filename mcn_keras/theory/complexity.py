"""Theorem 3 and Corollary 3.1. The paper leaves their constants open: they bound nothing."""

import math

import keras
import numpy as np

from mcn_keras.graph.counting import count_nonzero_parameters
from mcn_keras.graph.trace import all_layers
from mcn_keras.layers import MCNBlock
from mcn_keras.layers.geometry import positive_int
from mcn_keras.models.files import ModelOrPath, load_model
from mcn_keras.theory.lipschitz import steepest_slope


class OrderOfMagnitude(float):
    """A number inside the paper's O(), which prints as such."""

    def __repr__(self) -> str:
        return f"O({float(self):.1e})"


def covering_number(model: ModelOrPath, delta: float = 0.1) -> OrderOfMagnitude:
    """Theorem 3's `s l ln(rho w prod(kappa) / delta)`: the logarithm of the number of balls.

    It counts the model's blocks alone: `l` of them, at most `w` wide, with `s` non-zero parameters.
    For the paper's `W + L`, whose shapes differ, it takes the norm of the two stacked.

    Args:
        model: A model with MCN blocks, a `.keras` file or a run folder.
        delta: The balls' radius, above 0 and at most 1.

    Returns:
        A float that prints as `O(...)`. The paper leaves the constant open, so it bounds nothing.

    Example:

    ```python
    print(mcn.theory.covering_number(mcn.models.DenseMCN(inputs=4, units=4)))
    ```
    """
    if not 0 < delta <= 1:
        raise ValueError(f"`delta` must be above 0 and at most 1. Received: {delta=}")
    blocks, size, width = _blocks_of(model)
    slopes = [steepest_slope(block.sigma, block.negative_slope) for block in blocks]
    kappas = [1 + max(rho, 2) * _norm(block) for block, rho in zip(blocks, slopes, strict=True)]
    logarithm = math.log(max(slopes) * width / delta) + sum(map(math.log, kappas))
    return OrderOfMagnitude(size * len(blocks) * logarithm)


def estimation_term(model: ModelOrPath, samples: int) -> OrderOfMagnitude:
    """Corollary 3.1's `s l^2 ln(w n) / n`: what a finite sample adds to the squared error.

    Args:
        model: A model with MCN blocks, a `.keras` file or a run folder. `s`, `l` and `w` are as
            for `covering_number`.
        samples: `n`, the number of training samples.

    Returns:
        A float that prints as `O(...)`. The paper leaves the constant open, so it bounds nothing.

    Example:

    ```python
    print(mcn.theory.estimation_term(mcn.models.DenseMCN(inputs=4, units=4), samples=500))
    ```
    """
    blocks, size, width = _blocks_of(model)
    logarithm = math.log(width * positive_int("samples", samples))
    return OrderOfMagnitude(size * len(blocks) ** 2 * logarithm / samples)


def _blocks_of(model: ModelOrPath) -> tuple[list[MCNBlock], int, int]:
    network: keras.Model = load_model(model)
    blocks = [layer for layer in all_layers(network) if isinstance(layer, MCNBlock)]
    if not blocks or not all(block.built for block in blocks):
        raise ValueError(f"{network.name!r} has no built MCN blocks.")
    size = sum(count_nonzero_parameters(block.weights) for block in blocks)
    return blocks, size, max(block.linear_filters + block.max_filters for block in blocks)


def _norm(block: MCNBlock) -> float:
    """The largest l1 operator norm: the most that one input sends out, over all taps."""
    found = block.get_operators()
    kernels = [np.concatenate([found["L"], found["W"]], axis=-1), found["A"], found.get("A_tilde")]
    return max(
        float(np.abs(kernel).sum(axis=-1).reshape(-1, kernel.shape[-2]).sum(axis=0).max())
        for kernel in kernels
        if kernel is not None
    )
