"""Run folders that released versions wrote. `data/format1` is 8ed8a83's, under Python 3.11.

`finished` and `unfinished` are the run of `SETTINGS`; the latter got a SIGTERM in its second epoch.
`own`, `grow` and `tune` were stopped too, and the CSV file beside each is that of the whole run.
"""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import mcn_keras as mcn

FORMAT1 = Path(__file__).parent / "data" / "format1"
SETTINGS = {"width": 1 / 16, "epochs": 3, "limit": 96, "batch_size": 16, "hard_share": 0.5}
SETTINGS |= {"distillation": 0.5, "shift": 1, "precision": "float32"}


@pytest.fixture
def finished(tmp_path):
    return shutil.copytree(FORMAT1 / "finished", tmp_path / "finished")


@pytest.fixture
def unfinished(tmp_path):
    return shutil.copytree(FORMAT1 / "unfinished", tmp_path / "unfinished")


def test_a_finished_folder_opens(finished, tmp_path):
    metrics = json.loads((finished / "metrics.json").read_text())
    result = mcn.evaluate(finished, "digits")
    assert result.accuracy == metrics["test_accuracy"]
    assert result.loss == pytest.approx(metrics["test_loss"], 1e-5)
    served = keras.layers.TFSMLayer(str(finished / "saved_model" / "1"), "serving_default")
    images = mcn.load_dataset("digits").test.images().astype("float32")
    np.testing.assert_equal(served(images)["class_id"].numpy(), result.predicted)
    again = mcn.train(config=finished, out=tmp_path / "again", saved_model=False)
    assert again.metrics["test_loss"] == pytest.approx(metrics["test_loss"], 1e-2)
    with pytest.raises(FileExistsError, match="finished run"):
        mcn.train("mcn_small", "digits", finished, **SETTINGS)


def test_an_unfinished_folder_goes_on_to_the_same_result(finished, unfinished, capsys):
    run = mcn.train("mcn_small", "digits", unfinished, saved_model=False, **SETTINGS)
    assert "Resuming at epoch 2, step 3" in capsys.readouterr().out
    expected = keras.models.load_model(finished / "model.keras").get_weights()
    # Another CPU rounds differently.
    for ours, theirs in zip(run.model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)
    ours, theirs = (
        np.genfromtxt(x / "history.csv", delimiter=",", names=True) for x in (unfinished, finished)
    )
    for key in theirs.dtype.names:
        np.testing.assert_allclose(ours[key], theirs[key], 1e-3)


@pytest.mark.slow
def test_an_unfinished_folder_is_found_only_by_its_own_settings(unfinished, monkeypatch, capsys):
    monkeypatch.chdir(unfinished.parent)
    Path("runs").mkdir()
    folder = unfinished.rename("runs/mcn_small-digits")
    assert mcn.train(saved_model=False, **SETTINGS | {"shift": None}).folder != folder
    assert "shift was 1 and is now 0" in capsys.readouterr().out
    assert mcn.train(saved_model=False, **SETTINGS).folder == folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "command", "options"),
    [
        ("own", "train", {"epochs": 2, "fine_tune_epochs": 2, "saved_model": False}),
        ("grow", "train_deeper", {"epochs": 2, "max_blocks": 2, "saved_model": False}),
        ("tune", "tune", {"epochs": 1, "trials": 2, "width": 0.06}),
    ],
)
def test_the_other_commands_go_on_to_the_same_result(name, command, options, tmp_path, capsys):
    folder = shutil.copytree(FORMAT1 / name, tmp_path / name)
    model = "mcn_small" if name == "tune" else FORMAT1 / "mine.keras"
    getattr(mcn, command)(model, "digits", folder, limit=96, batch_size=16, **options)
    output = capsys.readouterr().out
    assert output.count("after 1 epochs") == 2 if name == "tune" else "Resuming" in output
    files = folder / ("trials.csv" if name == "tune" else "history.csv"), FORMAT1 / f"{name}.csv"
    ours, theirs = (np.genfromtxt(x, delimiter=",", names=True)["val_loss"] for x in files)
    np.testing.assert_allclose(ours, theirs, 1e-2)
