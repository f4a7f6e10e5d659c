"""Our own models, built to reach a given accuracy in the least time.

The layout derives from airbench (Keller Jordan, arXiv 2404.00498), with smaller kernels on the
large maps, and MCN blocks in two of its three stages.
"""

from functools import partial
from typing import Unpack

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.graph.names import HEAD_PREFIX, WHITEN
from mcn_keras.layers import BatchNorm, FastConv2D, MCNBlock
from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.parts import (
    he_initializer,
    normalize,
    scaled,
)
from mcn_keras.models.style import BlockStyle

STAGES = ("stage1", "stage2", f"{HEAD_PREFIX}stage3")
# Pooling keeps one output in four, so on the large maps a small kernel is the better buy.
POOLED_KERNELS = (2, 2, 3)
MIN_TRIMMED_SIDE = 32
# Small logits at the start, and small steps for the classifier, gain half a point in short runs.
FEATURE_SCALE = 1 / 8


def MCNSmall(**options: Unpack[ModelOptions]) -> keras.Model:
    """Builds `mcn_small`, which has stages of 32, 96 and 192 channels.

    Args:
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.MCNSmall(class_names=["cat", "dog"], input_shape=(64, 64, 3))
    ```
    """
    return assemble(partial(_body, (32, 96, 192), "relu"), "mcn_small", **options)


def MCNFast(**options: Unpack[ModelOptions]) -> keras.Model:
    """Builds `mcn_fast`, which has stages of 64, 192 and 256 channels.

    Args:
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.MCNFast(classes=100)
    ```
    """
    return assemble(partial(_body, (64, 192, 256), "silu"), "mcn_fast", **options)


def _body(
    stage_filters: tuple[int, ...], activation: str, x: KerasTensor, width: float, style: BlockStyle
) -> KerasTensor:
    # Trimming the edges, 32 to 31, 15, 7 and 3, saves work. Small images need them.
    trim = min(side or 0 for side in x.shape[1:3]) >= MIN_TRIMMED_SIDE
    padding = "valid" if trim else "same"
    x = _whiten(normalize(x), padding)
    earlier: list[KerasTensor] = []
    for name, size, filters in zip(STAGES, POOLED_KERNELS, stage_filters, strict=True):
        filters = max(scaled(filters, width), 4)
        # The inputs of this stage and the one before, at this stage's size. Unread, they vanish.
        lost = int(trim and size == 2)
        crop = partial(layers.Cropping2D, ((0, lost), (0, lost)))
        earlier = [
            _pool(crop(name=f"{name}_crop{i}")(tap), padding, f"{name}_tap{i}")
            for i, tap in enumerate([x, *earlier[:1]])
        ]
        x = FastConv2D(
            filters,
            size,
            padding="valid" if lost else "same",
            use_bias=False,
            kernel_initializer=he_initializer(),
            name=f"{name}_conv",
        )(x)
        x = BatchNorm(name=f"{name}_bn")(_pool(x, padding, f"{name}_pool"))
        x = layers.Activation(activation, name=f"{name}_{activation}")(x)
        if name == STAGES[0]:
            continue
        usual = {
            "linear_filters": filters - filters // 4,
            "max_filters": filters // 4,
            "skip_kernel_size": 1,
            "x0_kernel_size": 1,
            "activation": activation,
            "skip_strides": 1,
            "x0_strides": 1,
        }
        for number in range(1, (style.blocks or 1) + 1):
            options = style.options(usual | {"name": f"{name}_mcn{number}"})
            block = MCNBlock(**options, kernel_initializer=he_initializer())
            y = block(list(style.inputs(x, earlier[0], earlier[1], usual=1)))
            x = layers.Add(name=f"{name}_add{number}")([x, y])
    return layers.Rescaling(FEATURE_SCALE, name=f"{HEAD_PREFIX}scale")(x)


def _pool(x: KerasTensor, padding: str, name: str) -> KerasTensor:
    return layers.MaxPooling2D(2, padding=padding, name=name)(x)


def _whiten(images: KerasTensor, padding: str) -> KerasTensor:
    """A frozen convolution that decorrelates each patch, giving every component in both signs.

    Photographs have much the same patch statistics everywhere, so a model of them serves in
    place of the data's own covariance, and the network needs no data to be initialised.
    """
    channels, size = images.shape[-1], 2
    offsets = np.arange(size)
    along_axis = 0.92 ** np.abs(offsets[:, None] - offsets)
    colours = np.arange(channels)
    across_colours = 0.9 ** np.abs(colours[:, None] - colours)
    factors = [np.linalg.eigh(part) for part in (along_axis, along_axis, across_colours)]
    variances = np.einsum("i,j,k->ijk", *(factor.eigenvalues for factor in factors)).ravel()
    basis = np.einsum("ai,bj,ck->abcijk", *(factor.eigenvectors for factor in factors))
    kernel = basis.reshape(size, size, channels, -1) / np.sqrt(variances + 5e-4)
    kernel = np.concatenate([kernel, -kernel], axis=-1)
    layer = layers.Conv2D(
        kernel.shape[-1], size, 1, padding, use_bias=False, trainable=False, name=WHITEN
    )
    x = layer(images)
    layer.set_weights([kernel])
    return layers.ReLU(name="whiten_relu")(x)
