"""The dataset types, and drawing a sample of a split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from mcn_keras.data.marks import Marks, array_marks
from mcn_keras.data.pixel_range import PixelRange

type InputShape = tuple[int, ...]
type Rows = np.ndarray | slice | list[int]

UNMARKED = Marks(np.zeros(0, "uint64"))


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
    marks: Marks = field(default=UNMARKED, repr=False)

    @classmethod
    def whole(cls, store: Store, labels: np.ndarray, marks: Marks = UNMARKED) -> "Split":
        dtype = "int32" if labels.ndim == 1 else "float32"
        return cls(store, labels.astype(dtype), np.arange(len(labels)), marks=marks)

    def __len__(self) -> int:
        return len(self.labels)

    def inputs(self, positions: Rows = slice(None)) -> np.ndarray:
        return self.store[self.rows[positions]]

    images = inputs

    @property
    def strata(self) -> np.ndarray:
        return self.labels if self.labels.ndim == 1 else np.zeros(len(self), "int32")

    def found_marks(self) -> Marks:
        """Files are marked as they are decoded, and arrays only when that is needed."""
        if self.marks is not UNMARKED:
            return self.marks
        return array_marks(getattr(self.store, "images", self.store))  # type: ignore[arg-type]

    def subset(self, positions: np.ndarray) -> "Split":
        return replace(self, labels=self.labels[positions], rows=self.rows[positions])

    def sample(self, count: int, seed: int) -> "Split":
        return self.subset(np.sort(self.stratified_order(seed)[:count]))

    def stratified_order(self, seed: int) -> np.ndarray:
        """An order that starts with one image of each class, and in which every prefix has the
        classes' proportions.

        scikit-learn's stratified split refuses the tiny classes that real folders have.
        """
        random = np.random.default_rng(seed)
        shuffled = random.permutation(len(self))
        by_class = shuffled[np.argsort(self.strata[shuffled], kind="stable")]
        counts = np.unique(self.strata, return_counts=True)[1]
        rank = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        share = (rank + np.repeat(random.random(len(counts)), counts)) / np.repeat(counts, counts)
        return by_class[np.argsort(np.where(rank == 0, -1, share), kind="stable")]


@dataclass(frozen=True)
class Reading:
    """How the user wants data read. `columns` are the inputs that a model takes from a table."""

    task: str | None = None
    series: bool | None = None
    label: str | None = None
    group: str | None = None
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """Data as it is stored: its splits are read only when asked for.

    Attributes:
        splits: Those of `train`, `validation` and `test` that it has.
        reader: Reads one split at a given input shape and pixel range.
        named: Whether the class names came with the data, or are just the labels' numbers.
        mirror: Whether a mirrored image can be taken to keep its class.
        notes: What a user should know about how the data was read.
        one_hot: Whether the classes came as one-hot rows.
        is_folder: Whether the inputs are the user's own image files.
        pixel_range: The values that become 0 and 255, where the pixels are not bytes.
        columns: The names of the inputs, for a table of numbers.
        keep_splits: Whether the given splits stay whole even where they repeat one another.
        judges_on_validation: Whether a given validation split must serve as one, even where there
            is no test split.
    """

    name: str
    class_names: tuple[str, ...]
    input_shape: InputShape
    splits: Sequence[str]
    reader: Callable[[str, InputShape, PixelRange | None], Split]
    named: bool = True
    mirror: bool = True
    notes: list[str] = field(default_factory=list)
    is_folder: bool = False
    task: str = "classification"
    one_hot: bool = False
    pixel_range: PixelRange | None = None
    columns: tuple[str, ...] = ()
    keep_splits: bool = True
    judges_on_validation: bool = False

    def read(self, split: str, shape: InputShape) -> Split:
        return self.reader(split, shape, self.pixel_range)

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
    """Three disjoint splits of inputs of one shape. `class_names` has a name for each output.

    `repeated` marks the test inputs that repeat a training input, where the splits were kept.
    """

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
    pixel_range: PixelRange | None = None
    columns: tuple[str, ...] = ()
    repeated: np.ndarray = field(default_factory=lambda: np.zeros(0, bool), repr=False)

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
