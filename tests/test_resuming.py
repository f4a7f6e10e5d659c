import contextlib
import errno
import itertools
import json
import os
import signal
import sys
import time

import keras
import numpy as np
import pytest
from helpers import normal, small_arrays

import mcn_keras as mcn
from mcn_keras.data import splitting
from mcn_keras.signals import signals
from mcn_keras.training import callbacks, checkpoints, plan, trainer
from mcn_keras.training.devices import Device

OPTIONS = {"width": 1 / 16, "epochs": 3, "batch_size": 4, "shift": 1, "hard_share": 0.5}
OPTIONS["distillation"] = 0.5


def train(out, model="mcn6", data=None, **changes):
    return mcn.train(model, data or small_arrays(), out, **OPTIONS | changes)


def assert_same_run(actual, expected):
    np.testing.assert_equal(actual.model.get_weights(), expected.model.get_weights())
    for key, values in expected.history.items():
        assert actual.history[key] == pytest.approx(values, 1e-5)
    rows = (actual.folder / "history.csv").read_text().splitlines()[1:]
    assert [int(row.split(",")[0]) for row in rows] == [
        *range(1, len(expected.history["loss"]) + 1)
    ]


@pytest.fixture(autouse=True)
def no_export(monkeypatch):
    monkeypatch.setattr(trainer, "has_tensorflow", lambda: False)


@pytest.fixture
def signal_at(monkeypatch):
    """Sends a signal as a given step begins, counting over all starts."""

    def arrange(step, number=signal.SIGINT):
        begin, steps = callbacks.StopIfNonFinite.on_train_batch_begin, iter(range(1, 10**6))

        def begin_and_signal(self, *arguments, **options):
            if next(steps) == step:
                signal.raise_signal(number)
            begin(self, *arguments, **options)

        monkeypatch.setattr(callbacks.StopIfNonFinite, "on_train_batch_begin", begin_and_signal)

    return arrange


@pytest.mark.every_backend
def test_ctrl_c_saves_mid_epoch_and_the_same_call_goes_on(tmp_path, monkeypatch, signal_at, capsys):
    monkeypatch.chdir(tmp_path)
    before = signal.getsignal(signal.SIGINT)
    expected = train("whole")
    signal_at(10)
    with pytest.raises(KeyboardInterrupt):
        train(None)
    assert "Run the same command to go on" in capsys.readouterr().out
    resumed = train(None)
    assert "Resuming at epoch 2, step 2" in capsys.readouterr().out
    assert_same_run(resumed, expected)
    assert [folder.name for folder in (tmp_path / "runs").iterdir()] == [resumed.folder.name]
    assert not (resumed.folder / "checkpoints").exists()
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize(("epoch", "saved"), [(1, (2, 0)), (2, (3, 0))])
def test_a_signal_between_epochs_is_heeded_and_loses_no_step(epoch, saved, tmp_path, monkeypatch):
    numbers = itertools.count()

    def log(self, logs):
        if next(numbers) == epoch:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(checkpoints.Journal, "log", log)
    monkeypatch.setattr(checkpoints, "MAX_TIME_ON_CHECKPOINTS", 1e-9)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    progress = checkpoints.Checkpoint.read(tmp_path / "checkpoints" / "stage1.npz")
    assert (progress.epoch.number, progress.step) == saved


def own_model():
    keras.utils.set_random_seed(1)
    parts = [keras.layers.Conv2D(256, 3, 2), keras.layers.GlobalAveragePooling2D()]
    rescale = keras.layers.Rescaling(1 / 255)
    return keras.Sequential([keras.Input((8, 8, 3)), rescale, *parts, keras.layers.Dense(5)])


@pytest.mark.parametrize("step", [11, 21], ids=["on cached features", "while fine-tuning"])
@pytest.mark.slow
def test_sigterm_keeps_dropouts_state_and_earlier_stages(tmp_path, signal_at, step):
    options = {"width": None, "shift": 0, "fine_tune_epochs": 1, "input_scale": "0-255"}
    expected = train(tmp_path / "whole", own_model(), **options)
    assert any(isinstance(layer, keras.layers.Dropout) for layer in expected.model.layers)
    signal_at(step, signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "cut", own_model(), **options)
    assert_same_run(train(tmp_path / "cut", own_model(), **options), expected)


