"""The layer names by which a saved model says what its parts are."""

import keras

HEAD_PREFIX = "head_"
POOL, LOGITS, PREDICTIONS = (HEAD_PREFIX + name for name in ("pool", "logits", "predictions"))
# A regression ends in these two: back to the user's units, and a mark that survives folding.
OUTPUT_UNITS, VALUES = (HEAD_PREFIX + name for name in ("units", "values"))
INPUT_SCALE, INPUT_UNITS, PIXEL_RANGE = "input_scale", "input_units", "pixel_range"
TWO_LOGITS, WHITEN = "two_logits", "whiten"
# Their weights are set by construction, and never train.
CONSTANT_LAYERS = (INPUT_SCALE, TWO_LOGITS, WHITEN)


def in_head(layer: keras.Operation) -> bool:
    return bool(layer.name.startswith(HEAD_PREFIX))
