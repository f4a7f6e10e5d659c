"""Pictures for reports, as `data:` addresses or files. Matplotlib is imported only to draw."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from mcn_keras.tasks import SCORE_FORMATS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = {"training": "#2563eb", "validation": "#ea580c"}
MAX_THUMBNAIL = 192


class Plot(NamedTuple):
    """Each line is a list of x, y, and the spread of y."""

    title: str
    x_label: str
    lines: Mapping[str, Sequence[tuple[float, float, float]]]
    log_y: bool = False
    log_x: bool = False


def new_figure(
    columns: int, size: tuple[float, float] = (9, 3.2), rows: int = 1
) -> tuple["Figure", np.ndarray]:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(alpha=0.25)
    return figure, panels


def _axis(key: str) -> tuple[str, int]:
    """A figure's title, and the factor that it is shown with."""
    title = SCORE_FORMATS[key][0] if key in SCORE_FORMATS else key
    return (f"{title}, %", 100) if key == "accuracy" else (title, 1)


def curves(history: Mapping[str, Sequence[float]], metric: str) -> str:
    keys = [key for key in ("loss", metric) if key in history] or ["loss"]
    figure, panels = new_figure(len(keys))
    for panel, key in zip(panels, keys, strict=True):
        title, scale = _axis(key)
        for label, prefix in (("training", ""), ("validation", "val_")):
            if values := history.get(prefix + key):
                epochs, marker = range(1, len(values) + 1), "o" if len(values) <= 25 else ""
                style = {"color": COLOURS[label], "marker": marker, "markersize": 4}
                panel.plot(epochs, np.multiply(values, scale), label=label, **style)
        panel.set(xlabel="epoch", title=title[0].upper() + title[1:])
        if key != "accuracy" and 0 < 30 * min(history.get(key, [0])) < max(history.get(key, [0])):
            panel.set_yscale("log")
    panels[0].legend(frameon=False)
    return svg_address(figure)


def growth(steps: Sequence[Mapping[str, float]], score: str) -> str:
    figure, panels = new_figure(2)
    for panel, key in zip(panels, ("loss", score), strict=True):
        title, scale = _axis(key)
        for kept, style in ((True, "o-"), (False, "x")):
            points = [(s["added_blocks"], s[key] * scale) for s in steps if s["kept"] == kept]
            if points:
                panel.plot(*zip(*points, strict=True), style, label="kept" if kept else "dropped")
        panel.set(xlabel="blocks added", title=f"Validation {title}")
    panels[0].legend(frameon=False)
    return svg_address(figure)


def line_plots(plots: Sequence[Plot], y_label: str = "") -> "Figure":
    columns = 2 if len(plots) in (2, 4) else min(len(plots), 3)
    rows = -(-len(plots) // columns)
    figure, panels = new_figure(columns, (min(5.5 * columns, 10), 3.3 * rows + 0.3), rows)
    labels = list(dict.fromkeys(label for plot in plots for label in plot.lines))
    handles = {}
    for panel, plot in zip(panels, plots, strict=False):
        for label, points in plot.lines.items():
            if points:
                number = labels.index(label)
                style = {"color": f"C{number}", "marker": "os^Dv"[number % 5], "markersize": 4}
                handles[label] = panel.errorbar(*zip(*points, strict=True), capsize=2, **style)
        if plot.log_y and any(plot.lines.values()):
            panel.set_yscale("log")
        if plot.log_x and any(plot.lines.values()):
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter("{x:,.0f}")
        else:
            panel.locator_params(axis="x", nbins=6 if columns < 3 else 4)
        panel.set_title(plot.title, fontsize="medium")
        panel.set_xlabel(plot.x_label)
    for panel in panels[len(plots) :]:
        panel.remove()
    figure.supylabel(y_label, fontsize="medium")
    if handles:
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=5, frameon=False)
    return figure


def save_trials(
    path: Path, trials: Sequence[Mapping[str, Any]], names: Sequence[str], best: int, metric: str
) -> None:
    """The score in the search's order, and against each setting. The first trial is untuned."""
    keys, (untuned, *tuned) = ["trial", *names], trials
    columns = min(len(keys), 4)
    rows = -(-len(keys) // columns)
    figure, panels = new_figure(columns, (3 * columns, 2.8 * rows), rows)
    title, scale = _axis(metric)
    scores = [scale * trial[f"val_{metric}"] for trial in tuned]
    # Hyperband's short trials are drawn smaller.
    sizes = [8 + 24 * trial["epochs"] / untuned["epochs"] for trial in tuned]
    for panel, key in zip(panels, keys, strict=False):
        values = [trial[key] for trial in tuned]
        panel.axhline(
            scale * untuned[f"val_{metric}"], color="grey", linestyle="--", label="untuned"
        )
        panel.scatter(values, scores, sizes, COLOURS["training"], label="trial")
        if best:
            style = {"color": COLOURS["validation"], "markersize": 13, "label": "best"}
            panel.plot(values[best - 1], scores[best - 1], "*", **style)
        if key in ("learning_rate", "weight_decay", "gamma_scale"):
            panel.set_xscale("log")
            panel.tick_params(which="minor", labelbottom=False)
            panel.set_xticks(
                ticks := np.geomspace(min(values), max(values), 3), [f"{x:.2g}" for x in ticks]
            )
        elif key != "trial":
            panel.set_xticks(sorted(set(values)))
        panel.set(xlabel=key)
    for panel in panels[len(keys) :]:
        panel.remove()
    figure.supylabel(f"validation {title}", fontsize="medium")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)


def thumbnail(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((MAX_THUMBNAIL, MAX_THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return _address("image/png", buffer)


def svg_address(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _address("image/svg+xml", buffer)


def _address(media_type: str, buffer: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(buffer.getvalue()).decode()}"
