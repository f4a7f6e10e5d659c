"""What the papers prove, as networks and numbers: constructions, bounds and target functions."""

from mcn_keras.theory import targets
from mcn_keras.theory.complexity import covering_number, estimation_term
from mcn_keras.theory.constructions import cosine, polynomial, product, sine, square
from mcn_keras.theory.error_plot import plot_errors
from mcn_keras.theory.fourier_series import fourier
from mcn_keras.theory.lipschitz import lipschitz_bound
from mcn_keras.theory.projection import projection_residual
from mcn_keras.theory.targets import Target

__all__ = [
    "Target",
    "cosine",
    "covering_number",
    "estimation_term",
    "fourier",
    "lipschitz_bound",
    "plot_errors",
    "polynomial",
    "product",
    "projection_residual",
    "sine",
    "square",
    "targets",
]
