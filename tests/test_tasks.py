"""Regression and multi-label runs, on images, vectors and series."""

import json

import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, pixels
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from sklearn.metrics import f1_score, r2_score
from typer.testing import CliRunner

import mcn_keras as mcn
from mcn_keras.tasks import CrossEntropy
from mcn_keras_cli.commands import app

QUIET = {"saved_model": False, "verbose": False}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def served(run, x):
    return layers.TFSMLayer(str(run.folder / "saved_model/1"), "serving_default")(
        x.astype("float32")
    )


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (np.arange(60) % 3, "classification"),
        ((np.arange(60) % 3).astype(float), "classification"),
        (np.eye(3)[np.arange(60) % 3], "classification"),
        (np.array(["a", "b"] * 30), "classification"),
        (normal(60, 3) > 0, "multilabel"),
        (normal(60), "regression"),
        (normal(60, 2), "regression"),
        (np.arange(60) * 1000 + 5, "regression"),
    ],
)
def test_the_task_is_found_from_the_labels(labels, task):
    assert mcn.load_dataset((normal(60, 4), labels)).task == task


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_value_that_is_not_finite_is_named_by_its_row(value, side):
    pair = [normal(40, 4), normal(40, 2)]
    pair[side][17, 1] = value
    with pytest.raises(ValueError, match="row 17"):
        mcn.train(data=tuple(pair))


def test_lengths_that_differ_are_named_by_their_row():
    with pytest.raises(ValueError, match="row 39 has no partner"):
        mcn.train(data=(normal(40, 4), normal(39)))
    with pytest.raises(ValueError, match="Row 2 of x_train"):
        mcn.train(data=([normal(9, 2), normal(9, 2), normal(8, 2)], [0, 1, 0]))


@given(st.integers(0, 2**16), st.floats(0, 0.9), st.booleans())
def test_cross_entropy_follows_its_definition(seed, smoothing, from_logits):
    logits, labels = 10 * normal(6, 4, seed=seed), np.arange(6) % 4
    wanted = (1 - smoothing) * np.eye(4)[labels] + smoothing / 4
    expected = -(wanted * log_softmax(logits, axis=1)).sum(axis=1).mean()
    output = logits if from_logits else softmax(logits, axis=1)
    for targets in (labels, np.eye(4)[labels]):
        assert float(CrossEntropy(from_logits, smoothing)(targets, output)) == pytest.approx(
            expected, 1e-4
        )


@pytest.mark.slow
def test_friedman_in_any_units():
    x, y = make_friedman1(4000, noise=0.5, random_state=1)
    x, y = x * np.geomspace(1e-3, 1e4, 10) + np.geomspace(1e-2, 1e5, 10), 1e4 * y - 3e6
    run = mcn.train(data=(x, y), verbose=False)
    test = run.dataset.test.rows
    answers = keras.models.load_model(run.folder / "model.keras").predict(x[test], verbose=0)
    assert run.model.name == "dense_mcn"
    assert run.metrics["test_r2"] == pytest.approx(r2_score(y[test], answers), 1e-5)
    assert run.metrics["test_r2"] > 0.97


@pytest.mark.slow
def test_three_labels_from_the_digits():
    digits = load_digits()
    y = np.stack(
        [digits.target % 2 == 0, digits.target > 4, np.isin(digits.target, [0, 6, 8, 9])], 1
    )
    run = mcn.train(data=(digits.data, y), verbose=False)
    test = run.dataset.test.rows
    answers = array(served(run, digits.data[test])["probabilities"]) > 0.5
    assert run.metrics["test_macro_f1"] == pytest.approx(
        f1_score(y[test], answers, average="macro")
    )
    assert run.metrics["test_macro_f1"] > 0.93


def inputs_and_signal(kind):
    if kind == "images":
        levels = pixels(240, 1, 1, 3) // 2
        return levels + pixels(240, 8, 8, 3, seed=1) // 8, (levels[:, 0, 0, :2] - 64.0) / 37
    signal = normal(240, 2)
    x = signal if kind == "vectors" else signal[:, None] + 0.1 * normal(240, 12, 2, seed=1)
    return 1000 + 50 * x, signal


