"""`export`: writing a model for serving, without ever overwriting one."""

import importlib.util
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import keras
import numpy as np

from mcn_keras.data.load import DataSpec
from mcn_keras.deploy import checking, edge, writers
from mcn_keras.deploy.folding import fold
from mcn_keras.graph.outputs import class_names_of, image_shape_of, is_regression, output_kind
from mcn_keras.graph.pixel_range import in_own_range
from mcn_keras.models.files import ModelOrPath, load_model, save_model
from mcn_keras.models.input_scale import taking_raw_pixels
from mcn_keras.models.views import check_views
from mcn_keras.runs import source_for
from mcn_keras.suggest import did_you_mean

SUFFIXES = {"keras": ".keras", "litert": ".tflite", "onnx": ".onnx"}
FORMATS = ("savedmodel", *SUFFIXES)
CALIBRATION_IMAGES = 200


def export(
    model: ModelOrPath,
    destination: str | os.PathLike[str],
    format: str | None = None,
    views: int = 1,
    input_scale: str | None = None,
    *,
    int8: DataSpec | None = None,
    verbose: bool = False,
) -> Path:
    """Writes the folded model for serving, and checks it against the model.

    Args:
        model: A model, a `.keras` file or a run folder.
        destination: For `"savedmodel"`, the base folder that TF Serving watches; the model becomes
            its next numbered version. Otherwise a new file, or a folder to hold it.
        format: `"savedmodel"`; `"keras"`, for a file that loads without this package; `"litert"`
            or `"onnx"`. Default: by the suffix of `destination`, or else `"savedmodel"`.
        views: How many test-time views the export averages: 1, 2 or 6.
        input_scale: The pixels that your own model takes, unless its first layers show that.
            The export takes 0-255.
        int8: Data, as for `train`, on whose images a LiteRT model is calibrated to 8 bits.
        verbose: Whether to print the path, and what the check found.

    Returns:
        The version folder, or the file.

    Example:

    ```python
    mcn.export("runs/photos", "serving/photos")
    mcn.export("runs/photos", "photos.onnx")
    ```
    """
    check_views(views)
    path = Path(destination).expanduser()
    format = _chosen_format(format, path)
    if format == "keras" and views > 1:
        raise ValueError("Test-time views cannot be built into a .keras file.")
    if int8 is not None and (format != "litert" or views > 1):
        raise ValueError("int8 applies to the litert format, with one view.")
    if format != "keras" and not has_tensorflow():
        raise ImportError(f"The {format} format needs TensorFlow: pip install tensorflow")
    edge.check_installed(format)
    path = _checked_destination(path, format)
    network = load_model(model)
    if format != "keras" or input_scale:
        network = taking_raw_pixels(network, input_scale)
    images = () if int8 is None else _int8_images(network, int8)

    folder = path if format == "savedmodel" else path.parent
    # TF Serving loads any numbered folder as soon as it sees it, even a half-written one.
    with _scratch_in(folder) as scratch:
        draft = Path(scratch) / f"draft{SUFFIXES.get(format, '')}"
        if format == "keras":
            save_model(fold(network), draft)
            finding = checking.check_same(
                network, partial(checking.source_answers, load_model(draft))
            )
        else:
            finding = writers.write(network, writers.Job(draft, format, views, *images))
        if format in edge.NEEDS and (names := class_names_of(network)):
            _labels_file(path).write_text(json.dumps(names, ensure_ascii=False), encoding="utf-8")
        path = _publish(draft, folder) if format == "savedmodel" else draft.rename(path)
    if verbose:
        print(f"Wrote {path}\n{finding}")
    return path


def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _chosen_format(format: str | None, path: Path) -> str:
    implied = next((name for name, suffix in SUFFIXES.items() if suffix == path.suffix), None)
    format = (
        (format or implied or "savedmodel").lower().replace("_", "").replace("tflite", "litert")
    )
    if format not in FORMATS:
        raise ValueError(
            f"The format must be one of {FORMATS}, not {format!r}.{did_you_mean(format, FORMATS)}"
        )
    if implied and implied != format:
        raise ValueError(f"{path} names a file of the format {implied!r}, not {format!r}.")
    return format


def _checked_destination(path: Path, format: str) -> Path:
    if format == "savedmodel":
        if path.is_file():
            raise ValueError(f"{path} is a file, but a SavedModel needs a folder.")
        if (path / "saved_model.pb").exists():
            raise ValueError(f"{path} is one version of a model. Pass the folder above it.")
        return path
    path = path if path.suffix == SUFFIXES[format] else path / f"model{SUFFIXES[format]}"
    for target in (path, _labels_file(path)):
        if target.exists():
            raise FileExistsError(f"{target} already exists. Choose another name.")
    return path


def _labels_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.labels.json")


def _scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=folder, prefix=".writing-")


def _int8_images(model: keras.Model, data: DataSpec) -> tuple[np.ndarray, np.ndarray]:
    """Images to calibrate on, and others to check with."""
    shape, output = image_shape_of(model), model.outputs[0].shape
    if (
        shape is None
        or len(output) != 2
        or is_regression(model)
        or (output[1] == 1 and output_kind(model) == "values")
    ):
        raise ValueError(f"int8 is for image classifiers, and {model.name!r} is not one.")
    source = source_for(model, data)
    split = source.read(source.splits[0], source.filled(shape))
    if len(split) < 20:
        raise ValueError(f"int8 needs at least 20 images, but {source.name} has {len(split)}.")
    images = split.sample(2 * CALIBRATION_IMAGES, 0).images()
    images = in_own_range(model, images)
    return images[::2], images[1::2]


def _publish(draft: Path, base: Path) -> Path:
    while True:
        versions = [int(entry.name) for entry in base.iterdir() if entry.name.isdecimal()]
        target = base / str(max(versions, default=0) + 1)
        try:
            return draft.rename(target)
        except OSError:
            if not target.exists():  # Otherwise another export has just taken that number.
                raise
