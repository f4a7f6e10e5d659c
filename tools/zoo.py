"""Writes all that follows from `zoo/results.csv`: configs, cards, and the docs' tables and plots.

    python tools/zoo.py [FOLDER ...]

Each folder is one of `mcn reproduce`, whose results first replace those of the same cells.
"""

import csv
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import tomli_w
from diagrams import draw_model

from mcn_keras.experiments.catalogue import EXPERIMENTS
from mcn_keras.experiments.classifiers import CLASSES, Growth, Training
from mcn_keras.experiments.records import RESULTS, Mean, Summaries, Summary, read_records, summarize
from mcn_keras.graph.counting import count_multiply_adds, count_parameters
from mcn_keras.models.registry import REGISTRY, create_model
from mcn_keras.report.pages import NOT_RUN, Section, Table
from mcn_keras.report.plots import line_plots
from mcn_keras.theory import plot_errors

ROOT = Path(__file__).resolve().parents[1]
ACCURACIES, REGRESSIONS = ROOT / "zoo" / RESULTS, ROOT / "zoo" / "compositional.csv"
type Row = dict[str, str]

# Each family's title, the model that is drawn, and what it is.
FAMILIES = {
    "fast": ("mcn_small and mcn_fast", "mcn_fast", "Ours, built for time to accuracy."),
    "depth_study": ("The depth study", "mcn8", "The networks of the MCN paper's Figure 2."),
    "vgg19": ("VGG19", "vgg19_mcn", "The CIFAR form, alone and with the paper's two heads."),
    "resnet18": (
        "ResNet18",
        "resnet18_mcn",
        "The CIFAR form, alone and with the paper's two heads.",
    ),
    "resnext29": ("ResNeXt29", "resnext29_mcn", "8x64d, alone and with the authors' two heads."),
    "locality": ("The locality study", "locality_unshared", "Figure 6 of Poggio et al. (2017)."),
}
HEADLINES = (
    "mcn_small-cifar10",
    "mcn_fast-cifar10",
    "table1/gpu/resnet18-alone",
    "table1/gpu/resnet18-mcn-full",
    "table1/gpu/vgg19-alone",
    "table1/gpu/vgg19-mcn-full",
)
GENERATED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def config_of(experiment: str, scale: str, cell: Training) -> str:
    return f"training/{experiment}/{scale}/{cell.row}-{cell.column}.toml"


def classifier_cells() -> Iterator[tuple[str, str, Training]]:
    for name, experiment in EXPERIMENTS.items():
        for scale in ("cpu", "gpu", "paper"):
            yield from (
                (name, scale, x) for x in experiment.cells(scale) if isinstance(x, Training)
            )


def label_of(cell: Training) -> str:
    if isinstance(cell, Growth):
        return f"{cell.network['model']}+grown_to_{cell.row.removeprefix('depth')}"
    marks = {"taps": "+taps", "gamma_scale": "+no_exp"}
    return cell.network["model"] + "".join(marks.get(key, "") for key in cell.network)


def read_rows() -> dict[str, Row]:
    with ACCURACIES.open(encoding="utf-8") as file:
        return {row["config"]: row for row in csv.DictReader(file)}


def record(folder: Path) -> None:
    records, rows = read_records(folder), read_rows()
    name, scale = records[0].experiment, records[0].scale
    cells = {(cell.row, cell.column): cell for cell in EXPERIMENTS[name].cells(scale)}
    if scale == "smoke" or any(x.settings != cells[x.key[:2]].fingerprint for x in records):
        raise SystemExit(f"{folder} is a smoke test, or was run with other settings.")
    if not EXPERIMENTS[name].dataset:
        shutil.copyfile(folder / RESULTS, REGRESSIONS)
    for key, found in summarize(records).items():
        if isinstance(cell := cells[key], Training):
            config, spread = config_of(name, scale, cell), found.test_accuracy.spread
            rows[config] = {
                "model": label_of(cell),
                "dataset": EXPERIMENTS[name].dataset,
                "mode": "part" if cell.settings().get("freeze_backbone") else "full",
                "scale": scale,
                "seeds": str(found.seeds),
                "test_accuracy": f"{found.test_accuracy.value:.4f}",
                "spread": "" if spread is None else f"{spread:.4f}",
                "train_loss": f"{found.train_loss.value:.4f}",
                "parameters": str(found.parameters),
                "train_seconds": f"{found.train_seconds:.0f}",
                "hardware": found.hardware,
                "config": config,
            }
    order = {config_of(*cell): place for place, cell in enumerate(classifier_cells())}
    with ACCURACIES.open("w", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(next(iter(rows.values()))), lineterminator="\n")
        table.writeheader()
        table.writerows(rows[config] for config in sorted(rows, key=lambda x: order.get(x, -1)))


def summary_of(row: Row) -> Summary:
    accuracy = Mean(float(row["test_accuracy"]), float(row["spread"]) if row["spread"] else None)
    unknown, loss = Mean.of([]), Mean(float(row["train_loss"]))
    size, seconds = int(row["parameters"]), float(row["train_seconds"])
    return Summary(int(row["seeds"]), accuracy, unknown, loss, size, seconds, row["hardware"])


def sections_of(name: str, scale: str) -> list[Section]:
    if not EXPERIMENTS[name].dataset:
        return EXPERIMENTS[name].sections(summarize(read_records(REGRESSIONS)))
    rows = read_rows()
    summaries: Summaries = {
        (cell.row, cell.column): summary_of(rows[config])
        for cell in EXPERIMENTS[name].cells(scale)
        if isinstance(cell, Training) and (config := config_of(name, scale, cell)) in rows
    }
    return EXPERIMENTS[name].sections(summaries)


