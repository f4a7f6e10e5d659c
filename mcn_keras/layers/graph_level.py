"""One level of a compositional network (Poggio et al., 2017)."""

import math
from collections.abc import Sequence
from numbers import Integral

import keras
import numpy as np
from keras import ops

from mcn_keras.layers.geometry import Shape, positive_int
from mcn_keras.layers.types import Activation, Config, Tensor
from mcn_keras.layers.windows import apply_to_windows


@keras.saving.register_keras_serializable(package="mcn_keras")
class GraphLevel(keras.layers.Layer):
    """Nodes that are each a shallow network with one output, `c + sum(a * f(V x + t))`.

    It maps `(batch, entries)` to `(batch, nodes)`, and evaluates all its nodes at once.

    Args:
        sources: For each node, the entries of the input that it reads.
        units: The hidden units of each node.
        activation: `f`, such as `"relu"` or `"softplus"`.
        shared: Whether all the nodes have the same weights.
        **kwargs: The base layer's arguments, such as `name` and `dtype`.

    Example:

    ```python
    level = mcn.layers.GraphLevel([[0, 1], [1, 2, 3]], units=10)
    assert level(keras.Input((4,))).shape == (None, 2)
    ```
    """

    def __init__(
        self,
        sources: Sequence[Sequence[int]],
        units: int,
        activation: Activation = "relu",
        shared: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        self.units, self.shared = positive_int("units", units), shared
        self.activation = keras.activations.get(activation)
        sizes = {len(node) for node in sources}
        entries = [entry for node in sources for entry in node]
        if not min(sizes, default=0) or not all(
            isinstance(i, Integral) and int(i) >= 0 for i in entries
        ):
            raise ValueError(f"`sources` must list some entries for each node. Received: {sources}")
        if shared and len(sizes) > 1:
            raise ValueError(
                f"Nodes that share weights must read equally many entries, but those of "
                f"{self.name!r} read {sorted(sizes)}."
            )
        self.sources = tuple(tuple(map(int, node)) for node in sources)
        self.input_spec = keras.InputSpec(ndim=2)

    def build(self, input_shape: Shape) -> None:
        entries = self._entries = input_shape[-1]
        if entries is None or max(map(max, self.sources)) >= entries:
            raise ValueError(f"sources={self.sources} do not fit an input of shape {input_shape}.")
        sizes = np.array([len(node) for node in self.sources])
        is_edge = np.arange(sizes.max()) < sizes[:, None]
        self.windows = np.full(is_edge.shape, entries, "int32")
        self.windows[is_edge] = np.concatenate(self.sources)
        # The kernel has a row for each edge. Padding reads a zero, so any row serves for it.
        own = is_edge[:1] if self.shared else is_edge
        self._rows = np.broadcast_to(own.cumsum().reshape(own.shape) - 1, is_edge.shape).astype(
            "int32"
        )

        def add(name: str, shape: Shape, spread: float) -> keras.Variable:
            return self.add_weight(shape, keras.initializers.RandomNormal(0, spread), name=name)

        self.kernel = add("kernel", (int(own.sum()), self.units), math.sqrt(2 / sizes.mean()))
        # With zero biases, every unit would bend at the origin.
        self.bias = add("bias", (len(own), self.units), 0.5)
        self.output_kernel = add("output_kernel", (len(own), self.units), math.sqrt(1 / self.units))
        self.output_bias = self.add_weight((len(own), 1), "zeros", name="output_bias")
        self.input_spec = keras.InputSpec(shape=(None, entries))

    def node_weights(self) -> list[Tensor]:
        """`V`, `t`, `a` and `c`, each with a first axis of nodes."""
        others = (self.bias, self.output_kernel, self.output_bias)
        # Reshaping makes the gradient dense. Adam would not add up a sparse one's repeated rows.
        kernel = ops.reshape(self.kernel, self.kernel.shape)
        return [
            ops.take(kernel, self._rows, axis=0),
            *(ops.broadcast_to(x, (len(self.sources), x.shape[1])) for x in others),
        ]

    def call(self, inputs: Tensor) -> Tensor:
        kernel, bias, output_kernel, output_bias = self.node_weights()
        inputs = ops.reshape(inputs, (-1, self._entries))  # A data pipeline may hide the size.
        hidden = apply_to_windows(inputs, self.windows, kernel) + bias[..., None]
        # With the units last, an activation such as softmax acts on the right axis.
        hidden = self.activation(ops.transpose(hidden, (2, 0, 1)))
        return ops.sum(hidden * output_kernel, axis=-1) + output_bias[:, 0]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], len(self.sources)

    def get_config(self) -> Config:
        own = {"sources": self.sources, "units": self.units, "shared": self.shared}
        return (
            super().get_config()
            | own
            | {"activation": keras.activations.serialize(self.activation)}
        )
