"""Digits, TFDS, `.npz` files and image folders, as one uint8 dataset type."""

from mcn_keras.data.dataset import Dataset, Split
from mcn_keras.data.load import load_dataset

__all__ = ["Dataset", "Split", "load_dataset"]
