"""Image classification datasets from TensorFlow Datasets."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from mcn_keras.data.cache import cached_images
from mcn_keras.data.dataset import InputShape, Source, Split
from mcn_keras.data.images import SURVEYED, survey
from mcn_keras.data.pixel_range import PixelRange
from mcn_keras.suggest import did_you_mean

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

# name[/config][:version]. A "namespace:name" is left out, since it downloads code and runs it.
NAME = re.compile(r"[a-z][a-z0-9_]*(/[\w.=-]+)?(:[\d*]+\.[\d*]+\.[\d*]+)?")
LOCAL_DATA = "Local data works too: pass a folder, a table, an .npz file or CIFAR's binary archive."
COLOUR_DIGITS = ("svhn_cropped", "cmaterdb")


def tfds_source(name: str | Path) -> Source:
    """A dataset by its name, downloaded if need be, or from the folder TFDS prepared it in."""
    try:
        import tensorflow  # noqa: F401
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise ImportError(
            f"{name} is no file or folder, and TFDS needs {error.name}. {LOCAL_DATA}"
        ) from error
    builder = tfds.builder_from_directory(name) if isinstance(name, Path) else _builder(tfds, name)
    image_key, label_key = _feature_keys(tfds, builder)
    if not builder.is_prepared():
        _prepare(tfds, builder)

    def column(split: str, key: str, limit: int = -1) -> Iterator[Any]:
        decoders = {image_key: tfds.decode.SkipDecoding()}
        examples = builder.as_dataset(split=split, decoders=decoders).take(limit)
        for batch in examples.map(lambda example: example[key]).batch(256).as_numpy_iterator():
            yield from batch

    notes, splits = [], {}
    for split, aliases in (("train", ()), ("validation", ("valid", "val", "dev")), ("test", ())):
        stored = next((s for s in (split, *aliases) if s in builder.info.splits), None)
        if stored and next(column(stored, label_key, 1)) < 0:
            notes.append(f"The {stored} split of {name} has no labels, and was left out.")
        elif stored:
            splits[split] = stored
    if not splits:
        raise ValueError(f"{name} has no labelled train or test split: {list(builder.info.splits)}")

    def read(split: str, shape: InputShape, pixel_range: PixelRange | None) -> Split:
        stored = splits[split]
        labels = np.fromiter(column(stored, label_key), "int32")
        written = (Path(builder.data_dir) / "dataset_info.json").stat().st_mtime_ns
        keys = [f"{stored}[{row}]:{written}" for row in range(len(labels))]
        pixels, marks = cached_images(
            f"{builder.data_dir}:{stored}",
            shape,
            keys,
            lambda: map(io.BytesIO, column(stored, image_key)),
            pixel_range,
        )
        return Split.whole(pixels, labels, marks).subset(np.flatnonzero(labels >= 0))

    features = builder.info.features
    sample = column(next(iter(splits.values())), image_key, SURVEYED)
    shape, colour, found = survey(list(map(io.BytesIO, sample)))
    if features[image_key].shape[-1] == 1:
        shape = (*shape[:2], 1)
    mirror = colour and builder.name not in COLOUR_DIGITS
    names = tuple(features[label_key].names)
    return Source(
        builder.name, names, shape, list(splits), read, True, mirror, notes, pixel_range=found
    )


def _prepare(tfds: ModuleType, builder: "DatasetBuilder") -> None:
    from tensorflow_datasets.core.download import downloader

    # TFDS's own ten retries keep silent for over three minutes when the host is down.
    retries, downloader.MAX_RETRIES = downloader.MAX_RETRIES, 2
    try:
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except Exception as error:
        raise OSError(f"TFDS could not download {builder.name}: {error}\n{LOCAL_DATA}") from error
    finally:
        downloader.MAX_RETRIES = retries


def _builder(tfds: ModuleType, name: str) -> "DatasetBuilder":
    try:
        return tfds.builder(name)
    except tfds.core.registered.DatasetNotFoundError:
        known = ["digits", *tfds.list_builders(with_community_datasets=False)]
        raise FileNotFoundError(
            f"{name!r} is no file, folder or TFDS dataset.{did_you_mean(name, known)}"
        ) from None


def _feature_keys(tfds: ModuleType, builder: "DatasetBuilder") -> tuple[str, str]:
    features = builder.info.features
    preferred = [key for key in builder.info.supervised_keys or () if isinstance(key, str)]
    keys = []
    for kind, usual in ((tfds.features.Image, "image"), (tfds.features.ClassLabel, "label")):
        candidates = [*preferred, usual, *features.keys()]
        found = [key for key in candidates if key in features and isinstance(features[key], kind)]
        if not found:
            raise ValueError(
                f"{builder.name} is not an image classification dataset: it has no {usual} "
                f"among its features {list(features.keys())}."
            )
        keys.append(found[0])
    return keys[0], keys[1]
