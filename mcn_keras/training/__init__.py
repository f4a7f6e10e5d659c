"""Recipes, optimizers and the run folder, around `model.fit`."""

from mcn_keras.training.optimizers import Muon, NesterovSGD
from mcn_keras.training.settings import Settings
from mcn_keras.training.trainer import Run, train

__all__ = ["Muon", "NesterovSGD", "Run", "Settings", "train"]
