"""`export`: writing a model for serving, without ever overwriting one."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras

from mcn_keras.deploy.folding import fold, simplify
from mcn_keras.models.files import ModelOrPath, load_model, save_model
from mcn_keras.models.input_scale import taking_raw_pixels
from mcn_keras.models.views import check_views
from mcn_keras.suggest import did_you_mean

FORMATS = ("savedmodel", "keras")

_WRITE_WITH_TENSORFLOW = """
import sys
from mcn_keras.deploy.saved_model import write_saved_model
from mcn_keras.models.files import load_model
write_saved_model(load_model(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
"""


def export(
    model: ModelOrPath,
    destination: str | os.PathLike[str],
    format: str = "savedmodel",
    views: int = 1,
    input_scale: str | None = None,
) -> Path:
    """Writes the folded model, and returns the path of what it wrote.

    Args:
        model: A model, a `.keras` file or a run folder.
        destination: For `"savedmodel"`, the base folder that TF Serving watches; the model becomes
            its next numbered version. For `"keras"`, a new `.keras` file, or a folder to hold
            `model.keras`.
        format: `"savedmodel"`, or `"keras"` for a file that loads without this package.
        views: How many test-time views a SavedModel averages: 1, 2 or 6.
        input_scale: The pixels that your own model takes, if not 0-255. The export takes 0-255.
    """
    check_views(views)
    format, path = format.lower().replace("_", ""), Path(destination).expanduser()
    if format not in FORMATS:
        raise ValueError(
            f"The format must be one of {FORMATS}, not {format!r}.{did_you_mean(format, FORMATS)}"
        )
    if format == "keras" and views > 1:
        raise ValueError("Test-time views can be built only into a SavedModel.")
    if format == "savedmodel":
        return _export_saved_model(taking_raw_pixels(load_model(model), input_scale), path, views)
    if input_scale:
        model = taking_raw_pixels(load_model(model), input_scale)
    return _export_keras(model, path if path.suffix == ".keras" else path / "model.keras")


def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _export_keras(model: ModelOrPath, path: Path) -> Path:
    if path.exists():
        raise FileExistsError(f"{path} already exists. Choose another name.")
    folded = fold(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_model(folded, path)
    return path


def _export_saved_model(model: keras.Model, base: Path, views: int) -> Path:
    if not has_tensorflow():
        raise ImportError("Writing a SavedModel needs TensorFlow: pip install tensorflow")
    if base.suffix == ".keras" or base.is_file():
        raise ValueError(
            f"{base} names a file, but a SavedModel needs a folder. The format for a .keras file "
            "is 'keras'."
        )
    if (base / "saved_model.pb").exists():
        raise ValueError(f"{base} is one version of a model. Pass the folder above it.")
    folded = simplify(model)
    base.mkdir(parents=True, exist_ok=True)
    # TF Serving loads any numbered folder as soon as it sees it, even a half-written one.
    with tempfile.TemporaryDirectory(dir=base, prefix=".writing-") as scratch:
        draft = Path(scratch) / "version"
        if keras.backend.backend() == "tensorflow":
            from mcn_keras.deploy.saved_model import write_saved_model

            write_saved_model(folded, str(draft), views)
        else:
            _write_in_new_process(folded, draft, views)
        return _publish(draft, base)


def _write_in_new_process(folded: keras.Model, draft: Path, views: int) -> None:
    """Other backends export through XLA, which TF Serving disables; a process has one backend."""
    source = draft.with_name("folded.keras")
    save_model(folded, source)
    settings = {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "-1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", _WRITE_WITH_TENSORFLOW, str(source), str(draft), str(views)]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[-1]
        raise ValueError(f"TensorFlow could not write the SavedModel: {cause}")


def _publish(draft: Path, base: Path) -> Path:
    while True:
        versions = [int(entry.name) for entry in base.iterdir() if entry.name.isdecimal()]
        target = base / str(max(versions, default=0) + 1)
        try:
            return draft.rename(target)
        except OSError:
            if not target.exists():  # Otherwise another export has just taken that number.
                raise
