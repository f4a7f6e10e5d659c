"""Networks from vectors to one number: those of Poggio et al. (2017), and a dense MCN."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence

import keras
from keras import layers

from mcn_keras.graph.counting import count_parameters
from mcn_keras.layers import GraphLevel, MCNBlock
from mcn_keras.layers.geometry import positive_int
from mcn_keras.layers.types import Activation
from mcn_keras.models.dag import DAG, Source

MAX_MATCHED_PARAMETERS = 10**7


def ShallowNetwork(inputs: int, units: int, activation: Activation = "relu") -> keras.Model:
    """Builds a network with one hidden layer.

    It is a graph of one node, and starts as the other networks' nodes do.

    Args:
        inputs: The number of inputs.
        units: The number of hidden units.
        activation: That of the units, such as `"relu"` or `"softplus"`.

    Returns:
        An uncompiled `keras.Model` from `(batch, inputs)` to `(batch, 1)`.

    Example:

    ```python
    model = mcn.models.ShallowNetwork(inputs=8, units=100)
    ```
    """
    graph = DAG({"h": range(positive_int("inputs", inputs))})
    return DAGNetwork(graph, units, activation, name="shallow")


def TreeNetwork(
    inputs: int, units: int, activation: Activation = "relu", shared: bool = False
) -> keras.Model:
    """Builds a `DAGNetwork` on a binary tree of neighbouring inputs.

    Args:
        inputs: The number of inputs, at least 2.
        units: The hidden units of each node.
        activation: That of the units, such as `"relu"` or `"softplus"`.
        shared: Whether the nodes of a level have the same weights.

    Returns:
        An uncompiled `keras.Model` from `(batch, inputs)` to `(batch, 1)`.

    Example:

    ```python
    model = mcn.models.TreeNetwork(inputs=8, units=10, shared=True)
    ```
    """
    return DAGNetwork(DAG.tree(inputs), units, activation, shared, name="tree")


def DAGNetwork(
    graph: DAG | Mapping[str, Sequence[Source]],
    units: int,
    activation: Activation = "relu",
    shared: bool = False,
    name: str = "dag",
) -> keras.Model:
    """Builds a shallow network with one output for each node of a graph.

    Each level of the graph is one layer.

    Args:
        graph: A `DAG`, or the mapping that makes one.
        units: The hidden units of each node.
        activation: That of the units, such as `"relu"` or `"softplus"`.
        shared: Whether the nodes of a level have the same weights.
        name: The model's name.

    Returns:
        An uncompiled `keras.Model` from `(batch, inputs)` to `(batch, 1)`.

    Example:

    ```python
    model = mcn.models.DAGNetwork({"left": [0, 1], "top": ["left", 2]}, units=10)
    ```
    """
    graph = graph if isinstance(graph, DAG) else DAG(graph)
    tensors = [keras.Input((graph.inputs,), name="x")]
    contents: list[Sequence[Source]] = [range(graph.inputs), *graph.levels]
    homes = {source: level for level, names in enumerate(contents) for source in names}
    for number, names in enumerate(graph.levels, start=1):
        read = sorted({homes[source] for node in names for source in graph.nodes[node]})
        places = {x: place for place, x in enumerate(x for level in read for x in contents[level])}
        parts = [tensors[level] for level in read]
        x = layers.Concatenate(name=f"level{number}_sources")(parts) if parts[1:] else parts[0]
        sources = [[places[source] for source in graph.nodes[node]] for node in names]
        tensors.append(GraphLevel(sources, units, activation, shared, name=f"level{number}")(x))
    return keras.Model(tensors[0], tensors[-1], name=name)


def DenseMCN(inputs: int, units: int, blocks: int = 2) -> keras.Model:
    """Builds blocks of Equation 2 alone, without normalisation, and a dense output layer.

    Args:
        inputs: The number of inputs.
        units: Each block's maxima. It has half as many linear outputs, rounded up.
        blocks: The number of blocks.

    Returns:
        An uncompiled `keras.Model` from `(batch, inputs)` to `(batch, 1)`.

    Example:

    ```python
    model = mcn.models.DenseMCN(inputs=8, units=16, blocks=3)
    ```
    """
    x = skip = x0 = keras.Input((positive_int("inputs", inputs),), name="x")
    linear = (positive_int("units", units) + 1) // 2
    for number in range(1, positive_int("blocks", blocks) + 1):
        block = MCNBlock(linear, units, normalize=False, name=f"mcn{number}")
        skip, x = x, block([x, skip, x0])
    return keras.Model(x0, layers.Dense(1, name="output")(x), name="dense_mcn")


def match_parameters(build: Callable[[int], keras.Model], target: int | keras.Model) -> keras.Model:
    """Builds a network at the size that comes nearest to a number of parameters.

    Args:
        build: A function from `units` to a model, which must gain parameters as `units` grows.
        target: The number of parameters, or a model whose number to match.

    Returns:
        `build(units)`, for the nearest `units`.

    Example:

    ```python
    tree = mcn.models.TreeNetwork(8, units=10)
    shallow = mcn.models.match_parameters(lambda units: mcn.models.ShallowNetwork(8, units), tree)
    ```
    """
    wanted = count_parameters(target.weights) if isinstance(target, keras.Model) else target
    if positive_int("target", wanted) > MAX_MATCHED_PARAMETERS:
        raise ValueError(f"`target` must be at most {MAX_MATCHED_PARAMETERS:,}, not {wanted:,}.")

    @functools.cache
    def count(units: int) -> int:
        return count_parameters(build(units).weights)

    most = 1
    while count(most) < wanted:
        most *= 2
        if most > 2 * wanted:
            raise ValueError("`build(units)` must gain parameters as `units` grows.")
    above = bisect.bisect_left(range(most), wanted, most // 2 + 1, key=count)
    return build(min({max(above - 1, 1), above}, key=lambda units: abs(count(units) - wanted)))
