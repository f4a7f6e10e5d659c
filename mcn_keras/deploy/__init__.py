"""Folding to stock layers, and exporting."""

from mcn_keras.deploy.exporting import export
from mcn_keras.deploy.folding import fold

__all__ = ["export", "fold"]
