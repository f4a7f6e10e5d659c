"""The output layer through which a `.keras` file carries its class names."""

from collections.abc import Sequence
from typing import Any

import keras


@keras.saving.register_keras_serializable(package="mcn_keras")
class NamedClasses(keras.layers.Activation):
    """A classifier's final activation, with a name for each of its outputs."""

    def __init__(
        self, class_names: Sequence[str], activation: Any = "softmax", **kwargs: Any
    ) -> None:
        super().__init__(activation, **kwargs)
        self.class_names = tuple(map(str, class_names))
        self.input_spec = keras.InputSpec(axes={-1: len(self.class_names)})

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"class_names": list(self.class_names)}
