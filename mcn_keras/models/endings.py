"""Giving any model the two ends that its task needs: named probabilities, or the user's units."""

import keras
import numpy as np
from keras import KerasTensor, layers

from mcn_keras.graph.copier import Copier
from mcn_keras.graph.names import INPUT_UNITS, LOGITS, OUTPUT_UNITS, TWO_LOGITS
from mcn_keras.graph.outputs import (
    is_regression,
    labels_of,
    names_for,
    open_activation,
)
from mcn_keras.graph.trace import all_layers, trace
from mcn_keras.layers import NamedClasses
from mcn_keras.models import heads
from mcn_keras.tasks import TASKS, spread_of, task_of


def fits_task(model: keras.Model, task: str, names: tuple[str, ...]) -> bool:
    """Whether the model has an output for each of these classes, labels or targets."""
    shape = model.outputs[0].shape
    if len(shape) != 2 or (is_regression(model) and task != "regression"):
        return False
    if task == "regression":
        return shape[-1] == len(names) and task_of(model) in (None, task)
    return len(labels_of(model)) == len(names) and names_for(model, names) == names


def with_ending(
    model: keras.Model, task: str, names: tuple[str, ...], keep_single_logit: bool = False
) -> keras.Model:
    """The same model, ending in logits and their named activation, or in a regression's units."""
    last, activation = model.layers[-1], TASKS[task].activation
    if is_regression(model) or (
        isinstance(last, NamedClasses) and last.activation.__name__ == activation
    ):
        return model
    graph = trace(model)
    graph, site = open_activation(graph) if activation else (graph, graph.output)
    inputs = graph.new_input()
    x: KerasTensor = keras.tree.flatten(graph.up_to(site).replay(inputs, Copier()))[0]
    if len(x.shape) > 2:
        x = layers.Flatten(name="flat_logits")(x)
    if activation is None:
        return keras.Model(inputs, heads.in_units(x), name=model.name)
    if x.shape[-1] == 1 and keep_single_logit:
        binary = keras.Model(inputs, heads.predictions(x, "sigmoid", None), name=model.name)
        binary.class_names = names
        return binary
    if x.shape[-1] == 1:
        x = (pair := layers.Dense(2, use_bias=False, trainable=False, name=TWO_LOGITS))(x)
        # softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)].
        pair.set_weights([np.array([[0.0, 1.0]])])
    return keras.Model(inputs, heads.predictions(x, activation, names), name=model.name)


def with_new_classifier(model: keras.Model, outputs: int) -> keras.Model | None:
    """A copy of one of our models with a new last dense layer; `None` for any other model."""
    graph = trace(model)
    features = next((x.inputs[0] for x in graph.calls if x.operation.name == LOGITS), None)
    if features is None:
        return None
    inputs = graph.new_input()
    x = graph.up_to(features).replay(inputs, Copier())
    return keras.Model(inputs, heads.classifier(x, outputs, None), name=model.name)


def with_input_units(model: keras.Model) -> keras.Model:
    """The model behind a layer for `set_units`, unless it already deals with its inputs' units."""
    own = (layers.Rescaling, layers.Normalization, layers.Embedding)
    source = model.inputs[0]
    if "float" not in source.dtype or any(isinstance(x, own) for x in all_layers(model)):
        return model
    inputs = keras.Input(source.shape[1:], name="inputs")
    x = layers.Rescaling(1.0, dtype="float32", name=INPUT_UNITS)(inputs)
    return keras.Model(inputs, keras.tree.flatten(model(x))[0], name=model.name)


def in_standard_units(model: keras.Model, targets: np.ndarray) -> keras.Model:
    """A trained regression whose outputs are standardised, for a head to correct them."""
    mean, spread = targets.mean(axis=0, dtype=float), spread_of(targets)
    inputs = keras.Input(model.inputs[0].shape[1:], dtype=model.inputs[0].dtype, name="inputs")
    scale = layers.Rescaling((1 / spread).tolist(), (-mean / spread).tolist(), dtype="float32")
    return keras.Model(inputs, scale(keras.tree.flatten(model(inputs))[0]), name=model.name)


def set_units(model: keras.Model, inputs: np.ndarray | None, targets: np.ndarray | None) -> None:
    """Has the model standardise such inputs and targets, where it has unset layers for that."""
    for layer in all_layers(model):
        values = {INPUT_UNITS: inputs, OUTPUT_UNITS: targets}.get(layer.name)
        if values is not None and np.ndim(layer.scale) == 0:
            mean = values.reshape(-1, values.shape[-1]).mean(axis=0, dtype=float)
            spread = spread_of(values)
            pair = (1 / spread, -mean / spread) if layer.name == INPUT_UNITS else (spread, mean)
            layer.scale, layer.offset = (part.tolist() for part in pair)
