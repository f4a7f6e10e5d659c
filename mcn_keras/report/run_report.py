"""A run's self-contained `report.html`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mcn_keras.data import Dataset
from mcn_keras.report import plots
from mcn_keras.report.pages import render

MAX_TABLE_CLASSES, MAX_MISTAKES, MAX_PAIRS = 20, 24, 15


def write_report(
    path: Path,
    *,
    title: str,
    dataset: Dataset,
    predicted: np.ndarray,
    confidence: np.ndarray,
    history: Mapping[str, Sequence[float]],
    metrics: Mapping[str, Any],
    settings: Mapping[str, Any],
    growth: Sequence[Mapping[str, Any]] | None = None,
) -> None:
    """`predicted` and `confidence` hold the model's answer for each test image."""
    names, labels = dataset.class_names, dataset.test.labels
    wrong = np.flatnonzero(predicted != labels)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:MAX_MISTAKES]]
    mistakes = [
        {
            "picture": plots.thumbnail(image),
            "truth": names[labels[row]],
            "answer": names[predicted[row]],
            "confidence": confidence[row],
        }
        for row, image in zip(worst, dataset.test.images(worst), strict=True)
    ]
    page = render(
        "run_report.html",
        title=title,
        names=names,
        notes=dataset.notes,
        metrics=metrics,
        settings=settings,
        curves=plots.curves(history),
        growth=growth and plots.growth(growth),
        confusion=_confusion(labels, predicted, len(names)),
        mistakes=mistakes,
        mistake_count=len(wrong),
    )
    path.write_bytes(page)


def _confusion(labels: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, Any]:
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    if classes <= MAX_TABLE_CLASSES:
        return {"table": [[pairs[i, j] for j in range(classes)] for i in range(classes)]}
    confused = [(i, j, count) for (i, j), count in pairs.most_common() if i != j]
    picture = plots.confusion_picture(labels, predicted, classes)
    return {"picture": picture, "pairs": confused[:MAX_PAIRS]}
