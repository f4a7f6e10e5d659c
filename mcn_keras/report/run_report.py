"""A model's self-contained `report.html`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mcn_keras.data.dataset import noun_for
from mcn_keras.data.load import DataSpec, load_dataset
from mcn_keras.graph.counting import count_parameters
from mcn_keras.inference import Evaluation, evaluate
from mcn_keras.models.files import ModelOrPath, load_model
from mcn_keras.report import plots
from mcn_keras.report.pages import render
from mcn_keras.runs import folder_of, source_for
from mcn_keras.tasks import SCORE_FORMATS, TASKS, describe_scores, spread_of

MAX_TABLE_CLASSES, MAX_MISTAKES, MAX_PAIRS = 20, 24, 15
type Curves = Mapping[str, Sequence[float]]


def write_report(
    model: ModelOrPath,
    data: DataSpec,
    path: str | os.PathLike[str],
    *,
    history: Curves | None = None,
) -> Path:
    """Scores any model on the data's test split, and writes the page that `mcn train` would.

    Args:
        model: A model, a `.keras` file or a run folder, however it was trained.
        data: As for `train`. If it has no test split, the one that `train` holds out is used.
        path: The HTML file to write.
        history: The figures of each epoch. Default: those of the model's last `fit`.

    Returns:
        The file's path.

    Example:

    ```python
    model.fit(recipe.batches, epochs=recipe.epochs, callbacks=recipe.callbacks)
    mcn.write_report(model, data, "report.html")
    ```
    """
    path, model = Path(path).expanduser(), load_model(model)
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"`path` must name an .html file. Received: {path}")
    source = source_for(model, data)
    if source.scored_split == "train" and not folder_of(model):
        source = source_for(model, load_dataset(source, image_shape=model.inputs[0].shape[1:]))
    test = evaluate(model, source)
    page = render_report(
        f"{model.name} on {source.name}",
        test,
        test.class_names,
        history or getattr(getattr(model, "history", None), "history", {}),
        {"parameters": f"{count_parameters(model.weights):,}"},
        test.notes,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(page)
    return path


def render_report(
    title: str,
    test: Evaluation,
    names: Sequence[str],
    history: Curves,
    figures: Mapping[str, str],
    notes: Sequence[str],
    settings: Mapping[str, object] | None = None,
    growth: Sequence[Mapping[str, float]] | None = None,
) -> bytes:
    task, shape = TASKS[test.task], test.data.inputs(slice(1)).shape[1:]
    scores = describe_scores(test.scores) | {"loss": f"{test.loss:.4g}"}
    classifies, plot = task.name == "classification", None
    if not classifies or len(names) > MAX_TABLE_CLASSES:
        height = min(1.2 + 0.25 * len(names), 9) if task.name == "multilabel" else 5.5
        figure, (panel,) = plots.new_figure(1, (6.5, height))
        task.plot(panel, test.labels, test.predicted, names)
        plot = plots.svg_address(figure)
    wrong = _wrong_rows(test)
    mistakes = [
        {
            "picture": len(shape) == 3 and plots.thumbnail(test.data.inputs([row])[0]),
            "row": test.data.rows[row],
            "truth": _in_words(task.name, test.labels[row], names),
            "answer": _in_words(task.name, test.predicted[row], names),
            "confidence": classifies and test.confidence[row],
        }
        for row in wrong[:MAX_MISTAKES]
    ]
    return render(
        "run_report.html",
        title=title,
        task=task.name,
        noun=noun_for(shape),
        count=len(test.labels),
        names=names,
        notes=notes,
        figures={f"test {key}": value for key, value in scores.items()} | dict(figures),
        settings=settings or {},
        curves=history and plots.curves(history, task.metric),
        growth=growth and plots.growth(growth, task.headline),
        plot=plot,
        score_name=SCORE_FORMATS[task.headline][0],
        confusion=classifies and _confusion(test.labels, test.predicted, len(names)),
        mistakes=mistakes,
        mistake_count=len(wrong),
    )


def _wrong_rows(test: Evaluation) -> np.ndarray:
    """The worst first: by confidence in what is wrong, or by the size of the error."""
    if test.task == "regression":
        sizes = np.abs(test.predicted - test.labels) / spread_of(test.labels)
    else:
        sizes = (test.predicted != test.labels) * test.confidence
    sizes = sizes.reshape(len(sizes), -1).sum(axis=1)
    return np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]


def _in_words(task: str, value: np.ndarray, names: Sequence[str]) -> str:
    if task == "regression":
        return ", ".join(f"{number:.5g}" for number in value)
    found = np.flatnonzero(value).tolist() if task == "multilabel" else [int(value)]
    return ", ".join(names[number] for number in found) or "no label"


def _confusion(labels: np.ndarray, predicted: np.ndarray, classes: int) -> dict[str, object]:
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    if classes <= MAX_TABLE_CLASSES:
        return {"table": [[pairs[i, j] for j in range(classes)] for i in range(classes)]}
    return {"pairs": [(i, j, count) for (i, j), count in pairs.most_common() if i != j][:MAX_PAIRS]}
