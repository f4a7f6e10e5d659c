"""The docs' `python` examples run, their links lead somewhere, and the configs load."""

import csv
import re
from pathlib import Path

import pytest

import mcn_keras as mcn
from mcn_keras.training.settings import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "zoo" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_each_result_has_its_config():
    with (ROOT / "zoo" / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {ROOT / row["config"] for row in rows} == set((ROOT / "training").glob("*.toml"))
    for row in rows:
        settings = read_config(ROOT / row["config"])
        assert (settings["model"], settings["data"]) == (row["model"], row["dataset"])
        assert row["model"] in mcn.list_models()
