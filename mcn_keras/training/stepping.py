"""A model compiled on a strategy's devices, and the calls of `model.fit` that step it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.batches import Draw
from mcn_keras.graph.copier import Copier, set_weights
from mcn_keras.graph.trace import all_layers
from mcn_keras.inference import inference_batch_size
from mcn_keras.training import tally
from mcn_keras.training.checkpoints import (
    Arrays,
    Progress,
    assign,
    changing_variables,
    values_of,
)
from mcn_keras.training.recipes import Plan, make_optimizer
from mcn_keras.training.strategies import open_strategy


class Stepper:
    """Trains `to_logits`, a part of `whole`: itself on one device, or else a copy on all."""

    def __init__(
        self,
        to_logits: keras.Model,
        whole: keras.Model,
        dataset: Dataset,
        plan: Plan,
        training_inputs: Callable[[Draw], Any],
        validation_inputs: Callable[[np.ndarray], Any],
    ) -> None:
        self.dataset, self.plan, self.sampler = dataset, plan, plan.sampler(len(dataset.train))
        self.training_inputs, self.validation_inputs = training_inputs, validation_inputs
        self.strategy = open_strategy(plan.strategy)
        with self.strategy.scope():
            alone = self.strategy.name == "single"
            self.model = to_logits if alone else _replicated(to_logits, plan.sync_batch_norm)
            images = len(dataset.train) if plan.hard_share < 1 or plan.distillation else 0
            classes = len(dataset.class_names) if plan.distillation else 0
            self.tally = tally.Tally(images, classes, plan.label_smoothing)
            optimizer = make_optimizer(plan, self.sampler.steps_before(plan.epochs))
            self.model.compile(
                optimizer,
                partial(tally.cross_entropy, smoothing=plan.label_smoothing),
                metrics=[self.tally],
                jit_compile=plan.jit_compile,
            )
            optimizer.build(self.model.trainable_variables)
        self.variables = changing_variables(self.model, whole)
        if not alone:
            self.restore(values_of(changing_variables(to_logits, whole)))

    def restore(self, values: Arrays) -> None:
        with self.strategy.scope():
            assign(self.variables, values)

    def snapshot(self) -> Arrays:
        return values_of(self.variables)

    def advance(
        self,
        progress: Progress,
        most_steps: int,
        should_pause: Callable[[], bool],
        callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> None:
        """Trains on, at most to the end of the epoch, and updates `progress`."""
        epoch, labels, size = progress.epoch, self.dataset.train.labels, self.plan.batch_size
        steps = range(progress.step, self.sampler.steps_in(epoch.number))[:most_steps]

        def batch_at(step: int, rows: slice) -> Any:
            draw = self.sampler.draw(epoch, step, rows)
            targets = tally.targets(labels, draw.positions)
            if self.plan.distillation:
                done = self.sampler.steps_before(epoch.number) + step
                share = self.plan.distillation * done / self.sampler.steps_before(self.plan.epochs)
                targets = tally.with_answers(targets, share * progress.answers[draw.positions])
            return self.training_inputs(draw), targets

        # Processes that paused on their own would do so at different steps.
        watcher = _Watcher(should_pause if self.strategy.processes == 1 else None, callbacks)
        with self.strategy.scope():
            self.model.fit(
                self.strategy.feed(batch_at, steps, size),
                steps_per_epoch=len(steps),
                shuffle=False,
                verbose=0,
                callbacks=[watcher],
            )
        if self.strategy.replicas > 1 and keras.backend.backend() == "tensorflow":
            self._share_statistics()
        progress.step += watcher.steps
        progress.sums = progress.sums + self.tally.sums.numpy()
        if self.tally.confidence.shape[0]:
            seen = epoch.order[steps.start * size : progress.step * size]
            progress.confidence[seen] = self.tally.confidence.numpy()[seen]
            if self.plan.distillation:
                progress.answers[seen] = self.tally.answers.numpy()[seen]

    def _share_statistics(self) -> None:
        """Each replica keeps its own moving statistics. The first one's are the model's."""
        moving = {key: v for key, v in self.variables.items() if v.name.startswith("moving_")}
        if local := list(values_of(moving).values()):
            ends = np.cumsum([len(part) for part in local])[:-1]
            shared = np.split(self.strategy.from_chief(np.concatenate(local)), ends)
            with self.strategy.scope():
                assign(moving, dict(zip(moving, shared, strict=True)))

    def validate(self) -> dict[str, float]:
        """Equal batches, the last filled up with rows that do not count, leave no replica idle."""
        labels, replicas = self.dataset.validation.labels, self.strategy.replicas
        steps = math.ceil(len(labels) / (inference_batch_size(self.dataset.image_shape) * replicas))
        size = math.ceil(len(labels) / (steps * replicas)) * replicas
        positions = np.arange(steps * size).reshape(steps, size)
        positions[positions >= len(labels)] = tally.PADDING

        def batch_at(step: int, rows: slice) -> Any:
            chosen = positions[step, rows]
            return self.validation_inputs(chosen % len(labels)), tally.targets(labels, chosen)

        with self.strategy.scope():
            batches = self.strategy.feed(batch_at, range(steps), size)
            self.model.evaluate(batches, steps=steps, verbose=0)
        return tally.means(self.tally.sums.numpy(), "val_")


def _replicated(model: keras.Model, sync_batch_norm: bool) -> keras.Model:
    def copy(operation: Any) -> Any:
        if isinstance(operation, keras.Model):
            return keras.models.clone_model(operation, clone_function=copy)
        return Copier().blank_copy(operation)

    replica = copy(model)
    originals = {layer.name: layer for layer in all_layers(model)}
    for layer in all_layers(replica):
        if layer.weights:
            set_weights(layer, originals[layer.name].get_weights())
        norm = getattr(layer, "norm", layer)
        # JAX always normalises over the global batch.
        if isinstance(norm, keras.layers.BatchNormalization):
            norm.synchronized = sync_batch_norm and keras.backend.backend() == "tensorflow"
    return replica


class _Watcher(keras.callbacks.Callback):
    """Counts the steps, passes their ends on, and ends `fit` early on request or on a NaN."""

    # Lets an accelerator start the next step without waiting for this one's loss.
    async_safe = True

    def __init__(
        self, should_pause: Callable[[], bool] | None, callbacks: Sequence[keras.callbacks.Callback]
    ) -> None:
        super().__init__()
        self.should_pause, self.callbacks = should_pause, callbacks
        self.steps, self.diverged = 0, False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.steps += 1
        if self.should_pause and (self.diverged or self.should_pause()):
            self.model.stop_training = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.diverged |= not math.isfinite(logs["loss"])
        for callback in self.callbacks:
            callback.on_train_batch_end(batch, logs)
