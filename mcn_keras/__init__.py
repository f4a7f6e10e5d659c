"""Maximum-and-Concatenation Networks for Keras 3.

Importing this package registers its layers, so that `keras.models.load_model` can open them.
"""

from typing import Any

import mcn_keras.startup  # noqa: F401 (It must come before Keras.)
from mcn_keras import layers, models, theory, tuning
from mcn_keras.data import load_dataset
from mcn_keras.deploy import export, fold
from mcn_keras.experiments import reproduce
from mcn_keras.graph.outputs import class_names_of
from mcn_keras.inference import evaluate, predict
from mcn_keras.layers import LocallyConnected1D, LocallyConnected2D, MCNBlock
from mcn_keras.models import BlockStyle, append_mcn, create_model, grow, list_models
from mcn_keras.report import write_report
from mcn_keras.training import compare, recipe, train, train_deeper
from mcn_keras.version import __version__

__all__ = [
    "BlockStyle",
    "LocallyConnected1D",
    "LocallyConnected2D",
    "MCNBlock",
    "__version__",
    "append_mcn",
    "class_names_of",
    "compare",
    "create_model",
    "evaluate",
    "export",
    "fold",
    "grow",
    "layers",
    "list_models",
    "load_dataset",
    "models",
    "predict",
    "recipe",
    "reproduce",
    "theory",
    "train",
    "train_deeper",
    "tune",
    "tuning",
    "write_report",
]


def __getattr__(name: str) -> Any:
    # keras-tuner is slow to import.
    if name == "tune":
        return tuning.tune
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
