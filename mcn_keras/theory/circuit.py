"""Arithmetic as a stack of MCN blocks, with `sigma` the identity and no `gamma`.

A value is an affine function of the last block's output: a sparse row, whose first entry is the
constant. Adding and scaling values is therefore free, and only maxima cost a block. Each operation
takes the values to `keep`, which ride through `L`, and returns them again.
"""

import math
from collections.abc import Sequence

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from mcn_keras.layers import MCNBlock
from mcn_keras.layers.geometry import positive_int
from mcn_keras.layers.types import Config

type Values = sparse.csr_array
# Later steps are below the resolution of float32.
MAX_STEPS = 12
# What float32 may add to a square, or to one value of at most 1.
ROUNDING = 2.0**-21


def stack(parts: Sequence[Values]) -> Values:
    return sparse.vstack(parts, format="csr")


def mix(weights: ArrayLike | sparse.sparray, values: Values) -> Values:
    """A value for each row of `weights`."""
    return (
        sparse.csr_array(weights if sparse.issparse(weights) else np.atleast_2d(weights)) @ values
    )


def plus(values: Values, constant: ArrayLike) -> Values:
    rows = np.arange(values.shape[0])
    entries = np.broadcast_to(np.asarray(constant, float), rows.shape)
    return values + sparse.csr_array((entries, (rows, 0 * rows)), values.shape)


def _outputs(width: int) -> Values:
    return sparse.eye_array(width, width + 1, k=1, format="csr")


class Circuit:
    """`error` is the most by which one of its squares or products is off, on [-1, 1]."""

    def __init__(self, inputs: int, steps: int) -> None:
        if positive_int("steps", steps) > MAX_STEPS:
            raise ValueError(
                f"`steps` must be at most {MAX_STEPS}: float32 holds no more. Received: {steps=}"
            )
        self.inputs, self.steps = _outputs(inputs), steps
        self.error = 4.0 ** -(steps + 1) + ROUNDING
        self._blocks: list[dict[str, Values]] = []

    def maximum(self, a: Values, b: Values, keep: Values) -> tuple[Values, Values]:
        # A block needs at least one linear filter.
        linear = keep if keep.shape[0] else 0 * a[:1]
        self._blocks.append({"L": linear, "W": a, "A": b})
        outputs = _outputs(linear.shape[0] + a.shape[0])
        return outputs[linear.shape[0] :], outputs[: keep.shape[0]]

    def clip(self, x: Values) -> Values:
        for _ in range(2):
            x = -self.maximum(x, plus(0 * x, -1), x[:0])[0]
        return x

    def square(self, x: Values, keep: Values) -> tuple[Values, Values]:
        """Claim 4: `|x|` plus sawtooths. It joins points of x^2, so it stays within [0, 1]."""
        count = x.shape[0]
        total, keep = self.maximum(x, -x, keep)
        tooth = -total
        for step in range(1, self.steps + 1):
            # The paper feeds each tooth to the next unnegated, and then the sum does not converge.
            falling = plus(-tooth / 2, -(2.0 ** (1 - 2 * step)))
            tooth, kept = self.maximum(tooth / 2, falling, stack([total, keep]))
            total, keep = kept[:count] + tooth, kept[count:]
        return total, keep

    def multiply(self, x: Values, y: Values, keep: Values) -> tuple[Values, Values]:
        """Both squares err upwards, so their difference errs no more than one of them."""
        squares, keep = self.square(stack([x + y, x - y]) / 2, keep)
        return squares[: x.shape[0]] - squares[x.shape[0] :], keep

    def polynomial(self, x: Values, coefficients: np.ndarray) -> tuple[Values, float]:
        """Claim 6, for each value, and the error. Each round doubles the powers that are known."""
        count, degree, powers = x.shape[0], len(coefficients) - 1, x
        while (known := powers.shape[0] // count) < degree:
            wanted = min(known, degree - known)
            highest = stack([powers[-count:]] * wanted)
            higher, powers = self.multiply(powers[: wanted * count], highest, powers)
            powers = stack([powers, higher])
        weights = sparse.kron(coefficients[None, 1:], sparse.eye_array(count))
        error = np.abs(coefficients[1:]) @ np.arange(degree) * self.error
        return plus(mix(weights, powers), coefficients[0]), error + ROUNDING * np.abs(
            coefficients
        ).sum()

    def cos_pi(self, t: Values, reach: float) -> tuple[Values, float]:
        """`cos(pi t)` for `|t| <= reach`, and the error.

        Where Claim 7 needs a step function, maxima fold `t` into [0, 1] exactly, and with as many
        blocks as `reach` has bits.
        """
        t = self.maximum(t, -t, t[:0])[0]
        for bit in reversed(range(max(math.ceil(math.log2(reach)), 0))):
            t = -self.maximum(-t, plus(t, -(2.0 ** (bit + 1))), t[:0])[0]
        series = [1.0, -(math.pi**2) / 2]
        while (
            abs(term := -series[-1] * math.pi**2 / (2 * len(series) * (2 * len(series) - 1)))
            > self.error
        ):
            series.append(term)
        y, error = self.polynomial(self.square(t, t[:0])[0], np.array(series))
        # The series alternates; and cos(pi sqrt(v)) is nowhere steeper than pi^2 / 2.
        error += abs(term) + math.pi**2 / 2 * self.error + math.pi * reach * ROUNDING
        return self.clip(y), min(error, 2.0)

    def model(self, y: Values, error_bound: float, name: str) -> keras.Model:
        x = inputs = keras.Input((self.inputs.shape[0],), name="x")
        options: Config = {"kernel_initializer": "zeros", "dtype": "float32"}
        for number, operators in enumerate(self._blocks, start=1):
            sizes = operators["L"].shape[0], operators["W"].shape[0]
            block = MCNBlock(
                *sizes, normalize=False, sigma="linear", gamma=None, name=f"mcn{number}", **options
            )
            x = block(x)
            for key, values in operators.items():
                block.set_operators(**dict(zip((key, f"{key}_bias"), _arrays(values), strict=True)))
        readout = keras.layers.Dense(y.shape[0], name="output", **options)
        model = keras.Model(inputs, readout(x), name=name)
        readout.set_weights(_arrays(y))
        model.error_bound = float(error_bound)
        return model


def _arrays(values: Values) -> list[np.ndarray]:
    """A kernel and a bias."""
    dense = values.astype("float32").toarray().T
    return [dense[1:], dense[0]]
