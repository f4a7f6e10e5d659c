"""The one call of `model.fit`, which every command trains through."""

import functools
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import override

import keras
import numpy as np
from keras import ops

from mcn_keras.data import Dataset
from mcn_keras.graph.copier import Copier, copy_model
from mcn_keras.graph.frozen import cut_at_frozen
from mcn_keras.graph.trace import all_layers
from mcn_keras.layers.types import Tensor
from mcn_keras.logger import QUIET, Logger, no_retracing_warnings
from mcn_keras.signals import signals
from mcn_keras.tasks import TASKS
from mcn_keras.training.callbacks import (
    Arrays,
    Logs,
    Precision,
    ProgressBar,
    StopIfNonFinite,
    UserCallbacks,
)
from mcn_keras.training.checkpoints import (
    Checkpoint,
    History,
    Journal,
    Variables,
    assign,
    epochs_in,
    joined,
    layer_variables,
    optimizer_variables,
    values_of,
)
from mcn_keras.training.devices import Strategy, open_strategy
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.plan import Plan
from mcn_keras.training.recipes import RecipeBuilder
from mcn_keras.training.settings import Overrides, Values

# How often several processes agree on whether to stop, and may write a checkpoint.
STEPS_BETWEEN_MEETINGS = 100


@no_retracing_warnings()
def fit(
    model: keras.Model,
    dataset: Dataset,
    plan: Plan,
    given: Overrides = Overrides(),  # noqa: B008
    *,
    cache: FeatureCache | None = None,
    journal: Journal | None = None,
    say: Logger = QUIET,
    validate_once: bool = False,
) -> Checkpoint:
    """Trains a model in place. It keeps its dtype policy, and gains no optimizer.

    With a `cache`, and unless the plan changes pixels, the frozen layers run only once. With a
    `journal`, training goes on from its checkpoint.
    """
    first_epoch = epochs_in(journal.history) if journal else 0
    saved = journal.next_stage() if journal else None
    if not saved or saved.epoch.number < plan.epochs:
        halves = cut_at_frozen(model) if cache and not plan.changes_pixels else None
        cache = cache if cache and halves and cache.fill(halves, plan) else None
        with open_strategy(plan.strategy).scope():
            stage = _Stage(model, dataset, plan, given, cache, journal, first_epoch)
            saved = stage.run(saved, say, validate_once and not stage.users.callbacks)
    assign(layer_variables(model), saved.variables)
    return saved


