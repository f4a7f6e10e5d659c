"""`train`: from settings to a finished run folder."""

import math
import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras

from mcn_keras.data import Dataset, load_dataset
from mcn_keras.data.load import DataSpec, open_source
from mcn_keras.deploy.exporting import export, has_tensorflow
from mcn_keras.inference import score
from mcn_keras.models.files import load_model, save_model
from mcn_keras.models.graph import float32_policy
from mcn_keras.models.outputs import image_shape_of
from mcn_keras.models.registry import REGISTRY, create_model, find_entry
from mcn_keras.models.transfer import copy_weights, freeze_backbone
from mcn_keras.report import write_report
from mcn_keras.training import run_folder
from mcn_keras.training.device import detect_device
from mcn_keras.training.fitting import History, fit
from mcn_keras.training.progress import Narrator, ProgressBar
from mcn_keras.training.recipes import make_plan
from mcn_keras.training.settings import Settings, read_config


@dataclass(frozen=True)
class Run:
    """A finished run. `model` is the float32 model that `folder / "model.keras"` holds."""

    folder: Path
    model: keras.Model
    settings: Settings
    metrics: dict[str, Any]
    history: History


def train(
    model: str | None = None,
    data: DataSpec | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Run:
    """Trains a classifier, scores its last epoch on the test split, and writes a run folder.

    Args:
        model: A name from `list_models`. Default: `mcn_small`.
        data: `"digits"` (the default), a TFDS name, an `.npz` file, a mapping with the same keys,
            or an image folder.
        out: The run folder. Default: a new one under `runs/`.
        config: A TOML file of settings, which the other arguments override.
        verbose: Whether to show progress.
        **options: Any other field of `Settings`, such as `epochs` or `weights`.
    """
    say = Narrator(verbose)
    in_memory = isinstance(data, Mapping)
    given = options | {"model": model, "data": "(arrays)" if in_memory else data}
    given = {key: value for key, value in given.items() if value is not None}
    settings = Settings.parse((read_config(config) if config else {}) | given)
    if out is not None:
        run_folder.check_available(Path(out).expanduser())
    settings, network, dataset = _prepare(settings, data if in_memory else None, say)
    device = detect_device()
    plan = make_plan(settings, dataset, device, find_entry(network.name).family)
    settings = plan.resolve(settings)

    folder = Path(out).expanduser() if out else run_folder.new_folder(network.name, dataset.name)
    with run_folder.occupy(folder):
        run_folder.write_config(folder, settings, device.name)
        say(
            f"Training {network.name} ({count_parameters(network):,} parameters) on "
            f"{dataset.name}: {len(dataset.train):,} images of {len(dataset.class_names)} classes, "
            f"{len(dataset.validation):,} more to validate on.",
            f"{plan.epochs} epochs of the {plan.recipe} recipe on {device.name} "
            f"({keras.backend.backend()}, {plan.precision}).",
        )
        start = time.perf_counter()
        with ProgressBar(say) as bar:
            history = fit(network, dataset, plan, [run_folder.EpochLog(folder), bar])
        seconds = time.perf_counter() - start
        metrics = _finish(folder, network, dataset, settings, history, seconds, say)
    return Run(folder, network, settings, metrics, history)


def count_parameters(model: keras.Model) -> int:
    """As PyTorch and the paper count them: frozen weights too, but no running statistics."""
    counted = [w for w in model.weights if not w.name.startswith("moving_")]
    return sum(math.prod(weight.shape) for weight in counted)


def _prepare(
    settings: Settings, arrays: DataSpec | None, say: Narrator
) -> tuple[Settings, keras.Model, Dataset]:
    """Loads and checks everything that a run needs, before anything is written."""
    if settings.freeze_backbone and not settings.weights:
        raise ValueError("A frozen backbone needs trained weights: add --weights RUN/model.keras.")
    trained = load_model(settings.weights) if settings.weights else None
    name = settings.model or (trained.name if trained and trained.name in REGISTRY else "mcn_small")
    find_entry(name)
    settings = replace(
        settings,
        model=name,
        data=_absolute(settings.data),
        weights=settings.weights and _absolute(settings.weights),
        width=_inherited_width(settings) if settings.width is None else settings.width,
    )

    source = open_source(arrays or settings.data)
    shape = source.image_shape
    if trained and (trained_shape := image_shape_of(trained)):
        shape = (trained_shape[0] or shape[0], trained_shape[1] or shape[1], trained_shape[2])
    if settings.image_size:
        shape = (settings.image_size, settings.image_size, shape[2])
    dataset = load_dataset(
        source, image_shape=shape, limit=settings.limit, validation_share=settings.validation_share
    )
    say(*dataset.notes)

    keras.utils.set_random_seed(settings.seed)
    with float32_policy():
        network = create_model(
            name, input_shape=shape, class_names=dataset.class_names, width=settings.width or 0.0
        )
    if trained:
        new = copy_weights(trained, network, dataset.class_names)
        say(
            f"Starting from {settings.weights}"
            + (f"; new layers: {', '.join(new)}." if new else ".")
        )
    if settings.freeze_backbone:
        freeze_backbone(network)
    return settings, network, dataset


def _absolute(spec: str) -> str:
    """Paths are recorded in full, so that a config replays from any folder."""
    path = Path(spec).expanduser()
    return str(path.absolute()) if spec not in ("", "digits") and path.exists() else spec


def _inherited_width(settings: Settings) -> float:
    if settings.weights:
        path = Path(settings.weights).expanduser()
        config = (path if path.is_dir() else path.parent) / run_folder.CONFIG
        if run_folder.is_run_config(config):
            return read_config(config).get("width", 1.0)
    return 1.0


def _finish(
    folder: Path,
    network: keras.Model,
    dataset: Dataset,
    settings: Settings,
    history: History,
    seconds: float,
    say: Narrator,
) -> dict[str, Any]:
    test = score(network, dataset.test)
    save_model(network, folder / run_folder.MODEL)
    metrics = {
        "test_accuracy": test.accuracy,
        "test_loss": test.loss,
        "validation_accuracy": history.get("val_accuracy", [None])[-1],
        "train_accuracy": history["accuracy"][-1],
        "train_loss": history["loss"][-1],
        "train_seconds": round(seconds, 2),
        "parameters": count_parameters(network),
        "trainable_parameters": sum(math.prod(w.shape) for w in network.trainable_weights),
        "train_images": len(dataset.train),
        "validation_images": len(dataset.validation),
        "test_images": len(dataset.test),
        "epochs": settings.epochs,
    }
    run_folder.write_metrics(folder, metrics)
    say(
        f"Test accuracy {test.accuracy:.2%} on {len(dataset.test):,} images; trained in {seconds:.0f} s."
    )
    write_report(
        folder / run_folder.REPORT,
        title=f"{network.name} on {dataset.name}",
        dataset=dataset,
        predicted=test.predicted,
        confidence=test.confidence,
        history=history,
        metrics=metrics,
        settings=settings.given(),
    )
    model_path, base = folder / run_folder.MODEL, folder / run_folder.SAVED_MODEL
    say(f"Model:      {model_path}")
    if has_tensorflow():
        say(f"SavedModel: {export(network, base)}")
    else:
        say(
            "SavedModel: not written, since TensorFlow is not installed. Where it is, run: "
            f"mcn export {shlex.quote(str(model_path))} {shlex.quote(str(base))}"
        )
    say(f"Report:     {folder / run_folder.REPORT}")
    return metrics
