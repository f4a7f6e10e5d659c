"""From what a user names to three splits."""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

import keras
import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.data import tfds
from mcn_keras.data.arrays import array_source, digits_source, npz_source
from mcn_keras.data.cache import UnreadableImages
from mcn_keras.data.dataset import Dataset, InputShape, Source, Split, noun_for
from mcn_keras.data.folders import folder_source
from mcn_keras.data.images import Conformed
from mcn_keras.data.streams import Stream, TFDataset, read_stream

type Pair = tuple[ArrayLike, ArrayLike]
type DataSpec = (
    str
    | os.PathLike[str]
    | Mapping[str, ArrayLike]
    | Pair
    | tuple[Pair, Pair]
    | Stream
    | Dataset
    | Source
)

VALIDATION_SHARE, MAX_VALIDATION_IMAGES = 0.1, 2000
TEST_SHARE, MAX_TEST_IMAGES = 0.15, 10_000
# Not the run's seed: runs that differ in it must still share their held-out images.
SPLIT_SEED = 0


def open_source(spec: DataSpec, task: str | None = None, series: bool | None = None) -> Source:
    source = _open(spec, task, series)
    if task and task != source.task:
        raise ValueError(f"The labels of {source.name} are for {source.task}, not for {task}.")
    if series and len(source.input_shape) != 2:
        raise ValueError(f"{source.name} holds {noun_for(source.input_shape)}, not series.")
    return source


def _open(spec: DataSpec, task: str | None, series: bool | None) -> Source:
    if isinstance(spec, Source):
        return spec
    if isinstance(spec, Dataset):
        return _as_source(spec)
    if isinstance(spec, TFDataset | keras.utils.PyDataset):
        return array_source(read_stream(spec), "dataset", task, series)
    if isinstance(spec, tuple | list) and len(spec) == 2:
        # Two pairs are what `keras.datasets` gives.
        is_split = all(isinstance(part, tuple) and len(part) == 2 for part in spec)
        keys = ("x_train", "y_train", "x_test", "y_test")
        spec = dict(zip(keys, (*spec[0], *spec[1]) if is_split else spec, strict=False))  # type: ignore[misc]
    if isinstance(spec, Mapping):
        return array_source(spec, "arrays", task, series)
    if not isinstance(spec, str | os.PathLike):
        raise ValueError(
            "`data` must be a name, a path, (x, y), a dict of arrays, a tf.data.Dataset, a "
            f"PyDataset or the result of `load_dataset`. Received: {type(spec).__name__}"
        )
    if spec == "digits":
        return digits_source(task)
    if not os.fspath(spec):
        raise ValueError("The data's name is empty.")
    path = Path(spec).expanduser()
    if (path / "dataset_info.json").is_file() and (path / "features.json").is_file():
        return tfds.tfds_source(path)
    if path.is_dir():
        return folder_source(path)
    if path.exists():
        return npz_source(path, task, series)
    if isinstance(spec, str) and tfds.NAME.fullmatch(spec) and not spec.endswith(".npz"):
        return tfds.tfds_source(spec)
    raise FileNotFoundError(f"There is no file or folder {path}.")


def _as_source(dataset: Dataset) -> Source:
    def read(name: str, shape: InputShape) -> Split:
        split = dataset.splits[name]
        return replace(split, store=Conformed(split.store, shape))

    facts = (
        "name",
        "class_names",
        "input_shape",
        "named",
        "mirror",
        "is_folder",
        "task",
        "one_hot",
    )
    shared = {key: getattr(dataset, key) for key in facts}
    return Source(**shared, splits=list(dataset.splits), read=read, notes=list(dataset.notes))


