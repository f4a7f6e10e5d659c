"""Figure 2 and Tables 1 and 2 of the MCN paper, with the controls that it lacks."""

from functools import partial
from typing import Any

from mcn_keras.experiments.classifiers import Growth, Training
from mcn_keras.experiments.grid import Experiment
from mcn_keras.experiments.records import Summaries, Summary
from mcn_keras.models.depth_study import LAYERS_PER_STAGE
from mcn_keras.report.pages import NOT_RUN, Section, Table
from mcn_keras.report.plots import Plot

type Values = dict[str, Any]


def _fast(epochs: int, batch: int, rate: float, **changes: float) -> Values:
    """The fast recipe's choices, spelt out so that results keep their meaning if it changes."""
    schedule = {"epochs": epochs, "batch_size": batch, "learning_rate": rate}
    return {"recipe": "fast", **schedule, "label_smoothing": 0.2, "shift": 2, "cutout": 0} | changes


# Without smoothing, training minimises the plain cross-entropy that the paper speaks of.
_short = partial(_fast, label_smoothing=0.0)
_long = partial(_fast, shift=4, cutout=12)
PAPER = {"recipe": "paper", "epochs": 300, "validation_share": 0.0}
SMOKE = {"recipe": "fast", "epochs": 1, "batch_size": 16, "limit": 48}

# For each scale: the width; the recipe from scratch; the recipe from a trained model.
type Layout = tuple[float, Values, Values]
DEPTH_SCALES: dict[str, Layout] = {
    # Growth is judged on validation images, so all of Figure 2 holds them out.
    "paper": (
        1,
        {"recipe": "paper", "epochs": 250},
        _short(20, 100, 0.003, shift=4),
    ),
    "gpu": (1, _fast(12, 500, 0.0884), _fast(3, 500, 0.0177)),
    "cpu": (0.25, _short(4, 256, 0.11), _short(1, 256, 0.02)),
    "smoke": (0.05, SMOKE, SMOKE),
}
HEAD_SCALES: dict[str, Layout] = {
    "paper": (1, PAPER, PAPER),
    "gpu": (1, _long(60, 500, 0.0395), _long(20, 500, 0.0685)),
    "cpu": (0.25, _short(3, 256, 0.127), _short(2, 256, 0.155)),
    "smoke": (0.05, SMOKE, SMOKE),
}
RESNEXT_SCALES = HEAD_SCALES | {
    "gpu": (1, _long(60, 128, 0.02), _long(20, 128, 0.0346)),
    "cpu": (0.0625, _short(1, 64, 0.11), _short(1, 64, 0.11)),
    "smoke": (0.02, SMOKE, SMOKE),
}

NO_EXP = {"gamma_scale": 0.0}
DEPTH_COLUMNS = {
    "baseline": "baseline",
    "mcn": "MCN",
    "no_exp": "MCN without exp",
    "grown": "MCN, grown",
}
# Each head's title, the ending of its model's name, and its other settings.
HEADS: dict[str, tuple[str, str, Values]] = {
    "conv": ("convolutions", "_conv", {}),
    "mcn": ("MCN", "_mcn", {}),
    "taps": ("convolutions, same taps", "_conv", {"taps": 3}),
    "no_exp": ("MCN without exp", "_mcn", NO_EXP),
}
MODES = ("full", "part")

PUBLISHED_COLUMNS = ("alone", "conv-full", "conv-part", "mcn-full", "mcn-part")
# Test accuracy in per cent, and "training error".
PUBLISHED = {
    "table1": {
        "resnet18": ((92.7, 93.5, 93.1, 93.7, 93.8), (0.0013, 0.0011, 0.0012, 0.0009, 0.0009)),
        "vgg19": ((92.0, 92.4, 92.1, 92.8, 92.6), (0.0016, 0.0013, 0.0015, 0.0010, 0.0011)),
    },
    "table2": {
        "resnet18": ((76.15, 76.58, 76.48, 76.95, 76.87), (0.002, 0.0014, 0.0015, 0.0009, 0.0009)),
        "resnext29": (
            (80.71, 80.78, 80.69, 82.31, 81.41),
            (0.0056, 0.0051, 0.0054, 0.0008, 0.0011),
        ),
    },
}
BACKBONES = {"resnet18": "ResNet18", "vgg19": "VGG19", "resnext29": "ResNeXt29"}


def _depth_cells(scale: str) -> list[Training]:
    width, recipe, growing = DEPTH_SCALES[scale]
    cells: list[Training] = []
    shallower = None
    for depth in LAYERS_PER_STAGE:
        row, mcn = f"depth{depth}", {"model": f"mcn{depth}", "width": width}
        networks = {
            "baseline": mcn | {"model": f"baseline{depth}"},
            "mcn": mcn,
            "no_exp": mcn | NO_EXP,
        }
        trained = {
            column: Training(row=row, column=column, network=network, recipe=recipe)
            for column, network in networks.items()
        }
        cells += trained.values()
        if shallower:
            shallower = Growth(
                row=row, column="grown", base=shallower, network=shallower.network, recipe=growing
            )
            cells.append(shallower)
        shallower = shallower or trained["mcn"]
    return cells


