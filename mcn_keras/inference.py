"""Using a trained model: `evaluate` and `predict`."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mcn_keras.data import Split
from mcn_keras.data.batches import Batch, filled_up, ordered_batches
from mcn_keras.data.cache import UnreadableImages
from mcn_keras.data.dataset import Source
from mcn_keras.data.folders import image_files
from mcn_keras.data.images import DECODE_THREADS, pixel_limit, read_image
from mcn_keras.data.load import DataSpec, open_source
from mcn_keras.data.parallel import map_ahead
from mcn_keras.graph.outputs import (
    as_probabilities,
    class_names_of,
    image_shape_of,
    labels_of,
    names_for,
    output_kind,
)
from mcn_keras.models.files import ModelOrPath, load_model
from mcn_keras.models.input_scale import evident_scale, guess_scale, taking_raw_pixels
from mcn_keras.models.views import check_views, over_views

type PathLike = str | os.PathLike[str]
PIXELS_PER_BATCH = 256 * 32 * 32


@dataclass(frozen=True)
class Evaluation:
    """Accuracy and cross-entropy, and what they were computed from."""

    accuracy: float
    loss: float
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    split: str = "test"
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Prediction:
    path: Path
    label: str
    probabilities: dict[str, float]


def evaluate(
    model: ModelOrPath, data: DataSpec = "digits", views: int = 1, input_scale: str | None = None
) -> Evaluation:
    """Scores a model on the data's test split, or on the last split that the data has.

    Args:
        model: A classifier, a `.keras` file or a run folder.
        data: As for `train`.
        views: 1; 2, to average with the mirror image; or 6, to add one-pixel shifts of both.
        input_scale: The pixels that your own model takes. Default: found from the model.
    """
    check_views(views)
    model, source = load_model(model), open_source(data)
    shape = source.filled(_image_shape(model))

    def read(name: str) -> Split:
        split = source.read(name, shape)
        return replace(split, labels=in_model_order(split.labels, source, model))

    split, notes = read(source.scored_split), list(source.notes)
    if source.scored_split == "train":
        notes.append("There is no test split, so this counts any images that the model trained on.")
    if source.named and not class_names_of(model):
        order = ", ".join(names_for(model, source.class_names)[:12])
        notes.append(f"The model has no class names. Its outputs are taken in the order {order}.")
    if not (input_scale or evident_scale(model)):
        sample = read(source.splits[0]).sample(2 * inference_batch_size(shape), 0)
        input_scale, evidence = guess_scale(model, sample.images(), sample.labels)
        notes.append(f"It was fed the input scale {input_scale}, since {evidence}.")
    result = score(taking_raw_pixels(model, input_scale), split, views)
    return replace(result, split=source.scored_split, notes=tuple(notes))


def score(model: keras.Model, split: Split, views: int = 1) -> Evaluation:
    columns = []
    for probabilities, labels in probability_batches(model, split, views):
        right = probabilities[np.arange(len(labels)), labels]
        columns.append((right, probabilities.argmax(axis=1), probabilities.max(axis=1)))
    right, predicted, confidence = map(np.concatenate, zip(*columns, strict=True))
    loss = -np.log(np.maximum(right, np.finfo("float32").tiny)).mean(dtype=float)
    accuracy = (predicted == split.labels).mean()
    return Evaluation(float(accuracy), float(loss), split.labels, predicted, confidence)


def probability_batches(model: keras.Model, split: Split, views: int = 1) -> Iterator[Batch]:
    batch_size = min(inference_batch_size(split.images(slice(1)).shape[1:]), len(split))
    for images, labels in ordered_batches(split, batch_size):
        yield _probabilities(model, images, batch_size, views), labels


def predict(
    model: ModelOrPath,
    paths: PathLike | Iterable[PathLike],
    views: int = 1,
    input_scale: str | None = None,
) -> list[Prediction]:
    """Classifies image files, and the images under folders."""
    return list(predictions(model, paths, views, input_scale))


def predictions(
    model: ModelOrPath,
    paths: PathLike | Iterable[PathLike],
    views: int = 1,
    input_scale: str | None = None,
) -> Iterator[Prediction]:
    """`predict`, one by one. Unreadable files are named in an error after all the others."""
    files = _list_files([paths] if isinstance(paths, str | os.PathLike) else paths)
    model = taking_raw_pixels(load_model(model), input_scale)
    shape, labels = _image_shape(model), labels_of(model)
    batch_size = 1 if None in shape else min(inference_batch_size(shape), len(files))
    problems: list[str] = []

    def read(file: Path) -> tuple[Path, np.ndarray] | None:
        try:
            return file, read_image(file, shape)
        except ValueError as error:
            problems.append(f"{file}: {error}")
            return None

    with pixel_limit():
        readable = filter(None, map_ahead(read, files, DECODE_THREADS, chunk=8))
        for batch in itertools.batched(readable, batch_size):
            names, images = zip(*batch, strict=True)
            rows = _probabilities(model, np.stack(images), batch_size, views)
            for file, row in zip(names, rows, strict=True):
                yield Prediction(
                    file, labels[row.argmax()], dict(zip(labels, row.tolist(), strict=True))
                )
    if problems:
        raise UnreadableImages(sorted(problems))


def inference_batch_size(shape: tuple[int, ...]) -> int:
    return int(np.clip(PIXELS_PER_BATCH // (shape[0] * shape[1]), 8, 256))


def _probabilities(model: keras.Model, images: np.ndarray, size: int, views: int) -> np.ndarray:
    full, kind = filled_up(images, size), output_kind(model)
    output = over_views(lambda x: as_probabilities(model.predict_on_batch(x), kind), full, views)
    probabilities = keras.ops.convert_to_numpy(output)[: len(images)]
    if not np.isfinite(probabilities).all():
        raise FloatingPointError(f"{model.name!r} returns NaN: its weights are damaged.")
    return probabilities


def _image_shape(model: keras.Model) -> tuple[Any, Any, int]:
    shape = image_shape_of(model)
    if shape is None or len(model.outputs[0].shape) != 2:
        raise ValueError(
            f"{model.name!r} is not an image classifier: it maps {model.inputs[0].shape} to "
            f"{model.outputs[0].shape}."
        )
    return shape


def in_model_order(labels: np.ndarray, source: Source, model: keras.Model) -> np.ndarray:
    """Matches classes by name where the data and the model both have names, else by number."""
    known = labels_of(model)
    numbered = known == tuple(map(str, range(len(known))))
    used = {source.class_names[label] for label in np.unique(labels)}
    if source.named and (used if class_names_of(model) else set(source.class_names)) <= set(known):
        position = {name: index for index, name in enumerate(known)}
        return np.array([position.get(name, -1) for name in source.class_names])[labels]
    if source.named and class_names_of(model) and not numbered:
        raise ValueError(
            f"{source.name} has classes that the model does not know: {sorted(used - set(known))}. "
            f"It knows {list(known[:20])}{' and more' if len(known) > 20 else ''}."
        )
    if source.named and len(source.class_names) != len(known):
        raise ValueError(
            f"{source.name} has {len(source.class_names)} classes and the model {len(known)}, with "
            "no names to match them by."
        )
    if labels.max() >= len(known):
        raise ValueError(
            f"{source.name} has the label {labels.max()}, out of range for the model's "
            f"{len(known)} classes."
        )
    return labels


def _list_files(paths: Iterable[PathLike]) -> list[Path]:
    files: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        found = list(image_files(path)) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no images.")
        files += found
    return files
