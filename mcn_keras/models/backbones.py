"""VGG19, ResNet18 and ResNeXt29 in their CIFAR forms (the paper's Tables 1 and 2)."""

from typing import Unpack

import keras
from keras import KerasTensor, layers

from mcn_keras.graph.names import HEAD_PREFIX
from mcn_keras.graph.taps import Pooling, Tap
from mcn_keras.layers import BatchNorm, GroupedConv2D
from mcn_keras.models import imagenet
from mcn_keras.models.assemble import ModelOptions, assemble, is_weights_file
from mcn_keras.models.heads import HEADS, default_filters, paper_head, transfer_head
from mcn_keras.models.parts import (
    conv,
    conv_norm_relu,
    halve,
    he_initializer,
    norm_relu,
    normalize,
    scaled,
)
from mcn_keras.models.style import BlockStyle
from mcn_keras.models.transfer import open_weights

CARDINALITY = 8


def VGG19(head: str | None = None, **options: Unpack[ModelOptions]) -> keras.Model:
    """Builds VGG19 with batch normalisation.

    Args:
        head: `None` for the backbone alone, `"conv"` to add two convolutions, or `"mcn"` to add
            two MCN blocks.
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.VGG19("mcn", width=0.25)
    ```
    """

    def body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        x = _paper_top(head, _vgg19_stages(normalize(images), width), width, style)
        # A head takes the place of the last pooling, which would leave it 1x1 maps.
        return x if head else halve(x, f"{HEAD_PREFIX}max_pool")

    return assemble(body, _name("vgg19", head), **options)


def ResNet18(
    head: str | None = None, *, stem: str | None = None, **options: Unpack[ModelOptions]
) -> keras.Model:
    """Builds ResNet18.

    Args:
        head: `None` for the backbone alone, `"conv"` to add two convolutions, or `"mcn"` to add
            two MCN blocks.
        stem: `"cifar"`, the paper's 3x3 stem, or `"imagenet"`, which shrinks images four times
            and takes the head of `append_mcn` in place of the paper's. Default: that of `weights`,
            or else `"cifar"`.
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.ResNet18("mcn", stem="imagenet", input_shape=(128, 128, 3))
    ```
    """
    name, weights = _name("resnet18", head), options.get("weights")
    if weights and not is_weights_file(weights):
        options["weights"] = trained = open_weights(weights, name)
        stem = stem or ("imagenet" if trained.has_imagenet_stem else "cifar")
    if stem not in (None, "cifar", "imagenet"):
        raise ValueError(f'`stem` must be "cifar" or "imagenet". Received: {stem=}')

    def cifar_body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        x = conv_norm_relu(normalize(images), scaled(64, width), "stem")
        return _paper_top(head, _resnet18_stages(x, width), width, style)

    def imagenet_body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        if images.shape[-1] != 3:
            raise ValueError(f"The ImageNet stem takes 3 channels. Received: {images.shape[1:]}")
        x = normalize(images, imagenet.MEAN, imagenet.SPREAD)
        x = conv_norm_relu(x, scaled(64, width), "stem", size=7, strides=2)
        x = layers.MaxPooling2D(3, 2, name="stem_pool")(layers.ZeroPadding2D(name="stem_margin")(x))
        *_, early, skip, last = _resnet18_stages(x, width)
        if not head:
            return last.tensor
        x0 = Pooling((2, 2), (2, 2), "same", 2).apply(early.tensor, f"{HEAD_PREFIX}x0_pool")
        taps = (Tap(last.tensor, 2), Tap(skip.tensor, 1), x0)
        return transfer_head(head, taps, default_filters(last.tensor), style)

    return assemble(imagenet_body if stem == "imagenet" else cifar_body, name, **options)


def ResNeXt29(head: str | None = None, **options: Unpack[ModelOptions]) -> keras.Model:
    """Builds ResNeXt29 8x64d.

    Args:
        head: `None` for the backbone alone, `"conv"` to add two convolutions, or `"mcn"` to add
            two MCN blocks.
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.ResNeXt29("mcn", width=0.25)
    ```
    """

    def body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        return _paper_top(
            head, _resnext29_stages(normalize(images), width), width, style, (256, 1792)
        )

    return assemble(body, _name("resnext29", head), **options)


def _name(family: str, head: str | None) -> str:
    if head not in HEADS:
        raise ValueError(f"`head` must be one of {HEADS}. Received: {head=}")
    return f"{family}_{head}" if head else family


def _paper_top(
    head: str | None,
    stages: list[Tap],
    width: float,
    style: BlockStyle,
    filters: tuple[int, int] = (128, 256),
) -> KerasTensor:
    if not head:
        return stages[-1].tensor
    taps = (stages[-1], stages[-2], stages[-3])
    return paper_head(head, taps, scaled(filters[0], width), scaled(filters[1], width), style)


def _vgg19_stages(x: KerasTensor, width: float) -> list[Tap]:
    taps = []
    for stage, (filters, depth) in enumerate([(64, 2), (128, 2), (256, 4), (512, 4), (512, 4)], 1):
        if stage > 1:
            x = halve(x, f"stage{stage - 1}_pool")
        for number in range(1, depth + 1):
            x = conv_norm_relu(x, scaled(filters, width), f"stage{stage}_conv{number}", bias=True)
        taps.append(Tap(x, 2 ** (stage - 1)))
    return taps


def _resnet18_stages(x: KerasTensor, width: float) -> list[Tap]:
    taps = []
    for stage, filters in enumerate((scaled(n, width) for n in (64, 128, 256, 512)), start=1):
        for block in (1, 2):
            name, strides = f"stage{stage}_block{block}", 2 if stage > 1 and block == 1 else 1
            branch = conv_norm_relu(x, filters, f"{name}_conv1", strides=strides)
            branch = BatchNorm(name=f"{name}_conv2_bn")(conv(branch, filters, f"{name}_conv2"))
            x = _add_shortcut(x, branch, name, strides)
        taps.append(Tap(x, 2 ** (stage - 1)))
    return taps


def _resnext29_stages(x: KerasTensor, width: float) -> list[Tap]:
    # The authors' MCN variant has a leaky stem. All three share it, so they can share weights.
    x = norm_relu(conv(x, scaled(64, width), "stem"), "stem", negative_slope=0.15)
    taps = []
    for stage, factor in enumerate((1, 2, 4), start=1):
        inner, filters = CARDINALITY * scaled(64 * factor, width), scaled(256 * factor, width)
        for block in (1, 2, 3):
            name, strides = f"stage{stage}_block{block}", 2 if stage > 1 and block == 1 else 1
            branch = conv_norm_relu(x, inner, f"{name}_reduce", size=1)
            grouped = GroupedConv2D(
                inner, CARDINALITY, 3, strides, he_initializer(), name=f"{name}_grouped"
            )
            branch = norm_relu(grouped(branch), grouped.name)
            branch = conv(branch, filters, f"{name}_expand", size=1)
            x = _add_shortcut(x, BatchNorm(name=f"{name}_expand_bn")(branch), name, strides)
        taps.append(Tap(x, factor))
    return taps


def _add_shortcut(x: KerasTensor, branch: KerasTensor, name: str, strides: int) -> KerasTensor:
    if strides > 1 or x.shape[-1] != branch.shape[-1]:
        x = conv(x, branch.shape[-1], f"{name}_shortcut", size=1, strides=strides)
        x = BatchNorm(name=f"{name}_shortcut_bn")(x)
    return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, branch]))
