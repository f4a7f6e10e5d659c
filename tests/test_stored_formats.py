"""Run folders that released versions wrote. `data/format1` is 8ed8a83's, under Python 3.11.

Both of its folders are the run of `SETTINGS`; the unfinished one got a SIGTERM in its second epoch.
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
