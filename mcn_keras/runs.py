"""What a run folder says about its model: how its data was read, and what it trained on."""

import tomllib
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mcn_keras.data.batches import ordered_batches
from mcn_keras.data.dataset import InputShape, Reading, Source, Split
from mcn_keras.data.format1 import format1_dataset
from mcn_keras.data.load import DataSpec, open_source
from mcn_keras.data.records import Record
from mcn_keras.graph.outputs import is_regression
from mcn_keras.graph.pixel_range import pixel_range_of
from mcn_keras.models.files import load_model

# The table of config.toml that describes a run, and sets nothing.
RECORD, CONFIG = "record", "config.toml"
MODEL, TRAINED_ON = "model.keras", "trained_on.npz"


def folder_of(model: keras.Model | str | None) -> Path | None:
    """The run folder that a model, or the path of one, is from."""
    place = model if isinstance(model, str) else getattr(model, "run_folder", None)
    path = Path(place or "").expanduser()
    folder = path.parent if path.name == MODEL else path
    return folder if place and (folder / MODEL).is_file() and config_of(folder) else None


def config_of(folder: Path | None) -> dict[str, Any]:
    """The folder's `config.toml` as it is stored, if a run wrote it."""
    with suppress(OSError, ValueError):
        config = tomllib.loads((folder / CONFIG).read_text(encoding="utf-8")) if folder else {}
        return config if config.get(RECORD, {}).get("format") else {}
    return {}


def columns_of(model: keras.Model | None) -> tuple[str, ...]:
    """The columns of a table that the model takes, in order, if its run knew their names."""
    folder = folder_of(model) if model and len(model.inputs[0].shape) == 2 else None
    has_record = folder and (folder / TRAINED_ON).exists()
    return tuple(Record.load(folder / TRAINED_ON).columns.tolist()) if folder and has_record else ()


def source_for(model: keras.Model | None, data: DataSpec, reading: Reading = Reading()) -> Source:  # noqa: B008
    """Opens data, and lets a model and its run settle what the data alone leaves in doubt."""
    if model is None:
        return open_source(data, reading)
    config, rank = config_of(folder_of(model)), len(model.inputs[0].shape)
    reading = replace(
        reading,
        task=reading.task or ("regression" if is_regression(model) else None),
        series={3: True, 4: False}.get(rank) if reading.series is None else reading.series,
        columns=columns_of(model),
    )
    source = None
    inherited: dict[str, Any] = {
        x: getattr(reading, x) or config.get(x) for x in ("label", "group")
    }
    if config.get("task") == "multilabel":
        inherited["task"] = reading.task or "multilabel"
    if (as_in_run := replace(reading, **inherited)) != reading:
        with suppress(ValueError):  # Other data need not have the run's columns.
            source = open_source(data, as_in_run)
    source = source or open_source(data, reading)
    if pixel_range := pixel_range_of(model):
        return replace(source, pixel_range=pixel_range)
    # Format 1 read every 16-bit file at its full range.
    return (
        replace(source, pixel_range=None) if config.get(RECORD, {}).get("format") == 1 else source
    )


def record_of(folder: Path | None, source: Source) -> Record | None:
    """What the folder's model trained on. A format 1 run's splits are worked out again."""
    if not folder or not (config := config_of(folder)):
        return None
    if config[RECORD]["format"] > 1:
        return Record.load(folder / TRAINED_ON) if (folder / TRAINED_ON).exists() else None
    started_from = (folder_of(config.get(key)) for key in ("weights", "model"))
    earlier = record_of(
        next((x for x in started_from if x and not x.samefile(folder)), None), source
    )
    shape, stored = load_model(folder).inputs[0].shape[1:], Path(config["data"])
    candidates = [source]
    with suppress(ValueError, OSError):
        candidates += [open_source(stored)] if stored.is_absolute() else []
    for candidate in candidates:
        for version in (candidate, _without_files_after(candidate, folder / CONFIG)):
            with suppress(ValueError, KeyError):
                options = config.get("limit"), config.get("validation_share")
                dataset = format1_dataset(version, shape, *options)
                if (
                    inputs_checksum(dataset.train)
                    == config[RECORD]["fingerprints"]["the training images"]
                ):
                    return Record.of(dataset).after(earlier)
    if source.name == stored.name and source.scored_split == "train":
        raise ValueError(
            f"{stored} has changed since the run in {folder}, which did not record its images, so "
            "those that it trained on cannot be told from the others. Restore the data, or move "
            "images that it has never seen into a test folder beside a train folder."
        )
    return earlier


def _without_files_after(source: Source, landmark: Path) -> Source:
    """The source without the files that were put there after this one."""

    def read(name: str, shape: InputShape, _: object) -> Split:
        split, then = source.reader(name, shape, None), landmark.stat().st_mtime
        if not split.marks.files:
            raise ValueError("Only files have an age.")
        return split.subset(
            np.flatnonzero([Path(x).stat().st_ctime <= then for x in split.marks.files])
        )

    return replace(source, reader=read)


def inputs_checksum(split: Split) -> str:
    return checksum(inputs for inputs, _ in ordered_batches(split, 256))


def checksum(arrays: Iterable[np.ndarray]) -> str:
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("uint8").data, value)
    return f"{value:08x}"
