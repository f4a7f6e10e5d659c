import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import small_arrays

import mcn_keras as mcn
from mcn_keras.training import Settings, devices, fit, tf_strategies
from mcn_keras.training.devices import Device
from mcn_keras.training.plan import make_plan

JOB = Path(__file__).with_name("replica_job.py")


def start(backend, job, folder, devices=1, **environment):
    return subprocess.Popen(
        [sys.executable, JOB, job, folder, str(devices)],
        env=os.environ | {"KERAS_BACKEND": backend} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def start_workers(backend, job, folder):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in sockets]}
    tasks = ({"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2))
    return [start(backend, job, folder, TF_CONFIG=json.dumps(task)) for task in tasks]


def finish(processes, code=0):
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [code] * len(processes), outputs
    return outputs


def assert_same(folder, name, reference, tolerance):
    weights, expected = (np.load(folder / f"{x}.npy") for x in (name, reference))
    assert np.abs(weights - expected).max() <= tolerance
    figures, expected = (json.loads((folder / f"{x}.json").read_text()) for x in (name, reference))
    assert (figures["train_images"], figures["validation_images"]) == (25, 11)
    for key in expected.keys() - {"train_seconds"}:
        assert figures[key] == pytest.approx(expected[key], abs=1e-4), key


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_two_devices_and_two_processes_match_one_and_survive_a_kill(backend, tmp_path):
    pytest.importorskip(backend)
    (output,) = finish([start(backend, "local", tmp_path, devices=2)])
    assert "Strategy mirrored: 2 replicas" in output
    assert_same(tmp_path, "mirrored-0", "single-0", 1e-4)
    assert_same(tmp_path, "mirrored-objects-0", "single-objects-0", 1e-4)

    chief, worker = finish(start_workers(backend, "whole", tmp_path))
    assert "process 1 of 2" in chief and "process 2 of 2" in worker
    assert "Model:" in chief and "Model:" not in worker
    assert_same(tmp_path, "whole-0", "single-0", 1e-4)
    assert_same(tmp_path, "whole-1", "whole-0", 0)
    assert len(list((tmp_path / "whole/logs/train").iterdir())) == 1
    assert len((tmp_path / "whole/history.csv").read_text().splitlines()) == 1 + 3
    record = tomllib.loads((tmp_path / "whole/config.toml").read_text())["record"]
    assert (record["strategy"], record["replicas"]) == ("multi-worker", 2)
    keras.models.load_model(tmp_path / "whole/model.keras")

    chief, worker = start_workers(backend, "SIGKILL", tmp_path)
    try:
        finish([worker], -signal.SIGKILL)
    finally:
        chief.kill()
        chief.communicate()
    assert all("Resuming" in x for x in finish(start_workers(backend, "resume", tmp_path)))
    assert_same(tmp_path, "cut-1", "whole-0", 0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_sigterm_to_one_worker_stops_all_at_a_checkpoint(backend, tmp_path):
    pytest.importorskip(backend)
    outputs = finish(start_workers(backend, "SIGTERM", tmp_path), 128 + signal.SIGTERM)
    assert "Run the same command" in outputs[0]
    # With the default recipe and normalisation, the workers still end as one model.
    assert all("Resuming" in x for x in finish(start_workers(backend, "defaults", tmp_path)))
    assert_same(tmp_path, "cut-1", "cut-0", 0)


@pytest.fixture
def fresh_strategies():
    devices._open.cache_clear()
    yield
    devices._open.cache_clear()


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("tpu", "", "needs a TPU, but tensorflow sees only /device:CPU:0"),
        ("mirrored", "", "two or more devices"),
        ("multi-worker", '{"cluster": {"worker": ["a:1"]}}', "two or more workers"),
        ("auto", "{'cluster': 1}", "TF_CONFIG is not usable"),
        ("auto", '{"cluster": {"worker": ["a:1", "b:1"]}}', "TF_CONFIG is not usable.*'type'"),
        ("auto", '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}}', r"not \['ps'\]"),
    ],
)
def test_absent_devices_are_an_error(name, config, cause, monkeypatch, tmp_path):
    monkeypatch.setenv("TF_CONFIG", config)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", None)
    with pytest.raises(ValueError, match=cause):
        mcn.train(out=tmp_path / "run", strategy=name)
    assert not (tmp_path / "run").exists()


def test_auto_asks_the_resolver_only_for_a_named_tpu(monkeypatch, fresh_strategies):
    asked = []

    class Resolver(tf.distribute.cluster_resolver.SimpleClusterResolver):
        def get_tpu_system_metadata(self):
            raise tf.errors.NotFoundError(None, None, "no cores")

    def connect(tpu):
        asked.append(tpu)
        return Resolver(tf.train.ClusterSpec({}))

    monkeypatch.setattr(tf.distribute.cluster_resolver.TPUClusterResolver, "connect", connect)
    assert (tf_strategies.open_strategy("auto").name, asked) == ("single", [])
    monkeypatch.setenv("TPU_NAME", "local")
    # The real TPUStrategy takes that resolver, and finds no cores behind it.
    with pytest.raises(ValueError, match="TPU 'local' cannot be used: no cores"):
        devices.open_strategy("auto")
    assert asked == ["local"]


@pytest.mark.parametrize("name", ["mcn_small", "resnext29_mcn"])
@pytest.mark.slow
def test_the_whole_step_compiles_under_xla_with_static_shapes(name, monkeypatch):
    dataset = mcn.load_dataset(small_arrays())
    model = mcn.create_model(name, width=1 / 64, input_shape=(8, 8, 3), classes=3)
    tpu = Device("tpu", "test", "mixed_bfloat16", jit_compile=True)
    plan = make_plan(Settings(epochs=2, batch_size=8, hard_share=0.5), dataset, model, tpu)
    shapes, step = [], fit.Learner.train_step

    def recording_step(self, data):
        shapes.append([self.jit_compile, *(tuple(part.shape) for part in data)])
        return step(self, data)

    monkeypatch.setattr(fit.Learner, "train_step", recording_step)
    assert np.isfinite(fit.fit(model, dataset, plan).history["loss"]).all()
    assert {str(shape) for shape in shapes} == {"[True, (8, 8, 8, 3), (8,)]"}


def test_a_batch_must_divide_over_the_devices(monkeypatch):
    monkeypatch.setattr(devices.Strategy, "replicas", 3)
    dataset, model = mcn.load_dataset("digits"), mcn.create_model(width=0.1)
    assert make_plan(Settings(), dataset, model).batch_size == 63
    with pytest.raises(ValueError, match="64 cannot be split evenly over 3"):
        make_plan(Settings(batch_size=64), dataset, model)
