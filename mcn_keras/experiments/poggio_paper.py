"""Figures 4 to 13 of Poggio et al. (2017), with a dense MCN and a study of dimension added."""

from functools import partial
from typing import NamedTuple

from mcn_keras.experiments.classifiers import Training
from mcn_keras.experiments.grid import Experiment
from mcn_keras.experiments.mcn_paper import SMOKE, accuracy_text, loss_text, size_texts
from mcn_keras.experiments.records import Summaries
from mcn_keras.experiments.regressions import Regression, Search
from mcn_keras.models import DAG, DAGNetwork, DenseMCN, ShallowNetwork, TreeNetwork
from mcn_keras.models.locality import KINDS
from mcn_keras.report.pages import NOT_RUN, Section, Table
from mcn_keras.report.plots import Plot
from mcn_keras.theory import Target, targets

PUBLISHED = {"recipe": "paper", "epochs": 60, "validation_share": 0.0}
LOCALITY_RECIPES = {
    "paper": PUBLISHED,
    "gpu": PUBLISHED,
    "cpu": PUBLISHED | {"epochs": 18},
    "smoke": SMOKE | {"recipe": "paper"},
}


def _locality_cells(scale: str) -> list[Training]:
    width, recipe = 0.1 if scale == "smoke" else 1, LOCALITY_RECIPES[scale]
    return [
        Training(
            row="figure6",
            column=kind,
            network={"model": f"locality_{kind}", "width": width},
            recipe=recipe,
        )
        for kind in KINDS
    ]


def _locality_sections(summaries: Summaries) -> list[Section]:
    found = {title: summaries.get(("figure6", kind)) for kind, title in KINDS.items()}
    rows = [[title, accuracy_text(x), loss_text(x), *size_texts(x)] for title, x in found.items()]
    note = (
        "The paper finds that locality, and not weight sharing, is what makes convolutions good: "
        "both local networks beat both dense ones by far."
    )
    header = ["", "test accuracy, %", "training loss", "parameters", "seeds"]
    return [Section("Locality", note, [Table(header, rows)])]


class Task(NamedTuple):
    title: str
    target: Target
    activation: str = "relu"
    shared: bool = False
    samples: int = 60_000


TASKS = {
    "figure4a": Task("4, left: one ReLU a node", targets.figure4(), shared=True),
    "figure4b": Task("4, right: powers, softplus", targets.figure3(), "softplus", shared=True),
    "figure5": Task("5: two ReLUs a node", targets.figure5(), shared=True),
    "figure7": Task("7: cosines and squares", targets.figure7()),
    "figure8": Task("8 and 13: powers", targets.figure8()),
    "figure9": Task("9: Figure 8 with noise", targets.figure8().noisy(), samples=2000),
    "figure10": Task("10: Figure 4's powers with noise", targets.figure3().noisy(), samples=2000),
    "figure11": Task("11: a sum of 100 ReLUs", targets.figure11()),
    "figure12": Task("12: Figure 8, shuffled", targets.figure8().shuffled()),
}
DIMENSIONS = (4, 8, 16, 32)
NETWORKS = {
    "shallow": "shallow",
    "tree": "binary tree",
    "mcn": "dense MCN",
    "wider": "wider tree",
    "widest": "widest tree",
}
# Figure 13's graphs, which contain the tree. Its description is partial, so these are ours.
WIDER = DAG.tree(8).nodes | {f"h1_{i + 1}": [(2 * i + j) % 8 for j in range(4)] for i in range(4)}
WIDEST = WIDER | {"h2_1": ["h1_1", "h1_2", "h1_3"], "h2_2": ["h1_2", "h1_3", "h1_4"]}

