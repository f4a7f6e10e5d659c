"""The target functions of Poggio et al. (2017) on [-1, 1]^n, and their controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mcn_keras.layers.geometry import positive_int
from mcn_keras.models.dag import DAG, Source

type Function = Callable[[np.ndarray], ArrayLike]
type Node = Callable[..., np.ndarray]
MAX_VALUES = 10**9


@dataclass(frozen=True)
class Target:
    """A function to learn, which can be called or sampled on [-1, 1]^inputs.

    Args:
        function: A function from `(samples, inputs)` to `(samples,)`.
        inputs: The number of inputs.
        noise: The standard deviation of what `sample` adds, as a share of the function's own.

    Example:

    ```python
    target = mcn.theory.Target(lambda x: x[:, 0] * x[:, 1], inputs=2, noise=0.1)
    x, y = target.sample(100)
    assert (x.shape, y.shape) == ((100, 2), (100, 1))
    ```
    """

    function: Function
    inputs: int
    noise: float = 0.0

    @classmethod
    def from_graph(
        cls, graph: DAG | Mapping[str, Sequence[Source]], nodes: Mapping[str, Node] | Sequence[Node]
    ) -> "Target":
        """`nodes` has a function for each node by name, or a list of one for each level.

        Each takes an array for each of its node's sources.
        """
        dag = graph if isinstance(graph, DAG) else DAG(graph)
        if not isinstance(nodes, Mapping):
            if len(nodes) != len(dag.levels):
                raise ValueError(f"The graph has {len(dag.levels)} levels, not {len(nodes)}.")
            nodes = {name: h for h, level in zip(nodes, dag.levels, strict=True) for name in level}
        if odd := sorted(dag.nodes.keys() ^ nodes.keys()):
            raise ValueError(f"The graph and the functions must name the same nodes. See {odd}.")
        functions = dict(nodes)

        def function(x: np.ndarray) -> np.ndarray:
            values: dict[Source, np.ndarray] = dict(enumerate(x.T))
            for name in (name for level in dag.levels for name in level):
                values[name] = functions[name](*(values[source] for source in dag.nodes[name]))
            return values[dag.output]

        return cls(function, dag.inputs)

    def __call__(self, x: ArrayLike) -> np.ndarray:
        x = np.asarray(x, float)
        if x.ndim != 2 or x.shape[1] != self.inputs:
            raise ValueError(f"`x` must have shape (samples, {self.inputs}), not {x.shape}.")
        y = np.asarray(self.function(x), float)
        if y.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(
                f"The function must give a value a row: for {x.shape}, it gave {y.shape}."
            )
        if not (finite := np.isfinite(y.ravel())).all():
            raise ValueError(f"The function is not finite at {x[~finite][0].tolist()}.")
        return y.ravel()

    def sample(self, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Uniform points and their values, `(count, inputs)` and `(count, 1)`, in float32."""
        if positive_int("count", count) * self.inputs > MAX_VALUES:
            raise ValueError(f"{count:,} points are over the limit of {MAX_VALUES:,} values.")
        random = np.random.default_rng(seed)
        x = random.uniform(-1, 1, (count, self.inputs)).astype("float32")
        y = self(x)
        y = y + random.normal(0, self.noise * y.std(), count)
        return x, y[:, None].astype("float32")

    def noisy(self, noise: float = 0.1) -> "Target":
        """Figures 9 and 10. The paper does not say how much noise it adds."""
        if not 0 <= noise < np.inf:
            raise ValueError(f"`noise` must be at least 0. Received: {noise=}")
        return replace(self, noise=noise)

    def shuffled(self, order: Sequence[int] | None = None) -> "Target":
        """Figure 12: the function of `x[:, order]`. By default, no two neighbours stay together."""
        places = (
            [*range(0, self.inputs, 2), *range(1, self.inputs, 2)] if order is None else list(order)
        )
        if sorted(places) != list(range(self.inputs)):
            raise ValueError(f"`order` must hold each of the {self.inputs} inputs once: {order}")
        return replace(self, function=lambda x: self.function(x[:, places]))


def _tree(*levels: Node) -> Target:
    return Target.from_graph(DAG.tree(2 ** len(levels)), levels)


def _relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def figure3() -> Target:
    """Four inputs: fourth powers, then a root."""
    return _tree(lambda x, y: (2 * x + 3 * y) ** 4, lambda x, y: np.sqrt(4 * x + 5 * y))


def figure4() -> Target:
    """Four inputs, one ReLU a node. The paper gives no weights, so these are ours."""
    return _tree(lambda x, y: _relu(x - 0.7 * y + 0.3), lambda x, y: _relu(1.2 * x - 0.8 * y + 0.2))


def figure5() -> Target:
    """Four inputs, two ReLUs a node, with our weights."""
    return _tree(
        lambda x, y: _relu(x - 0.7 * y + 0.3) - 0.8 * _relu(0.5 * x + y - 0.1),
        lambda x, y: _relu(1.2 * x - 0.8 * y + 0.2) + 0.9 * _relu(0.4 - 0.6 * x - y),
    )


def figure7() -> Target:
    """Eight inputs: cosines, then squares."""

    def squared(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 1.1 * (x + y) ** 2 - 1

    return _tree(lambda x, y: 0.59 * np.cos(1.5 * np.pi * (x + y)), squared, squared)


def figure8() -> Target:
    """Eight inputs: squares, cubes, then a root."""
    return _tree(
        lambda x, y: 0.7 * (x + 2 * y) ** 2,
        lambda x, y: 0.6 * (1.1 * x + 1.9 * y) ** 3,
        lambda x, y: 1.3 * np.sqrt(1.2 * x + 1.3 * y),
    )


def figure11() -> Target:
    """Not compositional: a sum of ReLUs with normal weights, each of which reads every input."""
    random = np.random.default_rng(0)
    kernel = random.normal(size=(8, 100))
    bias, weights = random.normal(size=(2, 100))
    return Target(lambda x: _relu(x @ kernel + bias) @ weights, 8)


def sine_tree(inputs: int) -> Target:
    """Ours, for any dimension: every node is `sin(1.25 (x + y))`, which keeps its spread."""
    graph = DAG.tree(inputs)
    return Target.from_graph(graph, [lambda x, y: np.sin(1.25 * (x + y))] * len(graph.levels))
