"""The dataset types, and holding out a share of a split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

type ImageShape = tuple[int, int, int]


class Pixels(Protocol):
    """Whatever turns an array of row numbers into a new uint8 array of images."""

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Split:
    """Labelled images. `rows` says where each lies in `pixels`, so subsets copy no image."""

    pixels: Pixels
    labels: np.ndarray
    rows: np.ndarray

    @classmethod
    def whole(cls, pixels: Pixels, labels: np.ndarray) -> "Split":
        return cls(pixels, labels.astype("int32"), np.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, positions: Any = slice(None)) -> np.ndarray:
        return self.pixels[self.rows[positions]]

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
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        counts = np.unique(self.labels, return_counts=True)[1]
        rank = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        share = (rank + np.repeat(random.random(len(counts)), counts)) / np.repeat(counts, counts)
        order = by_class[np.argsort(np.where(rank == 0, -1, share), kind="stable")]
        return order, len(self) - len(counts)


@dataclass(frozen=True)
class Source:
    """Data as it is stored: its splits are read only when asked for.

    Attributes:
        splits: Those of `train`, `validation` and `test` that it has.
        read: Reads one split at a given image shape.
        named: Whether the class names came with the data, or are just the labels' numbers.
        mirror: Whether a mirrored image can be taken to keep its class.
        notes: What a user should know about how the data was read.
    """

    name: str
    class_names: tuple[str, ...]
    image_shape: ImageShape
    splits: Sequence[str]
    read: Callable[[str, ImageShape], Split]
    named: bool = True
    mirror: bool = True
    notes: list[str] = field(default_factory=list)
    is_folder: bool = False

    def filled(self, shape: tuple[Any, Any, int]) -> ImageShape:
        """A model's input shape, with the data's sizes where it leaves them open."""
        return shape[0] or self.image_shape[0], shape[1] or self.image_shape[1], shape[2]

    @property
    def scored_split(self) -> str:
        """The split that accuracy is reported on."""
        return next(name for name in ("test", "validation", "train") if name in self.splits)


@dataclass(frozen=True)
class Dataset:
    """Three disjoint splits of uint8 images of one shape."""

    name: str
    class_names: tuple[str, ...]
    image_shape: ImageShape
    train: Split
    validation: Split
    test: Split
    mirror: bool
    notes: tuple[str, ...] = ()
