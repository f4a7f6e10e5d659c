"""The SavedModel's signatures. Importing this module imports TensorFlow."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from mcn_keras.deploy import preprocess, serving_graph
from mcn_keras.deploy.warmup import write_warmup
from mcn_keras.graph.outputs import (
    as_probabilities,
    image_shape_of,
    is_regression,
    labels_of,
    output_kind,
    single_output,
)
from mcn_keras.graph.pixel_range import pixel_range_of, without_pixel_range
from mcn_keras.models.views import over_views
from mcn_keras.startup import silenced

WARMUP_SIZE = 64


def network_function(
    folded: keras.Model, views: int, for_server: bool = False
) -> Callable[[tf.Tensor], tf.Tensor]:
    """From a batch to probabilities, or to the plain output of what is not a classifier."""
    kind, spec = output_kind(folded), folded.inputs[0]
    if views > 1 and image_shape_of(folded) is None:
        raise ValueError(f"Test-time views need images, but the model takes {spec.shape}.")

    plain = partial(single_output, folded)
    forward = serving_graph.fast_output(folded, views) if for_server else plain

    # One function, traced once, that all signatures and views call.
    @tf.function(autograph=False, input_signature=[tf.TensorSpec(spec.shape, spec.dtype)])
    def one_view(x: tf.Tensor) -> tf.Tensor:
        output = forward(x)
        return output if kind == "values" else as_probabilities(output, kind)

    _refuse_xla(one_view.get_concrete_function().graph)
    return lambda x: over_views(lambda view: one_view(tf.cast(view, spec.dtype)), x, views)


def write_saved_model(folded: keras.Model, folder: Path, views: int = 1) -> None:
    """Writes a folded model with its signatures and warm-up requests."""
    pixel_range, folded = pixel_range_of(folded), without_pixel_range(folded)
    kind, image_shape, spec = output_kind(folded), image_shape_of(folded), folded.inputs[0]
    network = network_function(folded, views, for_server=True)

    def answer(output: tf.Tensor) -> dict[str, tf.Tensor]:
        if kind != "values":
            return classes(output)
        # Several plain outputs from an image may be logits, as `predict` takes them to be.
        may_be_logits = image_shape and output.shape.rank == 2 and output.shape[-1] > 1
        may_be_logits = may_be_logits and not is_regression(folded)
        return {"outputs": output} | (
            classes(as_probabilities(output, kind)) if may_be_logits else {}
        )

    def classes(probabilities: tf.Tensor) -> dict[str, tf.Tensor]:
        class_id = tf.argmax(probabilities, axis=-1)
        label = tf.gather(tf.constant(labels_of(folded)), class_id)
        return {"probabilities": probabilities, "class_id": class_id, "label": label}

    archive = keras.export.ExportArchive()
    # The archive finds the weights itself; `track` makes older Keras store them twice.
    if image_shape is None:
        signature = tf.TensorSpec((None, *spec.shape[1:]), spec.dtype, "inputs")
        archive.add_endpoint("serving_default", lambda inputs: answer(network(inputs)), [signature])
        requests = {"serving_default": {"inputs": _example(spec.shape[1:], spec.dtype)}}
    else:
        height, width, channels = image_shape

        def from_pixels(images: tf.Tensor) -> dict[str, tf.Tensor]:
            images = preprocess.scaled(images, pixel_range) if pixel_range else images
            return answer(network(preprocess.resize(images, height, width)))

        def read(contents: tf.Tensor) -> tf.Tensor:
            return preprocess.read_image(contents, image_shape, pixel_range)

        def from_files(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
            if height and width:
                return answer(network(tf.map_fn(read, image_bytes, fn_output_signature=tf.float32)))
            # Each image keeps its own size, so they cannot share a batch.
            one_by_one = tf.map_fn(
                lambda contents: network(read(contents)[None])[0],
                image_bytes,
                fn_output_signature=tf.float32,
            )
            return answer(one_by_one)

        pixels = tf.TensorSpec((None, None, None, channels), tf.float32, "images")
        archive.add_endpoint("serving_default", from_pixels, [pixels])
        files = tf.TensorSpec((None,), tf.string, "image_bytes")
        archive.add_endpoint("serving_bytes", from_files, [files])
        example = _example(image_shape, "uint8")
        requests = {
            "serving_default": {"images": tf.cast(example, tf.float32)},
            "serving_bytes": {"image_bytes": tf.io.encode_jpeg(example[0])[None]},
        }
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    archive.write_out(str(folder), options=options, verbose=False)
    write_warmup(folder, requests)


@contextmanager
def running(folder: Path) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Answers requests in a graph session, as TF Serving does."""
    with closing(tf.compat.v1.Session(graph=tf.Graph())) as runtime:
        # The loader that TF Serving mirrors is deprecated in Python, and would log that.
        with runtime.graph.as_default(), _errors_only(), silenced():
            loaded = tf.compat.v1.saved_model.load(runtime, ["serve"], str(folder))
        signature = loaded.signature_def["serving_default"]
        (source,), outputs = signature.inputs.values(), signature.outputs
        output = outputs["outputs" if "outputs" in outputs else "probabilities"]
        yield lambda inputs: runtime.run(output.name, {source.name: inputs})


@contextmanager
def _errors_only() -> Iterator[None]:
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel("ERROR")
    try:
        yield
    finally:
        logger.setLevel(level)


def _example(shape: tuple[int | None, ...], dtype: str) -> tf.Tensor:
    return tf.zeros([1, *(size or WARMUP_SIZE for size in shape)], dtype)


def _refuse_xla(graph: tf.Graph) -> None:
    for operation in graph.get_operations():
        attributes = operation.node_def.attr
        if "_XlaMustCompile" in attributes and attributes["_XlaMustCompile"].b:
            raise ValueError(
                f"{operation.name} needs XLA, which TF Serving disables by default. Keras uses "
                "XLA for channels-first convolutions."
            )
