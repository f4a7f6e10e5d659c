"""What follows a backbone: MCN blocks or plain convolutions, then a classifier.

Every layer made here is named `head_*`, which is how a head is told from its backbone.
"""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor, layers

from mcn_keras.layers import MCNBlock, NamedClasses
from mcn_keras.models.parts import Tap, conv_norm_relu, he_initializer

HEAD_PREFIX = "head_"
LOGITS, PREDICTIONS = f"{HEAD_PREFIX}logits", f"{HEAD_PREFIX}predictions"
HEADS = (None, "conv", "mcn")


def in_head(layer: keras.layers.Layer) -> bool:
    return bool(layer.name.startswith(HEAD_PREFIX))


def wired_block(x: Tap, skip: Tap, x0: Tap, name: str, strides: int = 1, **options: Any) -> Tap:
    """An MCN block whose strides come from its taps, so that image sizes may be unknown."""
    stride = x.stride * strides
    block = MCNBlock(
        strides=strides,
        skip_strides=stride // skip.stride,
        x0_strides=stride // x0.stride,
        kernel_initializer=he_initializer(),
        name=name,
        **options,
    )
    return Tap(block([x.tensor, skip.tensor, x0.tensor]), stride)


def paper_head(
    head: str | None, taps: Sequence[Tap], linear_filters: int, max_filters: int
) -> KerasTensor:
    """The authors' two-layer head on a backbone's last three stages; the second layer strides."""
    x0, skip, x = taps[-3:]
    for number, strides in enumerate((1, 2), start=1):
        name = f"{HEAD_PREFIX}{head}{number}"
        if head == "mcn":
            filters = {"linear_filters": linear_filters, "max_filters": max_filters}
            skip, x = x, wired_block(x, skip, x0, name, strides, **filters)
        elif head == "conv":
            tensor = conv_norm_relu(x.tensor, linear_filters + max_filters, name, strides=strides)
            x = Tap(tensor, x.stride * strides)
    return x.tensor


def global_pool(x: KerasTensor, pooling: str) -> KerasTensor:
    kind = {"avg": "Average", "max": "Max"}[pooling]
    return getattr(layers, f"Global{kind}Pooling{len(x.shape) - 2}D")(name=f"{HEAD_PREFIX}pool")(x)


def classifier(
    features: KerasTensor, classes: int, activation: Any, names: Sequence[str] | None = None
) -> KerasTensor:
    """A dense layer and its activation, in float32 under any policy."""
    logits = layers.Dense(classes, dtype="float32", name=LOGITS)(features)
    options = {"activation": activation, "dtype": "float32", "name": PREDICTIONS}
    return (NamedClasses(names, **options) if names else layers.Activation(**options))(logits)
