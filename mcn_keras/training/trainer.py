"""`train` and `train_deeper`: from data, through a model, a plan and `fit`, to a run folder."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import keras

from mcn_keras.data.dataset import Dataset
from mcn_keras.data.load import DataSpec, Label
from mcn_keras.data.records import Record
from mcn_keras.deploy.exporting import export, has_tensorflow
from mcn_keras.files import replacing
from mcn_keras.graph.counting import count_parameters
from mcn_keras.graph.frozen import has_frozen_backbone, learning_layers
from mcn_keras.graph.pixel_range import with_pixel_range
from mcn_keras.graph.precision import float32_policy
from mcn_keras.inference import PathLike, calibrate, describe_repeats, score
from mcn_keras.logger import Logger
from mcn_keras.models.append import grow
from mcn_keras.models.endings import with_ending
from mcn_keras.models.files import ModelOrPath, save_model
from mcn_keras.models.style import MAX_BLOCKS
from mcn_keras.report.run_report import render_report
from mcn_keras.runs import TRAINED_ON
from mcn_keras.signals import signals
from mcn_keras.tasks import TASKS, describe_scores
from mcn_keras.training import run_folder
from mcn_keras.training.checkpoints import History, Journal, epochs_in
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fit import fit, own_metrics
from mcn_keras.training.plan import fine_tuning_plan
from mcn_keras.training.settings import ClassWeight, Loss, Metric, Optimizer, Settings, Values
from mcn_keras.training.setup import Job, Setup, own_model, prepare, relabelled

EPOCHS_A_BLOCK = 3
# A block that lowers the validation loss by less than this share is kept, but is the last.
MIN_GAIN = 0.01


@dataclass(frozen=True)
class Run:
    """A finished run. `model` is the float32 model that `folder / "model.keras"` holds."""

    folder: Path
    model: keras.Model
    settings: Settings
    metrics: Values
    history: History
    dataset: Dataset = field(repr=False)


@signals.heeded()
def train(
    model: ModelOrPath | None = None,
    data: DataSpec | None = None,
    out: PathLike | None = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    task: str | None = None,
    label: Label | None = None,
    head: bool | None = None,
    weights: PathLike | None = None,
    freeze_backbone: bool | None = None,
    image_size: int | None = None,
    limit: int | None = None,
    seed: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    metrics: Sequence[Metric] | None = None,
    class_weight: ClassWeight | None = None,
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
    config: PathLike | None = None,
    saved_model: bool = True,
    verbose: bool = True,
    **options: Any,
) -> Run:
    """Trains a model, scores it on the test split, and writes a run folder.

    Whatever is left as `None` is chosen for the data, the model and the device.

    Args:
        model: A name from `list_models`, a Keras model or a `.keras` file. A copy is trained.
            Default: `mcn_small`; for photos a pretrained `resnet18_mcn`; for vectors `dense_mcn`.
        data: `"digits"` (the default), or anything else that `load_dataset` takes or returns.
        out: The run folder. Default: one under `runs/`. An unfinished run there goes on.
        epochs: The epochs to train for.
        batch_size: The inputs in a step, over all devices.
        learning_rate: The rate that the schedule starts from.
        task: `"classification"`, `"multilabel"` or `"regression"`.
        label: A table's column or columns of labels; for nested class folders, `"leaf"`.
        head: Whether your own model gets an MCN head. Default: unless it has one, or is ours.
        weights: A `.keras` file or run folder to start from, or `"imagenet"` or `"cifar10"`.
        freeze_backbone: Whether to train only the head.
        image_size: The side to resize images to.
        limit: The most training inputs to use.
        seed: For the starting weights and the order of the data. Default: 0.
        callbacks: Keras callbacks. One that sets the learning rate replaces our schedule.
        metrics: Keras metrics, for the history and for the test split.
        class_weight: A weight in the loss for each class, by number or by name.
        loss: A Keras loss, which is given the model's probabilities or values.
        optimizer: A Keras optimizer, in place of ours and its schedule.
        config: A TOML file of settings, which the other arguments override.
        saved_model: Whether to export the model for TF Serving too.
        verbose: Whether to show progress.
        **options: Any other field of `Settings`, such as `width` or `fine_tune_epochs`.

    Returns:
        A `Run`, with the `folder`, the `model`, its `settings`, `metrics` and `history`.

    Example:

    ```python
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    run = mcn.train(data=(x, y), callbacks=[stop])
    print(run.metrics, run.model.predict(x[:3]))
    ```
    """
    apart = ("model", "data", "out", "config", "saved_model", "verbose", "options")
    options |= {key: value for key, value in locals().items() if key not in (*apart, "apart")}
    say, job = Logger(verbose), Job.read("train", model, data, config, options)
    work = run_folder.find_work(job, prepare, out, say)
    setup = work.setup
    network, dataset, plan = setup.start.network, setup.start.dataset, setup.plan
    with run_folder.open_journal(work, f"{network.name}-{dataset.name}", say) as journal:
        count = len(dataset.class_names)
        kinds = {"classification": f"of {count} classes", "multilabel": f"with {count} labels"}
        say(
            f"Training {network.name} ({count_parameters(network.weights):,} parameters) on "
            f"{dataset.name}: {len(dataset.train):,} {dataset.noun} "
            f"{kinds.get(dataset.task, 'for a regression')}, "
            f"{len(dataset.validation):,} more to validate on.",
            *plan.describe(),
        )
        # Filling the cache costs an epoch of the backbone for each orientation.
        worth_caching = setup.settings.freeze_backbone and plan.epochs > 1 + plan.flip
        cache = FeatureCache(dataset, say) if worth_caching else None
        kept = fit(
            network, dataset, plan, job.overrides, cache=cache, journal=journal, say=say
        ).kept
        del cache
        if setup.settings.fine_tune_epochs:
            kept = _fine_tune(setup, journal, say) or kept
        if plan.label_smoothing and dataset.task == "classification":
            calibrate(network, dataset.validation)
        return _finish(setup, network, journal, say, kept, saved_model)


def _fine_tune(setup: Setup, journal: Journal, say: Logger) -> int | None:
    """Trains the backbone too, gently. Returns the epoch that is kept, unless it only harmed."""
    network, dataset, done = setup.start.network, setup.start.dataset, epochs_in(journal.history)
    plan = fine_tuning_plan(setup.plan, setup.settings.fine_tune_epochs, dataset)

    def headline() -> float:
        return _validation_scores(network, dataset).get(TASKS[dataset.task].headline, 0)

    weights, before = network.get_weights(), headline()
    # Statistics from a few small batches would be worse than those the backbone came with.
    norm = keras.layers.BatchNormalization
    thawed = [x for x in learning_layers(network) if not (x.trainable or isinstance(x, norm))]
    say(f"Unfreezing the backbone for {plan.epochs} more epochs.")
    for layer in thawed:
        layer.trainable = True
    with suppress(FloatingPointError):
        kept = fit(network, dataset, plan, setup.job.overrides, journal=journal, say=say).kept
        if headline() >= before:
            return done + kept
    say("That made the model worse, so the one from before it is kept.")
    for layer in thawed:
        layer.trainable = False
    network.set_weights(weights)
    return None


@signals.heeded()
def train_deeper(
    model: ModelOrPath,
    data: DataSpec,
    out: PathLike | None = None,
    *,
    max_blocks: int = 4,
    config: PathLike | None = None,
    saved_model: bool = True,
    verbose: bool = True,
    **options: Any,
) -> Run:
    """Adds a block and trains, again and again, and writes a run folder with the best model.

    A block is kept only if the validation loss and score are both no worse. Growth ends at the
    first block that gains under 1% of the loss, or after `max_blocks`.

    Args:
        model: A trained model, a `.keras` file or a run folder.
        data: As for `train`; normally the data that the model was trained on.
        out: The new run folder.
        max_blocks: The most blocks to add.
        config: A TOML file of settings, which the other arguments override.
        saved_model: Whether to export the model for TF Serving too.
        verbose: Whether to show progress.
        **options: As for `train`. `epochs` counts for each block. `freeze_backbone` trains the new
            block alone; otherwise every layer that is not frozen trains with it.

    Returns:
        A `Run`, whose `metrics["growth"]` has the figures at each depth.

    Example:

    ```python
    run = mcn.train_deeper("runs/first", "photos/", max_blocks=2)
    ```
    """
    if not 1 <= max_blocks <= MAX_BLOCKS:
        raise ValueError(f"max_blocks must be between 1 and {MAX_BLOCKS}, not {max_blocks}.")
    say, job = Logger(verbose), Job.read("grow", model, data, config, options)
    work = run_folder.find_work(job, _prepare_growth, out, say, max_blocks=str(max_blocks))
    setup = work.setup
    best, dataset, plan = setup.start.network, setup.start.dataset, setup.plan
    freeze, headline, kept = bool(setup.settings.freeze_backbone), TASKS[dataset.task].headline, 0

    def measured(network: keras.Model, added: int) -> Values:
        result, size = (
            score(network, dataset.validation, dataset.task),
            count_parameters(network.weights),
        )
        scores = ", ".join(map(" ".join, describe_scores(result.scores).items()))
        say(f"With {added} added: validation loss {result.loss:.4f}, {scores}.")
        return {"added_blocks": added, "loss": result.loss, **result.scores, "parameters": size}

    with run_folder.open_journal(work, f"{best.name}-grown", say) as journal:
        say(*plan.describe())
        steps = [measured(best, 0) | {"kept": True}]
        for added in range(1, max_blocks + 1):
            keras.utils.set_random_seed(plan.seed + added)
            with float32_policy():
                candidate = grow(best, freeze=freeze, style=setup.settings.style())
            cache = FeatureCache(dataset, say) if freeze or has_frozen_backbone(best) else None
            its_plan, done = replace(plan, seed=plan.seed + added), epochs_in(journal.history)
            try:
                end = fit(
                    candidate,
                    dataset,
                    its_plan,
                    job.overrides,
                    cache=cache,
                    journal=journal,
                    say=say,
                )
            except FloatingPointError:
                if added == 1:
                    raise
                say(f"Training diverged with block {added}, so it is dropped.")
                break
            if dataset.task == "classification":
                calibrate(candidate, dataset.validation)
            old, new = steps[-1], measured(candidate, added)
            steps.append(
                new | {"kept": new["loss"] <= old["loss"] and new[headline] >= old[headline]}
            )
            if not steps[-1]["kept"]:
                say("That is worse, so the block is dropped.")
                break
            best, kept = candidate, done + end.kept
            if new["loss"] > old["loss"] * (1 - MIN_GAIN):
                break
        return _finish(setup, best, journal, say, kept, saved_model, steps)


def _prepare_growth(job: Job) -> Setup:
    if job.model is None:
        raise ValueError(
            f"Growing needs a trained model or its file, not the name {job.settings.model}."
        )
    job.settings.refuse(["blocks", "head", "fine_tune_epochs"], "when growing (see max_blocks)")
    with float32_policy():
        start = own_model(job)
        dataset = relabelled(start.dataset, job)
        network = with_ending(start.network, dataset.task, dataset.class_names)
        freeze = bool(job.settings.freeze_backbone)
        grown = grow(network, freeze=freeze, style=job.settings.style())  # What the plan is for.
    if not len(dataset.validation):
        raise ValueError("Growing needs validation data to judge each block by.")
    found: Values = {"epochs": EPOCHS_A_BLOCK, "label_smoothing": 0.0, "freeze_backbone": False}
    found |= {"shift": 0} if freeze or has_frozen_backbone(network) else {}
    start = replace(start, dataset=dataset, network=network, found=start.found | found)
    return replace(Setup.of(job, replace(start, network=grown), family=""), start=start)


def _validation_scores(network: keras.Model, dataset: Dataset) -> dict[str, float]:
    return (
        score(network, dataset.validation, dataset.task).scores if len(dataset.validation) else {}
    )


def _finish(
    setup: Setup,
    network: keras.Model,
    journal: Journal,
    say: Logger,
    kept_epochs: int,
    saved_model: bool,
    growth: list[Values] | None = None,
) -> Run:
    """The saved model is that of epoch `kept_epochs`; later ones were undone."""
    dataset, folder, seconds, history = (
        setup.start.dataset,
        journal.folder,
        journal.seconds,
        journal.history,
    )
    test, validation = (
        score(network, dataset.test, dataset.task),
        _validation_scores(network, dataset),
    )
    unrepeated = test.scores_without(dataset.repeated)
    own = own_metrics(network, dataset, setup.plan, setup.job.overrides)
    last = {
        k: history[k][kept_epochs - 1] if kept_epochs else None
        for k in (TASKS[dataset.task].metric, "loss")
    }
    metrics = {
        **{f"test_{key}": value for key, value in (own | test.scores).items()},
        "test_loss": test.loss,
        **{f"test_{key}_without_repeats": value for key, value in unrepeated.items()},
        "repeated_test_images": int(dataset.repeated.sum()),
        **{f"validation_{key}": validation.get(key) for key in test.scores},
        **{f"train_{key}": value for key, value in last.items()},
        "train_seconds": round(seconds, 2),
        "parameters": count_parameters(network.weights),
        "trainable_parameters": count_parameters(network.trainable_weights),
        **{f"{name}_images": len(split) for name, split in dataset.splits.items()},
        "epochs": kept_epochs,
        **({"growth": growth} if growth else {}),
    }
    scores = ", ".join(map(" ".join, describe_scores(test.scores).items()))
    say(f"Test {scores} on {len(test.labels):,} {dataset.noun}, after {seconds:.0f} s.")
    notes = [describe_repeats(dataset.repeated, unrepeated)] if unrepeated else []
    if len(dataset.repeated) and dataset.repeated.all():
        notes = [
            f"All of these {dataset.noun} repeat training inputs, so that is no held-out score."
        ]
    say(*notes)
    network = with_pixel_range(network, dataset.pixel_range)
    network.run_folder = str(folder.absolute())
    if journal.writes:
        with replacing(folder / TRAINED_ON) as file:
            Record.of(dataset).after(setup.job.earlier).save(file)
        model_path, title = folder / run_folder.MODEL, f"{network.name} on {dataset.name}"
        save_model(network, model_path)
        run_folder.write_metrics(folder, metrics)
        figures = {"parameters": f"{metrics['parameters']:,}", "training time": f"{seconds:.0f} s"}
        facts = (
            dataset.class_names,
            history,
            figures,
            [*dataset.notes, *notes],
            setup.settings.given(),
            growth,
        )
        (folder / run_folder.REPORT).write_bytes(render_report(title, test, *facts))
        say(f"Model:      {model_path}")
        if saved_model:
            say(f"SavedModel: {_exported(network, model_path, folder / run_folder.SAVED_MODEL)}")
        say(f"Report:     {folder / run_folder.REPORT}")
    return Run(folder, network, setup.settings, metrics, history, dataset)


def _exported(network: keras.Model, model_path: Path, base: Path) -> Path | str:
    if not has_tensorflow():
        command = f"mcn export {shlex.quote(str(model_path))} {shlex.quote(str(base))}"
        return f"not written, since TensorFlow is not installed. Where it is, run: {command}"
    try:
        # A run that was stopped in its last moments has it already.
        return base / "1" if (base / "1").exists() else export(network, base)
    except ValueError as error:
        return f"not written. {error}"
