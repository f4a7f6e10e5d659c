"""`fold`: a model that loads without this package."""

import keras

from mcn_keras.graph.folding import simplify
from mcn_keras.models.files import ModelOrPath, load_model


def fold(model: ModelOrPath) -> keras.Model:
    """Makes a float32 inference copy of stock Keras layers, which loads without this package.

    Batch normalisation is folded into the weights before it wherever that is exact, dropout is
    removed, and grouped convolutions are split so that they need no XLA.

    Args:
        model: A model, a `.keras` file or a run folder.

    Returns:
        A frozen `keras.Model` that computes the same function.

    Example:

    ```python
    mcn.fold("runs/photos").save("plain.keras")
    ```
    """
    folded = simplify(load_model(model))
    for operation in folded.operations:
        for part in (type(operation), getattr(operation, "activation", type(operation))):
            if not part.__module__.startswith("keras.") or part is keras.layers.Lambda:
                raise ValueError(
                    f"Layer {operation.name!r} uses {getattr(part, '__name__', part)}, which stock "
                    "Keras cannot load. Export this model as a SavedModel instead."
                )
    return folded
