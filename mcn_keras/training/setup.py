"""From what a user gave to the data, the model and the plan, before anything is written."""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import keras
import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.dataset import InputShape, Reading, Source
from mcn_keras.data.format1 import format1_dataset
from mcn_keras.data.load import DataSpec, load_saved_splits, split_source
from mcn_keras.data.records import Record
from mcn_keras.graph.copier import copy_model
from mcn_keras.graph.frozen import freeze_backbone, has_frozen_backbone, is_trained, learning_layers
from mcn_keras.graph.names import in_head
from mcn_keras.graph.outputs import check_single_path, class_names_of, is_regression
from mcn_keras.graph.pixel_range import without_pixel_range
from mcn_keras.graph.precision import float32_policy
from mcn_keras.graph.trace import all_layers
from mcn_keras.inference import (
    PathLike,
    found_order,
    found_scale,
    has_unknown_order,
    in_order_of,
    output_names,
)
from mcn_keras.layers.block import MCNBlock
from mcn_keras.models import endings, imagenet
from mcn_keras.models.append import append_mcn
from mcn_keras.models.files import HUB, ModelOrPath, load_model
from mcn_keras.models.input_scale import evident_scale, taking_raw_pixels
from mcn_keras.models.registry import REGISTRY, create_model, find_entry
from mcn_keras.models.style import BlockStyle
from mcn_keras.models.transfer import CIFAR10, Trained, copy_weights, means_imagenet, open_weights
from mcn_keras.runs import folder_of, record_of, source_for
from mcn_keras.tasks import TASKS
from mcn_keras.training.devices import open_strategy
from mcn_keras.training.plan import Plan, make_plan
from mcn_keras.training.settings import (
    STYLE,
    Overrides,
    Settings,
    Values,
    read_config,
    stored_config,
)

# The backbone shrinks images 32 times, so small ones are enlarged; it was trained at 224.
IMAGENET_SIDES = (128, 224)
DEFAULTS = {1: "dense_mcn", 2: "series_mcn", 3: "mcn_small"}
IN_MEMORY = "(in memory)"
ROWS_FOR_UNITS = 20_000


@dataclass(frozen=True)
class Job:
    """What the user gave. `earlier` is the record of the run that its model or weights are from.

    A job that resumes has the `splits` file of its folder, which format 1 lacks, or its `dataset`.
    """

    command: str
    settings: Settings
    overrides: Overrides
    source: Source
    model: keras.Model | None
    earlier: Record | None = None
    splits: Path | None = None
    dataset: Dataset | None = None

    @classmethod
    def read(
        cls,
        command: str,
        model: ModelOrPath | None,
        data: DataSpec | None,
        config: PathLike | None,
        options: Values,
    ) -> "Job":
        own, is_named = (
            model if isinstance(model, keras.Model) else None,
            isinstance(data, str | os.PathLike | None),
        )
        if isinstance(data, os.PathLike):  # Never a name, such as digits.
            data = Path(data).expanduser().absolute()
        given = options | {
            "model": IN_MEMORY if own else model,
            "data": data if is_named else IN_MEMORY,
        }
        overrides = Overrides.take(given)
        given = {key: value for key, value in given.items() if value is not None}
        settings = Settings.parse((read_config(config) if config else {}) | given)
        if overrides.optimizer:
            settings.refuse(["learning_rate", "weight_decay"], "beside your own optimizer")
        if overrides.loss:
            settings.refuse(["label_smoothing", "distillation"], "beside your own loss")
        open_strategy(settings.strategy)  # Before any model starts the framework's runtime.
        paths = {
            "data": _absolute(settings.data),
            "weights": settings.weights and _absolute(settings.weights, CIFAR10),
        }
        if settings.model and not own and _names_a_file(settings.model):
            own, paths["model"] = load_model(settings.model), _absolute(settings.model)
        elif settings.model and not own:
            find_entry(settings.model)
        if own:
            check_single_path(own)
            settings.refuse(
                ["weights", "width"], "for your own model, only for one from `mcn list`"
            )
        spec = settings.data if is_named or data is None else data
        reading = Reading(settings.task, settings.series, settings.label, settings.group)
        source = replace(source_for(own, spec, reading), judges_on_validation=command == "grow")
        if settings.keep_splits is not None:
            source = replace(source, keep_splits=settings.keep_splits)
        earlier = record_of(folder_of(own or settings.weights), source)
        own = own and without_pixel_range(own)
        return cls(command, replace(settings, **paths), overrides, source, own, earlier)  # type: ignore[arg-type]

    @property
    def is_format_1(self) -> bool:
        return bool(self.splits and not self.splits.exists())

    def input_shape(self) -> InputShape:
        """That of the user's own model."""
        shape, side = self.model.inputs[0].shape[1:], self.settings.image_size  # type: ignore[union-attr]
        if side and {*shape[:2]} - {None, side}:
            raise ValueError(
                f"{self.settings.model} takes inputs of shape {shape}, not of size {side}."
            )
        return self.source.filled(shape)

    def load_data(self, shape: InputShape) -> Dataset:
        settings = self.settings
        if self.dataset or (self.splits and not self.is_format_1):
            return self.dataset or load_saved_splits(self.source, self.splits)  # type: ignore[arg-type]
        if settings.image_size and len(shape) == 3:
            shape = (settings.image_size, settings.image_size, shape[2])
        options = self.source, shape, settings.limit, settings.validation_share
        return (
            format1_dataset(*options) if self.is_format_1 else split_source(*options, self.earlier)
        )


