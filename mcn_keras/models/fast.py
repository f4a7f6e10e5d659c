"""Our own models, built to reach a given accuracy in the least time."""

from typing import Unpack

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.heads import HEAD_PREFIX, wired_block
from mcn_keras.models.parts import Tap, conv, conv_norm_relu, halve, norm_relu, scaled


def MCNSmall(**options: Unpack[ModelOptions]) -> keras.Model:
    return assemble(lambda x, width: _body(x, width, (32, 128, 128)), "mcn_small", **options)


def MCNFast(**options: Unpack[ModelOptions]) -> keras.Model:
    return assemble(lambda x, width: _body(x, width, (64, 256, 256)), "mcn_fast", **options)


def _body(x, width, filters):
    a, b, c = (scaled(n, width) for n in filters)
    x = _whiten(x, 2, 1 if min(x.shape[1] or 32, x.shape[2] or 32) < 16 else 2)
    x = conv_norm_relu(x, a, "stage1_conv1")
    x = conv_norm_relu(x, a, "stage1_conv2")
    for name, n in (("stage2", b), (f"{HEAD_PREFIX}stage3", c)):
        x = norm_relu(halve(conv(x, n, f"{name}_conv"), f"{name}_pool"), f"{name}_conv")
        t = Tap(x, 1)
        x = wired_block(
            t,
            t,
            t,
            f"{name}_mcn",
            linear_filters=n - n // 2,
            max_filters=max(1, n // 2),
            skip_kernel_size=1,
            x0_kernel_size=1,
        ).tensor
    return x


def _whiten(images: KerasTensor, size: int, strides: int) -> KerasTensor:
    """A frozen convolution that decorrelates each patch, giving every component in both signs.

    Photographs have much the same patch statistics everywhere, so a model of them serves in
    place of the data's own covariance, and the network needs no data to be initialised.
    """
    channels = images.shape[-1]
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
        kernel.shape[-1], size, strides, "same", use_bias=False, trainable=False, name="whiten"
    )
    x = layer(images)
    layer.set_weights([kernel])
    return layers.ReLU(name="whiten_relu")(x)
