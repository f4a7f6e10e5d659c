"""From settings to a model and its data, checked before anything is written."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras

from mcn_keras.data import Dataset, load_dataset
from mcn_keras.data.dataset import ImageShape, Source
from mcn_keras.data.load import DataSpec, open_source
from mcn_keras.graph.frozen import freeze_backbone
from mcn_keras.graph.outputs import image_shape_of
from mcn_keras.graph.precision import float32_policy
from mcn_keras.graph.trace import all_layers
from mcn_keras.inference import inference_batch_size
from mcn_keras.models import imagenet
from mcn_keras.models.append import append_mcn
from mcn_keras.models.files import HUB, load_model
from mcn_keras.models.input_scale import guess_scale, taking_raw_pixels
from mcn_keras.models.registry import REGISTRY, create_model, find_entry
from mcn_keras.models.transfer import CIFAR10, Trained, copy_weights, means_imagenet, open_weights
from mcn_keras.training import fingerprints, own_model, run_folder
from mcn_keras.training.progress import Narrator
from mcn_keras.training.settings import Settings, read_config
from mcn_keras.training.strategies import open_strategy

# The backbone shrinks images 32 times, so small ones are enlarged; it was trained at 224.
IMAGENET_SIDES = (128, 224)
DEFAULT = "mcn_small"


@dataclass(frozen=True)
class Request:
    """Settings, and whatever was passed as an object and so cannot be written among them."""

    settings: Settings
    source: Source
    own_model: keras.Model | None
    dataset: Dataset | None = None

    @classmethod
    def read(
        cls, model: Any, data: DataSpec | None, config: Any, options: dict[str, Any]
    ) -> "Request":
        given = options | {
            "model": "(in memory)" if isinstance(model, keras.Model) else model,
            "data": "(in memory)" if isinstance(data, Mapping) else data,
        }
        given = {key: value for key, value in given.items() if value is not None}
        settings = Settings.parse((read_config(config) if config else {}) | given)
        open_strategy(settings.strategy)  # Before any model starts the framework's runtime.
        own = model if isinstance(model, keras.Model) else None
        if settings.model and own is None and _names_a_file(settings.model):
            own = load_model(settings.model)
            settings = replace(settings, model=_absolute(settings.model))
        elif settings.model and own is None:
            find_entry(settings.model)
        if own is not None and (settings.weights or settings.width):
            raise ValueError("weights and width apply to a model from `mcn list`, not to your own.")
        settings = replace(
            settings,
            data=_absolute(settings.data),
            weights=settings.weights and _absolute(settings.weights, CIFAR10),
        )
        return cls(settings, open_source(data if isinstance(data, Mapping) else settings.data), own)

    def load_data(self, shape: ImageShape, say: Narrator) -> Dataset:
        if self.dataset:
            return self.dataset
        if side := self.settings.image_size:
            shape = (side, side, shape[2])
        dataset = load_dataset(
            self.source,
            image_shape=shape,
            limit=self.settings.limit,
            validation_share=self.settings.validation_share,
        )
        say(*dataset.notes)
        return dataset


@dataclass(frozen=True)
class Setup:
    settings: Settings
    network: keras.Model
    dataset: Dataset
    family: str = ""
    starting_weights: str = "random"

    def describe(self, device_name: str, command: str, **more: str) -> run_folder.Config:
        found = fingerprints.of_dataset(self.dataset) | {
            "the starting model": self.starting_weights
        }
        return run_folder.describe_run(self.settings, device_name, command, found | more)


def prepare(request: Request, say: Narrator) -> Setup:
    """The model that `train` trains."""
    if request.own_model is None:
        return prepare_registered(_choose_for_photos(request, say), say)
    setup = prepare_own(request, say)
    settings, names = setup.settings, setup.dataset.class_names
    freeze, style = settings.freeze_backbone is not False, settings.style()
    keras.utils.set_random_seed(settings.seed)
    with float32_policy():
        if own_model.has_same_classes(setup.network, names):
            say("Its classifier is kept, and an MCN head learns to correct it.")
            network = append_mcn(
                own_model.with_named_classes(setup.network, names), freeze=freeze, style=style
            )
            # Smoothing would make the head spend itself on flattening the model's answers.
            settings = replace(settings, label_smoothing=settings.label_smoothing or 0.0)
        else:
            say(f"It gets an MCN head and a new classifier for {len(names)} classes.")
            network = append_mcn(setup.network, freeze=freeze, class_names=names, style=style)
    return replace(setup, settings=replace(settings, freeze_backbone=freeze), network=network)


def prepare_own(request: Request, say: Narrator) -> Setup:
    """The user's model, made to take 0-255 pixels."""
    model, settings = request.own_model, request.settings
    if model is None or (shape := image_shape_of(model)) is None:
        raise ValueError(f"{settings.model} does not take channels-last images of 1 or 3 channels.")
    if settings.image_size and {*shape[:2]} - {None, settings.image_size}:
        raise ValueError(
            f"{settings.model} takes images of {shape[:2]}, not {settings.image_size}."
        )
    dataset = request.load_data(request.source.filled(shape), say)
    if settings.input_scale is None:
        sample = dataset.train.sample(2 * inference_batch_size(dataset.image_shape), 0)
        labels = sample.labels if own_model.has_same_classes(model, dataset.class_names) else None
        scale, evidence = guess_scale(model, sample.images(), labels)
        say(f"Feeding {model.name} the input scale {scale}, since {evidence} (see --input-scale).")
        settings = replace(settings, input_scale=scale)
    if any(isinstance(layer, keras.layers.Lambda) for layer in all_layers(model)):
        say("It has a Lambda layer, so Keras may load the result only with safe_mode=False.")
    network = taking_raw_pixels(model, settings.input_scale, dataset.image_shape)
    weights = fingerprints.of_arrays(model.get_weights())
    return Setup(settings, network, dataset, starting_weights=weights)