@pytest.mark.slow
def test_growing_resumes_with_its_best_model(tmp_path, signal_at, monkeypatch):
    monkeypatch.setattr("mcn_keras.training.trainer.MIN_GAIN", -1)
    base = train(tmp_path / "base", epochs=1).model

    def grow(name):
        return mcn.train_deeper(base, small_arrays(), tmp_path / name, max_blocks=2, epochs=6)

    expected = grow("whole")
    assert len(expected.metrics["growth"]) == 3
    signal_at(15)
    with pytest.raises(KeyboardInterrupt):
        grow("cut")
    resumed = grow("cut")
    assert resumed.metrics["growth"] == expected.metrics["growth"]
    assert_same_run(resumed, expected)


def interrupted(signal_at, step, *arguments, **options):
    signal_at(step)
    with pytest.raises(KeyboardInterrupt):
        train(*arguments, **options)


@pytest.mark.slow
def test_a_resumed_run_keeps_what_was_found_and_its_rows(tmp_path, signal_at, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = train("whole")
    interrupted(signal_at, 10, None)
    other = "float32" if expected.settings.precision != "float32" else "mixed_float16"
    monkeypatch.setattr(plan, "detect_device", lambda: Device("gpu", "another", other, False))
    monkeypatch.setattr(plan, "PACE_OTHERWISE", plan.Pace(20, rate_scale=0.1, jitter=0.5))
    monkeypatch.setattr(splitting, "STIR", np.uint64(3))
    resumed = train(None)
    assert resumed.settings == expected.settings and resumed.folder.name == "mcn6-arrays"
    np.testing.assert_equal(resumed.dataset.validation.rows, expected.dataset.validation.rows)
    assert_same_run(resumed, expected)


def test_a_setting_that_is_no_longer_given_starts_another_run(
    tmp_path, signal_at, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    interrupted(signal_at, 3, None, learning_rate=0.01)
    assert train(None).folder.name == "mcn6-arrays-2"
    assert "learning_rate was 0.01 and is now 0.2" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.every_backend
def test_callbacks_and_metrics_go_on_where_they_were(tmp_path, signal_at):
    def objects():
        options = {"monitor": "val_loss", "min_delta": 100}
        stop = keras.callbacks.EarlyStopping(**options, patience=4, restore_best_weights=True)
        slow = keras.callbacks.ReduceLROnPlateau(**options, patience=2)
        metrics = [keras.metrics.F1Score("macro", name="f1")]
        return {"callbacks": [stop, slow], "metrics": metrics, "epochs": 9}

    expected = train(tmp_path / "whole", **objects())
    assert (len(expected.history["loss"]), expected.metrics["epochs"]) == (5, 1)
    interrupted(signal_at, 19, tmp_path / "cut", **objects())
    with pytest.raises(FileExistsError, match="the loss changed"):
        train(tmp_path / "cut", **objects(), loss="categorical_hinge", distillation=None)
    assert_same_run(train(tmp_path / "cut", **objects()), expected)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
@pytest.mark.slow
def test_the_other_tasks_resume(task, tmp_path, signal_at):
    x = normal(200, 5)
    data = x, 50 + 9 * x[:, :2] if task == "regression" else x[:, :3] > 0
    options = {"epochs": 3, "batch_size": 4, "verbose": False}
    expected = mcn.train(data=data, out=tmp_path / "whole", **options)
    signal_at(5)
    with pytest.raises(KeyboardInterrupt):
        mcn.train(data=data, out=tmp_path / "cut", **options)
    assert checkpoints.Checkpoint.read(tmp_path / "cut/checkpoints/stage1.npz").step == 16
    assert_same_run(mcn.train(data=data, out=tmp_path / "cut", **options), expected)


@pytest.mark.parametrize("swallow", ["in __del__", "by a library"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_whose_exception_is_swallowed_still_stops(number, swallow):
    class Finalized:
        def __del__(self):
            signal.raise_signal(number)

    went_on = False
    with pytest.raises((KeyboardInterrupt, SystemExit)), signals.heeded():
        if swallow == "in __del__":
            Finalized()
            for _ in range(3000):
                time.sleep(0.01)
            went_on = True
        with contextlib.suppress(BaseException):
            signal.raise_signal(number)
    assert not went_on and signals.number == 0


def test_changes_are_refused_by_name_and_leave_the_folder_alone(tmp_path, signal_at):
    signal_at(3)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.name != ".lock"}
    arrays = small_arrays()
    for changes, cause in (
        ({"epochs": 4}, "epochs was 3 and is now 4"),
        ({"model": "mcn7"}, "model was 'mcn6' and is now 'mcn7'"),
        ({"data": small_arrays(x_train=arrays["x_train"] ^ 1)}, "the training images changed"),
        ({"data": small_arrays(class_names=list("abc"))}, "the class names changed"),
    ):
        with pytest.raises(FileExistsError, match=cause):
            train(tmp_path, **changes)
    assert {path: path.read_bytes() for path in before} == before
    file = tmp_path / "checkpoints" / "stage1.npz"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"stage1\.npz is damaged"):
        train(tmp_path)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    expected, save = train(tmp_path / "whole"), np.savez

    def save_once(file, *arrays, **named):
        if not (tmp_path / "cut/checkpoints/stage1.npz").exists():
            return save(file, *arrays, **named)
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", save_once)
        with pytest.raises(OSError, match=r"No space left.*stage1\.npz"):
            train(tmp_path / "cut")
    (kept,) = (tmp_path / "cut/checkpoints").iterdir()
    assert checkpoints.Checkpoint.read(kept).epoch.number == 1
    assert_same_run(train(tmp_path / "cut"), expected)


def test_a_run_that_stopped_while_writing_its_results_finishes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "render_report", lambda *_, **__: sys.exit(1))
        with pytest.raises(SystemExit):
            train(tmp_path)
    seconds = json.loads((tmp_path / "metrics.json").read_text())["train_seconds"]
    monkeypatch.setattr(checkpoints.Journal, "save", None)
    assert train(tmp_path).metrics["train_seconds"] > seconds / 2
    assert (tmp_path / "report.html").exists()


# Importing once and forking for each start makes a kill cost two seconds, not ten.
KILLED = """
import os, signal, sys, time
import numpy as np
import mcn_keras as mcn
from mcn_keras.training import checkpoints, trainer

checkpoints.SECONDS_BETWEEN_CHECKPOINTS, checkpoints.MAX_TIME_ON_CHECKPOINTS = 0.02, 1
trainer.has_tensorflow = lambda: False
folder, savez, log = sys.argv[1], np.savez, checkpoints.Journal.log


def start(out, mid_write=False, delay=None):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def save_and_arm(file, *arrays, **named):
        savez(file, *arrays, **named)
        if armed and mid_write:
            file.truncate(file.tell() // 2)
            die()
        if delay and not armed:
            signal.signal(signal.SIGALRM, die)
            signal.setitimer(signal.ITIMER_REAL, delay)
        armed.append(True)

    armed, np.savez = [], save_and_arm
    options = {"width": 0.1, "epochs": 40, "limit": 256, "shift": 1, "hard_share": 0.5}
    options["distillation"] = 0.5
    mcn.train("mcn_small", f"{folder}/digits.npz", f"{folder}/{out}", verbose=False, **options)
    os._exit(0)


random = np.random.default_rng(0)
codes = [start("cut", trial % 4 == 0, random.uniform(0.001, 0.08)) for trial in range(20)]
assert codes == [-signal.SIGKILL] * 20, codes
assert start("cut") == start("whole") == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_twenty_kills_change_no_weight(python, tmp_path):
    digits = mcn.load_dataset("digits")
    splits = {"train": digits.train, "test": digits.test}
    arrays = {f"x_{k}": x.images() for k, x in splits.items()} | {
        f"y_{k}": x.labels for k, x in splits.items()
    }
    np.savez(tmp_path / "digits.npz", **arrays)
    python(KILLED, tmp_path)
    cut, whole = (keras.models.load_model(tmp_path / x / "model.keras") for x in ("cut", "whole"))
    np.testing.assert_equal(cut.get_weights(), whole.get_weights())
    cut, whole = (
        np.loadtxt(tmp_path / x / "history.csv", delimiter=",", skiprows=1)
        for x in ("cut", "whole")
    )
    np.testing.assert_allclose(cut, whole, 1e-5)
