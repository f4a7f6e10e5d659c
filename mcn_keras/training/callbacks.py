"""What our recipes add to `fit`, each as a callback."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, override

import keras
import numpy as np
from keras import ops
from keras.callbacks import Callback
from rich.progress import Progress as Bar

from mcn_keras.data import Split
from mcn_keras.data.batches import Draw, Sampler
from mcn_keras.graph.outputs import OutputKind, as_probabilities
from mcn_keras.graph.precision import computing_in
from mcn_keras.inference import calibrate
from mcn_keras.layers.types import Config, Tensor
from mcn_keras.logger import Logger
from mcn_keras.tasks import SCORE_FORMATS, one_hot

type Logs = Any
type Arrays = dict[str, np.ndarray]

# The confidence in an image that no batch has held yet: hard, but not suspect.
UNSEEN = 0.25


class Precision(Callback):
    """Computes each epoch at this precision. In between, the layers are as they were."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.precision, self.undo = precision, ExitStack()

    @override
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.undo.enter_context(computing_in(self.precision, self.model))

    @override
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.undo.close()


class Calibration(Callback):
    """Undoes the under-confidence that label smoothing teaches."""

    def __init__(self, validation: Split) -> None:
        super().__init__()
        self.validation = validation

    @override
    def on_train_end(self, logs: Logs = None) -> None:
        calibrate(self.model, self.validation)


@keras.saving.register_keras_serializable(package="mcn_keras")
class Answers(keras.metrics.Metric):
    """Logs nothing, but keeps a row for each input, in the order in which they came.

    A row has the probability of the input's label, and then those of the first `classes` classes.
    """

    def __init__(self, rows: int, classes: int, kind: OutputKind) -> None:
        super().__init__(name="answers", dtype="float32")
        self.classes, self.kind = classes, kind
        self.count = self.add_variable((), "zeros", "int32", name="count")
        self.rows = self.add_variable((rows, 1 + classes), "zeros", name="rows")

    @override
    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        answers, size = as_probabilities(y_pred, self.kind), ops.shape(y_pred)[0]
        right = ops.sum(answers * one_hot(y_true, answers.shape[-1]), axis=-1, keepdims=True)
        start = ops.convert_to_tensor(self.count)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            # Each replica counts only its own part of each batch.
            if replica := tf.distribute.get_replica_context():
                start = (
                    start * replica.num_replicas_in_sync + replica.replica_id_in_sync_group * size
                )
        places = (start + ops.arange(size, dtype="int32")[:, None]) % self.rows.shape[0]
        rows = ops.concatenate([right, answers], axis=-1) if self.classes else right
        self.rows.assign_add(ops.scatter(places, rows, tuple(self.rows.shape)))
        self.count.assign_add(size)

    @override
    def result(self) -> dict[str, Tensor]:
        return {}

    @override
    def get_config(self) -> Config:
        return {"rows": self.rows.shape[0], "classes": self.classes, "kind": self.kind}


class Sampling(Callback):
    """Chooses each epoch's inputs, from the `Answers` that the model gave in those before.

    `first_step` is where this epoch's call of `fit` began.
    """

    def __init__(self, sampler: Sampler, labels: np.ndarray, metric: Answers | None) -> None:
        super().__init__()
        self.sampler, self.labels, self.metric = sampler, labels, metric
        self.epoch, self.first_step, self.is_training = sampler.first_epoch(), 0, False
        self.confidence = np.full(len(labels), UNSEEN, "float32")
        self.answers = np.zeros((len(labels), metric.classes if metric else 0), "float32")
        self._drawn: set[int] | None = set()
        self._lock = threading.Lock()

    def draw(self, step: int, rows: slice) -> Draw:
        with self._lock:
            # Batches that are read without this callback must still move on.
            if self._drawn is not None:
                if len(self._drawn) == self.sampler.steps_in(self.epoch.number):
                    self._next_epoch()
                    self._drawn.clear()
                self._drawn.add(step)
        return self.sampler.draw(self.epoch, step, rows)

    def read_answers(self) -> None:
        if self.is_training and self.metric and self.model:  # Asking for the model syncs JAX's.
            start = self.first_step * self.sampler.batch_size
            seen = self.epoch.order[start : start + int(self.metric.count.numpy())]
            rows = self.metric.rows.numpy()[: len(seen)]
            self.confidence[seen], self.answers[seen] = rows[:, 0], rows[:, 1:]

    def _next_epoch(self) -> None:
        self.epoch = self.sampler.epoch_after(self.epoch, self.confidence, self.labels)
        self.first_step = 0

    @override
    def on_train_begin(self, logs: Logs = None) -> None:
        self._drawn = None

    @override
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.is_training = True

    @override
    def on_test_begin(self, logs: Logs = None) -> None:
        self.read_answers()
        self.is_training = False

    @override
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.on_test_begin()
        self._next_epoch()


