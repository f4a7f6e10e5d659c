"""VGG19, ResNet18 and ResNeXt29 in their CIFAR forms (the paper's Tables 1 and 2)."""

from collections.abc import Callable
from typing import Unpack

import keras
from keras import KerasTensor, layers

from mcn_keras.layers import BatchNorm, GroupedConv2D
from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.heads import HEAD_PREFIX, HEADS, paper_head
from mcn_keras.models.parts import (
    Tap,
    conv,
    conv_norm_relu,
    halve,
    he_initializer,
    norm_relu,
    scaled,
)

CARDINALITY = 8


def VGG19(head: str | None = None, **options: Unpack[ModelOptions]) -> keras.Model:
    """VGG19 with batch normalisation. `head` is `None`, `"conv"` or `"mcn"`."""
    return _with_head("vgg19", _vgg19_stages, head, (128, 256), options)


def ResNet18(head: str | None = None, **options: Unpack[ModelOptions]) -> keras.Model:
    """ResNet18 with a 3x3 stem. `head` is `None`, `"conv"` or `"mcn"`."""
    return _with_head("resnet18", _resnet18_stages, head, (128, 256), options)


def ResNeXt29(head: str | None = None, **options: Unpack[ModelOptions]) -> keras.Model:
    """ResNeXt29 8x64d. `head` is `None`, `"conv"` or `"mcn"`."""
    return _with_head("resnext29", _resnext29_stages, head, (256, 1792), options)


def _with_head(
    family: str,
    stages: Callable[[KerasTensor, float], list[Tap]],
    head: str | None,
    head_filters: tuple[int, int],
    options: ModelOptions,
) -> keras.Model:
    if head not in HEADS:
        raise ValueError(f"`head` must be one of {HEADS}. Received: {head=}")

    def body(x: KerasTensor, width: float) -> KerasTensor:
        x = paper_head(head, stages(x, width), *(scaled(n, width) for n in head_filters))
        # A head takes the place of VGG's last pooling, which would leave it 1x1 maps.
        return halve(x, f"{HEAD_PREFIX}max_pool") if (family, head) == ("vgg19", None) else x

    return assemble(body, f"{family}_{head}" if head else family, **options)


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
    x = conv_norm_relu(x, scaled(64, width), "stem")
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
