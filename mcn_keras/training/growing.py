"""`train_deeper`: adding blocks for as long as they help."""

import os
from dataclasses import replace
from typing import Any

import keras

from mcn_keras.data import Dataset
from mcn_keras.data.load import DataSpec
from mcn_keras.graph.counting import count_parameters
from mcn_keras.graph.outputs import names_for
from mcn_keras.graph.precision import float32_policy
from mcn_keras.inference import in_model_order, score
from mcn_keras.models.append import grow
from mcn_keras.models.files import ModelOrPath
from mcn_keras.models.style import MAX_BLOCKS
from mcn_keras.training import own_model, run_folder
from mcn_keras.training.calibration import calibrate
from mcn_keras.training.checkpoints import History
from mcn_keras.training.device import detect_device
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fitting import fit
from mcn_keras.training.preparing import Request, prepare_own
from mcn_keras.training.progress import Narrator, ProgressBar
from mcn_keras.training.recipes import make_plan
from mcn_keras.training.results import Run, finish

EPOCHS_A_BLOCK = 3
# A block that lowers the validation loss by less than this share is kept, but is the last.
MIN_GAIN = 0.01


def train_deeper(
    model: ModelOrPath,
    data: DataSpec,
    out: str | os.PathLike[str] | None = None,
    *,
    max_blocks: int = 4,
    config: str | os.PathLike[str] | None = None,
    saved_model: bool = True,
    verbose: bool = True,
    **options: Any,
) -> Run:
    """Adds a block and trains, again and again, and writes a run folder with the best model.

    A block is kept only if validation loss and accuracy are both no worse. Growth ends at the
    first block that gains under 1% of the loss, or after `max_blocks`.

    Args:
        model: A trained classifier, a `.keras` file or a run folder.
        data: As for `train`; normally the data that the model was trained on.
        out: The new run folder.
        max_blocks: The most blocks to add.
        config: A TOML file of settings, which the other arguments override.
        saved_model: Whether to export the model for TF Serving too.
        verbose: Whether to show progress.
        **options: Fields of `Settings`. `epochs` counts for each block. `freeze_backbone` trains
            the new block alone; otherwise every layer that is not frozen trains with it.
    """
    if not 1 <= max_blocks <= MAX_BLOCKS:
        raise ValueError(f"max_blocks must be between 1 and {MAX_BLOCKS}, not {max_blocks}.")
    say = Narrator(verbose)
    run_folder.check_available(out)
    request = Request.read(model, data, config, options)
    setup = prepare_own(request, say)
    dataset = _relabelled(setup.dataset, request)
    if not len(dataset.validation):
        raise ValueError("Growing needs validation images to judge each block by.")
    with float32_policy():
        best = own_model.with_named_classes(setup.network, dataset.class_names)
    settings = replace(
        setup.settings,
        epochs=setup.settings.epochs or EPOCHS_A_BLOCK,
        label_smoothing=setup.settings.label_smoothing or 0.0,
    )
    device, freeze = detect_device(), bool(settings.freeze_backbone)
    cached = freeze or _has_frozen_backbone(best)
    if cached and settings.shift is None:
        settings = replace(settings, shift=0)
    plan = make_plan(settings, dataset, device)
    setup = replace(setup, dataset=dataset, settings=plan.resolve(settings))

    description = setup.describe(device.name, "grow", max_blocks=str(max_blocks))
    with run_folder.occupy(out, f"{best.name}-grown", description, say) as journal:
        steps = [_measured(best, dataset, 0)]
        history: History = {}
        say(*plan.describe(device), _describe(steps[0]))
        for added in range(1, max_blocks + 1):
            keras.utils.set_random_seed(plan.seed + added)
            with float32_policy():
                candidate = grow(best, freeze=freeze)
            callbacks = [ProgressBar(say)]
            cache = FeatureCache(dataset, say) if cached else None
            this_plan, done = replace(plan, seed=plan.seed + added), (added - 1) * plan.epochs
            try:
                epochs = fit(
                    candidate, dataset, this_plan, callbacks, cache, journal, first_epoch=done
                )
            except FloatingPointError:
                if not history:
                    raise
                say(f"Training diverged with block {added}, so it is dropped.")
                break
            history = {key: history.get(key, []) + values for key, values in epochs.items()}
            calibrate(candidate, dataset.validation)
            old, new = steps[-1], _measured(candidate, dataset, added)
            new["kept"] = new["loss"] <= old["loss"] and new["accuracy"] >= old["accuracy"]
            steps.append(new)
            say(_describe(new) + (": kept." if new["kept"] else ": worse, so it is dropped."))
            best = candidate if new["kept"] else best
            if not new["kept"] or new["loss"] > old["loss"] * (1 - MIN_GAIN):
                break
        kept_epochs = (sum(step["kept"] for step in steps) - 1) * plan.epochs
        return finish(
            journal, replace(setup, network=best), history, kept_epochs, saved_model, steps
        )


def _relabelled(dataset: Dataset, request: Request) -> Dataset:
    model, splits = request.own_model, {}
    for name in ("train", "validation", "test"):
        split = getattr(dataset, name)
        if len(split):
            splits[name] = replace(
                split, labels=in_model_order(split.labels, request.source, model)
            )
    dataset = replace(dataset, **splits, class_names=names_for(model, dataset.class_names))
    if not own_model.has_same_classes(model, dataset.class_names):
        raise ValueError(
            f"The model does not classify {dataset.name}'s {len(dataset.class_names)} classes. "
            "`mcn train --model FILE` gives it a classifier for them."
        )
    return dataset


def _has_frozen_backbone(model: keras.Model) -> bool:
    return count_parameters(model.non_trainable_weights) > count_parameters(model.weights) / 10


def _measured(model: keras.Model, dataset: Dataset, added: int) -> dict[str, Any]:
    result = score(model, dataset.validation)
    return {
        "added_blocks": added,
        "loss": result.loss,
        "accuracy": result.accuracy,
        "parameters": count_parameters(model.weights),
        "kept": True,
    }


def _describe(step: dict[str, Any]) -> str:
    return (
        f"With {step['added_blocks']} added: validation loss {step['loss']:.4f}, "
        f"accuracy {step['accuracy']:.2%}"
    )