@pytest.mark.parametrize("task", ["regression", "multilabel"])
@pytest.mark.parametrize(
    "kind", ["vectors", *(pytest.param(x, marks=pytest.mark.slow) for x in ("series", "images"))]
)
def test_each_task_trains_reports_and_exports_in_the_users_units(kind, task):
    x, signal = inputs_and_signal(kind)
    y = signal * [1e-3, 1e3] + [5e-3, -7e3] if task == "regression" else signal > 0
    run = mcn.train(data=(x, y), width=0.25, epochs=15, verbose=False)
    test, model = run.dataset.test.rows, keras.models.load_model(run.folder / "model.keras")
    answers = array(model(x[test].astype("float32")))
    if task == "regression":
        assert (r2_score(y[test], answers, multioutput="raw_values") > 0.85).all()
    else:
        assert f1_score(y[test], answers > 0.5, average="macro") > 0.85
    output = served(run, x[test])["outputs" if task == "regression" else "probabilities"]
    np.testing.assert_allclose(output, answers, 1e-3, 1e-5)
    scores = mcn.evaluate(run.folder, run.dataset).scores
    assert {f"test_{key}": value for key, value in scores.items()}.items() <= run.metrics.items()
    assert ("R²" if task == "regression" else "macro F1") in (
        run.folder / "report.html"
    ).read_text()


@pytest.mark.every_backend
def test_a_regression_learns_on_every_backend():
    x, signal = inputs_and_signal("vectors")
    assert (
        mcn.train(data=(x, 300 + signal[:, 0]), epochs=10, width=0.25, **QUIET).metrics["test_r2"]
        > 0.9
    )


def test_the_commands_take_vectors():
    def invoke(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    x = normal(60, 3)
    np.savez(
        "table.npz", x_train=x, y_train=np.arange(60) % 5, x_test=x[:9], y_test=np.arange(9) % 5
    )
    np.save("rows.npy", x[:2])
    assert "for a regression" in invoke(
        "train --data table.npz --task regression --epochs 1 --out run"
    )
    assert invoke("evaluate run --data table.npz").startswith("R² ")
    lines = [json.loads(line) for line in invoke("predict run rows.npy --json").splitlines()]
    assert_close(
        np.array([line["values"] for line in lines]),
        array(keras.models.load_model("run/model.keras")(x[:2])),
    )
    assert invoke("predict run rows.npy").startswith("rows.npy:0\t")


@pytest.mark.parametrize("how", ["as it is", "head", "weights", "grow"])
@pytest.mark.slow
def test_a_trained_regression_starts_from_its_own_answers_on_other_data(how):
    x, signal = inputs_and_signal("vectors")
    first = mcn.train(data=(x, 300 + 9 * signal[:, 0]), epochs=3, width=0.25, **QUIET)
    data, options = (x + 40, 500 + signal[:, 1]), {"epochs": 1, "learning_rate": 0.0} | QUIET
    if how == "grow":
        run = mcn.train_deeper(first.folder, data, max_blocks=1, **options)
    elif how == "weights":
        run = mcn.train(data=data, weights=first.folder, **options)
    else:
        run = mcn.train(first.folder, data, head=how == "head", **options)
    assert_close(run.model(x), array(first.model(x)))


@pytest.mark.slow
def test_a_regression_is_tuned_by_its_error():
    x, signal = inputs_and_signal("vectors")
    search = mcn.tune(data=(x, signal), trials=2, epochs=2, width=0.1, verbose=False)
    run = mcn.train(data=(x, signal), config=search.folder / "best.toml", **QUIET)
    assert run.history["val_mae"][-1] == pytest.approx(min(row["val_mae"] for row in search.trials))


@pytest.mark.slow
def test_a_small_noisy_table_keeps_its_best_epoch():
    run = mcn.train(data=load_diabetes(return_X_y=True), **QUIET)
    losses = run.history["val_loss"]
    assert run.metrics["epochs"] == 1 + np.argmin(losses) < len(losses)
    assert run.metrics["validation_mae"] == pytest.approx(
        run.history["val_mae"][np.argmin(losses)], 1e-4
    )
