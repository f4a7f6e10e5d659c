"""Giving a user's own classifier our ending: logits, then a named softmax."""

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.graph.outputs import (
    labels_of,
    names_for,
    open_activation,
    output_kind,
)
from mcn_keras.layers import NamedClasses
from mcn_keras.models import heads
from mcn_keras.models.append import Surgery


def has_same_classes(model: keras.Model, names: tuple[str, ...]) -> bool:
    if len(model.outputs[0].shape) != 2 or len(labels_of(model)) != len(names):
        return False
    is_regression = model.outputs[0].shape[-1] == 1 and output_kind(model) == "values"
    return not is_regression and names_for(model, names) == names


def with_named_classes(model: keras.Model, names: tuple[str, ...]) -> keras.Model:
    """The same classifier, ending in logits and a named softmax."""
    last = model.layers[-1]
    if isinstance(last, NamedClasses) and last.activation is keras.activations.softmax:
        return model
    surgery = Surgery(model, freeze=False, demote_head=False)
    graph, site = open_activation(surgery.graph)
    inputs = graph.new_input()
    logits: KerasTensor = graph.up_to(site).replay(inputs, surgery.copying())
    if len(logits.shape) > 2:
        logits = layers.Flatten(name="flat_logits")(logits)
    if logits.shape[-1] == 1:
        pair = layers.Dense(2, use_bias=False, trainable=False, name="two_logits")
        logits = pair(logits)
        pair.set_weights(
            [np.array([[0.0, 1.0]])]
        )  # softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)].
    return keras.Model(inputs, heads.predictions(logits, "softmax", names), name=model.name)
