"""What a model is trained to do. A task owns its activation, loss, metrics, scores and plot."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, override

import keras
import numpy as np
from keras import ops

from mcn_keras.graph.outputs import (
    OutputKind,
    as_probabilities,
    class_names_of,
    is_regression,
    output_kind,
)
from mcn_keras.layers.types import Config, Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TINY = 1e-30
MAX_PLOTTED_POINTS, MAX_PLOTTED_LABELS = 2000, 40


@keras.saving.register_keras_serializable(package="mcn_keras")
class CrossEntropy(keras.losses.CategoricalCrossentropy):
    """Takes class numbers as well as one-hot rows, with label smoothing for both.

    On probabilities, Keras clips at 1e-7, which loses the gradient of confident mistakes.
    """

    @override
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        logits = y_pred if self.from_logits else ops.log(ops.maximum(y_pred, TINY))
        return keras.losses.categorical_crossentropy(
            one_hot(y_true, y_pred.shape[-1]), logits, True, self.label_smoothing
        )


@keras.saving.register_keras_serializable(package="mcn_keras")
class StandardizedSquaredError(keras.losses.Loss):
    """The mean squared error in units of each target's `spread`, so that all count alike."""

    def __init__(self, spread: Sequence[float], name: str = "mse", **kwargs: object) -> None:
        super().__init__(name=name, **kwargs)
        self.spread = list(spread)

    @override
    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        errors = ops.reshape(y_true, (-1, len(self.spread))) - y_pred
        return ops.mean(ops.square(errors / ops.array(self.spread, self.dtype)), axis=-1)

    @override
    def get_config(self) -> Config:
        return super().get_config() | {"spread": self.spread}


def one_hot(labels: Tensor, classes: int) -> Tensor:
    if len(labels.shape) == 2 and labels.shape[-1] == classes:
        return ops.cast(labels, "float32")
    return ops.one_hot(ops.cast(ops.reshape(labels, (-1,)), "int32"), classes, dtype="float32")


def spread_of(values: np.ndarray) -> np.ndarray:
    """The standard deviation of each column, or 1 where it is constant."""
    columns = values.reshape(-1, values.shape[-1])
    return np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0, dtype=float), 1)


class Decisions(NamedTuple):
    """For each input: the model's answer, how sure it is, and its loss."""

    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray


class Task(ABC):
    """`metric` is logged in each epoch. `headline` is the score that a run leads with."""

    name: str
    activation: str | None
    metric = headline = "accuracy"

    def loss(self, model: keras.Model, labels: np.ndarray, smoothing: float) -> keras.losses.Loss:
        return keras.losses.BinaryCrossentropy(_gives_logits(model), smoothing)

    def new_metric(self, model: keras.Model, one_hot_labels: bool) -> keras.metrics.Metric:
        # Keras wants a threshold above 0, even for logits.
        return keras.metrics.BinaryAccuracy("accuracy", None, TINY if _gives_logits(model) else 0.5)

    @abstractmethod
    def answers(self, output: Tensor, kind: OutputKind) -> Tensor:
        """A model's output as probabilities, or as values."""

    @abstractmethod
    def decide(self, answers: np.ndarray, labels: np.ndarray) -> Decisions: ...

    @abstractmethod
    def scores(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]: ...

    @abstractmethod
    def plot(
        self, panel: "Axes", labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]
    ) -> None: ...


class Classification(Task):
    """One class for each input. A model with a single output gives the second of two classes."""

    name, activation = "classification", "softmax"

    @override
    def loss(self, model: keras.Model, labels: np.ndarray, smoothing: float) -> keras.losses.Loss:
        if model.outputs[0].shape[-1] == 1:
            return super().loss(model, labels, smoothing)
        return CrossEntropy(_gives_logits(model), smoothing)

    @override
    def new_metric(self, model: keras.Model, one_hot_labels: bool) -> keras.metrics.Metric:
        if model.outputs[0].shape[-1] == 1:
            return super().new_metric(model, one_hot_labels)
        if one_hot_labels:
            return keras.metrics.CategoricalAccuracy("accuracy")
        return keras.metrics.SparseCategoricalAccuracy("accuracy")

    @override
    def answers(self, output: Tensor, kind: OutputKind) -> Tensor:
        return as_probabilities(output, kind)

    @override
    def decide(self, answers: np.ndarray, labels: np.ndarray) -> Decisions:
        right = np.maximum(answers[np.arange(len(labels)), labels], np.finfo("float32").tiny)
        return Decisions(answers.argmax(axis=1), answers.max(axis=1), -np.log(right))

    @override
    def scores(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        return {"accuracy": float((predicted == labels).mean())}

    @override
    def plot(
        self, panel: "Axes", labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]
    ) -> None:
        """The confusion matrix. Past 500 classes, neighbours share a cell."""
        from matplotlib.colors import PowerNorm

        edges = np.linspace(-0.5, len(names) - 0.5, min(len(names), 500) + 1)
        counts = np.histogram2d(labels, predicted, [edges, edges])[0]
        shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        extent = (edges[0], edges[-1], edges[-1], edges[0])
        picture = panel.imshow(
            shares, "Blues", PowerNorm(0.5, 0, 100), aspect="auto", extent=extent
        )
        panel.figure.colorbar(picture, label="% of the true class")
        panel.set(xlabel="predicted class", ylabel="true class")
        panel.grid(False)


