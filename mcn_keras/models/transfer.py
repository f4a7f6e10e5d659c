"""Copying trained weights between models that share a backbone."""

from collections.abc import Sequence

import keras

from mcn_keras.models.files import class_names_of
from mcn_keras.models.heads import in_head


def copy_weights(
    source: keras.Model, target: keras.Model, class_names: Sequence[str] | None
) -> list[str]:
    """Copies by layer name, and returns the names of the layers left untrained.

    The whole backbone must fit. The head is copied up to its first layer that does not, since
    later ones would read features that they never saw; the classifier only for the same classes.
    """
    stored = {layer.name: layer for layer in source.layers if layer.weights}
    wanted = [layer for layer in target.layers if layer.weights]
    backbone = [layer for layer in wanted if not in_head(layer)]
    for layer in backbone:
        if _shapes(stored.get(layer.name)) != _shapes(layer):
            raise ValueError(
                f"The weights of {source.name!r} do not fit the backbone of {target.name!r}: layer "
                f"{layer.name!r} needs {_shapes(layer)} and the file has "
                f"{_shapes(stored.get(layer.name)) or 'no such layer'}. The family, the width and "
                "the images' channels must be the same."
            )
    names = {layer.name for layer in wanted}
    if extra := [
        name for name, layer in stored.items() if not in_head(layer) and name not in names
    ]:
        raise ValueError(f"The backbone of {target.name!r} lacks {source.name!r}'s layers {extra}.")

    head = [layer for layer in wanted if in_head(layer)]
    stored_head = [layer for layer in stored.values() if in_head(layer)]
    fitting = 0
    for layer, old in zip(head, stored_head, strict=False):
        if (layer.name, _shapes(layer)) != (old.name, _shapes(old)):
            break
        if isinstance(layer, keras.layers.Dense) and _differ(class_names_of(source), class_names):
            break
        fitting += 1
    for layer in backbone + head[:fitting]:
        layer.set_weights(stored[layer.name].get_weights())
    return [layer.name for layer in head[fitting:]]


def freeze_backbone(model: keras.Model) -> None:
    for layer in model.layers:
        if not in_head(layer):
            layer.trainable = False


def _shapes(layer: keras.layers.Layer | None) -> list[tuple[int, ...]]:
    return [tuple(weight.shape) for weight in layer.weights] if layer else []


def _differ(names: Sequence[str] | None, others: Sequence[str] | None) -> bool:
    return names is not None and others is not None and tuple(names) != tuple(others)
