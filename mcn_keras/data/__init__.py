"""Every form of data as one `Dataset` type; its splits, batches and augmentation."""

from mcn_keras.data.dataset import Dataset, Split
from mcn_keras.data.load import load_dataset

__all__ = ["Dataset", "Split", "load_dataset"]
