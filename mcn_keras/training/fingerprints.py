"""Checksums by which a run knows its data and its starting model again."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.batches import ordered_batches


def of_arrays(arrays: Iterable[Any]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("uint8").data, checksum)
    return f"{checksum:08x}"


def of_dataset(dataset: Dataset) -> dict[str, str]:
    found = {"the class names": f"{zlib.crc32(json.dumps(dataset.class_names).encode()):08x}"}
    for name, split in (("training", dataset.train), ("validation", dataset.validation)):
        found[f"the {name} images"] = of_arrays(x for x, _ in ordered_batches(split, 256))
        found[f"the {name} labels"] = of_arrays([split.labels])
    return found