class Learner(keras.Model):
    """Its targets may come in a dict, with `soft` ones to learn from or the metrics' `mask`."""

    @override
    def compute_loss(
        self,
        x: Tensor,
        y: Tensor,
        y_pred: Tensor,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        loss = partial(
            keras.Model.compute_loss, self, x, y_pred=y_pred, sample_weight=sample_weight
        )
        y = y if isinstance(y, dict) else {"targets": y}
        if "soft" not in y:
            return loss(y["targets"])
        # The gradient is that of the soft targets, and the value that of the labels.
        soft = loss(y["soft"])
        return soft + ops.stop_gradient(loss(y["targets"]) - soft)

    @override
    def compute_metrics(
        self, x: Tensor, y: Tensor, y_pred: Tensor, sample_weight: Tensor = None
    ) -> Logs:
        y = y if isinstance(y, dict) else {"targets": y}
        return keras.Model.compute_metrics(self, x, y["targets"], y_pred, y.get("mask"))


def _on_devices(
    model: keras.Model, strategy: Strategy, plan: Plan
) -> tuple[keras.Model, Variables]:
    """The model itself on one device, or else a copy on all; and the variables that will change."""
    if strategy.name == "single":
        return model, layer_variables(model)
    replica = copy_model(model, copier := Copier())
    for layer in all_layers(replica):
        # JAX always normalises over the global batch.
        if isinstance(norm := getattr(layer, "norm", layer), keras.layers.BatchNormalization):
            norm.synchronized = plan.sync_batch_norm and keras.backend.backend() == "tensorflow"
    copies = dict(copier.copies)
    for original, copy in copier.copies.items():
        if isinstance(original, keras.Model):  # A subclassed model is copied whole.
            copies |= zip(all_layers(original), all_layers(copy), strict=True)
    variables = layer_variables(model, copies)
    assign(variables, values_of(layer_variables(model)))
    return replica, variables


class _Stage(keras.callbacks.Callback):
    """Runs the epochs. As their last callback, it keeps the history and writes checkpoints."""

    def __init__(
        self,
        model: keras.Model,
        dataset: Dataset,
        plan: Plan,
        given: Overrides,
        cache: FeatureCache | None,
        journal: Journal | None,
        first_epoch: int,
    ) -> None:
        super().__init__()
        self.plan, self.journal, self.first_epoch = plan, journal, first_epoch
        self.strategy = open_strategy(plan.strategy)
        self.history: History = {}
        self.saved_metrics: Arrays = {}
        whole, self.variables = _on_devices(model, self.strategy, plan)
        self.parts = parts = RecipeBuilder(whole, dataset, plan, given)
        trained = whole
        if cache:
            halves = cut_at_frozen(whole)
            trained = halves.head
            parts.training_inputs = partial(cache.training_inputs, halves.tap_names)
            parts.validation_inputs = partial(cache.validation_inputs, halves.tap_names)

        arguments = parts.compile_args()
        self.learner = Learner(trained.input, trained.output)
        weighted = [*arguments["metrics"], *(arguments.pop("weighted_metrics") or [])]
        self.learner.compile(**arguments | {"metrics": None}, weighted_metrics=weighted)
        optimizer = self.learner.optimizer
        optimizer.build(self.learner.trainable_variables)
        self.variables |= optimizer_variables(optimizer)

        shown = keras.Model(whole.input, whole.output, name=model.name)
        shown.compile(**arguments)
        if callbacks := parts.callbacks():
            self._build_metrics(shown)
        epochs, steps = first_epoch + plan.epochs, parts.sampler.steps_in(0)
        self.users = UserCallbacks(callbacks, shown, epochs=epochs, steps=steps, verbose=0)
        self.guard = StopIfNonFinite(is_alone=self.strategy.processes == 1)

    def _build_metrics(self, model: keras.Model) -> None:
        targets = ops.array(self.parts.targets(self.parts.dataset.train.labels[:2]))
        with keras.StatelessScope():
            model.compute_metrics(None, targets, ops.zeros((2, model.outputs[0].shape[-1])))

    def run(self, saved: Checkpoint | None, say: Logger, validate_once: bool) -> Checkpoint:
        plan, parts, sampling = self.plan, self.parts, self.parts.sampling
        sampling.on_train_begin()
        self.users.call("on_train_begin", {})
        if saved:
            self._restore(saved)
            epoch = self.first_epoch + saved.epoch.number
            say(f"Resuming at epoch {epoch + 1}, step {saved.step + 1}.")
        left = parts.sampler.steps_before(plan.epochs) - sampling.first_step
        left -= parts.sampler.steps_before(sampling.epoch.number)
        batches, (validation, validation_steps) = functools.cache(parts.batches), parts.validation()
        with ExitStack() as stack:
            precision, metric = Precision(plan.precision), TASKS[parts.dataset.task].metric
            stack.enter_context(precision.undo)
            bar = stack.enter_context(say.new_bar())
            progress = ProgressBar(say, bar, metric, self.first_epoch + plan.epochs, left)
            stack.enter_context(signals.deferred() if self.journal else nullcontext())
            statistics = self.strategy.callbacks(self.variables.values())
            callbacks = [precision, sampling, *statistics, self.guard, self.users, progress, self]
            # Epochs differ in length, which one call cannot express.
            while (
                number := sampling.epoch.number
            ) < plan.epochs and not self.users.whole.stop_training:
                steps = range(sampling.first_step, parts.sampler.steps_in(number))
                validates = not validate_once or number == plan.epochs - 1
                # Distributed data never ends; other data is read again in each epoch.
                counts = (
                    (len(steps), validation_steps)
                    if self.strategy.name != "single"
                    else (None, None)
                )
                self.learner.fit(
                    batches(steps),
                    validation_data=validation if validates else None,
                    initial_epoch=self.first_epoch + number,
                    epochs=self.first_epoch + number + 1,
                    steps_per_epoch=counts[0],
                    validation_steps=counts[1],
                    callbacks=callbacks,
                    shuffle=False,
                    verbose=0,
                )
            self.users.call("on_train_end", {key: x[-1] for key, x in self.history.items()})
            last = self._checkpoint(0)
            best = self.users.restored_epoch()
            kept = last.kept if best is None else best + 1 - self.first_epoch
            last = replace(last, epoch=last.epoch._replace(number=plan.epochs), kept=kept)
            if self.journal:
                self.journal.save(lambda: last)
                signals.stop_if_told(max(self.strategy.gather(signals.number)))
        return last

    def _restore(self, saved: Checkpoint) -> None:
        sampling, self.history = self.parts.sampling, saved.history
        sampling.epoch, sampling.first_step = saved.epoch, saved.step
        sampling.confidence, sampling.answers = saved.confidence, saved.answers
        assign(self.variables, saved.variables)
        self.users.restore(saved.variables)
        if saved.step:
            self._build_metrics(self.learner)
            self.saved_metrics = saved.variables

    def _metric_variables(self) -> Variables:
        apart = set(map(id, getattr(self.parts.sampling.metric, "variables", [])))
        variables = (x for x in self.learner.metrics_variables if id(x) not in apart)
        return {f"metric/{number}": variable for number, variable in enumerate(variables)}

    def _checkpoint(self, step: int) -> Checkpoint:
        (sampling := self.parts.sampling).read_answers()
        values = values_of(self.model and self.variables)  # Asking for the model syncs JAX's.
        self.guard.check(*values.values())  # A step can spoil them and still report a finite loss.
        values |= self.users.state() | (values_of(self._metric_variables()) if step else {})
        memory = sampling.confidence, sampling.answers
        return Checkpoint(
            sampling.epoch, step, *memory, self.history, values, epochs_in(self.history)
        )

    def _save_or_stop(self, journal: Journal, step: int) -> None:
        # No signal has the number 1.
        if wish := max(self.strategy.gather(signals.number or journal.is_due(not step))):
            journal.save(partial(self._checkpoint, step))
        if wish > 1:
            signals.stop_if_told(wish)

    @override
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self.saved_metrics:
            assign(self._metric_variables(), self.saved_metrics)
            self.saved_metrics = {}

    @override
    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        may_meet = self.strategy.processes == 1 or batch % STEPS_BETWEEN_MEETINGS == 0
        if self.journal and batch and may_meet:
            self._save_or_stop(self.journal, self.parts.sampling.first_step + batch)

    @override
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        figures = _plain(logs)
        self.history = joined(self.history, {key: [value] for key, value in figures.items()})
        if self.journal:
            self.journal.log(figures)
            # The last checkpoint waits for the callbacks, which may bring back earlier weights.
            if self.parts.sampling.epoch.number < self.plan.epochs and not self.model.stop_training:
                self._save_or_stop(self.journal, 0)


@no_retracing_warnings()
def own_metrics(model: keras.Model, dataset: Dataset, plan: Plan, given: Overrides) -> Values:
    """The user's metrics on the test split."""
    if not given.metrics:
        return {}
    parts = RecipeBuilder(
        model, replace(dataset, validation=dataset.test), replace(plan, strategy="single"), given
    )
    scored = keras.Model(model.input, model.output)
    scored.compile(**parts.compile_args() | {"weighted_metrics": None})
    return _plain(scored.evaluate(parts.validation()[0], verbose=0, return_dict=True))


def _plain(logs: Logs) -> Values:
    return {
        k: np.asarray(ops.convert_to_numpy(x) if ops.is_tensor(x) else x).tolist()
        for k, x in logs.items()
    }
