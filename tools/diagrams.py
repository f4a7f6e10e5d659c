"""A model's stages and blocks, drawn from its graph."""

import itertools
from collections import Counter

import keras
from matplotlib.figure import Figure

from mcn_keras.graph.names import HEAD_PREFIX, LOGITS, POOL, PREDICTIONS
from mcn_keras.graph.trace import Call, trace
from mcn_keras.layers import MCNBlock

WORDS = {
    "Conv": "conv",
    "Locally": "local",
    "MaxPool": "pool",
    "Global": "pool",
    "Dense": "dense",
    "Add": "add",
    "MCN": "MCN block",
    "Flatten": "flatten",
}
HALF_WIDTH, HALF_HEIGHT = 0.41, 0.34


def _stage(call: Call) -> str:
    name = call.operation.name
    if isinstance(call.operation, MCNBlock):
        return name
    if name in (POOL, LOGITS, PREDICTIONS, "head_scale", "flatten"):
        return "classifier"
    stage = name.removeprefix(HEAD_PREFIX).split("_")[0]
    return "input" if stage == "scale" else stage


def _label(stage: str, calls: list[Call]) -> str:
    kinds = [type(call.operation).__name__ for call in calls]
    counts = Counter(word for kind in kinds for part, word in WORDS.items() if part in kind)
    contents = [word if count == 1 else f"{count} {word}" for word, count in counts.items()]
    title = [] if "MCN block" in counts else [stage]
    return "\n".join(
        [
            *title,
            *contents,
            "x".join(map(str, calls[-1].output.shape[1:])),
        ]
    )


def draw_model(model: keras.Model) -> Figure:
    graph = trace(model)
    groups = [(stage, list(calls)) for stage, calls in itertools.groupby(graph.calls, _stage)]
    places = {call: place for place, (_, calls) in enumerate(groups) for call in calls}
    figure = Figure(figsize=(1.15 * len(groups), 1.9))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(-0.5, len(groups) - 0.5), ylim=(-0.4, 1.25))
    panel.axis("off")
    for place, (stage, calls) in enumerate(groups):
        colour = "#fed7aa" if isinstance(calls[0].operation, MCNBlock) else "#dbeafe"
        panel.bar(place, 2 * HALF_HEIGHT, 2 * HALF_WIDTH, -HALF_HEIGHT, color=colour)
        panel.text(place, 0, _label(stage, calls), ha="center", va="center", fontsize=8)
        sources = {places[x] for call in calls for x in map(graph.producer, call.inputs) if x}
        for source in sorted(sources - {place}):
            near = source == place - 1
            start, end = (
                ((source + HALF_WIDTH, 0), (place - HALF_WIDTH, 0))
                if near
                else ((source + 0.1, HALF_HEIGHT), (place - 0.1, HALF_HEIGHT))
            )
            style = {"arrowstyle": "->", "color": "#4b5563", "shrinkA": 0, "shrinkB": 0}
            panel.annotate(
                "",
                end,
                start,
                arrowprops=style | {"connectionstyle": f"arc3,rad={0 if near else -0.28}"},
            )
    return figure
