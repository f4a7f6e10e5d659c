"""From what a user names to three splits."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

import keras
import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.data import archives, tfds
from mcn_keras.data.arrays import array_source, digits_source, npz_source
from mcn_keras.data.cache import UnreadableImages
from mcn_keras.data.cifar import cifar_source
from mcn_keras.data.dataset import Dataset, InputShape, Reading, Source, Split, noun_for
from mcn_keras.data.folders import LEVELS, folder_source, has_class_folders, subfolders, unwrapped
from mcn_keras.data.image_files import entries, split_in
from mcn_keras.data.images import Conformed
from mcn_keras.data.mirroring import mirror_pair
from mcn_keras.data.records import Record
from mcn_keras.data.splitting import Splitter
from mcn_keras.data.streams import Stream, TFDataset, read_stream

if TYPE_CHECKING:
    from pandas import DataFrame

type Pair = tuple[ArrayLike, ArrayLike]
type DataSpec = (
    str
    | os.PathLike[str]
    | Mapping[str, ArrayLike]
    | Pair
    | tuple[Pair, Pair]
    | DataFrame
    | Stream
    | Dataset
    | Source
)
type Label = str | int | Sequence[str | int]

TABLES = (".csv", ".tsv", ".txt", ".lst", ".list")
REFUSED = {
    (".pkl", ".pickle", ".pt", ".pth", ".joblib"): "is a pickle, and loading one could run code",
    (".xlsx", ".xls", ".ods", ".numbers"): 'is a workbook. Save its sheet as "CSV UTF-8"',
    (".rar", ".7z"): "is neither a zip nor a tar archive. Unpack it, and pass the folder",
}
SHARED_FACTS = ("mirror", "task", "one_hot", "named", "is_folder", "pixel_range", "columns")


def label_text(label: Label | None) -> str | None:
    """As it is typed after `--label`."""
    return None if label is None else ",".join(map(str, keras.tree.flatten(label)))


def is_frame(spec: object) -> bool:
    return hasattr(spec, "iloc") and hasattr(spec, "columns")  # Without importing pandas.


def open_source(spec: DataSpec, reading: Reading = Reading()) -> Source:  # noqa: B008
    source, task, series = _open(spec, reading), reading.task, reading.series
    if task and task != source.task:
        raise ValueError(f"The labels of {source.name} are for {source.task}, not for {task}.")
    if series and len(source.input_shape) != 2:
        raise ValueError(f"{source.name} holds {noun_for(source.input_shape)}, not series.")
    return source


def _open(spec: DataSpec, reading: Reading) -> Source:
    if isinstance(spec, str | os.PathLike) and spec != "digits":
        if not os.fspath(spec):
            raise ValueError("The data's name is empty.")
        if (path := Path(spec).expanduser()).exists():
            return _open_path(path, reading)
        if (
            not (isinstance(spec, str) and tfds.NAME.fullmatch(spec))
            or Path(spec).suffix[1:].isalpha()
        ):
            raise FileNotFoundError(f"There is no file or folder {path}.")
    if is_frame(spec):
        return _table(spec, reading)
    _refuse_columns(reading, "this data")
    task, series = reading.task, reading.series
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
    if not isinstance(spec, str):
        raise ValueError(
            "`data` must be a name, a path, (x, y), a dict of arrays, a DataFrame, a "
            "tf.data.Dataset, a PyDataset or the result of `load_dataset`. Received: "
            f"{type(spec).__name__}"
        )
    return digits_source(task) if spec == "digits" else tfds.tfds_source(spec)


def _open_path(path: Path, reading: Reading) -> Source:
    name = path.name.lower()
    if path.is_dir():
        return _open_folder(path, reading)
    if name.endswith(archives.SUFFIXES):
        return _open_folder(archives.unpacked(path), reading)
    if name.endswith(TABLES):
        return _table(path, reading)
    if complaint := next((x for suffixes, x in REFUSED.items() if name.endswith(suffixes)), None):
        raise ValueError(f"{path} {complaint}.")
    _refuse_columns(reading, path.name)
    return npz_source(path, reading.task, reading.series)


def _open_folder(folder: Path, reading: Reading) -> Source:
    is_prepared = all((folder / x).is_file() for x in ("dataset_info.json", "features.json"))
    if source := tfds.tfds_source(folder) if is_prepared else cifar_source(folder):
        _refuse_columns(reading, source.name)
        return source
    level, inner = (reading.label or "").lower(), unwrapped(folder)
    for place in () if level in LEVELS else (folder, inner, *subfolders(inner)[:1]):
        if (level or not has_class_folders(place)) and (table := _table_in(place)):
            return _table(table, reading)
        if has_class_folders(inner) and place == inner:
            break
    _refuse_columns(replace(reading, label=None) if level in LEVELS else reading, folder.name)
    return folder_source(inner, level or "top")


def _table_in(folder: Path) -> Path | None:
    """The table of training labels, if the folder has one."""
    tables = [Path(x) for x in entries(folder) if x.name.lower().endswith(TABLES)]
    titled = [x for x in tables if split_in(x.stem) == "train"]
    titled = titled or [x for x in tables if "label" in x.stem.lower() and x.suffix != ".txt"]
    found = titled or [
        x for x in tables if x.suffix != ".txt" and "submission" not in x.stem.lower()
    ]
    if len(found) > 1:
        raise ValueError(f"{folder} has the tables {found[0].name} and {found[1].name}. Pass one.")
    return found[0] if found else None


def _table(table: "Path | DataFrame", reading: Reading) -> Source:
    from mcn_keras.data.tables import table_source  # Importing pandas takes a moment.

    return table_source(table, reading)


def _refuse_columns(reading: Reading, name: str) -> None:
    if reading.label or reading.group:
        raise ValueError(
            f"label and group name a table's columns, and {name} has no table. For class folders, "
            "label is top or leaf."
        )


def _as_source(dataset: Dataset) -> Source:
    def read(name: str, shape: InputShape, _: object) -> Split:
        split = dataset.splits[name]
        return replace(split, store=Conformed(split.store, shape), marks=split.found_marks())

    facts = {
        key: getattr(dataset, key) for key in ("name", "class_names", "input_shape", *SHARED_FACTS)
    }
    notes, is_kept = list(dataset.notes), not dataset.is_folder
    return Source(
        **facts, splits=list(dataset.splits), reader=read, notes=notes, keep_splits=is_kept
    )


def load_dataset(
    spec: DataSpec = "digits",
    *,
    image_shape: InputShape | None = None,
    limit: int | None = None,
    validation_share: float | None = None,
    task: str | None = None,
    series: bool | None = None,
    label: Label | None = None,
    group: str | int | None = None,
) -> Dataset:
    """Reads and checks all the data, and holds out whichever splits it lacks.

    Args:
        spec: `"digits"`, a TFDS name, an image folder, a table or a DataFrame, a zip or tar
            archive, an `.npz` file or a dict with its keys, `(x, y)`, a finite `tf.data.Dataset`,
            or a `keras.utils.PyDataset`.
        image_shape: `(height, width, channels)` to convert to. Default: the data's own.
        limit: The most training images to keep, drawn evenly from the classes.
        validation_share: The share of the training split to validate on. Default: a tenth, but
            at most 2,000 images and no more than `limit`.
        task: `"classification"`, `"multilabel"` or `"regression"`. Default: found from the labels.
        series: Whether an array with three axes holds series, and not grayscale images.
        label: A table's column or columns of labels, by name or by number from 1. For nested class
            folders, `"top"` (the default) or `"leaf"`.
        group: A table's column, such as a patient, whose rows stay in one split; or `"none"`.
            Default: one called group, patient, subject or site.

    Returns:
        A `Dataset`, with `class_names`, `input_shape`, `task`, and the splits `train`,
        `validation` and `test`, each of which has `inputs()` and `labels`.

    Example:

    ```python
    data = mcn.load_dataset("photos/")
    model = mcn.create_model(class_names=data.class_names, input_shape=data.input_shape)
    ```
    """
    source = open_source(spec, Reading(task, series, label_text(label), label_text(group)))
    return split_source(source, image_shape, limit, validation_share)


def split_source(
    source: Source,
    shape: InputShape | None,
    limit: int | None,
    validation_share: float | None,
    earlier: Record | None = None,
) -> Dataset:
    """Nothing that the `earlier` run trained on is held out."""
    if "train" not in source.splits:
        raise ValueError(f"{source.name} has no training split, only {', '.join(source.splits)}.")
    shape = source.filled(shape or source.input_shape)
    stored, splitter = read_all(source, shape), Splitter(source, earlier, list(source.notes))
    if source.task == "classification" and len(np.unique(stored["train"].labels)) < 2:
        raise ValueError(
            f"Training needs two classes, but every training input of {source.name} is of class "
            f"{source.class_names[stored['train'].labels[0]]!r}."
        )
    splits, notes = splitter.split(stored, validation_share, limit), splitter.notes
    if source.pixel_range:
        notes.append("Pixels from {:g} to {:g} are scaled to 0-255.".format(*source.pixel_range))
    if source.mirror and (pair := mirror_pair(splits[0])):
        a, b = (
            "+".join(np.array(source.class_names)[np.flatnonzero(x) if x.ndim else [x]])
            for x in pair
        )
        notes.append(f"A mirrored {a!r} looks like {b!r}, so mirroring is off (see --flip).")
        source = replace(source, mirror=False)
    return replace(as_dataset(source, shape, splits, notes), repeated=splitter.repeated)


def save_splits(dataset: Dataset, file: IO[bytes]) -> None:
    rows = {f"{name}.{split.origin}": split.rows for name, split in dataset.splits.items()}
    rows |= {"input_shape": np.array(dataset.input_shape), "repeated": dataset.repeated}
    np.savez_compressed(file, notes=np.array(dataset.notes, str), **rows)  # type: ignore[arg-type]


def load_saved_splits(source: Source, path: Path) -> Dataset:
    """The source as `save_splits` recorded it. Rows that it no longer has are left out."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            saved = dict(stored)
        shape = source.filled(saved.pop("input_shape").tolist())
        notes, repeated = saved.pop("notes").tolist(), saved.pop("repeated")
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        raise ValueError(f"{path} is damaged ({error}).") from None
    whole, splits = read_all(source, shape), []
    for key, rows in saved.items():
        split = whole.get(key.partition(".")[2]) or whole[source.splits[0]]
        splits.append(split.subset(np.flatnonzero(np.isin(split.rows, rows))))
    repeated = repeated if len(repeated) == len(splits[-1]) else repeated[:0]
    return replace(as_dataset(source, shape, splits, notes), repeated=repeated)


def as_dataset(source: Source, shape: InputShape, splits: list[Split], notes: list[str]) -> Dataset:
    train, validation, test = splits
    facts = {key: getattr(source, key) for key in SHARED_FACTS}
    return Dataset(
        source.name,
        source.class_names,
        shape,
        train,
        validation,
        test,
        notes=tuple(dict.fromkeys(notes)),
        **facts,
    )


def read_all(source: Source, shape: InputShape) -> dict[str, Split]:
    splits, problems = {}, []
    for name in source.splits:
        try:
            split = source.read(name, shape)
            splits[name] = replace(split, origin=name, marks=split.found_marks())
        except UnreadableImages as error:
            problems += error.problems
    if problems:
        raise UnreadableImages(problems)
    return splits