def config_text(name: str, scale: str, cell: Training) -> str:
    def folder(cell: Training) -> str:
        return f"runs/{name}-{scale}-{cell.row}-{cell.column}"

    dataset, base = EXPERIMENTS[name].dataset, cell.base
    settings = cell.settings() | {"data": dataset, "seed": 0}
    command, lines = "mcn train", []
    if isinstance(base, Training):
        lines.append(f"# After {config_of(name, scale, base)}:")
        if isinstance(cell, Growth):
            command = f"mcn grow {folder(base)} --data {dataset} --max-blocks 1"
            settings["seed"] = cell.run_seed
        else:
            settings["weights"] = folder(base)
    lines += [
        f"# {command} --config {config_of(name, scale, cell)} --out {folder(cell)}",
        f"# Or with all its seeds: mcn reproduce {name} --scale {scale} --cells {cell.name}",
        "# Its accuracy and time are in zoo/results.csv.",
    ]
    return "\n".join([*lines, tomli_w.dumps(settings)])


def markdown(table: Table) -> str:
    rule = ["---", *["--:"] * (len(table.header) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (table.header, rule, *table.rows))


def results_table(rows: Iterable[Row], root: str, columns: Sequence[str]) -> str:
    header = ["model", "test accuracy, %", "parameters", *(x.replace("_", " ") for x in columns)]
    body = [
        [
            f"[`{row['model']}`]({root}{row['config']})",
            summary_of(row).test_accuracy.text(".2f", 100),
            f"{int(row['parameters']):,}",
            *(row[column] for column in columns),
        ]
        for row in rows
    ]
    return markdown(Table(header, body))


def card(family: str) -> str:
    title, drawn, summary = FAMILIES[family]
    names, sizes = [name for name, entry in REGISTRY.items() if entry.family == family], []
    for name in names:
        model = create_model(name, classes=CLASSES["cifar10"])
        counts = count_parameters(model.weights), count_multiply_adds(model)
        sizes.append([f"`{name}`", *(f"{count:,}" for count in counts)])
    rows = [row for row in read_rows().values() if row["model"].split("+")[0] in names]
    columns = ("dataset", "mode", "scale", "seeds", "train_loss", "train_seconds", "hardware")
    if family == "fast":
        argument, note = (
            'weights="cifar10"',
            (
                "Those weights come with the package. They are the files in "
                "[`weights/`](../weights), which `keras.models.load_model` opens too."
            ),
        )
    else:
        argument, note = (
            "classes=10",
            (
                "No CIFAR weights come with this family. `weights=` takes a `.keras` file, a run "
                "folder or an `hf://` address."
            ),
        )
    return (
        f"<!-- Written by tools/zoo.py. -->\n# {title}\n\n{summary} [Models](../../docs/models.md) "
        f"has the layouts and options.\n\n![The stages of {drawn}]({family}.png)\n\n"
        "```python\nimport mcn_keras as mcn\n\n"
        f'model = mcn.create_model("{drawn}", {argument})\n```\n\n{note}\n\n'
        "## Size\n\nAt full width, for 10 classes and one 32 x 32 image.\n\n"
        f"{markdown(Table(['model', 'parameters', 'multiply-adds'], sizes))}\n"
        "## Results\n\nEach name leads to its config. "
        "[The zoo](../README.md) explains the columns.\n\n"
        f"{results_table(rows, '../../', columns)}"
    )


def generated_block(name: str) -> str:
    if name == "headlines":
        rows = [read_rows()[f"training/{config}.toml"] for config in HEADLINES]
        return results_table(rows, "", ("train_seconds", "hardware"))
    parts, sections = [], sections_of(*name.split("/"))
    for section in sections:
        for table in section.tables:
            if measured := [row for row in table.rows if NOT_RUN not in row]:
                parts.append(
                    markdown(Table([table.header[0] or section.title, *table.header[1:]], measured))
                )
    return "\n".join(parts)


def texts() -> dict[Path, str]:
    rows = read_rows()
    found = {
        ROOT / config: config_text(*cell)
        for cell in classifier_cells()
        if (config := config_of(*cell)) in rows
    }
    found |= {ROOT / "zoo" / "cards" / f"{family}.md": card(family) for family in FAMILIES}
    for page in (ROOT / "README.md", ROOT / "docs" / "reproduction.md"):
        text = page.read_text(encoding="utf-8")
        found[page] = GENERATED.sub(lambda x: x[1] + generated_block(x[2]) + x[3], text)
    return found


def draw() -> None:
    figures = {
        f"zoo/cards/{family}": draw_model(create_model(x[1])) for family, x in FAMILIES.items()
    }
    (depth,), (by_size, by_inputs) = (
        sections_of("figure2", "cpu"),
        sections_of("compositional", "cpu"),
    )
    plotted = {"figure2": depth, "compositional": by_size, "dimension": by_inputs}
    figures |= {
        f"docs/pictures/{name}": line_plots(x.plots, x.y_label) for name, x in plotted.items()
    }
    figures["docs/pictures/constructions"] = plot_errors()
    for name, figure in figures.items():
        figure.savefig(ROOT / f"{name}.png", dpi=100)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        record(Path(argument))
    for path, content in texts().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    draw()