@dataclass(frozen=True)
class Start:
    """A job's data and model, the settings `found` on the way, and what to tell the user."""

    dataset: Dataset
    network: keras.Model
    found: Values
    notes: list[str] = field(default_factory=list)
    weights: Iterable[np.ndarray] | None = None


@dataclass(frozen=True)
class Setup:
    """A job with nothing left open. `settings` are the given ones and the found ones together."""

    job: Job
    start: Start
    plan: Plan
    settings: Settings

    @classmethod
    def of(cls, job: Job, start: Start, family: str | None = None) -> "Setup":
        dataset, given = start.dataset, job.overrides
        given.weights_by_class(dataset)  # Checks them.
        found = start.found | {"task": dataset.task, "series": len(dataset.input_shape) == 2}
        found |= {"label_smoothing": 0.0, "distillation": 0.0} if given.loss else {}
        settings = Settings.parse(found | job.settings.given())
        plan = make_plan(settings, dataset, start.network, family=family)
        rates: Values = {"learning_rate": None, "weight_decay": None} if given.optimizer else {}
        return cls(job, start, plan, replace(settings, **plan.settings() | rates))


def prepare(job: Job) -> Setup:
    """What `train` trains."""
    with float32_policy():
        start = (
            registered_model(job)
            if job.model is None
            else _with_or_without_head(job, own_model(job))
        )
    setup = Setup.of(job, start)
    if setup.settings.fine_tune_epochs and not setup.settings.freeze_backbone:
        raise ValueError("fine_tune_epochs unfreezes a frozen backbone: add --freeze-backbone.")
    return setup


def own_model(job: Job) -> Start:
    """The user's model, made to take the data as it is."""
    model: keras.Model = job.model
    dataset, found, notes = job.load_data(job.input_shape()), dict[str, str](), []
    if any(isinstance(layer, keras.layers.Lambda) for layer in all_layers(model)):
        notes.append(
            "It has a Lambda layer, so Keras may load the result only with safe_mode=False."
        )
    if not dataset.has_images:
        network = model if is_trained(model) else endings.with_input_units(model)
        return Start(
            _matched(dataset, network, job, notes), network, found, notes, model.get_weights()
        )
    scale: str | None = job.settings.input_scale
    if not scale:
        scale, evidence = find_scale(model, dataset)
        found["input_scale"] = scale
        notes.append(
            f"Feeding {model.name} the input scale {scale}, since {evidence} (see --input-scale)."
        )
    network = taking_raw_pixels(model, scale, dataset.input_shape)
    return Start(_matched(dataset, network, job, notes), network, found, notes, model.get_weights())


def _matched(dataset: Dataset, model: keras.Model, job: Job, notes: list[str]) -> Dataset:
    """The data in the order of the model's outputs, if those are for the same classes."""
    if job.is_format_1 or len(model.outputs[0].shape) != 2:
        return dataset
    if has_unknown_order(model, dataset) and not is_regression(model):
        dataset = _reordered(dataset, output_names(model, dataset))
        return _reordered(dataset, found_order(model, dataset.train, dataset.class_names, notes))
    known = class_names_of(model) or ()
    return _reordered(dataset, known) if set(known) == set(dataset.class_names) else dataset


