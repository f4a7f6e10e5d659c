"""LiteRT and ONNX files: writing them, and running them in their own runtimes."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import keras
import numpy as np

from mcn_keras.deploy.checking import Runner
from mcn_keras.graph.outputs import image_shape_of, output_kind

if TYPE_CHECKING:
    import tensorflow as tf

# The modules that each format needs, which its extra installs.
NEEDS = {"litert": ("ai_edge_litert",), "onnx": ("tf2onnx", "onnxruntime")}
ONNX_OPSET = 17


def check_installed(format: str) -> None:
    if missing := [name for name in NEEDS.get(format, ()) if not importlib.util.find_spec(name)]:
        raise ImportError(
            f"The {format} format needs {' and '.join(missing)}. Install mcn-keras with its "
            f"{format} extra: in a clone, pip install '.[{format}]'"
        )


def _function(folded: keras.Model, views: int) -> "tf.types.experimental.PolymorphicFunction":
    import tensorflow as tf

    from mcn_keras.deploy.saved_model import network_function

    network, spec = network_function(folded, views), folded.inputs[0]
    output = "outputs" if output_kind(folded) == "values" else "probabilities"
    name, dtype = ("images", "float32") if image_shape_of(folded) else ("inputs", spec.dtype)
    signature = [tf.TensorSpec(spec.shape, dtype, name)]
    return tf.function(lambda x: {output: network(x)}, signature, autograph=False)


def write_litert(folded: keras.Model, path: Path, views: int, calibration: np.ndarray) -> None:
    """With `calibration` images, weights and activations are int8; inputs and outputs never are."""
    import tensorflow as tf

    function, saved = _function(folded, views), path.with_name("saved_model")
    archive = keras.export.ExportArchive()
    archive.add_endpoint("serving_default", function, function.input_signature)
    archive.write_out(str(saved), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved))
    if len(calibration):
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            [x[None].astype("float32")] for x in calibration
        )
    path.write_bytes(converter.convert())


def write_onnx(folded: keras.Model, path: Path, views: int) -> None:
    import tf2onnx

    function = _function(folded, views)
    tf2onnx.convert.from_function(
        function, function.input_signature, opset=ONNX_OPSET, output_path=str(path)
    )


def open_litert(path: Path) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    runner = Interpreter(model_content=path.read_bytes()).get_signature_runner()
    (name,), (output,) = runner.get_input_details(), runner.get_output_details()
    return lambda inputs: runner(**{name: inputs})[output]


def open_onnx(path: Path) -> Runner:
    import onnxruntime

    runtime = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: runtime.run(None, {runtime.get_inputs()[0].name: inputs})[0]
