"""The keras.applications-style arguments that every constructor shares."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import keras
from keras import KerasTensor

from mcn_keras.layers.geometry import positive_int
from mcn_keras.models import heads
from mcn_keras.models.files import class_names_of, load_model
from mcn_keras.models.transfer import copy_weights

MAX_WIDTH = 16
PIXEL_MEAN, PIXEL_SPREAD = 120.0, 64.0


class ModelOptions(TypedDict, total=False):
    """The keyword arguments of `create_model` and of every constructor.

    Attributes:
        include_top: Whether to end in a classifier. Default `True`.
        weights: `None`, or the path of a `.keras` or `.weights.h5` file.
        input_tensor: A Keras tensor to build on, in place of a new input.
        input_shape: `(height, width, channels)`; sizes may be `None`. Default `(32, 32, 3)`.
        pooling: Without the top: `None`, `"avg"` or `"max"`.
        classes: The number of classes. Default 10.
        class_names: A name for each class, saved with the model. Sets `classes`.
        classifier_activation: Default `"softmax"`; `None` gives logits.
        width: A factor on every layer's channels. Default 1.
        name: The model's name. Default: its name in the registry.
    """

    include_top: bool
    weights: str | os.PathLike[str] | None
    input_tensor: KerasTensor | None
    input_shape: Sequence[int | None] | None
    pooling: str | None
    classes: int | None
    class_names: Sequence[str] | None
    classifier_activation: Any
    width: float
    name: str | None


def assemble(
    body: Callable[[KerasTensor, float], KerasTensor],
    default_name: str,
    *,
    include_top: bool = True,
    weights: str | os.PathLike[str] | None = None,
    input_tensor: KerasTensor | None = None,
    input_shape: Sequence[int | None] | None = None,
    pooling: str | None = None,
    classes: int | None = None,
    class_names: Sequence[str] | None = None,
    classifier_activation: Any = "softmax",
    width: float = 1.0,
    name: str | None = None,
) -> keras.Model:
    """Wraps `body(normalised images, width)` into a model that takes 0-255 pixels."""
    if keras.config.image_data_format() != "channels_last":
        raise ValueError('These models need keras.config.image_data_format() == "channels_last".')
    if not (math.isfinite(width) and 0 < width <= MAX_WIDTH):
        raise ValueError(f"`width` must be above 0 and at most {MAX_WIDTH}. Received: {width=}")
    if pooling not in (None, "avg", "max"):
        raise ValueError(f'`pooling` must be None, "avg" or "max". Received: {pooling=}')
    if pooling and include_top:
        raise ValueError(f"`pooling` applies only with include_top=False. Received: {pooling=}")
    if class_names and classes not in (None, len(class_names)):
        raise ValueError(f"Received {len(class_names)} class names, but {classes=}")

    source = None if weights is None or _is_weights_file(weights) else load_model(weights)
    if source is not None and not class_names:
        source_names = class_names_of(source)
        if source_names and classes in (None, len(source_names)):
            class_names = source_names
    classes = len(class_names) if class_names else 10 if classes is None else classes

    images = _input(input_tensor, input_shape)
    x = keras.layers.Rescaling(1 / PIXEL_SPREAD, -PIXEL_MEAN / PIXEL_SPREAD, name="scale")(images)
    x = body(x, width)
    if include_top or pooling:
        x = heads.global_pool(x, pooling or "avg")
    if include_top:
        x = heads.classifier(
            x, positive_int("classes", classes), classifier_activation, class_names
        )
    inputs = keras.utils.get_source_inputs(images)
    model = keras.Model(inputs[0] if len(inputs) == 1 else inputs, x, name=name or default_name)

    if source is not None:
        own = keras.Model(images, x) if input_tensor is not None else model
        if untrained := copy_weights(source, own, class_names):
            warnings.warn(f"{weights} has nothing for {untrained}: train them.", stacklevel=3)
    elif weights is not None:
        model.load_weights(weights)
    return model


def _is_weights_file(weights: str | os.PathLike[str]) -> bool:
    return os.fspath(weights).endswith(".weights.h5")


def _input(tensor: KerasTensor | None, shape: Sequence[int | None] | None) -> KerasTensor:
    if tensor is None:
        tensor = keras.Input((32, 32, 3) if shape is None else tuple(shape), name="images")
    elif not keras.backend.is_keras_tensor(tensor):
        raise ValueError(f"`input_tensor` must be a Keras tensor. Received: {type(tensor)}")
    elif shape is not None and tuple(shape) != tensor.shape[1:]:
        raise ValueError(f"input_shape={shape} contradicts `input_tensor`, of {tensor.shape[1:]}.")
    if len(tensor.shape) != 4 or tensor.shape[-1] is None or 0 in tensor.shape:
        raise ValueError(
            "`input_shape` must be (height, width, channels), with 1 channel for grayscale. "
            f"Received: {tensor.shape[1:]}"
        )
    return tensor
