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

from mcn_keras.data import Dataset, Split
from mcn_keras.data.arrays import as_features
from mcn_keras.data.batches import Batch, filled_up, ordered_batches
from mcn_keras.data.cache import UnreadableImages
from mcn_keras.data.dataset import InputShape, Reading, Source, noun_for
from mcn_keras.data.image_files import image_files
from mcn_keras.data.images import DECODE_THREADS, pixel_limit, read_image
from mcn_keras.data.load import TABLES, DataSpec, Label, is_frame, label_text
from mcn_keras.data.parallel import map_ahead
from mcn_keras.data.splitting import held_out_of
from mcn_keras.graph.names import LOGITS
from mcn_keras.graph.outputs import (
    class_names_of,
    image_shape_of,
    labels_of,
    output_kind,
)
from mcn_keras.graph.pixel_range import PixelRange, pixel_range_of, without_pixel_range
from mcn_keras.logger import no_retracing_warnings
from mcn_keras.models.class_order import evident_outputs, expected_order, positions_in
from mcn_keras.models.files import ModelOrPath, load_model
from mcn_keras.models.input_scale import evident_scale, guess_scale, taking_raw_pixels
from mcn_keras.models.temperature import FACTORS, losses_by_factor
from mcn_keras.models.views import check_views, over_views
from mcn_keras.runs import columns_of, folder_of, record_of, source_for
from mcn_keras.suggest import some_of
from mcn_keras.tasks import TASKS, describe_scores, task_of

type PathLike = str | os.PathLike[str]
type Inputs = PathLike | Iterable[PathLike] | ArrayLike
PIXELS_PER_BATCH = 256 * 32 * 32
MAX_ORDER_SAMPLE = 2000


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
    class_names: tuple[str, ...] = ()

    def scores_without(self, unwanted: np.ndarray) -> dict[str, float]:
        """Empty unless some inputs are unwanted, and some are not."""
        if unwanted.all() or not unwanted.any():
            return {}
        return TASKS[self.task].scores(self.labels[~unwanted], self.predicted[~unwanted])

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
    model: ModelOrPath,
    data: DataSpec = "digits",
    views: int = 1,
    input_scale: str | None = None,
    *,
    label: Label | None = None,
) -> Evaluation:
    """Scores a model on the data's test split, or on the last split that the data has.

    A run's model is not scored on the inputs that it trained on, or on their copies.

    Args:
        model: A model, a `.keras` file or a run folder.
        data: As for `train`.
        views: 1; 2, to average with the mirror image; or 6, to add one-pixel shifts of both.
        input_scale: The pixels that your own model takes. Default: found from the data.
        label: As for `load_dataset`. Default: that of the model's run.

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
    source = source_for(model, data, Reading(label=label_text(label)))
    record, model = record_of(folder_of(model), source), without_pixel_range(model)
    shape, name, notes = source.filled(shape), source.scored_split, list(source.notes)
    split, repeated, noun = source.read(name, shape), np.zeros(0, bool), noun_for(shape)
    if record:
        unseen, repeated = held_out_of(split, source, record)
        if not len(unseen):
            notes.append(f"The model trained on these {noun}, so this is no held-out score.")
        elif len(unseen) < len(split):
            notes.append(f"Left out {len(split) - len(unseen)} {noun} that its run has seen.")
        split, name = (
            (unseen, name.replace("train", "held-out")) if len(unseen) else (split, "train")
        )
    elif name == "train":
        notes.append("There is no test split, so this counts any inputs that the model trained on.")

    order = output_names(model, source)
    is_unscaled = image_shape_of(model) and not (input_scale or evident_scale(model))
    is_unordered = has_unknown_order(model, source)
    if is_unscaled or is_unordered:
        known = in_order_of(order, source.read(source.splits[0], shape), source)
    if is_unscaled:
        input_scale, evidence = found_scale(model, known, source.task)
        notes.append(f"It was fed the input scale {input_scale}, since {evidence}.")
    model = taking_raw_pixels(model, input_scale)
    order = found_order(model, known, order, notes) if is_unordered else order
    result = score(model, in_order_of(order, split, source), source.task, views)
    if scores := result.scores_without(repeated):
        notes.append(describe_repeats(repeated, scores))
    return replace(result, split=name, notes=tuple(notes), class_names=order)


def describe_repeats(repeated: np.ndarray, scores: dict[str, float]) -> str:
    words = ", ".join(map(" ".join, describe_scores(scores).items()))
    return f"Without the {repeated.sum():,} that repeat a training input: {words}."


def found_scale(model: keras.Model, split: Split, task: str | None) -> tuple[str, str]:
    """`task` is `None` where the split's labels are not those of the model's outputs."""
    sample = split.sample(max(2 * inference_batch_size(split.inputs([0]).shape[1:]), 48), 0)
    return guess_scale(model, sample.inputs(), sample.labels, task)


def found_order(
    model: keras.Model, split: Split, order: tuple[str, ...], notes: list[str]
) -> tuple[str, ...]:
    """The class of each output of a model that names none. The split's labels follow `order`."""
    sample = split.sample(min(20 * len(order), MAX_ORDER_SAMPLE), 0)
    outputs = evident_outputs(score(model, sample).predicted, sample.labels, len(order))
    found = tuple(order[label] for label in outputs.argsort())
    reason = "Its answers show that its outputs are" if found != order else "Its outputs are taken"
    notes.append(f"The model has no class names. {reason} in the order {some_of(found, most=12)}.")
    return found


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
        paths: Image files and folders. For a model of vectors or series, an array, a DataFrame,
            `.npy` files or tables.
        views: 1; 2, to average with the mirror image; or 6, to add one-pixel shifts of both.
        input_scale: The pixels that your own model takes, unless its first layers show that.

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
    model = load_model(model)
    columns, pixel_range = columns_of(model), pixel_range_of(model)
    model = taking_raw_pixels(without_pixel_range(model), input_scale)
    shape, names = _input_shape(model, views), labels_of(model)
    # Plain outputs from an image are taken for logits.
    task = task_of(model) or ("classification" if len(shape) == 3 else "regression")
    if len(shape) < 3:
        batches = _array_batches(listed if files is None else None, files or [], shape, columns)  # type: ignore[arg-type]
    elif files is None:
        raise ValueError(f"{model.name!r} takes images: pass their files, or folders of them.")
    else:
        batches = _image_batches(files, shape, pixel_range)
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
    files: list[Path], shape: InputShape, pixel_range: PixelRange | None
) -> Iterator[tuple[list[Prediction], np.ndarray]]:
    problems: list[str] = []

    def read(file: Path) -> tuple[Path, np.ndarray] | None:
        try:
            return file, read_image(file, shape, pixel_range)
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
    given: ArrayLike | None, files: list[Path], shape: InputShape, columns: tuple[str, ...]
) -> Iterator[tuple[list[Prediction], np.ndarray]]:
    for file in files or [None]:  # type: ignore[list-item]
        if file.name.lower().endswith(TABLES) if file else is_frame(given):
            from mcn_keras.data.tables import read_inputs

            array = read_inputs(file or given, columns)
        elif file and file.suffix != ".npy":
            raise ValueError(
                f"The model takes arrays of shape {shape}, and {file} is no .npy file or table."
            )
        else:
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


