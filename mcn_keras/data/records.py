"""A run's record of the inputs that it saw, by which they are never scored as held out."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from mcn_keras.data.copies import copy_keys
from mcn_keras.data.dataset import Dataset, Split
from mcn_keras.data.marks import THUMBNAIL_SIZE, Marks


@dataclass(frozen=True)
class Record:
    """The hashes of the inputs in each split, those of earlier runs included.

    Attributes:
        thumbnails: Those of the first of `trained`, which were files. Files get resized and saved
            again, after which only their thumbnails tell.
        columns: The names of the inputs, for a table of numbers.
    """

    trained: np.ndarray
    validated: np.ndarray
    tested: np.ndarray
    thumbnails: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset) -> "Record":
        train, hashes = dataset.train, (x.marks.hashes[x.rows] for x in dataset.splits.values())
        thumbnails = np.empty((0, THUMBNAIL_SIZE), "uint8")
        if train.marks.files and train.marks.thumbnails is not None:
            thumbnails = train.marks.thumbnails[train.rows]
        return cls(*hashes, thumbnails=thumbnails, columns=np.array(dataset.columns, str))  # type: ignore[misc]

    def after(self, earlier: "Record | None") -> "Record":
        """The record of a run that started from the model of an earlier one."""
        if not earlier:
            return self
        older = ~np.isin(earlier.trained, self.trained)
        ours, theirs = len(self.thumbnails), len(earlier.thumbnails)
        pictured = self.trained[:ours], earlier.trained[:theirs][older[:theirs]]
        others = self.trained[ours:], earlier.trained[theirs:][older[theirs:]]
        return Record(
            np.concatenate([*pictured, *others]),
            np.union1d(self.validated, earlier.validated),
            self.tested,
            np.concatenate([self.thumbnails, earlier.thumbnails[older[:theirs]]]),
            self.columns,
        )

    def save(self, file: IO[bytes]) -> None:
        np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "Record":
        try:
            with np.load(path, allow_pickle=False) as stored:
                return cls(**stored)
        except (zipfile.BadZipFile, ValueError, TypeError, EOFError) as error:
            raise ValueError(f"{path} is damaged ({error}).") from None

    def keys_and_trained(self, splits: list[Split]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The splits' `copy_keys`, and which of their inputs were trained on, or copy one."""
        hashes = [split.marks.hashes[split.rows] for split in splits]
        rows = np.flatnonzero(
            ~np.isin(self.trained[: len(self.thumbnails)], np.concatenate(hashes))
        )
        marks = Marks(self.trained, self.thumbnails)
        absent = Split(self.thumbnails, np.full(len(rows), -1), rows, marks=marks)
        *keys, absent_keys = copy_keys([*splits, absent])
        exact = [np.isin(own, self.trained) for own in hashes]
        taken = np.concatenate([absent_keys, *(k[x] for k, x in zip(keys, exact, strict=True))])
        # What the run itself found to be no copy stays so, whichever images are around it now.
        held_out = np.concatenate([self.tested, self.validated])
        return keys, [
            is_same | (np.isin(key, taken) & ~np.isin(own, held_out))
            for own, key, is_same in zip(hashes, keys, exact, strict=True)
        ]
