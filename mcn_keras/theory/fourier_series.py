"""Theorem 2 itself: a function's Fourier series on a hyperbolic cross, as MCN blocks.

Up to signs, the paper's cosines and half-integer sines are `cos(k pi (x + 1) / 2)`, where `k` is
twice the paper's `n`, or one less.
"""

import functools
from collections.abc import Sequence

import keras
import numpy as np
from scipy import sparse

from mcn_keras.layers.geometry import positive_int
from mcn_keras.theory.circuit import Circuit, Values, mix, plus
from mcn_keras.theory.constructions import STEPS
from mcn_keras.theory.targets import Function, Target

# For 1, 2 and 3 inputs. The largest networks store about 40 million weights.
MAX_ORDER, CHECKED_POINTS = (32, 16, 8), (8193, 769, 129)
NEGLIGIBLE = 1e-9


def fourier(function: Function, inputs: int = 1, order: int = 4, steps: int = STEPS) -> keras.Model:
    """Approximates a function on [-1, 1]^inputs by the terms whose frequencies' product is small.

    The model's `error_bound` adds two parts. `network_error`, its distance from the series, is
    proved. `series_error`, the series' distance from the function, is measured on a fine grid with
    an allowance for the gaps, so it holds unless the function has features finer than that.

    Args:
        function: From `(points, inputs)` to `(points,)`.
        inputs: 1, 2 or 3.
        order: The paper's `N`, the largest product of frequencies: at most 32, 16 or 8.
        steps: As for `square`.

    Returns:
        A float32 model from `(batch, inputs)` to `(batch, 1)`, with those three attributes.

    Example:

    ```python
    model = mcn.theory.fourier(lambda x: np.exp(np.cos(np.pi * x[:, 0])), order=3, steps=4)
    y = model.predict(np.array([[0.5]]), verbose=0)
    assert abs(y.item() - 1) <= model.error_bound
    ```
    """
    if positive_int("inputs", inputs) > len(MAX_ORDER):
        raise ValueError(f"`inputs` must be 1, 2 or 3. Received: {inputs=}")
    if positive_int("order", order) > (most := MAX_ORDER[inputs - 1]):
        raise ValueError(
            f"With {inputs} inputs, `order` must be at most {most}. Received: {order=}"
        )
    circuit, target = Circuit(inputs, steps), Target(function, inputs)
    coefficients = _coefficients(target, order)
    terms = np.argwhere(coefficients) if coefficients.any() else np.zeros((1, inputs), int)
    y, wave_error = _series(circuit, terms, coefficients[*terms.T])
    network_error = np.abs(coefficients).sum() * inputs * (wave_error + circuit.error)
    series_error = _series_error(target, coefficients)
    model = circuit.model(y, network_error + series_error, "fourier")
    model.network_error, model.series_error = float(network_error), series_error
    return model


def _basis(count: int, x: np.ndarray) -> np.ndarray:
    return np.cos(np.outer(np.arange(count), x + 1) * np.pi / 2)


def _on_grid(target: Target, x: np.ndarray) -> np.ndarray:
    grid = np.stack(np.meshgrid(*[x] * target.inputs, indexing="ij"), axis=-1)
    return target(grid.reshape(-1, target.inputs)).reshape(grid.shape[:-1])


def _along_each_axis(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    for _ in range(values.ndim):
        values = np.tensordot(values, matrix, (0, 0))
    return values


def _coefficients(target: Target, order: int) -> np.ndarray:
    count = 2 * order + 1
    x, weights = np.polynomial.legendre.leggauss(4 * count + 32)
    analysis = _basis(count, x) * weights
    analysis[0] /= 2
    found = _along_each_axis(analysis.T, _on_grid(target, x))
    frequencies = np.maximum((np.arange(count) + 1) // 2, 1)
    on_cross = functools.reduce(np.multiply.outer, [frequencies] * target.inputs) <= order
    return found * (on_cross & (np.abs(found) > NEGLIGIBLE * np.abs(found).max()))


def _series_error(target: Target, coefficients: np.ndarray) -> float:
    x = np.linspace(-1, 1, CHECKED_POINTS[target.inputs - 1])
    gaps = _on_grid(target, x) - _along_each_axis(_basis(len(coefficients), x), coefficients)
    # Half a step's change would do for a smooth function. Twice it covers a root's cusp too.
    between = sum(2 * np.abs(np.diff(gaps, axis=axis)).max() for axis in range(target.inputs))
    return float(np.abs(gaps).max() + between)


def _series(circuit: Circuit, terms: np.ndarray, weights: np.ndarray) -> tuple[Values, float]:
    """The sum of each term's product of waves, and the error of one wave.

    Terms that begin alike share a product, so the last axis costs none.
    """
    pairs = sorted({(axis, k) for term in terms.tolist() for axis, k in enumerate(term)})
    axes, halves = np.array(pairs).T
    t = mix(np.diag(halves / 2), plus(circuit.inputs[axes], 1))
    waves, wave_error = circuit.cos_pi(t, max(halves.max(), 1))

    def last_waves(terms: np.ndarray) -> Sequence[int]:
        return [pairs.index((len(term) - 1, term[-1])) for term in terms.tolist()]

    values = waves[last_waves(terms)]
    while terms.shape[1] > 1:
        terms, group = np.unique(terms[:, :-1], axis=0, return_inverse=True)
        group = group.ravel()
        # Products take values in [-1, 1], so each sum is scaled down now, and up again later.
        scales = np.bincount(group, np.abs(weights))
        shares = weights / np.where(scales, scales, 1)[group]
        sums = mix(sparse.csr_array((shares, (group, np.arange(len(group))))), values)
        earlier = waves[: np.count_nonzero(axes < terms.shape[1] - 1)]
        values, waves = circuit.multiply(waves[last_waves(terms)], sums, earlier)
        weights = scales
    return mix(weights, values), wave_error
