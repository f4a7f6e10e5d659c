"""Which parts of a model are frozen or trained, and cutting it where the frozen part ends."""

from collections import Counter
from dataclasses import dataclass

import keras
import numpy as np

from mcn_keras.graph.names import CONSTANT_LAYERS, POOL, in_head
from mcn_keras.graph.trace import Call, Graph, all_layers, tensors_in, trace


def learning_layers(model: keras.Model) -> list[keras.Layer]:
    """Those with weights that train unless they are frozen."""
    return [
        layer
        for layer in all_layers(model)
        if layer.weights
        and layer.name not in CONSTANT_LAYERS
        and not isinstance(layer, keras.layers.Normalization)
    ]


def freeze_backbone(model: keras.Model) -> None:
    for layer in model.layers:
        if not in_head(layer):
            layer.trainable = False


def has_frozen_backbone(model: keras.Model) -> bool:
    """Whether over a tenth of its weights are frozen."""
    sizes = [(layer.count_params(), layer.trainable) for layer in learning_layers(model)]
    return 10 * sum(size for size, trains in sizes if not trains) > sum(size for size, _ in sizes)


def is_trained(model: keras.Model) -> bool:
    """Biases and moving means start as constants, and training spreads them."""
    weights = (weight for layer in learning_layers(model) for weight in layer.weights)
    signs = (w.numpy() for w in weights if w.name.endswith(("bias", "moving_mean")))
    return any(len(np.unique(values)) > 2 for values in signs)


@dataclass(frozen=True)
class Halves:
    """`head(frozen(inputs))` is the model. Both hold the model's own layers.

    `tap_names` name what passes between them, alike in all models with this backbone.
    """

    frozen: keras.Model
    head: keras.Model
    tap_names: list[str]


def cut_at_frozen(model: keras.Model) -> Halves:
    graph = trace(model)
    fixed, learning = dict.fromkeys(map(id, tensors_in(graph.input)), "input"), []
    uses: Counter[str] = Counter()
    for call in graph.calls:
        if _is_fixed(call) and fixed.keys() >= set(map(id, call.inputs)):
            for tensor in tensors_in(call.output):
                uses[name := call.operation.name] += 1
                fixed[id(tensor)] = f"{name}/{uses[name]}"
        else:
            learning.append(call)
    taps = list({id(x): x for call in learning for x in call.inputs if id(x) in fixed}.values())

    source = graph.new_input()
    frozen = keras.Model(source, graph.up_to(taps).replay(source, Call.run))
    inputs = [keras.Input(batch_shape=tap.shape, dtype=tap.dtype) for tap in taps]
    head = keras.Model(inputs, Graph(taps, learning, graph.output).replay(inputs, Call.run))
    return Halves(frozen, head, [fixed[id(tap)] for tap in taps])


def _is_fixed(call: Call) -> bool:
    layer = call.operation
    # Stopping before the pooling lets a linear probe share its taps with other heads.
    if layer.name == POOL:
        return False
    return not (getattr(layer, "weights", None) and layer.trainable)
