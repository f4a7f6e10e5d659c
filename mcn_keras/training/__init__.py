"""Recipes, optimizers and the run folder, around `model.fit`."""

from mcn_keras.training.comparing import Comparison, compare
from mcn_keras.training.growing import train_deeper
from mcn_keras.training.optimizers import Muon, NesterovSGD
from mcn_keras.training.results import Run
from mcn_keras.training.settings import Settings
from mcn_keras.training.strategies import open_strategy
from mcn_keras.training.trainer import train

__all__ = [
    "Comparison",
    "Muon",
    "NesterovSGD",
    "Run",
    "Settings",
    "compare",
    "open_strategy",
    "train",
    "train_deeper",
]
