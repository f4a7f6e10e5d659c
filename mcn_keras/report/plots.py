"""Pictures for reports, as `data:` addresses. Matplotlib is imported only to draw."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

COLOURS = {"training": "#2563eb", "validation": "#ea580c"}
LARGEST_THUMBNAIL = 192


def new_figure(columns: int, size: tuple[float, float] = (9, 3.2)) -> tuple[Any, Any]:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, columns, squeeze=False)[0]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.25)
    return figure, panels


def curves(history: Mapping[str, Sequence[float]]) -> str:
    figure, panels = new_figure(2)
    for panel, key, title, scale in zip(
        panels, ("loss", "accuracy"), ("Loss", "Accuracy, %"), (1, 100), strict=True
    ):
        for label, prefix in (("training", ""), ("validation", "val_")):
            if values := history.get(prefix + key):
                epochs, marker = range(1, len(values) + 1), "o" if len(values) <= 25 else ""
                style = {"color": COLOURS[label], "marker": marker, "markersize": 4}
                panel.plot(epochs, np.multiply(values, scale), label=label, **style)
        panel.set(xlabel="epoch", title=title)
    panels[0].legend(frameon=False)
    return _svg(figure)


def growth(steps: Sequence[Mapping[str, Any]]) -> str:
    figure, panels = new_figure(2)
    titles = ("Validation loss", "Validation accuracy, %")
    for panel, key, title, scale in zip(
        panels, ("loss", "accuracy"), titles, (1, 100), strict=True
    ):
        for kept, style in ((True, "o-"), (False, "x")):
            points = [(s["added_blocks"], s[key] * scale) for s in steps if s["kept"] == kept]
            if points:
                panel.plot(*zip(*points, strict=True), style, label="kept" if kept else "dropped")
        panel.set(xlabel="blocks added", title=title)
    panels[0].legend(frameon=False)
    return _svg(figure)


def confusion_picture(labels: np.ndarray, predicted: np.ndarray, classes: int) -> str:
    """The confusion matrix of too many classes for a table. Past 500, neighbours share a cell."""
    figure, (panel,) = new_figure(1, (6.5, 5.5))
    edges = np.linspace(-0.5, classes - 0.5, min(classes, 500) + 1)
    counts = np.histogram2d(labels, predicted, [edges, edges])[0]
    shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    extent = (edges[0], edges[-1], edges[-1], edges[0])
    from matplotlib.colors import PowerNorm

    picture = panel.imshow(shares, "Blues", PowerNorm(0.5, 0, 100), extent=extent)
    figure.colorbar(picture, label="% of the true class")
    panel.set(xlabel="predicted class", ylabel="true class")
    panel.grid(False)
    return _svg(figure)


def thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((LARGEST_THUMBNAIL, LARGEST_THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return _address("image/png", buffer)


def _svg(figure: Any) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _address("image/svg+xml", buffer)


def _address(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