def _head_cells(table: str, scale: str) -> list[Training]:
    cells = []
    for row in PUBLISHED[table]:
        width, full, part = (RESNEXT_SCALES if row == "resnext29" else HEAD_SCALES)[scale]
        alone = Training(
            row=row, column="alone", network={"model": row, "width": width}, recipe=full
        )
        cells.append(alone)
        for head, (_, ending, more) in HEADS.items():
            network = {"model": row + ending, "width": width} | more
            cells += [
                Training(row=row, column=f"{head}-full", network=network, recipe=full),
                Training(row=row, column=f"{head}-part", network=network, recipe=part, base=alone),
            ]
    return cells


def accuracy_text(summary: Summary | None) -> str:
    return summary.test_accuracy.text(".2f", 100) if summary else NOT_RUN


def loss_text(summary: Summary | None) -> str:
    return summary.train_loss.text(".4f") if summary else NOT_RUN


def size_texts(summary: Summary | None) -> list[str]:
    return [f"{summary.parameters:,}", str(summary.seeds)] if summary else ["", ""]


def _depth_sections(summaries: Summaries) -> list[Section]:
    found = {
        column: {depth: summaries.get((f"depth{depth}", column)) for depth in LAYERS_PER_STAGE}
        for column in DEPTH_COLUMNS
    }
    found["grown"][min(LAYERS_PER_STAGE)] = found["mcn"][min(LAYERS_PER_STAGE)]
    plots, tables = [], []
    for title, key, factor, text in (
        ("Training loss", "train_loss", 1, loss_text),
        ("Test accuracy, %", "test_accuracy", 100, accuracy_text),
    ):
        lines = {
            DEPTH_COLUMNS[column]: [
                getattr(summary, key).point(depth, factor)
                for depth, summary in by_depth.items()
                if summary
            ]
            for column, by_depth in found.items()
        }
        plots.append(Plot(title, "weight layers", lines))
        rows = [
            [DEPTH_COLUMNS[column], *map(text, by_depth.values())]
            for column, by_depth in found.items()
        ]
        tables.append(Table([title, *(f"{depth} layers" for depth in LAYERS_PER_STAGE)], rows))
    sizes = [
        [DEPTH_COLUMNS[x], *(size_texts(y)[0] or NOT_RUN for y in found[x].values())] for x in found
    ]
    tables.append(Table(["Parameters", *tables[0].header[1:]], sizes))
    note = (
        "The paper gives these as plots only: MCN's loss falls and its accuracy rises with every "
        "layer, and it beats the baseline at every depth. A grown network is the one before it "
        "after one step of growth, so it has had more epochs, and its new block is smaller. "
        "Where its parameters do not rise, that block validated worse and was dropped."
    )
    return [Section("Depth", note, tables, plots)]


def _head_sections(table: str, summaries: Summaries) -> list[Section]:
    titles = {"alone": "alone"} | {
        f"{head}-{mode}": f"+ {title}, {mode}"
        for mode in MODES
        for head, (title, *_) in HEADS.items()
    }
    header = ["", "paper: accuracy", "ours", "paper: training error", "our training loss"]
    sections = []
    for row, published in PUBLISHED[table].items():
        accuracy, error = (dict(zip(PUBLISHED_COLUMNS, x, strict=True)) for x in published)
        rows = [
            [
                title,
                str(accuracy.get(column, "")),
                accuracy_text(summary := summaries.get((row, column))),
                f"{error[column]:.4f}" if column in error else "",
                loss_text(summary),
                *size_texts(summary),
            ]
            for column, title in titles.items()
        ]
        note = "Full trains everything from scratch; part trains the head on the frozen first row."
        sections.append(
            Section(BACKBONES[row], note, [Table([*header, "parameters", "seeds"], rows)])
        )
    return sections


def _table(name: str, title: str, dataset: str, seeds: dict[tuple[str, str], int]) -> Experiment:
    return Experiment(
        title, dataset, partial(_head_cells, name), partial(_head_sections, name), seeds
    )


FIGURE2 = Experiment("Figure 2: depth, on CIFAR-10", "cifar10", _depth_cells, _depth_sections)
TABLE1 = _table("table1", "Table 1: heads, on CIFAR-10", "cifar10", {("cpu", "resnet18"): 3})
TABLE2 = _table("table2", "Table 2: heads, on CIFAR-100", "cifar100", {})