def output_names(model: keras.Model, data: Source | Dataset) -> tuple[str, ...]:
    """The class, label or target that each of the model's outputs is expected to stand for."""
    if data.task == "classification":
        return expected_order(model, data.class_names, data.is_folder and data.named)
    outputs, known = model.outputs[0].shape[-1], class_names_of(model) or ()
    if (count := len(data.class_names)) != outputs:
        raise ValueError(f"{data.name} has {count} columns of labels, the model {outputs} outputs.")
    if not data.named or known in ((), tuple(map(str, range(outputs)))):
        return data.class_names
    if set(known) != set(data.class_names):
        raise ValueError(f"{data.name} has the labels {data.class_names}, the model {known}.")
    return known


def has_unknown_order(model: keras.Model, data: Source | Dataset) -> bool:
    """Whether only its answers can say which of the data's classes each output is."""
    fits = data.task == "classification" and len(data.class_names) == len(labels_of(model))
    return fits and data.named and not class_names_of(model)


def in_order_of(order: tuple[str, ...], split: Split, data: Source | Dataset) -> Split:
    """The split with its labels as positions in `order`."""
    names = data.class_names
    if data.task != "classification":
        return replace(split, labels=split.labels[:, [names.index(name) for name in order]])
    positions = positions_in(order, names, np.unique(split.labels), data.named, data.name)
    return replace(split, labels=positions[split.labels].astype("int32"))


def _list_files(paths: Iterable[PathLike]) -> list[Path]:
    files: list[Path] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise FileNotFoundError(f"There is no file or folder {path}.")
        found = list(map(Path, image_files(path, []))) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no images.")
        files += found
    return files
