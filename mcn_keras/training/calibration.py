"""Undoing the under-confidence that label smoothing teaches."""

import keras
import numpy as np

from mcn_keras.data import Split
from mcn_keras.graph.names import LOGITS
from mcn_keras.inference import probability_batches
from mcn_keras.models.temperature import FACTORS, losses_by_factor


def calibrate(model: keras.Model, validation: Split) -> None:
    """Scales the logits to fit the validation labels. The predicted classes do not change."""
    if not len(validation) or model.layers[-2].name != LOGITS:
        return
    # As in Platt scaling: a validation set with no mistakes must not yield certainty.
    doubt = 1 / (len(validation) + 2)
    batches = probability_batches(model, validation)
    losses = np.sum([losses_by_factor(*batch, doubt) for batch in batches], axis=0)
    layer = model.get_layer(LOGITS)
    layer.set_weights([weight * FACTORS[losses.argmin()] for weight in layer.get_weights()])
