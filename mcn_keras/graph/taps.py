"""Finding `x`, `skip` and `x0` in any model, and pooling them to sizes that a block can align."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from keras import KerasTensor, layers

from mcn_keras.graph.outputs import open_activation
from mcn_keras.graph.trace import Call, Graph, tensors_in
from mcn_keras.layers import MCNBlock
from mcn_keras.suggest import did_you_mean

# Where a model leaves sizes open, pooling must align its maps for each of these sides.
PROBE_SIDES = (256, 257, 258, 259, 260, 262, 264, 271, 272, 287, 299, 319)
COLLAPSING = ("Global", "Flatten")

type Tensors = tuple[KerasTensor, KerasTensor, KerasTensor]


class Tap(NamedTuple):
    """A feature map, and how many input pixels lie between two of its positions."""

    tensor: KerasTensor
    stride: int


class Pooling(NamedTuple):
    """Average pooling, after which `block_stride` lands a map on the size of `x`."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    block_stride: int

    def apply(self, tensor: KerasTensor, name: str) -> Tap:
        if max((*self.size, *self.strides), default=1) > 1:
            kind = getattr(layers, f"AveragePooling{len(self.size)}D")
            tensor = kind(self.size, self.strides, self.padding, name=name)(tensor)
        return Tap(tensor, 2 // self.block_stride)


class TapFinder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        shape = tensors_in(graph.input)[0].shape
        sides = PROBE_SIDES if None in shape[1:-1] else PROBE_SIDES[:1]
        self._probes = [graph.shapes_for((1, *(n or side for n in shape[1:]))) for side in sides]

    def named(self, names: Sequence[str]) -> Tensors:
        if isinstance(names, str | dict) or len(names) != 3:
            raise ValueError(f"`taps` must list three layer names: x, skip, x0. Received: {names}")
        source = tensors_in(self.graph.input)[0]
        outputs = {source.name: source}
        outputs |= {call.operation.name: tensors_in(call.output)[0] for call in self.graph.calls}
        for name in names:
            if name not in outputs:
                raise ValueError(f"The model has no layer {name!r}.{did_you_mean(name, outputs)}")
        return outputs[names[0]], outputs[names[1]], outputs[names[2]]

    def features_behind(self, output: KerasTensor) -> KerasTensor:
        """The deepest learnt feature map, or in a dense network the input of the last layer."""
        calls = self.graph.up_to(output).calls
        depth: dict[int, int] = {}
        collapsed: set[int] = set()
        maps: list[KerasTensor] = []
        for call in calls:
            tensor, inputs = tensors_in(call.output)[0], list(map(id, call.inputs))
            layers_before = max((depth.get(key, 0) for key in inputs), default=0)
            depth[id(tensor)] = layers_before + _has_kernel(call)
            is_map = 3 <= len(tensor.shape) <= 5 and "float" in tensor.dtype
            if type(call.operation).__name__.startswith(COLLAPSING) or collapsed >= set(inputs):
                collapsed.add(id(tensor))
            elif _has_kernel(call) and len(tensor.shape) == 2 < len(call.inputs[0].shape):
                maps = []  # A recurrent layer's summary is the feature, not the sequence before it.
            elif is_map and depth[id(tensor)]:
                maps.append(tensor)
        if open_activation(self.graph)[1] is not tensors_in(self.graph.output)[0]:
            # The last layer is a classifier, even if it is a convolution.
            maps = [tensor for tensor in maps if depth[id(tensor)] < depth[id(output)]]
        if maps:
            return max(reversed(maps), key=lambda tensor: depth[id(tensor)])
        dense = [call.inputs[0] for call in calls if _has_kernel(call)]
        if not dense or len(dense[-1].shape) != 2:
            raise ValueError("The model has no layer with learnt features for a block to read.")
        return dense[-1]

    def around(self, x: KerasTensor) -> Tensors:
        """`x`, and the ends of the two stages before it, or else the inputs of earlier layers."""
        graph = self.graph.up_to(x)
        produced = [t for call in graph.calls if not _pads(call) for t in tensors_in(call.output)]
        earlier = [
            tensor
            for tensor in [*tensors_in(graph.input), *produced]
            if tensor is not x and "float" in tensor.dtype and self._covers(tensor, x)
        ]
        trunk = set(map(id, graph.trunk()))
        read = {id(tensor) for call in graph.calls if _has_kernel(call) for tensor in call.inputs}
        chosen = [x]
        for _ in range(2):
            larger = [t for t in earlier if self._ratio(t, chosen[-1]) >= 1.5]
            near = [t for t in larger if self._ratio(t, chosen[-1]) < 3] or larger
            options = near or [t for t in earlier if id(t) in read]
            options = [t for t in options if id(t) in trunk] or options or [chosen[-1]]
            # On vectors, x0 is the network's input, as in the paper.
            chosen.append(options[0 if len(x.shape) == len(chosen) == 2 else -1])
            earlier = list(itertools.takewhile(lambda t: t is not chosen[-1], earlier))
        return chosen[0], chosen[1], chosen[2]

    def after_last_block(self, x: KerasTensor) -> Tensors:
        """The taps that continue the model's own stack of blocks, if it has one."""
        for call in reversed(self.graph.up_to(x).calls):
            if isinstance(call.operation, MCNBlock) and self._covers(call.inputs[0], x):
                return x, call.inputs[0], call.inputs[-1]
        return self.around(x)

    def pooling(self, tensor: KerasTensor, x: KerasTensor) -> Pooling:
        if not self._covers(tensor, x):
            raise ValueError(
                f"A tap of shape {tensor.shape} cannot serve beside x of shape {x.shape}: it must "
                "have as many axes and be no smaller. Taps are listed deepest first: x, skip, x0."
            )
        sizes = [
            zip(probe[id(tensor)][1:-1], probe[id(x)][1:-1], strict=True) for probe in self._probes
        ]
        axes = list(zip(*sizes, strict=True))
        block_strides = (2, 1) if self._ratio(tensor, x) >= 1.5 else (1,)
        for block_stride, padding in itertools.product(block_strides, ("same", "valid")):
            found = [fit for pairs in axes if (fit := _pool_axis(pairs, block_stride, padding))]
            if len(found) == len(axes):
                windows, strides = tuple(w for w, _ in found), tuple(s for _, s in found)
                return Pooling(windows, strides, padding, block_stride)
        raise ValueError(
            f"No pooling aligns a tap of shape {tensor.shape} with {x.shape} at every input size. "
            "Build the model with a fixed `input_shape`."
        )

    def _size(self, tensor: KerasTensor) -> tuple[int, ...]:
        return self._probes[0][id(tensor)][1:-1]

    def _covers(self, tensor: KerasTensor, x: KerasTensor) -> bool:
        pairs = zip(self._size(tensor), self._size(x), strict=False)
        return len(tensor.shape) == len(x.shape) and all(n and t and n >= t for n, t in pairs)

    def _ratio(self, tensor: KerasTensor, x: KerasTensor) -> float:
        return max(
            (n / t for n, t in zip(self._size(tensor), self._size(x), strict=True)), default=1
        )


def _pool_axis(
    pairs: Sequence[tuple[int, int]], block_stride: int, padding: str
) -> tuple[int, int] | None:
    """The window and stride that bring each pair's first size to its second."""
    ideal = pairs[0][0] / (pairs[0][1] * block_stride)
    for stride in sorted(range(1, 2 * math.ceil(ideal) + 1), key=lambda s: abs(s - ideal)):
        for window in [stride] if padding == "same" else range(stride, pairs[0][0] + 1):
            pooled = [(n - (1 if padding == "same" else window)) // stride + 1 for n, _ in pairs]
            if all(
                math.ceil(m / block_stride) == t for m, (_, t) in zip(pooled, pairs, strict=True)
            ):
                return window, stride
    return None


def _has_kernel(call: Call) -> bool:
    return any(len(weight.shape) > 1 for weight in getattr(call.operation, "weights", ()))


def _pads(call: Call) -> bool:
    return type(call.operation).__name__.startswith("ZeroPadding")
