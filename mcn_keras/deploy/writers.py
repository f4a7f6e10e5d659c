"""Writing the formats that TensorFlow makes, from any backend, and checking what was written."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from mcn_keras.deploy import checking, edge
from mcn_keras.graph.folding import simplify
from mcn_keras.models.files import save_model

_IN_NEW_PROCESS = """
import sys, numpy, pathlib
from mcn_keras.deploy import writers
from mcn_keras.models.files import load_model
source, path, format, views = sys.argv[1:]
with numpy.load(source + ".npz") as images:
    job = writers.Job(pathlib.Path(path), format, int(views), **images)
print(writers.write(load_model(source), job))
"""
NO_IMAGES = np.zeros(0, "uint8")


class Job(NamedTuple):
    """`calibration` and `held_out` are the images for int8."""

    path: Path
    format: str
    views: int
    calibration: np.ndarray = NO_IMAGES
    held_out: np.ndarray = NO_IMAGES


def write(model: keras.Model, job: Job) -> str:
    """Writes `job.path`, in a scratch folder, and returns how it compares with the model."""
    if keras.backend.backend() != "tensorflow":
        return _write_in_new_process(model, job)
    from mcn_keras.deploy import saved_model, serving_graph

    folded = simplify(model)
    if job.format == "savedmodel":
        saved_model.write_saved_model(folded, job.path, job.views)
        with saved_model.running(job.path) as run:
            large = (
                serving_graph.LARGE_BATCH if serving_graph.has_two_paths(folded, job.views) else 0
            )
            return checking.check_same(model, run, job.views, large)
    if job.format == "litert":
        edge.write_litert(folded, job.path, job.views, job.calibration)
    else:
        edge.write_onnx(folded, job.path, job.views)
    run = (edge.open_litert if job.format == "litert" else edge.open_onnx)(job.path)
    if len(job.held_out):
        return checking.check_agrees(model, run, job.held_out)
    return checking.check_same(model, run, job.views)


def _write_in_new_process(model: keras.Model, job: Job) -> str:
    """Other backends export through XLA, which TF Serving disables; a process has one backend."""
    folded, source = simplify(model), job.path.with_name("folded.keras")
    checking.check_same(model, partial(checking.source_answers, folded))
    save_model(folded, source)
    np.savez(f"{source}.npz", calibration=job.calibration, held_out=job.held_out)
    settings = {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    arguments = map(str, (source, job.path, job.format, job.views))
    command = [sys.executable, "-c", _IN_NEW_PROCESS, *arguments]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[-1]
        raise ValueError(f"TensorFlow could not write the {job.format} export: {cause}")
    return result.stdout.strip().rpartition("\n")[-1]