def load_dataset(
    spec: DataSpec = "digits",
    *,
    image_shape: InputShape | None = None,
    limit: int | None = None,
    validation_share: float | None = None,
    task: str | None = None,
    series: bool | None = None,
) -> Dataset:
    """Reads and checks all the data, and holds out whichever splits it lacks.

    Args:
        spec: `"digits"`, a TFDS name, an image folder, an `.npz` file or a dict with its keys,
            `(x, y)`, a finite `tf.data.Dataset`, or a `keras.utils.PyDataset`.
        image_shape: `(height, width, channels)` to convert to. Default: the data's own.
        limit: The most training images to keep, drawn evenly from the classes.
        validation_share: The share of the training split to validate on. Default: a tenth, but
            at most 2,000 images and no more than `limit`.
        task: `"classification"`, `"multilabel"` or `"regression"`. Default: found from the labels.
        series: Whether an array with three axes holds series, and not grayscale images.

    Returns:
        A `Dataset`, with `class_names`, `input_shape`, `task`, and the splits `train`,
        `validation` and `test`, each of which has `inputs()` and `labels`.

    Example:

    ```python
    data = mcn.load_dataset("photos/")
    model = mcn.create_model(class_names=data.class_names, input_shape=data.input_shape)
    ```
    """
    source = open_source(spec, task, series)
    if "train" not in source.splits:
        raise ValueError(f"{source.name} has no training split, only {', '.join(source.splits)}.")
    shape = source.filled(image_shape or source.input_shape)
    splits, notes = _read_all(source, shape), list(source.notes)
    train = splits["train"]
    if source.task == "classification" and len(np.unique(train.labels)) < 2:
        raise ValueError(
            f"Training needs two classes, but every training input of {source.name} is of class "
            f"{source.class_names[train.labels[0]]!r}."
        )

    if source.scored_split == "train":
        count = min(max(round(TEST_SHARE * len(train)), 1), MAX_TEST_IMAGES)
        train, test = train.hold_out(count, SPLIT_SEED)
        if not len(test):
            raise ValueError(f"{source.name} has one image a class, so none is left to test on.")
        notes.append(
            f"There is no test split, so {len(test)} {noun_for(shape)} were held out for testing."
        )
    else:
        test = splits.pop(source.scored_split)
        if source.scored_split == "validation":
            notes.append("There is no test split, so the validation split serves as one.")

    if "validation" in splits:
        validation = splits["validation"]
        if validation_share is not None:
            notes.append("The data has its own validation split, so validation_share is not used.")
    elif validation_share is None:
        count = min(round(VALIDATION_SHARE * len(train)), MAX_VALIDATION_IMAGES)
        train, validation = train.hold_out(min(count, limit or count), SPLIT_SEED)
    else:
        train, validation = train.hold_out(round(validation_share * len(train)), SPLIT_SEED)
    if limit is not None:
        if limit < (classes := len(np.unique(train.strata))):
            raise ValueError(f"A limit of {limit} images cannot cover the {classes} classes.")
        train = train.sample(limit, SPLIT_SEED)
    return _dataset(source, shape, [train, validation, test], notes)


def save_splits(dataset: Dataset, file: IO[bytes]) -> None:
    rows = {f"{name}.{split.origin}": split.rows for name, split in dataset.splits.items()}
    np.savez_compressed(file, allow_pickle=False, input_shape=dataset.input_shape, **rows)


def load_saved_splits(source: Source, path: Path) -> Dataset:
    """The source as `save_splits` recorded it. Rows that it no longer has are left out."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            saved = dict(stored)
        shape = source.filled(saved.pop("input_shape").tolist())
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        raise ValueError(f"{path} is damaged ({error}).") from None
    whole, splits = _read_all(source, shape), []
    for key, rows in saved.items():
        split = whole.get(key.partition(".")[2]) or whole[source.splits[0]]
        splits.append(split.subset(np.flatnonzero(np.isin(split.rows, rows))))
    return _dataset(source, shape, splits, source.notes)


def _dataset(source: Source, shape: InputShape, splits: list[Split], notes: list[str]) -> Dataset:
    train, validation, test = splits
    facts = {
        key: getattr(source, key) for key in ("mirror", "task", "one_hot", "named", "is_folder")
    }
    return Dataset(
        source.name, source.class_names, shape, train, validation, test, notes=tuple(notes), **facts
    )


def _read_all(source: Source, shape: InputShape) -> dict[str, Split]:
    splits, problems = {}, []
    for name in source.splits:
        try:
            splits[name] = replace(source.read(name, shape), origin=name)
        except UnreadableImages as error:
            problems += error.problems
    if problems:
        raise UnreadableImages(problems)
    return splits