class Multilabel(Task):
    """Any number of labels for each input. Accuracy counts each label of each input."""

    name, activation, headline = "multilabel", "sigmoid", "macro_f1"

    @override
    def answers(self, output: Tensor, kind: OutputKind) -> Tensor:
        output = ops.cast(output, "float32")
        return output if kind == "sigmoid" else ops.sigmoid(output)

    @override
    def decide(self, answers: np.ndarray, labels: np.ndarray) -> Decisions:
        right = np.where(labels > 0, answers, 1 - answers)
        losses = -np.log(np.maximum(right, keras.config.epsilon())).mean(axis=1)
        return Decisions(answers > 0.5, np.maximum(answers, 1 - answers), losses)

    @override
    def scores(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import f1_score

        f1 = f1_score(labels > 0, predicted, average="macro", zero_division=np.nan)
        return {"macro_f1": float(f1), "accuracy": float((predicted == labels).mean())}

    @override
    def plot(
        self, panel: "Axes", labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]
    ) -> None:
        """Precision and recall, for the labels with the lowest F1."""
        from sklearn.metrics import precision_recall_fscore_support

        *both, f1, _ = precision_recall_fscore_support(
            labels > 0, predicted, average=None, zero_division=0
        )
        shown = np.argsort(f1, kind="stable")[:MAX_PLOTTED_LABELS][::-1]
        for values, name, marker in zip(both, ("precision", "recall"), "os", strict=True):
            panel.plot(100 * values[shown], range(len(shown)), marker, label=name, clip_on=False)
        panel.set_yticks(range(len(shown)), [names[i] for i in shown], parse_math=False)
        panel.set(xlabel="%", xlim=(0, 100), ylim=(-0.5, len(shown) - 0.5))
        panel.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))


class Regression(Task):
    """One or more numbers for each input. Scores are in the user's units."""

    name, activation, metric, headline = "regression", None, "mae", "r2"

    @override
    def loss(self, model: keras.Model, labels: np.ndarray, smoothing: float) -> keras.losses.Loss:
        return StandardizedSquaredError(spread_of(labels).tolist())

    @override
    def new_metric(self, model: keras.Model, one_hot_labels: bool) -> keras.metrics.Metric:
        return keras.metrics.MeanAbsoluteError("mae")

    @override
    def answers(self, output: Tensor, kind: OutputKind) -> Tensor:
        return ops.cast(output, "float32")

    @override
    def decide(self, answers: np.ndarray, labels: np.ndarray) -> Decisions:
        losses = np.square(answers - labels, dtype=float).mean(axis=1)
        return Decisions(answers, np.full(len(labels), np.nan), losses)

    @override
    def scores(self, labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
        from sklearn.metrics import mean_absolute_error, r2_score

        pair = labels.astype(float), predicted.astype(float)
        return {"r2": float(r2_score(*pair)), "mae": float(mean_absolute_error(*pair))}

    @override
    def plot(
        self, panel: "Axes", labels: np.ndarray, predicted: np.ndarray, names: Sequence[str]
    ) -> None:
        """Answers against the truth. Several targets share the axes in standard deviations."""
        several, every = len(names) > 1, 1 + labels.size // MAX_PLOTTED_POINTS
        mean, spread = (labels.mean(axis=0), spread_of(labels)) if several else (0, 1)
        truth, answer = ((x[::every] - mean) / spread for x in (labels, predicted))
        panel.plot(truth, answer, ".", alpha=0.5, markersize=4)
        panel.axline((truth.mean(),) * 2, slope=1, color="grey", linestyle="--", linewidth=1)
        unit = ", in standard deviations" if several else ""
        panel.set(xlabel=f"true value{unit}", ylabel=f"predicted value{unit}")
        panel.locator_params(integer=False, nbins=6)


TASKS: dict[str, Task] = {x.name: x for x in (Classification(), Multilabel(), Regression())}
SCORE_FORMATS = {
    "accuracy": ("accuracy", "{:.2%}"),
    "macro_f1": ("macro F1", "{:.3f}"),
    "r2": ("R²", "{:.4f}"),
    "mae": ("mean absolute error", "{:.4g}"),
}


def describe_scores(scores: dict[str, float]) -> dict[str, str]:
    """Each score's title, and its value as text."""
    return {SCORE_FORMATS[k][0]: SCORE_FORMATS[k][1].format(value) for k, value in scores.items()}


def task_of(model: keras.Model) -> str | None:
    """The task that a model's ending shows. Plain outputs could be logits or values."""
    if is_regression(model):
        return "regression"
    kind = output_kind(model)
    if kind == "sigmoid" and model.outputs[0].shape[-1] > 1:
        return "multilabel"
    return "classification" if kind in ("softmax", "sigmoid") or class_names_of(model) else None


def _gives_logits(model: keras.Model) -> bool:
    return output_kind(model) not in ("softmax", "sigmoid")