# The parameter counts, of which the study of dimension takes the last; and the search.
COMPOSITIONAL_SCALES = {
    "paper": ((125, 250, 500, 1000, 2000), Search(200, 100, 60_000, (50, 100, 200, 500, 1000))),
    "gpu": ((125, 250, 500, 1000, 2000), Search(20, 30, 60_000, (100, 200, 500))),
    "cpu": ((250, 1000), Search(4, 12, 60_000, (200,))),
    "smoke": ((250,), Search(2, 2, 400, (20,))),
}
SIZES = sorted({size for sizes, _ in COMPOSITIONAL_SCALES.values() for size in sizes})


def _compositional_cells(scale: str) -> list[Regression]:
    sizes, search = COMPOSITIONAL_SCALES[scale]
    rows = {f"{name}-{size}": (task, size) for name, task in TASKS.items() for size in sizes}
    rows |= {f"inputs{n}": (Task("", targets.sine_tree(n)), sizes[-1]) for n in DIMENSIONS}
    cells = []
    for row, (task, size) in rows.items():
        inputs, activation = task.target.inputs, task.activation
        builds = {
            "shallow": partial(ShallowNetwork, inputs, activation=activation),
            "tree": partial(TreeNetwork, inputs, activation=activation, shared=task.shared),
            "mcn": partial(DenseMCN, inputs),
        }
        if task is TASKS["figure8"]:
            builds |= {"wider": partial(DAGNetwork, WIDER), "widest": partial(DAGNetwork, WIDEST)}
        samples = min(task.samples, search.shown)
        cells += [
            Regression(
                row=row,
                column=column,
                target=task.target,
                build=build,
                parameters=size,
                samples=samples,
                search=search,
            )
            for column, build in builds.items()
        ]
    return cells


def _errors(first: str, rows: dict[str, str], summaries: Summaries) -> Table:
    """`rows` has each row's title."""
    columns = [x for x in NETWORKS if any((row, x) in summaries for row in rows)]
    texts = {key: f"{x.test_loss.text('.1e')} ({x.parameters:,})" for key, x in summaries.items()}
    absent = {column: "" if column.startswith("wide") else NOT_RUN for column in columns}
    body = [
        [title, *(texts.get((row, column), absent[column]) for column in columns)]
        for row, title in rows.items()
        if any((row, column) in summaries for column in columns)
    ]
    return Table([first, *(NETWORKS[column] for column in columns)], body)


def _compositional_sections(summaries: Summaries) -> list[Section]:
    def lines(rows: dict[str, int | None]) -> dict[str, list[tuple[float, float, float]]]:
        return {
            title: [
                found.test_loss.point(x or found.parameters)
                for row, x in rows.items()
                if (found := summaries.get((row, column)))
            ]
            for column, title in NETWORKS.items()
        }

    plots = [
        Plot(
            f"Figure {task.title}",
            "parameters",
            lines({f"{name}-{n}": None for n in SIZES}),
            True,
            True,
        )
        for name, task in TASKS.items()
    ]
    titles = {f"{name}-{n}": task.title for name, task in TASKS.items() for n in SIZES}
    note = (
        "Test error, as a share of the target's variance, for the trial with the least validation "
        "error; and in brackets the parameters. Noise alone accounts for 0.01 in Figures 9 "
        "and 10. The wider tree's first nodes read four inputs; the widest's second ones also read "
        "three nodes."
    )
    by_inputs = Plot(
        "A tree of sines", "inputs", lines({f"inputs{n}": n for n in DIMENSIONS}), True, True
    )
    dimensions = _errors("inputs", {f"inputs{n}": str(n) for n in DIMENSIONS}, summaries)
    sizes, y_label = _errors("figure", titles, summaries), "test error / variance"
    return [
        Section("Error against parameters", note, [sizes], plots, y_label),
        Section(
            "Error against dimension", "At the largest size.", [dimensions], [by_inputs], y_label
        ),
    ]


LOCALITY = Experiment("Locality, on CIFAR-10", "cifar10", _locality_cells, _locality_sections)
COMPOSITIONAL = Experiment(
    "Compositional functions", "", _compositional_cells, _compositional_sections
)
