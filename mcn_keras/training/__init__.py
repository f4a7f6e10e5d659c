"""Recipes, optimizers and the run folder, around `model.fit`."""

from mcn_keras.training.comparison import Comparison, compare
from mcn_keras.training.devices import open_strategy
from mcn_keras.training.optimizers import Muon, NesterovSGD
from mcn_keras.training.recipes import Recipe, recipe
from mcn_keras.training.settings import Settings
from mcn_keras.training.trainer import Run, train, train_deeper

__all__ = [
    "Comparison",
    "Muon",
    "NesterovSGD",
    "Recipe",
    "Run",
    "Settings",
    "compare",
    "open_strategy",
    "recipe",
    "train",
    "train_deeper",
]
