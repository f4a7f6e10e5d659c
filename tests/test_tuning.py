import csv
import gc
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import keras
import keras_tuner
import numpy as np
import pytest
from helpers import small_arrays
from PIL import Image

import mcn_keras as mcn
from mcn_keras.training.settings import read_config
from mcn_keras.tuning import search

OPTIONS = {"width": 1 / 16, "epochs": 2, "verbose": False}
MAIN = "import mcn_keras_cli; mcn_keras_cli.main()"


def tune(out, **changes):
    return mcn.tune(changes.pop("model", "mcn_small"), small_arrays(), out, **OPTIONS | changes)


@pytest.fixture
def scripted(monkeypatch):
    """Stands in for training: accuracy peaks at a rate of 0.3. Collects the plans that it gets."""
    plans = []

    def fit(model, dataset, plan, *_, **__):
        plans.append(plan)
        if len(plans) == getattr(fit, "interrupt_at", None):
            raise KeyboardInterrupt
        scores = {
            "val_accuracy": [1 - abs(plan.learning_rate - 0.3)],
            "val_loss": [1 / plan.epochs],
        }
        return SimpleNamespace(history=scores, kept=1)

    fit.plans = plans
    monkeypatch.setattr(search, "fit", fit)
    return fit


@pytest.mark.slow
def test_the_best_config_trains_to_the_score_that_it_had(tmp_path):
    result = tune(tmp_path / "search", trials=2, validation_share=0.4)
    assert [row["trial"] for row in result.trials] == ["untuned", 0, 1]
    best = max(result.trials, key=lambda row: (row["val_accuracy"], -row["val_loss"]))
    config = tmp_path / "search" / "best.toml"
    run = mcn.train(data=small_arrays(), out=tmp_path / "run", config=config, verbose=False)
    assert run.history["val_loss"][-1] == pytest.approx(best["val_loss"])
    assert Image.open(tmp_path / "search" / "trials.png").width > 1000


@pytest.mark.parametrize(("tuner", "count"), [("random", 4), ("bayesian", 4), ("hyperband", 6)])
@pytest.mark.slow
def test_each_tuner_resumes_and_picks_the_best(tuner, count, scripted, tmp_path):
    options = {"tuner": tuner, "trials": 4, "epochs": 3, "blocks": 1, "precision": "mixed_float16"}
    scripted.interrupt_at = 3
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path, **options)
    result = tune(tmp_path, **options)
    # Beyond the trials: the interrupted one, and the untuned settings.
    assert len(scripted.plans) == count + 2 and scripted.plans[2] == scripted.plans[3]
    assert {plan.precision for plan in scripted.plans} == {"mixed_float16"}
    with (tmp_path / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == count + 1 and "blocks" not in rows[0]
    nearest = min((plan.learning_rate for plan in scripted.plans), key=lambda x: abs(x - 0.3))
    assert read_config(tmp_path / "best.toml").get("learning_rate", 0.2) == nearest
    assert result.best.blocks == 1


def test_a_changed_search_is_refused_and_a_longer_one_goes_on(scripted, tmp_path):
    tune(tmp_path, trials=1)
    for changes, cause in (({"epochs": 5}, "epochs was 2"), ({"tuner": "bayesian"}, "tuner was")):
        with pytest.raises(FileExistsError, match=cause):
            tune(tmp_path, trials=1, **changes)
    assert len(tune(tmp_path, trials=2).trials) == len(scripted.plans) == 3
    with pytest.raises(FileExistsError, match="search"):
        mcn.train(data=small_arrays(), out=tmp_path)


@pytest.mark.slow
def test_a_kill_while_keras_tuner_writes_loses_no_trial(scripted, tmp_path):
    first = tune(tmp_path, trials=3)
    (tmp_path / "keras_tuner" / "oracle.json").write_text('{"ongoing')
    assert tune(tmp_path, trials=3).trials == first.trials and len(scripted.plans) == 4


@pytest.mark.slow
def test_trained_weights_keep_their_blocks(scripted, tmp_path):
    options = {"epochs": 1, "width": 0.1, "blocks": 2, "taps": 3, "verbose": False}
    run = mcn.train("mcn_small", small_arrays(), tmp_path / "run", **options)
    result = tune(tmp_path / "search", trials=1, weights=run.folder, width=None)
    assert (result.best.blocks, result.best.taps) == (2, 3) and "max_share" not in result.trials[0]


def test_an_error_in_a_trial_ends_the_search_with_its_cause(monkeypatch, tmp_path):
    monkeypatch.setattr(search, "fit", lambda *_, **__: open(tmp_path / "missing"))  # noqa: PTH123, SIM115
    with pytest.raises(FileNotFoundError, match="missing"):
        tune(tmp_path)


@pytest.mark.slow
def test_twenty_trials_leave_no_model_or_graph_behind(tmp_path):
    def alive():
        gc.collect()
        kinds = ("Functional", "FuncGraph")
        return [sum(type(x).__name__ == kind for x in gc.get_objects()) for kind in kinds]

    options = {"epochs": 1, "blocks": 1, "taps": 1}
    tune(tmp_path, trials=1, **options)
    before = alive()
    tune(tmp_path, trials=21, **options)
    assert (np.array(alive()) <= np.array(before) + 2).all()


@pytest.mark.slow
def test_the_hypermodel_keeps_the_policy_under_a_stock_tuner(tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    hypermodel = mcn.tuning.MCNHyperModel(classes=3, input_shape=(8, 8, 3), width=1 / 16)
    tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", 1, seed=1, directory=tmp_path)
    data = small_arrays()
    held_out = data["x_test"], data["y_test"]
    tuner.search(data["x_train"], data["y_train"], validation_data=held_out, verbose=0)
    values, (model,) = tuner.get_best_hyperparameters()[0].values, tuner.get_best_models()
    blocks = [layer for layer in model.layers if isinstance(layer, mcn.MCNBlock)]
    assert len(values) == 7 and len(blocks) == 2 * values["blocks"]
    assert {(x.kernel_size, x.compute_dtype) for x in blocks} == {
        (values["kernel_size"], "bfloat16")
    }


@pytest.mark.slow
def test_two_workers_share_a_search_through_the_chief(tmp_path):
    np.savez(tmp_path / "data.npz", **small_arrays())
    with socket.create_server(("127.0.0.1", 0)) as free:
        chief = {
            "KERASTUNER_ORACLE_IP": "127.0.0.1",
            "KERASTUNER_ORACLE_PORT": str(free.getsockname()[1]),
        }
    arguments = "tune --data data.npz --out search --trials 4 --epochs 1 --width 0.1".split()  # noqa: SIM905
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", MAIN, *arguments],
            env=os.environ | chief | {"KERASTUNER_TUNER_ID": name},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for name in ("chief", "tuner0", "tuner1")
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0], outputs
    counts = [output.count("after 1 epochs") for output in outputs]
    assert counts[0] == 1 and sum(counts[1:]) == 4 and all(counts), outputs
    assert len((tmp_path / "search/trials.csv").read_text().splitlines()) == 1 + 5
    assert read_config(tmp_path / "search/best.toml")["epochs"] == 1
