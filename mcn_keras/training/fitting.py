"""One call of `model.fit`, as a plan lays it out."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from mcn_keras.data import Dataset, Split
from mcn_keras.data.batches import Batch, training_batches
from mcn_keras.inference import inference_batch_size
from mcn_keras.layers.convolution import Tensor
from mcn_keras.training.device import computing_in
from mcn_keras.training.features import FeatureCache, cut_at_frozen
from mcn_keras.training.recipes import Plan, make_optimizer

History = dict[str, list[float]]
INPUT_THREADS = min(max((os.cpu_count() or 1) // 2, 1), 8)


def fit(
    model: keras.Model,
    dataset: Dataset,
    plan: Plan,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    cache: FeatureCache | None = None,
    *,
    first_epoch: int = 0,
    validate_once: bool = False,
) -> History:
    """Trains a classifier in place. It keeps its dtype policy, and gains no optimizer.

    With a `cache`, and unless images are shifted or cut, the frozen layers run only once.
    """
    steps_per_epoch, last_epoch = len(dataset.train) // plan.batch_size, first_epoch + plan.epochs
    # On probabilities, some backends clip the loss and lose the gradient of confident mistakes.
    trained = keras.Model(model.input, model.layers[-1].input)
    with computing_in(plan.precision, model), ExitStack() as open_callbacks:
        halves = cut_at_frozen(trained) if cache and not (plan.shift or plan.cutout) else None
        if cache and halves and cache.fill(halves, plan):
            trained, batches = halves.head, cache.training_batches(halves.tap_names, plan)
            inputs_at: Any = partial(cache.validation_inputs, halves.tap_names)
        else:
            batches, inputs_at = image_batches(dataset.train, plan), dataset.validation.images
        validation = _InOrder(inputs_at, dataset) if len(dataset.validation) else None
        compile_for(trained, plan, steps_per_epoch)
        for callback in callbacks:
            # Keras calls this only when `fit` succeeds.
            open_callbacks.callback(callback.on_train_end)
        history = trained.fit(
            with_static_shapes(batches, plan.epochs * steps_per_epoch),
            initial_epoch=first_epoch,
            epochs=last_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_data=validation,
            validation_freq=[last_epoch] if validate_once else 1,
            shuffle=False,
            verbose=0,
            callbacks=[_StopOnNonFiniteLoss(plan), *callbacks],
        )
        open_callbacks.pop_all()
    return history.history


def image_batches(split: Split, plan: Plan) -> Iterator[Batch]:
    return training_batches(
        split,
        plan.batch_size,
        plan.epochs,
        plan.seed,
        shift=plan.shift,
        flip=plan.flip,
        cutout=plan.cutout,
        padding="constant" if plan.recipe == "paper" else "reflect",
        threads=INPUT_THREADS,
    )


def compile_for(to_logits: keras.Model, plan: Plan, steps_per_epoch: int) -> None:
    optimizer = make_optimizer(plan, steps_per_epoch)
    if plan.precision == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    to_logits.compile(
        optimizer,
        partial(cross_entropy, smoothing=plan.label_smoothing),
        metrics=[keras.metrics.SparseCategoricalAccuracy("accuracy")],
        jit_compile=plan.jit_compile,
    )


def with_static_shapes(batches: Iterator[Any], count: int) -> Any:
    """Keras hides a generator's batch size from TensorFlow, and the fast paths depend on it."""
    if keras.backend.backend() != "tensorflow":
        return batches
    import tensorflow as tf

    first = next(batches)
    arrays, remaining = keras.tree.flatten(first), itertools.chain([first], batches)

    # `from_generator` would also retune the process's allocator, and slow every step.
    def take(_: Tensor) -> Any:
        dtypes = [array.dtype for array in arrays]
        tensors = tf.numpy_function(lambda: keras.tree.flatten(next(remaining)), [], dtypes)
        shaped = map(tf.ensure_shape, tensors, (array.shape for array in arrays))
        return keras.tree.pack_sequence_as(first, list(shaped))

    return tf.data.Dataset.range(count).map(tf.autograph.experimental.do_not_convert(take))


def cross_entropy(labels: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    one_hot = ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), logits.shape[-1])
    return keras.losses.categorical_crossentropy(one_hot, logits, True, smoothing)


class _InOrder(keras.utils.PyDataset):
    """The validation split, in batches."""

    def __init__(self, inputs_at: Callable[[np.ndarray], Any], dataset: Dataset) -> None:
        super().__init__()
        self.inputs_at, self.labels = inputs_at, dataset.validation.labels
        count = math.ceil(len(self.labels) / inference_batch_size(dataset.image_shape))
        self.batches = np.array_split(np.arange(len(self.labels)), count)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Any:
        return self.inputs_at(self.batches[index]), self.labels[self.batches[index]]


class _StopOnNonFiniteLoss(keras.callbacks.Callback):
    # Lets an accelerator start the next step without waiting for this one's loss.
    async_safe = True

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not all(map(math.isfinite, logs.values())):
            raise FloatingPointError(
                f"The loss became non-finite in epoch {epoch + 1}, so training stopped and no "
                f"model was saved. Try a learning rate below {self.plan.learning_rate:g}."
            )
