"""Bringing a user's own model to our conventions: 0-255 pixels in, named probabilities out."""

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.data import Dataset
from mcn_keras.inference import inference_batch_size
from mcn_keras.layers import NamedClasses
from mcn_keras.models import heads, imagenet
from mcn_keras.models.append import Surgery
from mcn_keras.models.files import class_names_of
from mcn_keras.models.graph import all_layers, trace
from mcn_keras.models.outputs import as_probabilities, labels_of, open_activation, output_kind
from mcn_keras.training.calibration import losses_by_factor

# What each scale multiplies pixels by, and then adds. The last three are keras.applications' modes.
SCALES = {
    "0-255": (np.eye(3), np.zeros(3)),
    "0-1": (np.eye(3) / 255, np.zeros(3)),
    "tf": (np.eye(3) / 127.5, -np.ones(3)),
    "torch": (np.diag(1 / imagenet.SPREAD), -imagenet.MEAN / imagenet.SPREAD),
    "caffe": (np.eye(3)[::-1], -np.array([103.939, 116.779, 123.68])),
}


def has_same_classes(model: keras.Model, dataset: Dataset) -> bool:
    if len(model.outputs[0].shape) != 2 or len(labels_of(model)) != len(dataset.class_names):
        return False
    is_regression = model.outputs[0].shape[-1] == 1 and output_kind(model) == "values"
    return not is_regression and class_names_of(model) in (None, dataset.class_names)


def guess_input_scale(model: keras.Model, dataset: Dataset) -> tuple[str, str]:
    """The scale of pixels that the model was trained on, and the evidence for it."""
    for layer in all_layers(model):
        if (
            isinstance(layer, layers.Rescaling | layers.Normalization)
            or layer.name == "input_scale"
        ):
            return "0-255", "it rescales pixels itself"
        if layer.weights:
            break
    sample = dataset.train.sample(2 * inference_batch_size(dataset.image_shape), 0)
    images, channels = sample.images().astype("float32"), dataset.image_shape[-1]
    scaled = {
        name: (images @ matrix[:channels, :channels] + shift[:channels]).astype("float32")
        for name, (matrix, shift) in list(SCALES.items())[: 5 if channels == 3 else 3]
    }
    norms = [x for x in all_layers(model) if isinstance(x, layers.BatchNormalization)]
    if has_same_classes(model, dataset):
        evidence = "its loss on your images is lowest that way"

        def misfit(x: np.ndarray) -> float:
            answer = as_probabilities(model(x), output_kind(model))
            # A model that is merely too timid would otherwise seem to want larger pixels.
            return min(losses_by_factor(keras.ops.convert_to_numpy(answer), sample.labels))

    elif norms:
        evidence = "its first normalisation layer's statistics fit that best"
        graph = trace(model)
        call = next(call for call in graph.calls if call.operation is norms[0])
        *_, mean, variance = norms[0].get_weights()

        def misfit(x: np.ndarray) -> float:
            x = graph.up_to(call.inputs[0]).replay(x, lambda c, *a, **k: c.operation(*a, **k))
            seen = keras.ops.convert_to_numpy(x).astype(float).reshape(-1, len(mean))
            spread = np.abs(np.log((seen.var(axis=0) + 1e-8) / (variance + 1e-8)))
            return float(
                np.mean(spread + np.abs(seen.mean(axis=0) - mean) / np.sqrt(variance + 1e-8))
            )

    elif any(layer.name == "block5_conv3" for layer in all_layers(model)) and channels == 3:
        return "caffe", "it is a VGG from keras.applications"
    else:
        return "0-255", "nothing in it suggests otherwise"
    return min(scaled, key=lambda name: misfit(scaled[name])), evidence


def taking_raw_pixels(model: keras.Model, scale: str, dataset: Dataset) -> keras.Model:
    if scale == "0-255" and None not in model.inputs[0].shape[1:]:
        return model
    x = images = keras.Input(dataset.image_shape, name="images")
    if scale != "0-255":
        (matrix, shift), channels = SCALES[scale], dataset.image_shape[-1]
        if channels == 1 and scale in ("torch", "caffe"):
            raise ValueError(
                f"The input scale {scale!r} is for colour images, and the model's are grey."
            )
        layer = layers.Conv2D(channels, 1, trainable=False, name="input_scale")
        x = layer(images)
        layer.set_weights([matrix[None, None, :channels, :channels], shift[:channels]])
    return keras.Model(images, keras.tree.flatten(model(x))[0], name=model.name)


def with_named_classes(model: keras.Model, names: tuple[str, ...]) -> keras.Model:
    """The same classifier, ending in logits and a named softmax."""
    last = model.layers[-1]
    if isinstance(last, NamedClasses) and last.activation is keras.activations.softmax:
        return model
    surgery = Surgery(model, freeze=False, demote_head=False)
    graph, site = open_activation(surgery.graph)
    inputs = graph.new_input()
    logits: KerasTensor = graph.up_to(site).replay(inputs, surgery.copying())
    if len(logits.shape) > 2:
        logits = layers.Flatten(name="flat_logits")(logits)
    if logits.shape[-1] == 1:
        pair = layers.Dense(2, use_bias=False, trainable=False, name="two_logits")
        logits = pair(logits)
        pair.set_weights(
            [np.array([[0.0, 1.0]])]
        )  # softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)].
    return keras.Model(inputs, heads.predictions(logits, "softmax", names), name=model.name)
