"""The search space, and a `HyperModel` that any keras-tuner search can use."""

from collections.abc import Callable

import keras
import keras_tuner

from mcn_keras.graph.outputs import output_kind
from mcn_keras.layers.types import Config
from mcn_keras.models import append_mcn, create_model
from mcn_keras.models.style import BlockStyle
from mcn_keras.training.optimizers import Muon


def style_space(hp: keras_tuner.HyperParameters) -> Config:
    """The fields of `BlockStyle`."""
    return {
        "blocks": hp.Int("blocks", 1, 3),
        "max_share": hp.Choice("max_share", [0.25, 0.5, 0.75]),
        "taps": hp.Int("taps", 1, 3),
        "kernel_size": hp.Choice("kernel_size", [3, 1]),
        "gamma_scale": hp.Float("gamma_scale", 0.01, 1.0, sampling="log"),
    }


def optimizer_space(hp: keras_tuner.HyperParameters, rate: float, decay: float) -> Config:
    """Ranges around a usual rate and weight decay."""
    return {
        "learning_rate": hp.Float(
            "learning_rate", rate / 4, rate * 3, sampling="log", default=rate
        ),
        "weight_decay": hp.Float("weight_decay", decay / 30, decay * 10, sampling="log"),
    }


class MCNHyperModel(keras_tuner.HyperModel):
    """Searches over a model's `BlockStyle`, and over the rate and weight decay of `Muon`.

    `build` returns a model compiled for integer labels, with the metric `accuracy`.

    Args:
        model: A name from `list_models`; or a model of your own, to append an MCN head to.
        **options: For `create_model`, or for `append_mcn`.

    Example:

    ```python
    import keras_tuner

    hypermodel = mcn.tuning.MCNHyperModel("mcn_small", classes=2)
    tuner = keras_tuner.RandomSearch(hypermodel, "val_accuracy", max_trials=10, directory="search")
    tuner.search_space_summary()
    ```
    """

    def __init__(self, model: str | keras.Model = "mcn_small", **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options
        # keras-tuner clears both before each trial.
        self.policy = keras.config.dtype_policy()
        self.distribution = keras.distribution.distribution()

    def build(self, hp: keras_tuner.HyperParameters) -> keras.Model:
        keras.config.set_dtype_policy(self.policy)
        keras.distribution.set_distribution(self.distribution)
        make: Callable[..., keras.Model] = (
            create_model if isinstance(self.model, str) else append_mcn
        )
        model = make(self.model, style=BlockStyle(**style_space(hp)), **self.options)
        is_logits = output_kind(model) not in ("softmax", "sigmoid")
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=is_logits)
        model.compile(Muon(**optimizer_space(hp, 0.02, 3e-3)), loss, metrics=["accuracy"])
        return model