class StopIfNonFinite(Callback):
    """Several processes could not agree on a step to stop at, so they wait for the epoch's end."""

    # Lets an accelerator start the next step without waiting for this one's loss.
    async_safe = True

    def __init__(self, is_alone: bool) -> None:
        super().__init__()
        self.is_alone, self.epoch, self.loss = is_alone, 0, 0.0

    def check(self, *values: np.ndarray | float) -> None:
        if not all(np.isfinite(value).all() for value in values):
            raise FloatingPointError(
                f"Training became non-finite in epoch {self.epoch + 1}, so training stopped and no "
                "model was saved. Try a lower learning rate, in a new folder."
            )

    @override
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.epoch = epoch

    @override
    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self.is_alone and not math.isfinite(self.loss):
            self.check(self.loss)

    @override
    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.loss = logs["loss"]

    @override
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.check(logs["loss"], logs.get("val_loss", 0))


class UserCallbacks(Callback):
    """Shows the user's callbacks their whole model, though `fit` may run only on its head."""

    # What Keras's own callbacks remember from one epoch to the next.
    MEMORY = ("best", "wait", "best_epoch", "cooldown_counter")

    def __init__(self, callbacks: Sequence[Callback], whole: keras.Model, **params: int) -> None:
        super().__init__()
        self.callbacks, self.whole = callbacks, whole
        for callback in callbacks:
            callback.set_model(whole)
            callback.set_params(params)
        # A hook on batches makes each step wait for the last, so only those in use are passed on.
        for kind in ("epoch", "test", "train_batch", "test_batch"):
            names = [
                f"on_{x}_{end}"
                for x in (kind, kind.removeprefix("train_"))
                for end in ("begin", "end")
            ]
            hooks = [
                (getattr(x, name), getattr(Callback, name)) for x in callbacks for name in names
            ]
            if any(getattr(hook, "__func__", None) is not default for hook, default in hooks):
                for name in names[:2]:
                    setattr(self, name, partial(self.call, name))

    def call(self, hook: str, *arguments: object, **options: object) -> None:
        trained = self.model or self.whole  # Asking for the model syncs JAX's variables.
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments, *options.values())
        trained.stop_training = self.whole.stop_training

    def _by_name(self) -> dict[str, Callback]:
        return {f"{type(x).__name__}/{getattr(x, 'monitor', '')}/": x for x in self.callbacks}

    def state(self) -> Arrays:
        state: Arrays = {}
        for prefix, callback in self._by_name().items():
            values = {key: getattr(callback, key, None) for key in self.MEMORY}
            values |= dict(enumerate(getattr(callback, "best_weights", None) or []))  # type: ignore[arg-type]
            kinds = int, float, np.number, np.ndarray
            state |= {
                f"{prefix}{k}": np.array(x) for k, x in values.items() if isinstance(x, kinds)
            }
        return state

    def restore(self, state: Arrays) -> None:
        for prefix, callback in self._by_name().items():
            own = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
            vars(callback).update({key: own.pop(key).tolist() for key in self.MEMORY if key in own})
            if own:
                callback.best_weights = list(own.values())

    def restored_epoch(self) -> int | None:
        """The epoch whose weights `EarlyStopping` has brought back."""
        restoring = (x for x in self.callbacks if getattr(x, "best_weights", None))
        return next((getattr(x, "best_epoch", None) for x in restoring), None)


class ProgressBar(Callback):
    """One bar for all `steps`, and a line an epoch. Both give the time left."""

    async_safe = True

    def __init__(self, say: Logger, bar: Bar, metric: str, epochs: int, steps: int) -> None:
        super().__init__()
        self.say, self.bar, self.metric, self.epochs, self.steps = say, bar, metric, epochs, steps
        self.task, self.done, self.start = bar.add_task("compiling", total=None), 0, 0.0

    @override
    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.title = f"epoch {epoch + 1}/{self.epochs}"

    @override
    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.start = self.start or time.perf_counter()
        text, done = f"{self.title}  loss {logs['loss']:.3f}", self.done + batch + 1
        self.bar.update(self.task, total=self.steps, completed=done, description=text)

    @override
    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.done += self.params["steps"]
        left = (time.perf_counter() - self.start) * (self.steps / self.done - 1)
        line, form = f"{self.title}  loss {logs['loss']:.3f}", SCORE_FORMATS[self.metric][1]
        for title, key in ((self.metric, self.metric), ("validation", f"val_{self.metric}")):
            line += f"  {title} {form.format(logs[key])}" if key in logs else ""
        self.say(f"{line}  {timedelta(seconds=round(left))} left")
