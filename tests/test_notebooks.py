import importlib.util
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "training" / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    if path.stem != "gpu_and_tpu" and not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    monkeypatch.setenv("MCN_NOTEBOOK_SMALL", "1")
    notebook = nbformat.read(path, 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(tmp_path.rglob("metrics.json"))


def test_the_list_without_tensorflow_is_the_rest_of_the_dependencies():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = (ROOT / "training/notebooks/without-tensorflow.txt").read_text().splitlines()[1:]
    assert listed == [x for x in needed if not x.startswith(("tensorflow", "importlib-resources"))]
