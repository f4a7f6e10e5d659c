"""The requests that TF Serving replays before it lets a model take traffic.

The three messages are encoded here because `tensorflow-serving-api` ties itself to one TensorFlow
release: depending on it would make pip upgrade a user's TensorFlow.
"""

from pathlib import Path

import tensorflow as tf

# Field numbers in tensorflow_serving/apis/{prediction_log,predict,model}.proto.
PREDICT_LOG, REQUEST, MODEL_SPEC, INPUTS, SIGNATURE_NAME = 6, 1, 1, 2, 3
MAP_KEY, MAP_VALUE = 1, 2


def write_warmup(version: Path, inputs_by_signature: dict[str, dict[str, tf.Tensor]]) -> None:
    path = version / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in inputs_by_signature.items():
            request = _field(MODEL_SPEC, _field(SIGNATURE_NAME, signature.encode()))
            for name, tensor in inputs.items():
                value = tf.make_tensor_proto(tensor).SerializeToString()
                request += _field(INPUTS, _field(MAP_KEY, name.encode()) + _field(MAP_VALUE, value))
            writer.write(_field(PREDICT_LOG, _field(REQUEST, request)))


def _field(number: int, payload: bytes) -> bytes:
    """A length-delimited protobuf field."""
    header, length = bytearray([number << 3 | 2]), len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
