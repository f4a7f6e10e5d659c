"""An inference copy of a model, in float32 and stock Keras layers."""

from typing import Any, override

import keras
import numpy as np
from keras import layers

from mcn_keras.graph.affine import Absorption, absorb, stock_kind
from mcn_keras.graph.copier import Copier
from mcn_keras.graph.lowering import lower
from mcn_keras.graph.outputs import class_names_of
from mcn_keras.graph.pixel_range import pixel_range_of, with_pixel_range, without_pixel_range
from mcn_keras.graph.precision import float32_policy
from mcn_keras.graph.trace import Call, Graph, trace
from mcn_keras.layers.types import Config

TRAINING_ONLY = (layers.Dropout, layers.GaussianDropout, layers.GaussianNoise, layers.AlphaDropout)


def simplify(model: keras.Model) -> keras.Model:
    """Folds normalisation into the weights before it. Layers that have no stock form are kept."""
    if pixel_range := pixel_range_of(model):  # That layer stays, so that the range can be read.
        return with_pixel_range(simplify(without_pixel_range(model)), pixel_range)
    with float32_policy():
        graph = trace(model, expand=lower)
        copier, inputs = _FoldingCopier(graph), graph.new_input()
        for tensor in keras.tree.flatten(inputs):
            copier.unique(tensor.name)
        folded = keras.Model(inputs, graph.replay(inputs, copier), name=model.name)
    folded.trainable = False
    if names := class_names_of(model):
        folded.class_names = names
    return folded


class _FoldingCopier(Copier):
    def __init__(self, graph: Graph) -> None:
        super().__init__(self._changes)
        self.absorption = Absorption(graph)
        self._absorbed: dict[Call, list[np.ndarray]] = {}

    @override
    def __call__(self, call: Call, *args: object, **kwargs: object) -> Any:
        operation, kind = call.operation, stock_kind(call)
        if call in self.absorption.dropped or isinstance(operation, TRAINING_ONLY):
            return args[0]
        if kind is not type(operation):
            options = {"axis": operation.axis} if kind is layers.Concatenate else {}
            return kind(**options, name=self.unique(operation.name))(keras.tree.flatten(args))
        kwargs.pop("training", None)
        # Each use of a shared layer may absorb something else.
        self.copies.pop(operation, None)
        return super().__call__(call, *args, **kwargs)

    def _changes(self, call: Call) -> Config:
        changes: Config = {}
        if call in self.absorption.absorbed:
            changes, self._absorbed[call] = absorb(call, self.absorption.absorbed[call])
        if getattr(call.operation, "compute_dtype", "") in ("float16", "bfloat16", "float64"):
            changes["dtype"] = "float32"
        if hasattr(call.operation, "kernel_initializer"):
            changes["kernel_initializer"] = "zeros"  # Quicker, and about to be overwritten.
        return changes

    @override
    def weights_for(self, call: Call) -> list[np.ndarray]:
        return self._absorbed.pop(call) if call in self._absorbed else super().weights_for(call)
