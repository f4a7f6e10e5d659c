import json
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import small_arrays
from PIL import Image
from typer.testing import CliRunner

import mcn_keras as mcn
from mcn_keras_cli.commands import app

MAIN = "import mcn_keras_cli; mcn_keras_cli.main()"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_help_and_usage_errors_need_no_keras(python):
    hidden = ["keras", "numpy", "mcn_keras"]
    assert (
        "--freeze-backbone"
        in python(MAIN, "train", "--help", without=hidden, COLUMNS="120", TERM="dumb").stdout
    )
    result = python(MAIN, "train", "--epochs", "many", without=hidden, check=False)
    assert result.returncode == 2 and "Traceback" not in result.stderr


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_has_help(name):
    result = invoke(name, "--help")
    assert result.exit_code == 0 and f" {name} " in result.stdout and "--help" in result.stdout


def test_evaluate_predict_export_and_list(digits_run, tmp_path):
    model, test = digits_run.folder / "model.keras", mcn.load_dataset("digits").test
    figures = json.loads(invoke("evaluate", model, "--data", "digits", "--json").stdout)
    assert figures["accuracy"] == digits_run.metrics["test_accuracy"]
    Image.fromarray(test.images([0])[0, ..., 0]).save(image := tmp_path / "é.png")
    answer = json.loads(invoke("predict", model, tmp_path, "--json").stdout)
    assert (answer["path"], answer["label"]) == (str(image), str(test.labels[0]))
    assert sum(answer["probabilities"].values()) == pytest.approx(1)
    assert invoke("export", model, tmp_path / "plain.keras", "--format", "keras").exit_code == 0
    assert (
        invoke("predict", tmp_path / "plain.keras", image).stdout.split("\t")[1] == answer["label"]
    )
    assert [line.split()[0] for line in invoke("list").stdout.splitlines()] == mcn.list_models()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --model mcn_smal", "Did you mean 'mcn_small'"),
        ("train --data missing.npz", "no file or folder missing.npz"),
        ("train --config missing.toml", "missing.toml: No such file"),
        ("train --width 0", "width"),
        ("evaluate missing.keras --data digits", "no model file missing.keras"),
        ("predict missing.keras .", "holds no images"),
        ("export missing.keras out --format kears", "Did you mean 'keras'"),
        ("list zzz", "No model matches"),
    ],
)
def test_errors_name_their_cause_and_write_nothing(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke(*arguments.split())
    assert result.exit_code == 1 and cause in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_training_is_quiet_and_numbers_its_default_folders(python, tmp_path):
    (tmp_path / "runs" / "mcn_small-digits").mkdir(parents=True)
    result = python(MAIN, "train", "--epochs", 1, "--limit", 64, "--width", 0.1, cwd=tmp_path)
    assert result.stderr == ""
    assert str(Path("runs/mcn_small-digits-2/report.html")) in result.stdout
    metrics = json.loads((tmp_path / "runs/mcn_small-digits-2/metrics.json").read_text())
    assert metrics["train_images"] == 64


@pytest.mark.slow
def test_jax_trains_without_tensorflow_and_leaves_the_export(python, tmp_path):
    pytest.importorskip("jax")
    np.savez(tmp_path / "data.npz", **small_arrays())
    arguments = ["train", "--data", "data.npz", "--out", "my run", "--epochs", 1, "--width", 0.1]
    hidden = ["tensorflow", "tensorflow_datasets"]
    result = python(MAIN, *arguments, cwd=tmp_path, without=hidden, KERAS_BACKEND="jax")
    assert "mcn export 'my run/model.keras' 'my run/saved_model'" in result.stdout
    assert any((tmp_path / "my run" / "logs" / "train").iterdir())
    assert invoke("export", tmp_path / "my run", tmp_path / "my run/saved_model").exit_code == 0
    assert (tmp_path / "my run/saved_model/1/saved_model.pb").exists()