def _reordered(dataset: Dataset, order: tuple[str, ...]) -> Dataset:
    splits = {name: in_order_of(order, split, dataset) for name, split in dataset.splits.items()}
    return replace(dataset, **splits, class_names=order)  # type: ignore[arg-type]


def find_scale(model: keras.Model, dataset: Dataset) -> tuple[str, str]:
    if not (evident_scale(model) or is_trained(model)):
        return "0-1", "it looks untrained"
    knows = endings.fits_task(model, dataset.task, dataset.class_names)
    train = dataset.train
    if knows and has_unknown_order(model, dataset):
        train = in_order_of(output_names(model, dataset), train, dataset)
    return found_scale(model, train, dataset.task if knows else None)


def _with_or_without_head(job: Job, start: Start) -> Start:
    settings, network, dataset = job.settings, start.network, start.dataset
    task, names, trained = dataset.task, dataset.class_names, is_trained(network)
    is_ours = any(in_head(x) or isinstance(x, MCNBlock) for x in all_layers(network))
    head = not is_ours if settings.head is None else settings.head
    fits, freeze = endings.fits_task(network, task, names), settings.freeze_backbone
    # A regression that has learnt its units must keep them.
    keeps_units = trained and fits and is_regression(network) and not head
    if task == "regression" and trained and fits and not keeps_units:
        network = endings.in_standard_units(network, dataset.train.labels)
    keras.utils.set_random_seed(settings.seed)
    found: Values = {"head": head}
    if head:
        freeze = trained or bool(settings.fine_tune_epochs) if freeze is None else freeze
        network, note = _with_head(network, dataset, freeze, settings.style())
        # Smoothing would make the head spend itself on flattening the model's answers.
        found |= {"label_smoothing": 0.0} if fits else {}
    else:
        settings.refuse(STYLE, "for a model that is trained as it is")
        network, note = _as_it_is(network, dataset, freeze)
    if not keeps_units:
        learn_units(network, dataset, of_inputs=not trained)
    found["freeze_backbone"] = has_frozen_backbone(network) if freeze is None else freeze
    return replace(start, network=network, found=start.found | found, notes=[*start.notes, note])


def _with_head(
    model: keras.Model, dataset: Dataset, freeze: bool, style: BlockStyle
) -> tuple[keras.Model, str]:
    task, names = dataset.task, dataset.class_names
    append = partial(append_mcn, freeze=freeze, style=style)
    if endings.fits_task(model, task, names):
        note = "Its classifier is kept, and an MCN head learns to correct it."
        if task != "regression":
            return append(endings.with_ending(model, task, names)), note
        return endings.with_ending(append(model), task, names), "An MCN head learns to correct it."
    if task == "regression":
        model = endings.with_ending(
            append(model, len(names), classifier_activation=None), task, names
        )
        return model, "It gets an MCN head and a new last layer."
    model = append(model, class_names=names, classifier_activation=TASKS[task].activation)
    return model, f"It gets an MCN head and a new classifier for {len(names)} classes."


def _as_it_is(model: keras.Model, dataset: Dataset, freeze: bool | None) -> tuple[keras.Model, str]:
    task, names, note = (
        dataset.task,
        dataset.class_names,
        "It is trained as it is, with no new head.",
    )
    if freeze and not (is_trained(model) and any(map(in_head, learning_layers(model)))):
        raise ValueError("With no new head, only a trained model of ours has a backbone to freeze.")
    copy = copy_model(model)
    if not endings.fits_task(model, task, names):
        if not (copy := endings.with_new_classifier(model, len(names))):
            raise _misfit(model, dataset)
        note = f"It is trained as it is, but for a new last layer with {len(names)} outputs."
    copy = endings.with_ending(copy, task, names, keep_single_logit=True)
    if freeze:
        freeze_backbone(copy)
    for layer in learning_layers(copy) if freeze is False else ():
        layer.trainable = True
    return copy, note


def _misfit(model: keras.Model, dataset: Dataset) -> ValueError:
    return ValueError(
        f"The output of {model.name!r}, of shape {model.outputs[0].shape}, does not fit "
        f"{dataset.name}, whose task is {dataset.task} with {len(dataset.class_names)} outputs. "
        "`mcn train --model FILE --head` gives it a head and a last layer that fit."
    )


