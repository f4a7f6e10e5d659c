"""`fold`: an inference copy of a model, in float32 and stock Keras layers."""

from typing import Any

import keras
from keras import layers

from mcn_keras.deploy.affine import Absorption, absorb, stock_kind
from mcn_keras.deploy.lowering import lower
from mcn_keras.models.files import ModelOrPath, class_names_of, load_model
from mcn_keras.models.graph import Call, Copier, float32_policy, set_weights, trace

TRAINING_ONLY = (layers.Dropout, layers.GaussianDropout, layers.GaussianNoise, layers.AlphaDropout)


def fold(model: ModelOrPath) -> keras.Model:
    """A float32 inference copy made of stock Keras layers, which loads without this package.

    Batch normalisation is folded into the weights before it wherever that is exact, dropout is
    removed, and grouped convolutions are split so that they need no XLA.
    """
    folded = simplify(load_model(model))
    for operation in folded.operations:
        for part in (type(operation), getattr(operation, "activation", type(operation))):
            if not part.__module__.startswith("keras.") or part is layers.Lambda:
                raise ValueError(
                    f"Layer {operation.name!r} uses {getattr(part, '__name__', part)}, which stock "
                    "Keras cannot load. Export this model as a SavedModel instead."
                )
    return folded


def simplify(model: keras.Model) -> keras.Model:
    """`fold`, except that layers which have no stock form are kept."""
    with float32_policy():
        graph = trace(model, expand=lower)
        absorption, copier = Absorption(graph), Copier()

        def apply(call: Call, *args: Any, **kwargs: Any) -> Any:
            operation, kind = call.operation, stock_kind(call)
            if call in absorption.dropped or isinstance(operation, TRAINING_ONLY):
                return args[0]
            if kind is not type(operation):
                options = {"axis": operation.axis} if kind is layers.Concatenate else {}
                return kind(**options, name=copier.unique(operation.name))(keras.tree.flatten(args))
            if not isinstance(operation, layers.Layer):
                return copier.copy(operation)(*args, **kwargs)
            if call in absorption.absorbed:
                changes, weights = absorb(call, absorption.absorbed[call])
            else:
                changes, weights = {}, operation.get_weights()
            if operation.compute_dtype in ("float16", "bfloat16", "float64"):
                changes["dtype"] = "float32"
            if hasattr(operation, "kernel_initializer"):
                changes["kernel_initializer"] = "zeros"  # Quicker, and about to be overwritten.
            kwargs.pop("training", None)
            copy = copier.copy(operation, **changes)
            output = copy(*args, **kwargs)
            set_weights(copy, weights)
            return output

        inputs = graph.new_input()
        for tensor in keras.tree.flatten(inputs):
            copier.unique(tensor.name)
        folded = keras.Model(inputs, graph.replay(inputs, apply), name=model.name)
    folded.trainable = False
    if names := class_names_of(model):
        folded.class_names = names
    return folded
