"""Ending a run: scoring, saving, the report and the export."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from mcn_keras.deploy.exporting import export, has_tensorflow
from mcn_keras.graph.counting import count_parameters
from mcn_keras.inference import score
from mcn_keras.models.files import save_model
from mcn_keras.report import write_report
from mcn_keras.training import run_folder
from mcn_keras.training.checkpoints import History
from mcn_keras.training.journal import Journal
from mcn_keras.training.preparing import Setup
from mcn_keras.training.settings import Settings


@dataclass(frozen=True)
class Run:
    """A finished run. `model` is the float32 model that `folder / "model.keras"` holds."""

    folder: Path
    model: keras.Model
    settings: Settings
    metrics: dict[str, Any]
    history: History


def finish(
    journal: Journal,
    setup: Setup,
    history: History,
    kept_epochs: int,
    saved_model: bool,
    growth: list[dict[str, Any]] | None = None,
) -> Run:
    """The saved model went through the first `kept_epochs` of `history`; the rest were undone."""
    network, dataset = setup.network, setup.dataset
    folder, say, seconds = journal.folder, journal.say, journal.seconds
    test = score(network, dataset.test)
    last = {
        key: values[kept_epochs - 1] if kept_epochs else None for key, values in history.items()
    }
    metrics = {
        "test_accuracy": test.accuracy,
        "test_loss": test.loss,
        "validation_accuracy": score(network, dataset.validation).accuracy
        if len(dataset.validation)
        else None,
        "train_accuracy": last["accuracy"],
        "train_loss": last["loss"],
        "train_seconds": round(seconds, 2),
        "parameters": count_parameters(network.weights),
        "trainable_parameters": count_parameters(network.trainable_weights),
        "train_images": len(dataset.train),
        "validation_images": len(dataset.validation),
        "test_images": len(dataset.test),
        "epochs": kept_epochs,
        **({"growth": growth} if growth else {}),
    }
    say(f"Test accuracy {test.accuracy:.2%} on {len(test.labels):,} images, after {seconds:.0f} s.")
    run = Run(folder, network, setup.settings, metrics, history)
    if not journal.writes:
        return run
    model_path, base = folder / run_folder.MODEL, folder / run_folder.SAVED_MODEL
    save_model(network, model_path)
    run_folder.write_metrics(folder, metrics)
    write_report(
        folder / run_folder.REPORT,
        title=f"{network.name} on {dataset.name}",
        dataset=dataset,
        predicted=test.predicted,
        confidence=test.confidence,
        history=history,
        metrics=metrics,
        settings=setup.settings.given(),
        growth=growth,
    )
    say(f"Model:      {model_path}")
    if saved_model:
        say(f"SavedModel: {_exported(network, model_path, base)}")
    say(f"Report:     {folder / run_folder.REPORT}")
    return run


def _exported(network: keras.Model, model_path: Path, base: Path) -> Path | str:
    if not has_tensorflow():
        command = f"mcn export {shlex.quote(str(model_path))} {shlex.quote(str(base))}"
        return f"not written, since TensorFlow is not installed. Where it is, run: {command}"
    try:
        # A run that was stopped in its last moments has it already.
        return base / "1" if (base / "1").exists() else export(network, base)
    except ValueError as error:
        return f"not written. {error}"