def learn_units(model: keras.Model, dataset: Dataset, of_inputs: bool = True) -> None:
    train, of_inputs = dataset.train, of_inputs and not dataset.has_images
    inputs = train.sample(ROWS_FOR_UNITS, 0).inputs() if of_inputs else None
    endings.set_units(model, inputs, train.labels if dataset.task == "regression" else None)


def relabelled(dataset: Dataset, job: Job) -> Dataset:
    """The data with its classes in the order of the model's outputs."""
    model: keras.Model = job.model
    # One with no names and as many outputs takes the data as it is ordered already.
    order = (
        dataset.class_names if has_unknown_order(model, dataset) else output_names(model, dataset)
    )
    dataset = _reordered(dataset, order)
    if not endings.fits_task(model, dataset.task, order):
        raise _misfit(model, dataset)
    return dataset


def registered_model(job: Job) -> Start:
    job.settings.refuse(["input_scale", "head"], "for a model from `mcn list`, only for your own")
    found, notes = _choose_for_photos(job)
    settings, shape = Settings.parse(found | job.settings.given()), job.source.input_shape
    if settings.freeze_backbone and not settings.weights:
        raise ValueError("A frozen backbone needs trained weights: add --weights RUN/model.keras.")
    name = settings.model or DEFAULTS[len(shape)]
    trained = open_weights(settings.weights, name) if settings.weights else None
    name = settings.model or (_name_for(trained, settings) if trained else name)
    if means_imagenet(settings.weights) and len(shape) == 3:
        side = min(max(*shape[:2], IMAGENET_SIDES[0]), IMAGENET_SIDES[1])
        shape = (side, side, 3)
    elif trained and trained.input_shape:
        shape = job.source.filled(trained.input_shape)
    found = (
        {"model": name, "freeze_backbone": False}
        | _inherited_layout(settings.weights, name)
        | found
    )
    settings = Settings.parse(found | job.settings.given())
    options: Values = {"width": settings.width, "style": settings.style(), "task": job.source.task}
    if trained and trained.has_imagenet_stem:
        if find_entry(name).family != "resnet18":
            raise ValueError(f"{settings.weights} fits the resnet18 family only, not {name}.")
        options["stem"] = "imagenet"
    dataset = job.load_data(shape)

    keras.utils.set_random_seed(settings.seed)
    network = create_model(
        name, input_shape=dataset.input_shape, class_names=dataset.class_names, **options
    )
    if trained:
        new = copy_weights(trained, network, dataset.class_names)
        notes.append(f"Starting from {settings.weights}" + (", with a new head." if new else "."))
    learn_units(network, dataset)
    if settings.freeze_backbone:
        freeze_backbone(network)
    weights = [*itertools.chain(*trained.layers.values())] if trained else None
    return Start(dataset, network, found, notes, weights)


def _choose_for_photos(job: Job) -> tuple[Values, list[str]]:
    if not job.source.is_folder or job.settings.model or job.settings.weights or job.settings.width:
        return {}, []
    try:
        imagenet.download()
    except OSError as error:
        return {}, [
            f"Chose mcn_small, from scratch, though ImageNet weights would do better. {error}"
        ]
    note = "Chose resnet18_mcn on ImageNet weights, which suits a folder of photos best."
    return {"weights": "imagenet", "freeze_backbone": True}, [note]


def _name_for(trained: Trained, settings: Settings) -> str:
    if means_imagenet(settings.weights):
        return "resnet18_mcn"
    if trained.name not in REGISTRY:
        raise ValueError(
            f"{settings.weights} is not from `mcn list`. Pass it as the model instead."
        )
    return trained.name


def _names_a_file(model: str) -> bool:
    is_path = os.sep in model or model.startswith(HUB) or "." in model or Path(model).exists()
    return model not in REGISTRY and is_path


def _absolute(spec: str, *names: str) -> str:
    """Paths are recorded in full, so that a config replays from any folder."""
    path = Path(spec).expanduser()
    is_name = spec in ("", "digits", "imagenet", *names)
    return str(path.absolute()) if not is_name and path.exists() else spec


def _inherited_layout(weights: str | None, name: str) -> Values:
    """Weights fit only the width, and for their own model the blocks, that their run had."""
    path = Path(weights or "").expanduser()
    stored = (
        weights and path.exists() and stored_config(path if path.is_dir() else path.parent)
    ) or {}
    keys = ["width", *(STYLE if stored.get("model") == name else [])]
    return {"width": 1.0} | {key: stored[key] for key in keys if key in stored}
