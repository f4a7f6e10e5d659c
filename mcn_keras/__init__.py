"""Maximum-and-Concatenation Networks for Keras 3.

Importing this package registers its layers, so that `keras.models.load_model` can open them.
"""

from mcn_keras import layers, models
from mcn_keras.data import load_dataset
from mcn_keras.deploy import export, fold
from mcn_keras.inference import evaluate, predict
from mcn_keras.layers import MCNBlock
from mcn_keras.models import create_model, list_models
from mcn_keras.models.files import class_names_of
from mcn_keras.training import train
from mcn_keras.version import __version__

__all__ = [
    "MCNBlock",
    "__version__",
    "class_names_of",
    "create_model",
    "evaluate",
    "export",
    "fold",
    "layers",
    "list_models",
    "load_dataset",
    "models",
    "predict",
    "train",
]
