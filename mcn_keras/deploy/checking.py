"""Comparing what an export answers with what its source model does."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from mcn_keras.graph.outputs import as_probabilities, image_shape_of, output_kind, single_output
from mcn_keras.graph.pixel_range import in_own_range
from mcn_keras.graph.precision import computing_in, exact_products
from mcn_keras.models.views import over_views

PROBES, UNKNOWN_SIZE = 4, 96
MIN_INT8_AGREEMENT = 0.9

type Runner = Callable[[np.ndarray], np.ndarray]


def probe_inputs(model: keras.Model) -> np.ndarray:
    spec, random = model.inputs[0], np.random.default_rng(0)
    shape = (spec.shape[0] or PROBES, *(size or UNKNOWN_SIZE for size in spec.shape[1:]))
    if image_shape_of(model):
        tints = random.integers(0, 128, (shape[0], 1, 1, shape[-1]))
        return in_own_range(model, (tints + random.integers(0, 128, shape)).astype("float32"))
    is_float = "float" in spec.dtype
    return (random.normal(size=shape) if is_float else random.integers(0, 2, shape)).astype(
        spec.dtype
    )


def source_answers(model: keras.Model, inputs: np.ndarray, views: int = 1) -> np.ndarray:
    """Probabilities where the model is a classifier, and otherwise its output."""
    kind = output_kind(model)

    def answer(x: np.ndarray) -> np.ndarray:
        output = single_output(model, x)
        return ops.cast(output, "float32") if kind == "values" else as_probabilities(output, kind)

    with computing_in("float32", model), exact_products():
        return ops.convert_to_numpy(over_views(answer, inputs, views))


def check_same(model: keras.Model, run: Runner, views: int = 1, large_batch: int = 0) -> str:
    """Returns the finding in words, or raises if the export differs, also in a `large_batch`."""
    inputs = probe_inputs(model)
    expected, actual = source_answers(model, inputs, views), run(inputs)
    if large_batch:
        repeated = run(np.resize(inputs, (large_batch, *inputs.shape[1:])))[: len(inputs)]
        expected, actual = np.concatenate([expected, expected]), np.concatenate([actual, repeated])
    if not np.isfinite(expected).all():
        raise FloatingPointError(f"{model.name!r} returns NaN, so nothing was exported.")
    # A relative tolerance sees errors in the logits even where one class has all the probability.
    floor = 2e-3 * np.abs(expected).max() if output_kind(model) == "values" else 1e-6
    if actual.shape != expected.shape or not np.allclose(actual, expected, 0.05, floor):
        raise ValueError(
            f"The export does not answer as {model.name!r} does, so it was discarded. On test "
            f"inputs it gave {actual.ravel()[:4]} for {expected.ravel()[:4]}."
        )
    gap = np.abs(actual - expected).max()
    return f"Its outputs on {len(inputs)} test inputs are within {gap:.0e} of the model's."


def check_agrees(model: keras.Model, run: Runner, images: np.ndarray) -> str:
    """For int8, which moves every output a little."""
    batches = np.array_split(images.astype("float32"), -(-len(images) // 32))
    expected = np.concatenate([source_answers(model, batch) for batch in batches])
    actual = np.concatenate([run(batch) for batch in batches])
    share = (actual.argmax(-1) == expected.argmax(-1)).mean()
    finding = f"picks the model's class for {share:.1%} of {len(images)} images"
    if not share >= MIN_INT8_AGREEMENT:
        raise ValueError(f"The int8 export {finding}, so it was discarded. Export it as float32.")
    return f"It {finding} that it was not calibrated on."
