"""A plan as ordinary Keras objects: what `compile` takes, batches and callbacks."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.data.batches import drawn_images
from mcn_keras.data.load import DataSpec
from mcn_keras.graph.frozen import is_trained
from mcn_keras.graph.outputs import output_kind
from mcn_keras.graph.pixel_range import pixel_range_of
from mcn_keras.graph.trace import all_layers
from mcn_keras.inference import inference_batch_size
from mcn_keras.models.input_scale import RAW
from mcn_keras.tasks import TASKS
from mcn_keras.training.callbacks import Answers, Calibration, Precision, Sampling
from mcn_keras.training.devices import Feed, open_strategy
from mcn_keras.training.optimizers import LossScaleOptimizer
from mcn_keras.training.plan import Plan, create_optimizer, for_plain_fit, make_plan
from mcn_keras.training.settings import STYLE, Overrides, Settings, Values, kind_of
from mcn_keras.training.setup import Job, find_scale, learn_units, relabelled

RATE_SETTERS = keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler
WANTS_ONE_HOT = re.compile("categorical|f1_?score|fbeta|auc|precision|recall", re.IGNORECASE)


@dataclass(frozen=True)
class Recipe:
    """What `train` would use, for your own `compile` and `fit`.

    Attributes:
        compile_args: The arguments of `compile`. Replace or add any.
        batches: Shuffled and augmented `(inputs, targets)`: a `tf.data.Dataset` on TensorFlow, and
            a `PyDataset` elsewhere.
        validation: The validation batches, or `None`.
        epochs: The epochs that the optimizer's schedule is laid out for.
        callbacks: They choose each epoch's images, set the precision and calibrate the result.
        settings: The resolved settings.
    """

    compile_args: Values
    batches: Feed
    validation: Feed
    epochs: int
    callbacks: list[keras.callbacks.Callback]
    settings: Settings


def recipe(
    model: keras.Model, data: DataSpec, *, epochs: int | None = None, **options: Any
) -> Recipe:
    """Chooses an optimizer, a loss, batches and callbacks for a model, as `train` would.

    Args:
        model: A Functional or Sequential model with an output for each class or target. One for
            images must take 0-255 pixels. An untrained `dense_mcn` or regression of ours learns
            the data's units here.
        data: As for `train`.
        epochs: Default: chosen for the model and the data.
        **options: Fields of `Settings`, such as `batch_size`; and `loss`, `metrics`, `optimizer`,
            `class_weight` and `callbacks`, as for `train`.

    Returns:
        A `Recipe`.

    Example:

    ```python
    recipe = mcn.recipe(model, data)
    model.compile(**recipe.compile_args)
    model.fit(recipe.batches, epochs=recipe.epochs, callbacks=recipe.callbacks, shuffle=False)
    ```
    """
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"`model` must be a Keras model, as from `create_model`. Received: {model!r}"
        )
    if pixel_range_of(model):
        raise ValueError(
            f"The batches hold 0-255 pixels, but {model.name!r} takes {pixel_range_of(model)}. "
            "Use `mcn.train`."
        )
    settings = Settings.parse({key: x for key, x in options.items() if not hasattr(Overrides, key)})
    unused = ["weights", "width", *STYLE, "head", "freeze_backbone", "fine_tune_epochs"]
    settings.refuse(
        [*unused, "input_scale", "distillation", "strategy"], "in a recipe for your own fit"
    )
    job = Job.read("recipe", model, data, None, options | {"epochs": epochs, "strategy": "single"})
    dataset = relabelled(job.load_data(job.input_shape()), job)
    if is_trained(model) and dataset.has_images and (found := find_scale(model, dataset))[0] != RAW:
        raise ValueError(
            f"The batches hold 0-255 pixels, but {model.name!r} seems to take {found[0]}, "
            f"since {found[1]}. Put a Rescaling layer in front of it, or use `mcn.train`."
        )
    if not is_trained(model):
        learn_units(model, dataset)
    mixed = (x.dtype_policy.name for x in all_layers(model) if "mixed" in x.dtype_policy.name)
    settings = replace(job.settings, precision=job.settings.precision or next(mixed, None))
    plan = for_plain_fit(make_plan(settings, dataset, model), is_length_given=bool(epochs))
    parts = RecipeBuilder(model, dataset, plan, job.overrides)
    callbacks = [Precision(plan.precision), parts.sampling, *parts.callbacks()]
    if plan.label_smoothing and not job.overrides.loss and dataset.task == "classification":
        callbacks.append(Calibration(dataset.validation))
    batches, resolved = (
        parts.batches(range(parts.sampler.steps_in(0))),
        replace(settings, **plan.settings()),
    )
    return Recipe(
        parts.compile_args(), batches, parts.validation()[0], plan.epochs, callbacks, resolved
    )


class RecipeBuilder:
    """Makes a recipe's objects for one model. With a strategy, do so inside its scope.

    `training_inputs` and `validation_inputs` may be replaced, as they are by cached features.
    """

    def __init__(self, model: keras.Model, dataset: Dataset, plan: Plan, given: Overrides) -> None:
        self.model, self.dataset, self.plan, self.given = model, dataset, plan, given
        self.strategy, self.weights = open_strategy(plan.strategy), given.weights_by_class(dataset)
        kinds = " ".join(map(kind_of, [given.loss, *given.metrics]))
        wanted = dataset.one_hot or bool(WANTS_ONE_HOT.search(kinds))
        self.one_hot = wanted and "sparse" not in kinds.lower()
        self.sampler, answers = plan.sampler(len(dataset.train)), None
        if plan.hard_share < 1 or plan.distillation:
            rows = max(map(self.sampler.steps_in, (0, 1))) * plan.batch_size
            classes = len(dataset.class_names) if plan.distillation else 0
            answers = Answers(rows, classes, output_kind(model))
        self.sampling = Sampling(self.sampler, dataset.train.labels, answers)
        changes = {key: getattr(plan, key) for key in ("shift", "cutout", "jitter")}
        padding = "constant" if plan.recipe == "paper" else "reflect"
        self.training_inputs: Callable[..., Any] = partial(
            drawn_images, dataset.train, **changes, padding=padding
        )
        self.validation_inputs: Callable[..., Any] = dataset.validation.inputs

    def compile_args(self) -> Values:
        plan, given, task = self.plan, self.given, TASKS[self.dataset.task]
        steps = self.sampler.steps_before(plan.epochs)
        optimizer = keras.optimizers.get(self._fresh(given.optimizer)) or create_optimizer(
            plan, steps
        )
        if plan.precision == "mixed_float16" and not hasattr(optimizer, "inner_optimizer"):
            optimizer = LossScaleOptimizer(optimizer)
        if not given.optimizer and any(isinstance(x, RATE_SETTERS) for x in given.callbacks):
            optimizer.learning_rate = plan.learning_rate
        metrics = [self._fresh(metric) for metric in given.metrics]
        for metric in metrics:
            # Keras resets a model's metrics only once that model has run a step.
            if isinstance(metric, keras.metrics.Metric):
                metric.reset_state()
        if task.metric not in [getattr(metric, "name", metric) for metric in metrics]:
            metrics.insert(0, task.new_metric(self.model, self.one_hot))
        return {
            "optimizer": optimizer,
            "loss": given.loss
            or task.loss(self.model, self.dataset.train.labels, plan.label_smoothing),
            "metrics": metrics,
            # Here it survives the user's own `metrics`.
            "weighted_metrics": [self.sampling.metric] if self.sampling.metric else None,
            "jit_compile": plan.jit_compile,
            "steps_per_execution": plan.steps_per_execution,
        }

    def callbacks(self) -> list[keras.callbacks.Callback]:
        """The user's, and for `keep_best` one that never stops but brings back the best weights."""
        given, stop = list(self.given.callbacks), keras.callbacks.EarlyStopping
        if not self.plan.keep_best or any(isinstance(x, stop) for x in given):
            return given
        return [stop(patience=self.plan.epochs, restore_best_weights=True), *given]

    def _fresh(self, x: Any) -> Any:
        """A copy, if its variables belong to another model or lie outside the strategy."""
        is_used = isinstance(x, keras.optimizers.Optimizer) and x.built
        is_outside = self.strategy.name != "single" and hasattr(x, "variables")
        return type(x).from_config(x.get_config()) if is_used or is_outside else x

    def targets(self, labels: np.ndarray) -> np.ndarray:
        outputs = self.model.outputs[0].shape[-1]
        if labels.ndim == 1 and outputs == 1:
            return labels[:, None].astype("float32")
        if labels.ndim == 1 and self.one_hot:
            return (labels[:, None] == np.arange(outputs)).astype("float32")
        return labels

    def training_batch(self, step: int, rows: slice) -> tuple[Any, ...]:
        draw = self.sampling.draw(step, rows)
        labels = self.dataset.train.labels[draw.positions]
        targets: Any = self.targets(labels)
        if self.plan.distillation:
            targets = {"targets": targets, "soft": self._soft_targets(step, draw.positions, labels)}
        weights = () if self.weights is None else (self.weights[labels],)
        return self.training_inputs(draw), targets, *weights

    def _soft_targets(self, step: int, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each label mixed with the model's last answer, once the loss has smoothed the result."""
        done = self.sampler.steps_before(self.sampling.epoch.number) + step
        share = self.plan.distillation * done / self.sampler.steps_before(self.plan.epochs)
        earlier, smoothing = share * self.sampling.answers[positions], self.plan.label_smoothing
        soft = (earlier - smoothing * earlier.mean(axis=1, keepdims=True)) / (1 - smoothing)
        soft[np.arange(len(labels)), labels] += 1 - earlier.sum(axis=1)
        return soft

    def batches(self, steps: range) -> Feed:
        return self.strategy.feed(self.training_batch, steps, self.plan.batch_size)

    def validation(self) -> tuple[Feed, int]:
        """Its batches and their number. Rows that do not count leave no replica idle."""
        labels, replicas = self.dataset.validation.labels, self.strategy.replicas
        if not (count := len(labels)):
            return None, 0
        fewest = math.ceil(count / (inference_batch_size(self.dataset.input_shape) * replicas))
        # Equal batches are compiled once.
        steps = next((n for n in range(fewest, 2 * fewest) if count % n == 0), fewest)
        size = math.ceil(count / (steps * replicas)) * replicas
        steps = math.ceil(count / size)
        positions = np.arange(count if replicas == 1 else steps * size)

        def batch_at(step: int, rows: slice) -> tuple[Any, ...]:
            chosen = positions[step * size : (step + 1) * size][rows]
            x, y = self.validation_inputs(chosen % count), self.targets(labels[chosen % count])
            if replicas == 1:
                return x, y
            mask = (chosen < count).astype("float32")
            return x, {"targets": y, "mask": mask}, mask * (len(positions) / count)

        return self.strategy.feed(batch_at, range(steps), size), steps
