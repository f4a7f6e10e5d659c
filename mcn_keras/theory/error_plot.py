"""The constructions' error against their size."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import keras
import numpy as np

from mcn_keras.graph.counting import count_nonzero_parameters
from mcn_keras.graph.precision import exact_products
from mcn_keras.report.plots import Plot, line_plots
from mcn_keras.theory import constructions
from mcn_keras.theory.fourier_series import fourier
from mcn_keras.theory.targets import Function, Target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS = 20_000


def _bump(x: np.ndarray) -> np.ndarray:
    """Flat at the boundary, as Condition 1 asks."""
    return np.exp(np.prod(np.sin(np.pi * x / 2), axis=1))


CASES: dict[str, tuple[Function, Callable[[int], keras.Model]]] = {
    "x²": (np.square, constructions.square),
    "a product of 8": (lambda x: x.prod(axis=1), lambda m: constructions.product(8, m)),
    "1 - 2x + 3x³ - x⁵": (
        lambda x: 1 - 2 * x + 3 * x**3 - x**5,
        lambda m: constructions.polynomial([1, -2, 0, 3, 0, -1], m),
    ),
    "cos(5πx)": (lambda x: np.cos(5 * np.pi * x), lambda m: constructions.cosine(5, m)),
    "sin(2.5πx)": (lambda x: np.sin(2.5 * np.pi * x), lambda m: constructions.sine(2.5, m)),
    "exp(sin(πx/2) sin(πy/2)), order = steps": (_bump, lambda m: fourier(_bump, 2, m, m)),
}


@exact_products()
def plot_errors(steps: Iterable[int] = (2, 4, 6, 8, 10)) -> "Figure":
    """Plots each construction's bound, and its largest error on random points.

    Args:
        steps: The values of `steps` to build each construction with.

    Returns:
        A Matplotlib figure, with a panel for each construction.

    Example:

    ```python
    mcn.theory.plot_errors(steps=(1, 2)).savefig("errors.png")
    ```
    """
    plots, steps = [], list(steps)
    for title, (function, build) in CASES.items():
        lines: dict[str, list[tuple[float, float, float]]] = {"stated bound": [], "measured": []}
        for model in map(build, steps):
            x, y = Target(function, model.input_shape[1]).sample(POINTS)
            error = np.abs(keras.ops.convert_to_numpy(model(x)) - y).max()
            size = count_nonzero_parameters(model.weights)
            lines["stated bound"].append((size, model.error_bound, 0))
            lines["measured"].append((size, error, 0))
        plots.append(Plot(title, "non-zero parameters", lines, log_y=True))
    return line_plots(plots, "largest error")
