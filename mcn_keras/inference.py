"""Using a trained model: `evaluate` and `predict`."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import keras
import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.data import Split
from mcn_keras.data.arrays import as_features
from mcn_keras.data.batches import Batch, filled_up, ordered_batches
from mcn_keras.data.cache import UnreadableImages
from mcn_keras.data.dataset import InputShape, Source
from mcn_keras.data.folders import image_files
from mcn_keras.data.images import DECODE_THREADS, pixel_limit, read_image
from mcn_keras.data.load import DataSpec, open_source
from mcn_keras.data.parallel import map_ahead
from mcn_keras.graph.names import LOGITS
from mcn_keras.graph.outputs import (
    class_names_of,
    image_shape_of,
    is_regression,
    labels_of,
    names_for,
    output_kind,
)
from mcn_keras.logger import no_retracing_warnings
from mcn_keras.models.files import ModelOrPath, load_model
from mcn_keras.models.input_scale import evident_scale, guess_scale, taking_raw_pixels
from mcn_keras.models.temperature import FACTORS, losses_by_factor
from mcn_keras.models.views import check_views, over_views
from mcn_keras.tasks import TASKS, task_of

type PathLike = str | os.PathLike[str]
type Inputs = PathLike | Iterable[PathLike] | ArrayLike
PIXELS_PER_BATCH = 256 * 32 * 32


@dataclass(frozen=True)
class Evaluation:
    """A model's scores, and what they were computed from.

    Attributes:
        scores: `accuracy`; for several labels `macro_f1` too; for a regression `r2` and `mae`.
        loss: The cross-entropy, or for a regression the mean squared error.
        predicted: For each input, its class, its labels or its values.
        confidence: The probability of what was predicted.
    """

    task: str
    scores: dict[str, float]
    loss: float
    predicted: np.ndarray
    confidence: np.ndarray
    data: Split = field(repr=False)
    split: str = "test"
    notes: tuple[str, ...] = ()

    @property
    def labels(self) -> np.ndarray:
        return self.data.labels

    @property
    def accuracy(self) -> float:
        if "accuracy" not in self.scores:
            raise AttributeError("A regression has no accuracy. See `scores`.")
        return self.scores["accuracy"]


@dataclass(frozen=True)
class Prediction:
    """The answer for an image file, or for a `row` of an array. What does not apply is `None`.

    Attributes:
        label: The most probable class.
        labels: For a multi-label model, all those with a probability above a half.
        values: For a regression, a number for each target.
    """

    path: Path | None
    label: str | None = None
    probabilities: dict[str, float] | None = None
    labels: list[str] | None = None
    values: list[float] | None = None
    row: int | None = None


def evaluate(
    model: ModelOrPath, data: DataSpec = "digits", views: int = 1, input_scale: str | None = None
) -> Evaluation:
    """Scores a model on the data's test split, or on the last split that the data has.

    Args:
        model: A model, a `.keras` file or a run folder.
        data: As for `train`.
        views: 1; 2, to average with the mirror image; or 6, to add one-pixel shifts of both.
        input_scale: The pixels that your own model takes. Default: found from the model.

    Returns:
        An `Evaluation`, with `accuracy`, `scores` and `loss`.

    Example:

    ```python
    print(mcn.evaluate("runs/first", "cifar10").accuracy)
    ```
    """
    check_views(views)
    model = load_model(model)
    shape = _input_shape(model, views)
    source = source_for(model, data)
    shape, classifies = source.filled(shape), source.task == "classification"

    def read(name: str) -> Split:
        split = source.read(name, shape)
        return replace(split, labels=in_model_order(split.labels, source, model))

    split, notes = read(source.scored_split), list(source.notes)
    if source.scored_split == "train":
        notes.append("There is no test split, so this counts any inputs that the model trained on.")
    if classifies and source.named and not class_names_of(model):
        order = ", ".join(names_for(model, source.class_names)[:12])
        notes.append(f"The model has no class names. Its outputs are taken in the order {order}.")
    if image_shape_of(model) and not (input_scale or evident_scale(model)):
        sample = read(source.splits[0]).sample(2 * inference_batch_size(shape), 0)
        labels = sample.labels if classifies else None
        input_scale, evidence = guess_scale(model, sample.inputs(), labels)
        notes.append(f"It was fed the input scale {input_scale}, since {evidence}.")
    result = score(taking_raw_pixels(model, input_scale), split, source.task, views)
    return replace(result, split=source.scored_split, notes=tuple(notes))


def source_for(
    model: keras.Model | None, data: DataSpec, task: str | None = None, series: bool | None = None
) -> Source:
    """Opens data, and lets a model settle what the arrays alone leave in doubt."""
    if model is not None:
        task = task or ("regression" if is_regression(model) else None)
        if series is None:
            series = {3: True, 4: False}.get(len(model.inputs[0].shape))
    return open_source(data, task, series)


def score(
    model: keras.Model, split: Split, task: str = "classification", views: int = 1
) -> Evaluation:
    batches = itertools.starmap(TASKS[task].decide, _answer_batches(model, split, task, views))
    predicted, confidence, losses = map(np.concatenate, zip(*batches, strict=True))
    scores = TASKS[task].scores(split.labels, predicted)
    return Evaluation(task, scores, float(losses.mean(dtype=float)), predicted, confidence, split)


def can_calibrate(model: keras.Model) -> bool:
    """Whether it ends in our dense layer and an activation, with a logit for each class."""
    return [x.name for x in model.layers[-2:-1]] == [LOGITS] and model.outputs[0].shape[-1] > 1


def calibrate(model: keras.Model, validation: Split) -> None:
    """Scales a classifier's logits to fit the validation labels. No predicted class changes."""
    if not len(validation) or not can_calibrate(model):
        return
    # As in Platt scaling: a validation set with no mistakes must not yield certainty.
    doubt = 1 / (len(validation) + 2)
    batches = _answer_batches(model, validation, "classification")
    losses = np.sum([losses_by_factor(*batch, doubt) for batch in batches], axis=0)
    layer = model.get_layer(LOGITS)
    layer.set_weights([weight * FACTORS[losses.argmin()] for weight in layer.get_weights()])


