"""The loss, and the sums that a stretch of steps leaves behind.

A target is a row of two integers: the image's label, and its position in the split, which is
`PADDING` for the rows that fill up a last batch. With distillation, the model's earlier answer
follows, scaled to its share of the target.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from mcn_keras.layers.convolution import Tensor

PADDING = -1


def targets(labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return np.stack([labels[positions], positions], axis=1).astype("int32")


def with_answers(targets: np.ndarray, answers: np.ndarray) -> np.ndarray:
    return np.concatenate([targets, answers], axis=1, dtype="float32")


def _one_hot(targets: Tensor, logits: Tensor) -> Tensor:
    return ops.one_hot(ops.cast(targets[:, 0], "int32"), logits.shape[-1])


def cross_entropy(targets: Tensor, logits: Tensor, smoothing: float) -> Tensor:
    wanted = (1 - smoothing) * _one_hot(targets, logits) + smoothing / logits.shape[-1]
    if targets.shape[-1] > 2:
        earlier = targets[:, 2:]
        wanted = (1 - ops.sum(earlier, axis=-1, keepdims=True)) * wanted + earlier
    return keras.losses.categorical_crossentropy(wanted, logits, from_logits=True)


class Tally(keras.metrics.Metric):
    """Sums of images, loss and right answers, and each image's last probabilities.

    `confidence` is the probability of its label, and `answers` has those of `classes` classes.
    Sums, unlike Keras's means, add up exactly over replicas and over several calls of `fit`.
    """

    def __init__(self, images: int, classes: int, smoothing: float) -> None:
        super().__init__(name="accuracy", dtype="float32")
        self.smoothing = smoothing
        self.sums = self.add_variable((3,), "zeros", name="sums")
        self.confidence = self.add_variable((images,), "zeros", name="confidence")
        self.answers = self.add_variable((images, classes), "zeros", name="answers")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        logits, y_true = ops.cast(y_pred, "float32"), ops.cast(y_true[:, :2], "int32")
        right = ops.cast(ops.argmax(logits, axis=-1) == y_true[:, 0], "float32")
        rows = ops.stack(
            [ops.ones_like(right), cross_entropy(y_true, logits, self.smoothing), right]
        )
        self.sums.assign_add(ops.sum(ops.where(y_true[:, 1] == PADDING, 0.0, rows), axis=1))
        if images := self.confidence.shape[0]:
            places, answers = y_true[:, 1:] % images, ops.softmax(logits)
            given = ops.sum(answers * _one_hot(y_true, logits), axis=-1)
            self.confidence.assign_add(ops.scatter(places, given, (images,)))
            if self.answers.shape[1]:
                self.answers.assign_add(ops.scatter(places, answers, tuple(self.answers.shape)))

    def result(self) -> Tensor:
        return self.sums[2] / ops.maximum(self.sums[0], 1)


def means(sums: np.ndarray, prefix: str = "") -> dict[str, float]:
    images, loss, right = sums.tolist()
    return {f"{prefix}accuracy": right / images, f"{prefix}loss": loss / images}
