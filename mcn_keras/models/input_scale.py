"""Which scale of pixels a user's model takes, and making it take 0-255 instead."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
from keras import layers

from mcn_keras.graph.names import INPUT_SCALE
from mcn_keras.graph.outputs import image_shape_of, output_kind, single_output
from mcn_keras.graph.precision import float32_policy
from mcn_keras.graph.trace import Call, all_layers, trace
from mcn_keras.models import imagenet
from mcn_keras.models.class_order import evident_outputs
from mcn_keras.models.temperature import losses_by_factor
from mcn_keras.tasks import TASKS

RAW = "0-255"
# What each scale multiplies pixels by, and then adds. The last three are keras.applications' modes.
SCALES = {
    RAW: (np.eye(3), np.zeros(3)),
    "0-1": (np.eye(3) / 255, np.zeros(3)),
    "tf": (np.eye(3) / 127.5, -np.ones(3)),
    "torch": (np.diag(1 / imagenet.SPREAD), -imagenet.MEAN / imagenet.SPREAD),
    "caffe": (np.eye(3)[::-1], -np.array([103.939, 116.779, 123.68])),
}


def evident_scale(model: keras.Model) -> str | None:
    """The scale, where the model's first layers show it, as those of all that we train do."""
    if model.inputs[0].dtype == "uint8":
        return RAW
    for layer in all_layers(model):
        if layer.name == INPUT_SCALE or (
            isinstance(layer, layers.Rescaling) and np.max(layer.scale) < 0.1
        ):
            return RAW
        if isinstance(layer, layers.Normalization):
            mean = keras.ops.convert_to_numpy(layer.mean).mean()
            return RAW if mean > 2 else "0-1" if mean > 0.05 else None
        if layer.weights:
            break
    return None


def guess_scale(
    model: keras.Model, images: np.ndarray, labels: np.ndarray, task: str | None
) -> tuple[str, str]:
    """The scale that the model was trained on, and the evidence.

    `task` is `None` where the labels are not those of the model's outputs.
    """
    if scale := evident_scale(model):
        return scale, "its first layers show that"
    channels = images.shape[-1]
    norms = [x for x in all_layers(model) if isinstance(x, layers.BatchNormalization)]
    if task:
        misfit: Callable[[np.ndarray], float] = partial(_best_loss, model, labels, task)
        evidence = "its loss on these images is lowest that way"
    elif norms:
        misfit = _statistics_misfit(model, norms[0])
        evidence = "its first normalisation layer's statistics fit that best"
    elif any(layer.name == "block5_conv3" for layer in all_layers(model)) and channels == 3:
        return "caffe", "it is a VGG from keras.applications"
    else:
        misfit = partial(_probe_error, model, labels)
        evidence = "its outputs tell most about the labels that way"
    misfits = {
        name: misfit((images @ matrix[:channels, :channels] + shift[:channels]).astype("float32"))
        for name, (matrix, shift) in _scales_for(channels).items()
    }
    return min(misfits, key=misfits.__getitem__), evidence


def _best_loss(model: keras.Model, labels: np.ndarray, task: str, x: np.ndarray) -> float:
    answers = keras.ops.convert_to_numpy(
        TASKS[task].answers(_outputs(model, x), output_kind(model))
    )
    if task != "classification":
        return float(TASKS[task].decide(answers, labels)[-1].mean())
    labels = evident_outputs(answers.argmax(axis=1), labels, answers.shape[1])[labels]
    # At its best confidence, since a model that is merely timid would seem to want larger pixels.
    return min(losses_by_factor(answers, labels))


def _probe_error(model: keras.Model, labels: np.ndarray, x: np.ndarray) -> float:
    """The leave-one-out error of a ridge regression on the model's pooled outputs."""
    from sklearn.linear_model import RidgeCV
    from sklearn.preprocessing import scale

    outputs = _outputs(model, x)
    features = scale(outputs.reshape(len(x), -1, outputs.shape[-1]).mean(axis=1, dtype=float))
    targets = labels[:, None] == np.unique(labels) if labels.ndim == 1 else scale(labels)
    return -RidgeCV(np.geomspace(0.1, 1e4, 6)).fit(features, targets.astype(float)).best_score_


def _outputs(model: keras.Model, x: np.ndarray) -> np.ndarray:
    parts = (single_output(model, part) for part in np.array_split(x, 1 + x.size // 2**21))
    return np.concatenate([keras.ops.convert_to_numpy(keras.ops.cast(y, "float32")) for y in parts])


def _statistics_misfit(model: keras.Model, norm: layers.Layer) -> Callable[[np.ndarray], float]:
    graph = trace(model)
    front = graph.up_to(next(call.inputs[0] for call in graph.calls if call.operation is norm))
    mean, variance = norm.moving_mean.numpy(), norm.moving_variance.numpy() + 1e-8

    def misfit(x: np.ndarray) -> float:
        seen = front.replay(x, Call.run)
        seen = keras.ops.convert_to_numpy(seen).astype(float).reshape(-1, len(mean))
        spread = np.abs(np.log((seen.var(axis=0) + 1e-8) / variance))
        return float(np.mean(spread + np.abs(seen.mean(axis=0) - mean) / np.sqrt(variance)))

    return misfit


def _scales_for(channels: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return SCALES if channels == 3 else {name: SCALES[name] for name in (RAW, "0-1", "tf")}


def taking_raw_pixels(
    model: keras.Model, scale: str | None, shape: tuple[int, ...] | None = None
) -> keras.Model:
    """The model behind a layer that turns 0-255 into `scale`.

    With `shape`, the result takes that shape only, and its scale is evident.
    """
    own_shape = image_shape_of(model)
    if own_shape is None:
        if scale:
            raise ValueError(f"An input scale applies to images, and {model.name!r} takes none.")
        return model
    if not (scale := scale or evident_scale(model)):
        raise ValueError(
            f"Nothing in {model.name!r} shows which pixels it was trained on. Give its input scale "
            f"(--input-scale): one of {', '.join(_scales_for(own_shape[-1]))}. `mcn evaluate` "
            "finds it from labelled data."
        )
    needs_mark = shape is not None and evident_scale(model) != RAW
    shape, channels = shape or own_shape, own_shape[-1]
    if scale not in _scales_for(channels):
        raise ValueError(
            f"The input scale must be one of {list(_scales_for(channels))}, not {scale!r}."
        )
    if scale == RAW and shape == own_shape and not needs_mark:
        return model
    x = images = keras.Input(shape, name="images")
    if scale != RAW:
        matrix, shift = SCALES[scale]
        with float32_policy():
            layer = layers.Conv2D(channels, 1, trainable=False, name=INPUT_SCALE)
        x = layer(images)
        layer.set_weights([matrix[None, None, :channels, :channels], shift[:channels]])
    elif needs_mark:
        x = layers.Identity(dtype="float32", name=INPUT_SCALE)(images)
    wrapped = keras.Model(images, keras.tree.flatten(model(x))[0], name=model.name)
    if names := getattr(model, "class_names", None):
        wrapped.class_names = names
    return wrapped
