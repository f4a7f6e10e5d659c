"""The papers' tables and figures, as grids of runs that resume."""

from mcn_keras.experiments.running import Reproduction, reproduce

__all__ = ["Reproduction", "reproduce"]
