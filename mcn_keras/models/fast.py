"""Our own models, built to reach a given accuracy in the least time.

The layout follows airbench (Keller Jordan, arXiv 2404.00498), with MCN blocks in two of its
three stages.
"""

from functools import partial
from typing import Unpack

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.layers import MCNBlock
from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.heads import HEAD_PREFIX
from mcn_keras.models.parts import (
    conv,
    conv_norm_relu,
    he_initializer,
    norm_relu,
    normalize,
    scaled,
)

SMALLEST_TRIMMED_SIDE = 32
# Small logits at the start, and small steps for the classifier, gain half a point in short runs.
FEATURE_SCALE = 1 / 8


def MCNSmall(**options: Unpack[ModelOptions]) -> keras.Model:
    """Stages of 32, 128 and 128 channels."""
    return assemble(partial(_body, (32, 128, 128)), "mcn_small", **options)


def MCNFast(**options: Unpack[ModelOptions]) -> keras.Model:
    """Stages of 64, 256 and 256 channels."""
    return assemble(partial(_body, (64, 256, 256)), "mcn_fast", **options)


def _body(stage_filters: tuple[int, ...], x: KerasTensor, width: float) -> KerasTensor:
    # Trimming the edges, 32 to 31, 15, 7 and 3, saves work. Small images need them.
    trim = min(side or 0 for side in x.shape[1:3]) >= SMALLEST_TRIMMED_SIDE
    padding = "valid" if trim else "same"
    x = _whiten(normalize(x), padding)
    for name, filters in zip(
        ("stage1", "stage2", f"{HEAD_PREFIX}stage3"), stage_filters, strict=True
    ):
        filters = max(scaled(filters, width), 4)
        x = conv(x, filters, f"{name}_conv1")
        x = norm_relu(
            layers.MaxPooling2D(2, padding=padding, name=f"{name}_pool")(x), f"{name}_conv1"
        )
        if name == "stage1":
            x = conv_norm_relu(x, filters, f"{name}_conv2")
            continue
        x = MCNBlock(
            linear_filters=filters - filters // 4,
            max_filters=filters // 4,
            skip_kernel_size=1,
            x0_kernel_size=1,
            activation="relu",
            kernel_initializer=he_initializer(),
            name=f"{name}_mcn",
        )(x)
    return layers.Rescaling(FEATURE_SCALE, name=f"{HEAD_PREFIX}scale")(x)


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
        kernel.shape[-1], size, 1, padding, use_bias=False, trainable=False, name="whiten"
    )
    x = layer(images)
    layer.set_weights([kernel])
    return layers.ReLU(name="whiten_relu")(x)
