"""Which of a model's outputs stands for which of the data's classes."""

from collections.abc import Sequence

import keras
import numpy as np

from mcn_keras.graph.outputs import class_names_of, labels_of
from mcn_keras.suggest import some_of

MIN_EVIDENCE = 6


def expected_order(model: keras.Model, names: tuple[str, ...], of_folders: bool) -> tuple[str, ...]:
    """A name for each output: the model's own, or else the data's in the order that Keras gives."""
    known = labels_of(model)
    if class_names_of(model) or len(names) != len(known):
        return known
    return tuple(sorted(names)) if of_folders else names


def positions_in(
    order: Sequence[str], names: Sequence[str], used: np.ndarray, named: bool, data: str
) -> np.ndarray:
    """For each of the data's classes, its output: by name where that works, and else by number.

    Only the classes that are `used` need one.
    """
    wanted, position = {names[label] for label in used}, {x: n for n, x in enumerate(order)}
    if wanted <= position.keys():
        return np.array([position.get(name, -1) for name in names])
    if named and tuple(order) != tuple(map(str, range(len(order)))):
        raise ValueError(
            f"{data} has classes that the model does not know: {sorted(wanted - position.keys())}. "
            f"It knows {some_of(order, most=20)}."
        )
    if len(names) == len(order):
        return np.arange(len(names))
    if named:
        raise ValueError(
            f"{data} has {len(names)} classes and the model {len(order)}, with no names to match "
            "them by."
        )
    if (highest := max(map(int, wanted))) >= len(order):
        raise ValueError(
            f"{data} has the label {highest}, out of range for the model's {len(order)} classes."
        )
    return np.array(list(map(int, names)))


def evident_outputs(predicted: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """For each label, the output that the model's answers clearly give it, or else its own."""
    from scipy.optimize import linear_sum_assignment

    own = np.arange(count)
    confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(count, count)
    best = linear_sum_assignment(confusion + 0.5 * np.eye(count), maximize=True)[1]
    moved = best != own
    right, before = confusion[own, best][moved].sum(), confusion[own, own][moved].sum()
    # A model that answers one class for everything gains as much from any order.
    is_clear = right >= max(MIN_EVIDENCE, 0.6 * confusion[moved].sum(), 3 * before)
    return best if is_clear else own
