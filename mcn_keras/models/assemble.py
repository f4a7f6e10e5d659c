"""The keras.applications-style arguments that every constructor shares."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import TypedDict

import keras
from keras import KerasTensor

from mcn_keras.layers import MCNBlock
from mcn_keras.layers.types import Activation
from mcn_keras.models import heads
from mcn_keras.models.style import ALL_TAPS, USUAL, BlockStyle
from mcn_keras.models.transfer import Trained, Weights, copy_weights, means_imagenet, open_weights
from mcn_keras.tasks import TASKS

MAX_WIDTH = 16


class ModelOptions(TypedDict, total=False):
    """The keyword arguments of `create_model` and of every constructor.

    Attributes:
        include_top: Whether to end in a classifier. Default `True`.
        weights: `None`, or a `.keras` or `.weights.h5` file, or an `hf://` address; for
            ResNet18 `"imagenet"`; for `mcn_small` and `mcn_fast` `"cifar10"`.
        input_tensor: A Keras tensor to build on, in place of a new input.
        input_shape: `(height, width, channels)`; sizes may be `None`. `(features,)` for
            `dense_mcn`, and `(steps, channels)` for `series_mcn`. Default: that of
            `weights`, or `(32, 32, 3)`.
        pooling: Without the top: `None`, `"avg"` or `"max"`.
        classes: The number of classes. Default: that of `weights`, or 10.
        class_names: A name for each class, saved with the model. Sets `classes`.
        classifier_activation: Default `"softmax"`; `None` gives logits.
        width: A factor on every layer's channels. Default 1.
        style: A `BlockStyle`, to change how the model's blocks are laid out.
        task: `"multilabel"` or `"regression"`, for that task's ending, with `classes` outputs.
    """

    include_top: bool
    weights: Weights | None
    input_tensor: KerasTensor | None
    input_shape: Sequence[int | None] | None
    pooling: str | None
    classes: int | None
    class_names: Sequence[str] | None
    classifier_activation: Activation
    width: float
    style: BlockStyle
    task: str


def assemble(
    body: Callable[[KerasTensor, float, BlockStyle], KerasTensor],
    name: str,
    *,
    axes: tuple[int, ...] = (3,),
    task: str | None = None,
    include_top: bool = True,
    weights: Weights | None = None,
    input_tensor: KerasTensor | None = None,
    input_shape: Sequence[int | None] | None = None,
    pooling: str | None = None,
    classes: int | None = None,
    class_names: Sequence[str] | None = None,
    classifier_activation: Activation = "softmax",
    width: float = 1.0,
    style: BlockStyle = USUAL,
) -> keras.Model:
    """Wraps `body(inputs, width, style)` into a model. An input may have so many `axes`."""
    if keras.config.image_data_format() != "channels_last":
        raise ValueError('These models need keras.config.image_data_format() == "channels_last".')
    if not (math.isfinite(width) and 0 < width <= MAX_WIDTH):
        raise ValueError(f"`width` must be above 0 and at most {MAX_WIDTH}. Received: {width=}")
    if pooling not in (None, "avg", "max"):
        raise ValueError(f'`pooling` must be None, "avg" or "max". Received: {pooling=}')
    if pooling and include_top:
        raise ValueError(f"`pooling` applies only with include_top=False. Received: {pooling=}")
    if task and task not in TASKS:
        raise ValueError(f"`task` must be one of {list(TASKS)}. Received: {task=}")
    if task and classifier_activation == "softmax":
        classifier_activation = TASKS[task].activation
    if task == "regression":
        classes, class_names = (
            heads.class_count(classes or (None if class_names else 1), class_names),
            None,
        )
    if means_imagenet(weights):
        raise ValueError(f"ImageNet weights exist for the resnet18 family only, not {name}.")

    source = open_weights(weights, name) if weights and not is_weights_file(weights) else None
    if source:
        if not class_names and classes in (None, source.classes):
            classes, class_names = source.classes, source.class_names
        if input_tensor is None:
            input_shape = input_shape or source.input_shape
    classes = heads.class_count(10 if classes is None and not class_names else classes, class_names)

    images = _input(input_tensor, input_shape, axes)
    x = body(images, width, style)
    if include_top or pooling:
        x = heads.global_pool(x, pooling or "avg")
    if include_top:
        x = heads.classifier(x, classes, classifier_activation, class_names)
        x = heads.in_units(x) if task == "regression" else x
    inputs = keras.utils.get_source_inputs(images)
    model = keras.Model(inputs[0] if len(inputs) == 1 else inputs, x, name=name)
    needs_blocks = style != USUAL and not (style == ALL_TAPS and name.endswith("_conv"))
    if needs_blocks and not any(isinstance(layer, MCNBlock) for layer in model.layers):
        given = [key for key, value in vars(style).items() if value is not None]
        raise ValueError(f"{name} has no MCN blocks, so {', '.join(given)} cannot be set.")

    if source:
        own = model if input_tensor is None else keras.Model(images, x, name=model.name)
        if untrained := copy_weights(source, own, class_names):
            warnings.warn(f"The weights hold nothing for {untrained}: train them.", stacklevel=3)
    elif weights:
        model.load_weights(weights)
    return model


def is_weights_file(weights: Weights) -> bool:
    return not isinstance(weights, Trained) and str(weights).endswith(".weights.h5")


def _input(
    tensor: KerasTensor | None, shape: Sequence[int | None] | None, axes: tuple[int, ...]
) -> KerasTensor:
    if tensor is None:
        shape = (32, 32, 3) if shape is None else tuple(shape)
        tensor = keras.Input(shape, name="images" if len(shape) == 3 else "inputs")
    elif not keras.backend.is_keras_tensor(tensor):
        raise ValueError(f"`input_tensor` must be a Keras tensor. Received: {type(tensor)}")
    elif shape is not None and tuple(shape) != tensor.shape[1:]:
        raise ValueError(f"input_shape={shape} contradicts `input_tensor`, of {tensor.shape[1:]}.")
    if len(tensor.shape) - 1 not in axes or tensor.shape[-1] is None or 0 in tensor.shape:
        forms = {1: "(features,)", 2: "(steps, channels)"}
        wanted = forms.get(axes[0], "(height, width, channels), with 1 channel for grayscale")
        raise ValueError(
            f"`input_shape` must be {wanted}. Received: {tensor.shape[1:]}. dense_mcn takes "
            "vectors, and series_mcn series."
        )
    return tensor
