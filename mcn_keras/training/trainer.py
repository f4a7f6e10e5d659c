"""`train`: from settings to a finished run folder."""

import os
from dataclasses import replace
from typing import Any

import keras

from mcn_keras.data.load import DataSpec
from mcn_keras.graph.counting import count_parameters
from mcn_keras.graph.names import in_head
from mcn_keras.inference import score
from mcn_keras.models.files import ModelOrPath
from mcn_keras.training import run_folder
from mcn_keras.training.calibration import calibrate
from mcn_keras.training.checkpoints import History
from mcn_keras.training.device import detect_device
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fitting import fit
from mcn_keras.training.journal import Journal
from mcn_keras.training.preparing import Request, Setup, prepare
from mcn_keras.training.progress import Narrator, ProgressBar
from mcn_keras.training.recipes import Plan, fine_tuning_plan, make_plan
from mcn_keras.training.results import Run, finish

CONSTANT_LAYERS = ("input_scale", "two_logits", "whiten")


def train(
    model: ModelOrPath | None = None,
    data: DataSpec | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    saved_model: bool = True,
    verbose: bool = True,
    **options: Any,
) -> Run:
    """Trains a classifier, scores its last epoch on the test split, and writes a run folder.

    Args:
        model: A name from `list_models`; or your own model or `.keras` file, a copy of which
            gets an MCN head. Default: `mcn_small`, or for photos a pretrained `resnet18_mcn`.
        data: `"digits"` (the default), a TFDS name, an `.npz` file, a mapping with the same keys,
            or an image folder.
        out: The run folder. Default: one under `runs/`. An unfinished run there goes on.
        config: A TOML file of settings, which the other arguments override.
        saved_model: Whether to export the model for TF Serving too.
        verbose: Whether to show progress.
        **options: Any other field of `Settings`, such as `epochs` or `weights`.
    """
    say = Narrator(verbose)
    run_folder.check_available(out)
    setup = prepare(Request.read(model, data, config, options), say)
    network, dataset, device = setup.network, setup.dataset, detect_device()
    if setup.settings.fine_tune_epochs and not setup.settings.freeze_backbone:
        raise ValueError("fine_tune_epochs unfreezes a frozen backbone: add --freeze-backbone.")
    plan = make_plan(setup.settings, dataset, device, setup.family)
    setup = replace(setup, settings=plan.resolve(setup.settings))

    description = setup.describe(device.name, "train")
    with run_folder.occupy(out, f"{network.name}-{dataset.name}", description, say) as journal:
        say(
            f"Training {network.name} ({count_parameters(network.weights):,} parameters) on "
            f"{dataset.name}: {len(dataset.train):,} images of {len(dataset.class_names)} classes, "
            f"{len(dataset.validation):,} more to validate on.",
            *plan.describe(device),
        )
        # Filling the cache costs an epoch of the backbone for each orientation.
        worth_caching = setup.settings.freeze_backbone and plan.epochs > 1 + plan.flip
        cache = FeatureCache(dataset, say) if worth_caching else None
        history = fit(network, dataset, plan, [ProgressBar(say)], cache, journal)
        del cache
        kept_epochs = plan.epochs
        if setup.settings.fine_tune_epochs:
            later, kept = _fine_tune(setup, plan, journal)
            history = {key: values + later.get(key, []) for key, values in history.items()}
            kept_epochs += kept * setup.settings.fine_tune_epochs
        if plan.label_smoothing:
            calibrate(network, dataset.validation)
        return finish(journal, setup, history, kept_epochs, saved_model)


def _fine_tune(setup: Setup, first: Plan, journal: Journal) -> tuple[History, bool]:
    """Trains the backbone too, gently. Returns whether that was kept: it is undone if it harms."""
    network, dataset, say = setup.network, setup.dataset, journal.say
    plan = fine_tuning_plan(first, setup.settings.fine_tune_epochs, dataset)

    def accuracy() -> float:
        return score(network, dataset.validation).accuracy if len(dataset.validation) else 0

    weights, before = network.get_weights(), accuracy()
    # Statistics from a few small batches would be worse than those the backbone came with.
    thawed = [
        layer
        for layer in network.layers
        if not (in_head(layer) or isinstance(layer, keras.layers.BatchNormalization))
        and layer.name not in CONSTANT_LAYERS
    ]
    say(f"Unfreezing the backbone for {plan.epochs} more epochs.")
    for layer in thawed:
        layer.trainable = True
    try:
        history = fit(
            network, dataset, plan, [ProgressBar(say)], None, journal, first_epoch=first.epochs
        )
        if accuracy() >= before:
            return history, True
    except FloatingPointError:
        history = {}
    say("That made the model worse, so the one from before it is kept.")
    for layer in thawed:
        layer.trainable = False
    network.set_weights(weights)
    return history, False
