"""Rendering HTML pages, and the tables and plots that an experiment's page is made of."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from mcn_keras.report import plots
from mcn_keras.report.plots import Plot

NOT_RUN = "not run"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Section(NamedTuple):
    title: str
    note: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    y_label: str = ""


def render(template: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mcn_keras.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values).encode(errors="xmlcharrefreplace")


def write_experiment(
    path: Path, title: str, scale: str, sections: Sequence[Section], records: Sequence[object]
) -> None:
    pictures = [
        x.plots and plots.svg_address(plots.line_plots(x.plots, x.y_label)) for x in sections
    ]
    shown = list(zip(sections, pictures, strict=True))
    path.write_bytes(
        render("experiment.html", title=title, scale=scale, sections=shown, records=records)
    )