def prepare_registered(request: Request, say: Narrator) -> Setup:
    settings, shape = request.settings, request.source.image_shape
    if settings.freeze_backbone and not settings.weights:
        raise ValueError("A frozen backbone needs trained weights: add --weights RUN/model.keras.")
    if settings.input_scale:
        raise ValueError("input_scale applies to your own model; those of `mcn list` take 0-255.")
    trained = (
        open_weights(settings.weights, settings.model or DEFAULT) if settings.weights else None
    )
    name = settings.model or _name_for(trained, settings)
    if means_imagenet(settings.weights):
        side = min(max(*shape[:2], IMAGENET_SIDES[0]), IMAGENET_SIDES[1])
        shape = (side, side, 3)
    elif trained and trained.input_shape:
        shape = request.source.filled(trained.input_shape)
    settings = _with_inherited_layout(replace(settings, model=name))
    family = find_entry(name).family
    options: dict[str, Any] = {"width": settings.width, "style": settings.style()}
    if trained and trained.has_imagenet_stem:
        if family != "resnet18":
            raise ValueError(f"{settings.weights} fits the resnet18 family only, not {name}.")
        options["stem"] = "imagenet"
    dataset = request.load_data(shape, say)

    keras.utils.set_random_seed(settings.seed)
    with float32_policy():
        network = create_model(
            name, input_shape=dataset.image_shape, class_names=dataset.class_names, **options
        )
    if trained:
        new = copy_weights(trained, network, dataset.class_names)
        say(f"Starting from {settings.weights}" + (", with a new head." if new else "."))
    if settings.freeze_backbone:
        freeze_backbone(network)
    frozen = bool(settings.freeze_backbone)
    settings = replace(settings, freeze_backbone=frozen)
    if not trained:
        return Setup(settings, network, dataset, family)
    weights = fingerprints.of_arrays(itertools.chain(*trained.layers.values()))
    return Setup(settings, network, dataset, family, weights)


def _choose_for_photos(request: Request, say: Narrator) -> Request:
    settings, source = request.settings, request.source
    if not source.is_folder or settings.model or settings.weights or settings.width:
        return request
    try:
        imagenet.download()
    except OSError as error:
        say(f"Chose mcn_small, from scratch, though ImageNet weights would do better. {error}")
        return request
    say("Chose resnet18_mcn on ImageNet weights, which suits a folder of photos best.")
    freeze = settings.freeze_backbone is not False
    return replace(request, settings=replace(settings, weights="imagenet", freeze_backbone=freeze))


def _name_for(trained: Trained | None, settings: Settings) -> str:
    if means_imagenet(settings.weights):
        return "resnet18_mcn"
    if trained and trained.name not in REGISTRY:
        raise ValueError(
            f"{settings.weights} is not from `mcn list`. Pass it as the model instead."
        )
    return trained.name if trained else DEFAULT


def _names_a_file(model: str) -> bool:
    is_path = os.sep in model or model.startswith(HUB) or "." in model or Path(model).exists()
    return model not in REGISTRY and is_path


def _absolute(spec: str, *names: str) -> str:
    """Paths are recorded in full, so that a config replays from any folder."""
    path = Path(spec).expanduser()
    is_name = spec in ("", "digits", "imagenet", *names)
    return str(path.absolute()) if not is_name and path.exists() else spec


def _with_inherited_layout(settings: Settings) -> Settings:
    """Weights fit only the width, and for their own model the blocks, that their run had."""
    path = Path(settings.weights or "").expanduser()
    config = (
        settings.weights
        and path.exists()
        and run_folder.stored_config(path if path.is_dir() else path.parent)
    )
    stored = config or {}
    keys = ["width", *(vars(settings.style()) if stored.get("model") == settings.model else [])]
    inherited = {key: stored[key] for key in keys if key in stored}
    return Settings.parse({"width": 1.0} | inherited | settings.given())
