"""Training a model as a plan lays it out: epoch by epoch, with checkpoints between steps."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.batches import drawn_images
from mcn_keras.graph.precision import computing_in
from mcn_keras.training import tally
from mcn_keras.training.checkpoints import Arrays, History, Progress, assign, changing_variables
from mcn_keras.training.features import FeatureCache, cut_at_frozen
from mcn_keras.training.journal import Journal
from mcn_keras.training.recipes import Plan
from mcn_keras.training.signals import end_by, handling
from mcn_keras.training.stepping import Stepper

# How often several processes agree on whether to stop, and may write a checkpoint.
STEPS_BETWEEN_MEETINGS = 100
# The confidence in an image that no batch has held yet: hard, but not suspect.
UNSEEN = 0.25


def fit(
    model: keras.Model,
    dataset: Dataset,
    plan: Plan,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    cache: FeatureCache | None = None,
    journal: Journal | None = None,
    *,
    first_epoch: int = 0,
    validate_once: bool = False,
) -> History:
    """Trains a classifier in place. It keeps its dtype policy, and gains no optimizer.

    With a `cache`, and unless the plan changes pixels, the frozen layers run only once. With a
    `journal`, training goes on from its checkpoint. `callbacks` hear of steps and epochs.
    """
    checkpoint = journal.next_stage(first_epoch) if journal else None
    if checkpoint and checkpoint.progress.epoch.number == plan.epochs:
        assign(changing_variables(model, model), checkpoint.variables)
        return checkpoint.progress.history
    with computing_in(plan.precision, model), ExitStack() as stack:
        stepper = make_stepper(model, dataset, plan, cache)
        progress = checkpoint.progress if checkpoint else start_of(stepper)
        if checkpoint:
            stepper.restore(checkpoint.variables)
        done = stepper.sampler.steps_before(progress.epoch.number) + progress.step
        params = {
            "epochs": first_epoch + plan.epochs,
            "steps": stepper.sampler.steps_before(plan.epochs) - done,
        }
        listeners = keras.callbacks.CallbackList(list(callbacks), **params)
        listeners.on_train_begin()
        stack.callback(listeners.on_train_end)
        if journal:
            stack.enter_context(handling(journal.defer))
        if journal and checkpoint:
            place = f"epoch {first_epoch + progress.epoch.number + 1}, step {progress.step + 1}"
            journal.say(f"Resuming at {place}.")
        loop = _Loop(stepper, progress, listeners, journal, first_epoch, validate_once)
        loop.run()
        values = loop.snapshot()
    assign(changing_variables(model, model), values)
    return progress.history


def make_stepper(
    model: keras.Model, dataset: Dataset, plan: Plan, cache: FeatureCache | None = None
) -> Stepper:
    # On probabilities, some backends clip the loss and lose the gradient of confident mistakes.
    to_logits = keras.Model(model.input, model.layers[-1].input)
    halves = cut_at_frozen(to_logits) if cache and not plan.changes_pixels else None
    if cache and halves and cache.fill(halves, plan):
        readers = (cache.training_inputs, cache.validation_inputs)
        training, validation = (partial(read, halves.tap_names) for read in readers)
        return Stepper(halves.head, model, dataset, plan, training, validation)
    padding = "constant" if plan.recipe == "paper" else "reflect"
    images = partial(
        drawn_images,
        dataset.train,
        shift=plan.shift,
        cutout=plan.cutout,
        jitter=plan.jitter,
        padding=padding,
    )
    return Stepper(to_logits, model, dataset, plan, images, dataset.validation.images)


def start_of(stepper: Stepper) -> Progress:
    count, classes = stepper.sampler.count, stepper.tally.answers.shape[1]
    confidence, answers = np.full(count, UNSEEN, "float32"), np.zeros((count, classes), "float32")
    return Progress(stepper.sampler.first_epoch(), confidence, answers)


class _Loop:
    def __init__(
        self,
        stepper: Stepper,
        progress: Progress,
        listeners: keras.callbacks.CallbackList,
        journal: Journal | None,
        first_epoch: int,
        validate_once: bool,
    ) -> None:
        self.stepper, self.progress, self.listeners = stepper, progress, listeners
        self.journal, self.first_epoch, self.validate_once = journal, first_epoch, validate_once

    def run(self) -> None:
        stepper, progress, journal = self.stepper, self.progress, self.journal
        meets = journal and stepper.strategy.processes > 1
        most_steps = STEPS_BETWEEN_MEETINGS if meets else stepper.sampler.count
        should_pause = journal.is_due if journal else lambda: False
        while (epoch := progress.epoch.number) < stepper.plan.epochs:
            self.listeners.on_epoch_begin(self.first_epoch + epoch)
            stepper.advance(progress, most_steps, should_pause, self.listeners.callbacks)
            self._check_finite(tally.means(progress.sums))
            logs = self._end_epoch() if progress.step == stepper.sampler.steps_in(epoch) else None
            if journal:
                is_last = progress.epoch.number == stepper.plan.epochs
                self._save_or_stop(journal, is_last or journal.is_due(at_epoch_end=bool(logs)))
            if logs and journal:
                journal.log(self.first_epoch + epoch, logs)
            if logs:
                self.listeners.on_epoch_end(self.first_epoch + epoch, logs)
        if journal:
            # A signal may have come during the last checkpoint.
            self._save_or_stop(journal, due=False)

    def snapshot(self) -> Arrays:
        """A last step can spoil the weights and still report a finite loss."""
        values = self.stepper.snapshot()
        self._check_finite(values)
        return values

    def _save_or_stop(self, journal: Journal, due: bool) -> None:
        stop = max(self.stepper.strategy.gather(journal.signal))
        if stop or due:
            journal.save(self.progress, self.snapshot())
        if stop:
            end_by(stop)

    def _end_epoch(self) -> dict[str, float]:
        stepper, progress = self.stepper, self.progress
        logs, is_last = tally.means(progress.sums), progress.epoch.number == stepper.plan.epochs - 1
        if len(stepper.dataset.validation) and (is_last or not self.validate_once):
            logs |= stepper.validate()
        self._check_finite(logs)
        for key, value in logs.items():
            progress.history.setdefault(key, []).append(value)
        progress.epoch = stepper.sampler.epoch_after(
            progress.epoch, progress.confidence, stepper.dataset.train.labels
        )
        progress.step, progress.sums = 0, np.zeros(3)
        return logs

    def _check_finite(self, values: Mapping[str, Any]) -> None:
        if not all(np.isfinite(value).all() for value in values.values()):
            epoch, rate = (
                self.first_epoch + self.progress.epoch.number,
                self.stepper.plan.learning_rate,
            )
            raise FloatingPointError(
                f"Training became non-finite in epoch {epoch + 1}, so training stopped and no "
                f"model was saved. Try a learning rate below {rate:g}, in a new folder."
            )
