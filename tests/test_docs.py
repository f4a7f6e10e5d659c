"""The docs' `python` examples run, their links lead somewhere, and the code is as they say."""

import re
from pathlib import Path

import pytest
from helpers import photo

import mcn_keras as mcn

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("zoo/**/*.md")),
    *sorted((ROOT / "docs").glob("*.md")),
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo().save("cat.jpg")
    text = page.read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_covers_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    modules = (mcn, mcn.layers, mcn.models, mcn.theory, mcn.training, mcn.tuning)
    names = {name for module in modules for name in module.__all__}
    assert not {name for name in names if not re.search(rf"[`.]{name}\b", text)}


def test_imports_point_one_way():
    """The order is the one that the architecture page lists."""
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", text.split("## ")[1], re.MULTILINE)
    for path in (ROOT / "mcn_keras").glob("**/*.py"):
        own = Path(path.relative_to(ROOT / "mcn_keras").parts[0]).stem
        if own != "__init__":
            found = re.findall(r"(?:from|import) mcn_keras\.?(\w*)", path.read_text("utf-8"))
            assert set(found) <= set(order[: order.index(own) + 1]), path
