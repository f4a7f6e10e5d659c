"""The output layer through which a `.keras` file carries its class names."""

from collections.abc import Sequence

import keras

from mcn_keras.layers.types import Activation, Config


@keras.saving.register_keras_serializable(package="mcn_keras")
class NamedClasses(keras.layers.Activation):
    """A classifier's final activation, with a name for each of its outputs.

    Args:
        class_names: The names, in the order of the outputs. They are saved with the model.
        activation: The activation; `None` leaves the logits as they are.
        **kwargs: The base layer's arguments, such as `name` and `dtype`.

    Example:

    ```python
    names = mcn.layers.NamedClasses(["cat", "dog"])
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2), names])
    assert mcn.class_names_of(model) == ("cat", "dog")
    ```
    """

    def __init__(
        self, class_names: Sequence[str], activation: Activation = "softmax", **kwargs: object
    ) -> None:
        super().__init__(activation, **kwargs)
        self.class_names = tuple(map(str, class_names))
        self.input_spec = keras.InputSpec(axes={-1: len(self.class_names)})

    def get_config(self) -> Config:
        return super().get_config() | {"class_names": list(self.class_names)}