def _answer_batches(model: keras.Model, split: Split, task: str, views: int = 1) -> Iterator[Batch]:
    batch_size = min(inference_batch_size(split.inputs(slice(1)).shape[1:]), len(split))
    for inputs, labels in ordered_batches(split, batch_size):
        yield _answers(model, inputs, task, batch_size, views), labels


def predict(
    model: ModelOrPath, paths: Inputs, views: int = 1, input_scale: str | None = None
) -> list[Prediction]:
    """Gives a model's answer for each image file, or for each row of an array.

    Args:
        model: A model, a `.keras` file or a run folder.
        paths: Image files and folders. For a model of vectors or series, an array or `.npy` files.
        views: 1; 2, to average with the mirror image; or 6, to add one-pixel shifts of both.
        input_scale: The pixels that your own model takes, if not 0-255.

    Returns:
        A `Prediction` for each input: a classifier's has `label` and `probabilities`, a
        multi-label model's `labels` too, and a regression's `values`.

    Example:

    ```python
    (answer,) = mcn.predict("runs/photos", "cat.jpg")
    print(answer.label, answer.probabilities)
    ```
    """
    return list(predictions(model, paths, views, input_scale))


def predictions(
    model: ModelOrPath, paths: Inputs, views: int = 1, input_scale: str | None = None
) -> Iterator[Prediction]:
    """`predict`, one by one. Unreadable files are named in an error after all the others."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    listed = list(listed) if isinstance(listed, Iterator | set) else listed
    are_paths = isinstance(listed, list | tuple) and all(
        isinstance(x, str | os.PathLike) for x in listed
    )
    files = _list_files(listed) if are_paths else None  # type: ignore[arg-type]
    model = taking_raw_pixels(load_model(model), input_scale)
    shape, names = _input_shape(model, views), labels_of(model)
    # Plain outputs from an image are taken for logits.
    task = task_of(model) or ("classification" if len(shape) == 3 else "regression")
    if len(shape) < 3:
        batches = _array_batches(listed if files is None else None, files or [], shape)  # type: ignore[arg-type]
    elif files is None:
        raise ValueError(f"{model.name!r} takes images: pass their files, or folders of them.")
    else:
        batches = _image_batches(files, shape)
    size = 0
    for blanks, inputs in batches:
        size = max(size, len(inputs))
        for blank, row in zip(blanks, _answers(model, inputs, task, size, views), strict=True):
            if task == "regression":
                yield replace(blank, values=row.tolist())
                continue
            chances = dict(zip(names, row.tolist(), strict=True))
            found = [x for x in names if chances[x] > 0.5] if task == "multilabel" else None
            yield replace(blank, label=names[row.argmax()], probabilities=chances, labels=found)


def _image_batches(
    files: list[Path], shape: InputShape
) -> Iterator[tuple[list[Prediction], np.ndarray]]:
    problems: list[str] = []

    def read(file: Path) -> tuple[Path, np.ndarray] | None:
        try:
            return file, read_image(file, shape)
        except ValueError as error:
            problems.append(f"{file}: {error}")
            return None

    with pixel_limit():
        readable = filter(None, map_ahead(read, files, DECODE_THREADS, chunk=8))
        for batch in itertools.batched(readable, inference_batch_size(shape) if all(shape) else 1):
            yield [Prediction(file) for file, _ in batch], np.stack([image for _, image in batch])
    if problems:
        raise UnreadableImages(sorted(problems))


def _array_batches(
    given: ArrayLike | None, files: list[Path], shape: InputShape
) -> Iterator[tuple[list[Prediction], np.ndarray]]:
    for file in files or [None]:  # type: ignore[list-item]
        if file and file.suffix != ".npy":
            raise ValueError(
                f"The model takes arrays of shape {shape}, and {file} is no .npy file."
            )
        array = np.load(file, allow_pickle=False) if file else np.asarray(given)
        is_single = array.ndim == len(shape) and shape != (1,)
        rows = as_features(array[None] if is_single else array, str(file or "x"))
        sizes = itertools.zip_longest(shape, rows.shape[1:], fillvalue=-1)
        if any(wanted not in (None, size) or size < 0 for wanted, size in sizes):
            raise ValueError(f"The model takes rows of shape {shape}. Received: {array.shape}")
        for numbers in itertools.batched(range(len(rows)), inference_batch_size(rows.shape[1:])):
            yield [Prediction(file, row=number) for number in numbers], rows[list(numbers)]


def inference_batch_size(shape: InputShape) -> int:
    return int(np.clip(PIXELS_PER_BATCH // math.prod(shape[:-1]), 8, 256))


@no_retracing_warnings()
def _answers(
    model: keras.Model, inputs: np.ndarray, task: str, size: int, views: int
) -> np.ndarray:
    full, kind = filled_up(inputs, size), output_kind(model)
    output = over_views(lambda x: TASKS[task].answers(model.predict_on_batch(x), kind), full, views)
    answers = keras.ops.convert_to_numpy(output)[: len(inputs)]
    if not np.isfinite(answers).all():
        raise FloatingPointError(f"{model.name!r} returns NaN: its weights are damaged.")
    return answers


def _input_shape(model: keras.Model, views: int) -> InputShape:
    image_shape, shape = image_shape_of(model), model.inputs[0].shape[1:]
    if not (image_shape or len(shape) in (1, 2)) or len(model.outputs[0].shape) != 2:
        raise ValueError(
            f"{model.name!r} is not a classifier or a regression of images, vectors or series: it "
            f"maps {model.inputs[0].shape} to {model.outputs[0].shape}."
        )
    if views > 1 and not image_shape:
        raise ValueError(f"Test-time views need images, but the model takes {shape}.")
    return shape


def in_model_order(labels: np.ndarray, source: Source, model: keras.Model) -> np.ndarray:
    """Matches classes by name where the data and the model both have names, else by number."""
    if source.task != "classification":
        return _in_column_order(labels, source, model)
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


def _in_column_order(labels: np.ndarray, source: Source, model: keras.Model) -> np.ndarray:
    outputs, known = model.outputs[0].shape[-1], class_names_of(model) or ()
    if labels.shape[1] != outputs:
        raise ValueError(
            f"{source.name} has {labels.shape[1]} columns of labels, the model {outputs} outputs."
        )
    if not source.named or known in ((), tuple(map(str, range(outputs)))):
        return labels
    if set(known) != set(source.class_names):
        raise ValueError(f"{source.name} has the labels {source.class_names}, the model {known}.")
    return labels[:, [source.class_names.index(name) for name in known]]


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
