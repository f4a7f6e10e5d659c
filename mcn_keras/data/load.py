"""From what a user names to three splits."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcn_keras.data import tfds
from mcn_keras.data.arrays import array_source, digits_source, npz_source
from mcn_keras.data.cache import UnreadableImages
from mcn_keras.data.dataset import Dataset, ImageShape, Source, Split
from mcn_keras.data.folders import folder_source

type DataSpec = str | os.PathLike[str] | Mapping[str, Any] | Source

VALIDATION_SHARE, MAX_VALIDATION_IMAGES = 0.1, 2000
TEST_SHARE, MAX_TEST_IMAGES = 0.15, 10_000
# Not the run's seed: runs that differ in it must still share their held-out images.
SPLIT_SEED = 0


def open_source(spec: DataSpec) -> Source:
    if isinstance(spec, Source):
        return spec
    if isinstance(spec, Mapping):
        return array_source(spec)
    if spec == "digits":
        return digits_source()
    if not os.fspath(spec):
        raise ValueError("The data's name is empty.")
    path = Path(spec).expanduser()
    if (path / "dataset_info.json").is_file() and (path / "features.json").is_file():
        return tfds.tfds_source(path)
    if path.is_dir():
        return folder_source(path)
    if path.exists():
        return npz_source(path)
    if isinstance(spec, str) and tfds.NAME.fullmatch(spec) and not spec.endswith(".npz"):
        return tfds.tfds_source(spec)
    raise FileNotFoundError(f"There is no file or folder {path}.")


def load_dataset(
    spec: DataSpec = "digits",
    *,
    image_shape: ImageShape | None = None,
    limit: int | None = None,
    validation_share: float | None = None,
) -> Dataset:
    """Reads and checks all the data, and holds out whichever splits it lacks.

    Args:
        spec: `"digits"`, a TFDS name, an `.npz` file, a mapping with the same keys, or a folder.
        image_shape: `(height, width, channels)` to convert to. Default: the data's own.
        limit: The most training images to keep, drawn evenly from the classes.
        validation_share: The share of the training split to validate on. Default: a tenth, but
            at most 2,000 images and no more than `limit`.
    """
    source = open_source(spec)
    if "train" not in source.splits:
        raise ValueError(f"{source.name} has no training split, only {', '.join(source.splits)}.")
    shape = image_shape or source.image_shape
    splits, notes = _read_all(source, shape), list(source.notes)
    train = splits["train"]
    if len(set(train.labels.tolist())) < 2:
        raise ValueError(
            f"Training needs two classes, but every training image of {source.name} is of class "
            f"{source.class_names[train.labels[0]]!r}."
        )

    if source.scored_split == "train":
        count = min(max(round(TEST_SHARE * len(train)), 1), MAX_TEST_IMAGES)
        train, test = train.hold_out(count, SPLIT_SEED)
        if not len(test):
            raise ValueError(f"{source.name} has one image a class, so none is left to test on.")
        notes.append(f"There is no test split, so {len(test)} images were held out for testing.")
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
        if limit < (classes := len(set(train.labels.tolist()))):
            raise ValueError(f"A limit of {limit} images cannot cover the {classes} classes.")
        train = train.sample(limit, SPLIT_SEED)
    return Dataset(
        source.name, source.class_names, shape, train, validation, test, source.mirror, tuple(notes)
    )


def _read_all(source: Source, shape: ImageShape) -> dict[str, Split]:
    splits, problems = {}, []
    for name in source.splits:
        try:
            splits[name] = source.read(name, shape)
        except UnreadableImages as error:
            problems += error.problems
    if problems:
        raise UnreadableImages(problems)
    return splits
