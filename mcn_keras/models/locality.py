"""The networks of Figure 6 in Poggio et al. (2017): local or dense, with or without sharing."""

from typing import Unpack

import keras
from keras import KerasTensor, layers

from mcn_keras.layers import FastConv2D, LocallyConnected2D
from mcn_keras.models.assemble import ModelOptions, assemble
from mcn_keras.models.parts import norm_relu, normalize, scaled
from mcn_keras.models.style import BlockStyle

KINDS = {
    "shared": "four strided convolutions",
    "unshared": "four locally connected layers",
    "dense2": "one hidden dense layer",
    "dense5": "four hidden dense layers",
}
MAPS, UNITS = (16, 32, 64, 128), 512


def Locality(kind: str = "unshared", **options: Unpack[ModelOptions]) -> keras.Model:
    """Builds one of the networks of Figure 6 in Poggio et al. (2017).

    Args:
        kind: `"shared"` for four strided convolutions, `"unshared"` for four locally connected
            layers, `"dense2"` for one hidden dense layer, or `"dense5"` for four.
        **options: As for `create_model`. The input's size must be known.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.models.Locality("unshared", input_shape=(28, 28, 1))
    ```
    """
    if kind not in KINDS:
        raise ValueError(f"`kind` must be one of {list(KINDS)}. Received: {kind=}")

    def body(images: KerasTensor, width: float, style: BlockStyle) -> KerasTensor:
        if None in images.shape[1:]:
            raise ValueError(f"`input_shape` must be fully known. Received: {images.shape[1:]}")
        x, flatten = normalize(images), layers.Flatten(name="flatten")
        if kind.startswith("dense"):
            x = flatten(x)
            for number in range(1, int(kind[-1])):
                dense = layers.Dense(scaled(UNITS, width), use_bias=False, name=f"dense{number}")
                x = norm_relu(dense(x), dense.name)
            return x
        make = FastConv2D if kind == "shared" else LocallyConnected2D
        for number, maps in enumerate(MAPS, start=1):
            # One spread for both kinds: Keras would count an unshared kernel's positions as inputs.
            start = keras.initializers.RandomNormal(0, (2 / (9 * x.shape[-1])) ** 0.5)
            options = {"use_bias": False, "kernel_initializer": start, "name": f"local{number}"}
            x = norm_relu(make(scaled(maps, width), 3, 2, "same", **options)(x), f"local{number}")
        return flatten(x)

    return assemble(body, f"locality_{kind}", **options)
