"""Models for vectors and for 1-D series."""

from typing import Unpack

import keras
from keras import KerasTensor, layers

from mcn_keras.graph.names import HEAD_PREFIX, INPUT_UNITS
from mcn_keras.layers import MCNBlock
from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.parts import normalize, scaled
from mcn_keras.models.style import BlockStyle


def dense_mcn(**options: Unpack[ModelOptions]) -> keras.Model:
    """Two blocks of 128 units. Inputs with several axes are flattened."""

    def body(x: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        x = skip = x0 = layers.Flatten(name="flatten")(_standardized(x))
        for number in range(1, (style.blocks or 2) + 1):
            block = _block(number, scaled(128, width), style, normalize=False)
            skip, x = x, block(list(style.inputs(x, skip, x0)))
        return x

    return assemble(body, "dense_mcn", axes=(1, 2, 3), **options)


def series_mcn(**options: Unpack[ModelOptions]) -> keras.Model:
    """Three blocks of 64 channels, each of which halves the series. An image's rows are steps.

    The head gets each channel's mean and maximum, for what may happen anywhere, and its last
    value, for forecasts.
    """

    def body(x: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        x = _standardized(x)
        if len(x.shape) == 4:
            x = layers.Reshape((-1, x.shape[2] * x.shape[3]), name="rows")(x)
        x = skip = x0 = x
        for number in range(1, (style.blocks or 3) + 1):
            strides = style.inputs(2, min(2**number, 4), 2**number)
            form = dict(zip(("strides", "skip_strides", "x0_strides"), strides, strict=True))
            block = _block(number, scaled(64, width), style, kernel_size=7, **form)
            skip, x = x, block(list(style.inputs(x, skip, x0)))
        summaries = [
            layers.GlobalAveragePooling1D(name=f"{HEAD_PREFIX}mean")(x),
            layers.GlobalMaxPooling1D(name=f"{HEAD_PREFIX}max")(x),
            x[:, -1],
        ]
        return layers.Concatenate(name=f"{HEAD_PREFIX}summary")(summaries)

    return assemble(body, "series_mcn", axes=(2, 3), **options)


def _standardized(x: KerasTensor) -> KerasTensor:
    """Training sets the scale of each feature, from the data."""
    if len(x.shape) == 4:
        return normalize(x)
    return layers.Rescaling(1.0, dtype="float32", name=INPUT_UNITS)(x)


def _block(number: int, units: int, style: BlockStyle, **form: int) -> MCNBlock:
    usual = {"linear_filters": max(units // 4, 1), "max_filters": max(units - units // 4, 1)}
    return MCNBlock(**style.options(usual | form), name=f"mcn{number}")
