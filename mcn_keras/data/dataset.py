"""The dataset types, and holding out a share of a split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

type InputShape = tuple[int, ...]
type Rows = np.ndarray | slice | list[int]


class Store(Protocol):
    """Whatever turns row numbers into a new array: uint8 images, or float32 vectors or series."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Split:
    """Labelled inputs. `rows` says where each lies in `store`, so subsets copy no input.

    `labels` are class numbers, or for the other tasks a float32 column for each output. `origin`
    names the stored split that the rows are from.
    """

    store: Store
    labels: np.ndarray
    rows: np.ndarray
    origin: str = ""

    @classmethod
    def whole(cls, store: Store, labels: np.ndarray) -> "Split":
        dtype = "int32" if labels.ndim == 1 else "float32"
        return cls(store, labels.astype(dtype), np.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, positions: Rows = slice(None)) -> np.ndarray:
        return self.store[self.rows[positions]]

    images = inputs

    @property
    def strata(self) -> np.ndarray:
        return self.labels if self.labels.ndim == 1 else np.zeros(len(self), "int32")

    def subset(self, positions: np.ndarray) -> "Split":
        return replace(self, labels=self.labels[positions], rows=self.rows[positions])

    def hold_out(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """The rest, and `count` images drawn evenly from the classes, each of which keeps one."""
        order, spare = self._stratified_order(seed)
        cut = len(self) - min(count, spare)
        return self.subset(np.sort(order[:cut])), self.subset(np.sort(order[cut:]))

    def sample(self, count: int, seed: int) -> "Split":
        return self.subset(np.sort(self._stratified_order(seed)[0][:count]))

    def _stratified_order(self, seed: int) -> tuple[np.ndarray, int]:
        """An order that starts with one image of each class, and in which every prefix has the
        classes' proportions; and how many images follow that start.

        scikit-learn's stratified split refuses the tiny classes that real folders have.
        """
        random = np.random.default_rng(seed)
        shuffled = random.permutation(len(self))
        by_class = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        counts = np.unique(self.strata, return_counts=True)[1]
        rank = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        share = (rank + np.repeat(random.random(len(counts)), counts)) / np.repeat(counts, counts)
        order = by_class[np.argsort(np.where(rank == 0, -1, share), kind="stable")]
        return order, len(self) - len(counts)


@dataclass(frozen=True)
class Source:
    """Data as it is stored: its splits are read only when asked for.

    Attributes:
        splits: Those of `train`, `validation` and `test` that it has.
        read: Reads one split at a given input shape.
        named: Whether the class names came with the data, or are just the labels' numbers.
        mirror: Whether a mirrored image can be taken to keep its class.
        notes: What a user should know about how the data was read.
        one_hot: Whether the classes came as one-hot rows.
    """

    name: str
    class_names: tuple[str, ...]
    input_shape: InputShape
    splits: Sequence[str]
    read: Callable[[str, InputShape], Split]
    named: bool = True
    mirror: bool = True
    notes: list[str] = field(default_factory=list)
    is_folder: bool = False
    task: str = "classification"
    one_hot: bool = False

    def filled(self, shape: Sequence[int | None]) -> InputShape:
        """A model's input shape, with the data's sizes where it leaves them open."""
        own = self.input_shape
        if len(shape) == len(own):
            filled = tuple(size or ours for size, ours in zip(shape, own, strict=True))
            # Only images can be converted.
            if filled == own or (len(own) == 3 and filled[-1] in (1, 3)):
                return filled
        raise ValueError(
            f"The model takes inputs of shape {tuple(shape)}, but those of {self.name} have shape "
            f"{own}. Images must be channels-last, with 1 or 3 channels."
        )

    @property
    def scored_split(self) -> str:
        """The split that accuracy is reported on."""
        return next(name for name in ("test", "validation", "train") if name in self.splits)


@dataclass(frozen=True)
class Dataset:
    """Three disjoint splits of inputs of one shape. `class_names` has a name for each output."""

    name: str
    class_names: tuple[str, ...]
    input_shape: InputShape
    train: Split
    validation: Split
    test: Split
    mirror: bool
    notes: tuple[str, ...] = ()
    task: str = "classification"
    one_hot: bool = False
    named: bool = True
    is_folder: bool = False

    @property
    def image_shape(self) -> InputShape:
        return self.input_shape

    @property
    def has_images(self) -> bool:
        return len(self.input_shape) == 3

    @property
    def noun(self) -> str:
        return noun_for(self.input_shape)

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


def noun_for(input_shape: Sequence[int | None]) -> str:
    return {1: "rows", 2: "series"}.get(len(input_shape), "images")
