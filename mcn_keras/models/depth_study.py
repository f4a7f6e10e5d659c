"""The networks of the paper's Figure 2: 6 to 11 weight layers, with and without MCN blocks."""

import bisect
from typing import Unpack

import keras
from keras import KerasTensor

from mcn_keras.graph.names import HEAD_PREFIX
from mcn_keras.graph.taps import Tap
from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.heads import wired_block
from mcn_keras.models.parts import conv_norm_relu, halve, normalize, scaled
from mcn_keras.models.style import BlockStyle

LAYERS_PER_STAGE = {
    6: (1, 1, 1, 1, 1),
    7: (1, 1, 1, 1, 2),
    8: (1, 1, 1, 2, 2),
    9: (1, 1, 2, 2, 2),
    10: (1, 2, 2, 2, 2),
    11: (2, 2, 2, 2, 2),
}
LINEAR_FILTERS, MAX_FILTERS = 128, 256


def MCN(depth: int = 8, **options: Unpack[ModelOptions]) -> keras.Model:
    """Builds three stages of convolutions and two of MCN blocks.

    Args:
        depth: The number of weight layers in all, from 6 to 11.
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.MCN(depth=6, classes=100)
    ```
    """
    layer_counts = _layer_counts(depth)

    def body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        x = skip = x0 = Tap(_first_stages(images, layer_counts, width), 8)
        filters = {
            "linear_filters": scaled(LINEAR_FILTERS, width),
            "max_filters": scaled(MAX_FILTERS, width),
        }
        for stage in (4, 5):
            for number in range(1, (style.blocks or layer_counts[stage - 1]) + 1):
                name = f"{HEAD_PREFIX}stage{stage}_mcn{number}"
                skip, x = x, wired_block((x, skip, x0), name, style, **filters)
            x = Tap(halve(x.tensor, f"{HEAD_PREFIX}stage{stage}_pool"), 2 * x.stride)
        return x.tensor

    return assemble(body, f"mcn{depth}", **options)


def Baseline(depth: int = 8, **options: Unpack[ModelOptions]) -> keras.Model:
    """Builds `MCN(depth)` with convolutions in place of its blocks.

    They are wide enough to have as many parameters.

    Args:
        depth: The number of weight layers in all, from 6 to 11.
        **options: As for `create_model`.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    control = mcn.models.Baseline(depth=6, classes=100)
    ```
    """
    layer_counts = _layer_counts(depth)

    def body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        x = _first_stages(images, layer_counts, width)
        filters = _matching_filters(x.shape[-1], sum(layer_counts[3:]), width)
        for stage in (4, 5):
            for number in range(1, layer_counts[stage - 1] + 1):
                x = conv_norm_relu(x, filters, f"{HEAD_PREFIX}stage{stage}_conv{number}")
            x = halve(x, f"{HEAD_PREFIX}stage{stage}_pool")
        return x

    return assemble(body, f"baseline{depth}", **options)


def _layer_counts(depth: int) -> tuple[int, ...]:
    if depth not in LAYERS_PER_STAGE:
        raise ValueError(f"`depth` must be one of {list(LAYERS_PER_STAGE)}. Received: {depth=}")
    return LAYERS_PER_STAGE[depth]


def _first_stages(x: KerasTensor, layer_counts: tuple[int, ...], width: float) -> KerasTensor:
    x = normalize(x)
    for stage, filters in enumerate((64, 128, 256), start=1):
        for number in range(1, layer_counts[stage - 1] + 1):
            x = conv_norm_relu(x, scaled(filters, width), f"stage{stage}_conv{number}")
        x = halve(x, f"stage{stage}_pool")
    return x


def _matching_filters(channels: int, count: int, width: float) -> int:
    """The filters with which `count` convolutions hold as many kernel weights as `count` blocks."""
    lower = scaled(MAX_FILTERS, width)
    output = scaled(LINEAR_FILTERS, width) + lower
    inputs = [channels] + [output] * (count - 1)
    skips = [channels, *inputs[:-1]]
    target = sum(inputs) * output + (sum(skips) + count * channels) * lower

    def weights(filters: int) -> int:
        return channels * filters + (count - 1) * filters**2

    above = bisect.bisect(range(target), target, key=weights)
    return min((above - 1, above), key=lambda filters: abs(weights(filters) - target))
