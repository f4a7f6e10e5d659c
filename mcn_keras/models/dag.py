"""The graph of a compositional function, or of a network that mirrors it."""

import graphlib
from collections.abc import Mapping, Sequence
from numbers import Integral

from mcn_keras.layers.geometry import positive_int

type Source = int | str
MAX_EDGES, MAX_LEVELS = 100_000, 200


class DAG:
    """A graph of named nodes, each of which reads inputs and other nodes.

    Every input and node must lead to one output. `levels` lists the nodes by their longest path
    from the inputs.

    Args:
        nodes: What each node reads: inputs by their number from 0, and other nodes by name.

    Example:

    ```python
    graph = mcn.models.DAG({"left": [0, 1], "right": [2, 3], "top": ["left", "right"]})
    assert graph.levels == [["left", "right"], ["top"]]
    ```
    """

    def __init__(self, nodes: Mapping[str, Sequence[Source]]) -> None:
        if not nodes or sum(map(len, nodes.values())) > MAX_EDGES:
            raise ValueError(f"A graph must have from 1 to {MAX_EDGES:,} edges.")
        self.nodes = {name: _checked(name, sources, nodes) for name, sources in nodes.items()}
        self.levels = _levels(self.nodes)
        read = {source for sources in self.nodes.values() for source in sources}
        if len(outputs := [name for name in self.nodes if name not in read]) > 1:
            raise ValueError(
                f"The graph is disconnected: it must end in one node, but nothing reads {outputs}."
            )
        numbers = sorted(source for source in read if isinstance(source, int))
        self.inputs, self.output = len(numbers), outputs[0]
        if numbers[-1] >= self.inputs:
            unread = next(i for i, number in enumerate(numbers) if i != number)
            raise ValueError(f"The graph is disconnected: no node reads input {unread}.")

    @classmethod
    def tree(cls, inputs: int) -> "DAG":
        """A binary tree, with nodes named `h1_1`, `h1_2`, ... An odd one out waits a level."""
        if not 2 <= positive_int("inputs", inputs) <= MAX_EDGES // 2:
            raise ValueError(f"A tree takes from 2 to {MAX_EDGES // 2:,} inputs, not {inputs}.")
        nodes: dict[str, Sequence[Source]] = {}
        unread: list[Source] = list(range(inputs))
        for level in range(1, (int(inputs) - 1).bit_length() + 1):
            pairs = zip(unread[::2], unread[1::2], strict=False)
            new = {f"h{level}_{number}": pair for number, pair in enumerate(pairs, start=1)}
            nodes |= new
            unread = [*new, *unread[2 * len(new) :]]
        return cls(nodes)

    def __repr__(self) -> str:
        return f"DAG({self.nodes})"


def _checked(
    name: str, sources: Sequence[Source], nodes: Mapping[str, object]
) -> tuple[Source, ...]:
    if not isinstance(name, str) or isinstance(sources, str) or not len(sources):
        raise ValueError(
            f"A node needs a name and a list of sources. Received: {name!r}: {sources!r}"
        )
    for source in sources:
        if not (int(source) >= 0 if isinstance(source, Integral) else source in nodes):
            raise ValueError(f"{name!r} reads {source!r}, which is no node and no input's number.")
    return tuple(source if isinstance(source, str) else int(source) for source in sources)


def _levels(nodes: dict[str, tuple[Source, ...]]) -> list[list[str]]:
    order = graphlib.TopologicalSorter(
        {name: [x for x in sources if isinstance(x, str)] for name, sources in nodes.items()}
    )
    try:
        order.prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"The graph has a cycle: {' -> '.join(error.args[1])}.") from None
    levels, places = [], {name: place for place, name in enumerate(nodes)}
    while ready := order.get_ready():
        levels.append(sorted(ready, key=places.__getitem__))
        order.done(*ready)
    if len(levels) > MAX_LEVELS:
        raise ValueError(f"The graph has {len(levels)} levels. The limit is {MAX_LEVELS}.")
    return levels
