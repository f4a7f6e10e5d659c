"""One process of a distributed test: `python replica_job.py JOB FOLDER DEVICES`."""

import json
import os
import signal
import sys
from pathlib import Path

job, folder, devices = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
if os.environ["KERAS_BACKEND"] == "jax":
    sys.modules["tensorflow"] = None
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={devices}"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
else:
    import tensorflow as tf

    configurations = [tf.config.LogicalDeviceConfiguration()] * devices
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], configurations)

import keras  # noqa: E402
import numpy as np  # noqa: E402
from helpers import coloured  # noqa: E402

import mcn_keras as mcn  # noqa: E402
from mcn_keras.training import checkpoints, trainer  # noqa: E402
from mcn_keras.training.optimizers import LossScaleOptimizer  # noqa: E402

# Three batches and one image to train on, and an odd number to validate on.
images, labels = coloured(each=12)
DATA = {"x_train": images, "y_train": labels, "x_test": images[::3], "y_test": labels[::3]}
OPTIONS = {
    "width": 1 / 16,
    "epochs": 3,
    "batch_size": 8,
    "validation_share": 0.3,
    "hard_share": 0.7,
    "distillation": 0.5,
    "recipe": "paper",
    "learning_rate": 1e-3,
    "precision": "float32",
    "sync_batch_norm": True,
}


def train(name, **changes):
    run = mcn.train("mcn_small", DATA, folder / name, **OPTIONS | changes)
    weights = np.concatenate([weight.ravel() for weight in run.model.get_weights()])
    np.save(folder / f"{name}-{rank}.npy", weights)
    (folder / f"{name}-{rank}.json").write_text(json.dumps(run.history | run.metrics))


def after_first_epoch(number):
    """Has the second worker send itself a signal."""
    log = checkpoints.Journal.log

    def log_and_signal(self, logs):
        log(self, logs)
        if rank == 1 and len(self.history["loss"]) == 1 + (number == signal.SIGKILL):
            signal.raise_signal(number)

    checkpoints.Journal.log = log_and_signal


def overflow():
    """The loss is the weight times the input, and one replica at a time gets an infinite input."""
    strategy = mcn.training.open_strategy()
    with strategy.scope():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), dense])
        optimizer = LossScaleOptimizer(keras.optimizers.SGD(0.25), initial_scale=8.0)
        model.compile(optimizer, lambda _, output: output)
        steps = np.array([[1, np.inf], [np.inf, 1], [1, 1]], "float32")[..., None]
        batches = strategy.feed(lambda step, rows: (steps[step, rows],) * 2, range(3), 2)
        model.fit(batches, steps_per_epoch=3, shuffle=False, verbose=0)
    assert (dense.kernel.numpy(), optimizer.dynamic_scale.numpy()) == (0.75, 2)


trainer.has_tensorflow = lambda: False
rank = mcn.training.open_strategy().rank
if job in ("local", "whole"):
    overflow()
if job == "local":
    train("single", strategy="single")
    train("mirrored")
    for name in ("single", "mirrored"):
        best = str(folder / f"{name}.keras")
        objects = {
            "callbacks": [
                keras.callbacks.ModelCheckpoint(best, "val_f1", mode="max"),
                keras.callbacks.ReduceLROnPlateau(min_delta=9, patience=1),
            ],
            "metrics": [keras.metrics.F1Score("macro", name="f1")],
            "optimizer": keras.optimizers.SGD(1e-3),
            "class_weight": {0: 3},
        }
        train(f"{name}-objects", strategy=name, learning_rate=None, **objects)
        assert keras.models.load_model(best).output_shape == (None, 3)
elif job == "whole":
    train("whole")
else:
    if job.startswith("SIG"):
        after_first_epoch(signal.Signals[job])
    defaults = dict.fromkeys(["recipe", "learning_rate", "precision", "sync_batch_norm"])
    train("cut", **(defaults if job in ("SIGTERM", "defaults") else {}))
