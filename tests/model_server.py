"""Answers requests as TF Serving does: from a graph session, with no Keras and none of our code.

    model_server.py VERSION_FOLDER REQUESTS RESPONSES

Both files are TFRecords of the real protos. The warm-up requests are replayed first.
"""

import sys

import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2


def records(path):
    return tf.compat.v1.io.tf_record_iterator(path)


def serve(folder, requests, responses):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def

        def answer(request):
            signature = signatures[request.model_spec.signature_name or "serving_default"]
            assert set(request.inputs) == set(signature.inputs)
            feed = {}
            for name, tensor in request.inputs.items():
                assert tensor.dtype == signature.inputs[name].dtype
                feed[signature.inputs[name].name] = tf.make_ndarray(tensor)
            response = predict_pb2.PredictResponse()
            fetches = {name: output.name for name, output in signature.outputs.items()}
            for name, value in session.run(fetches, feed).items():
                response.outputs[name].CopyFrom(tf.make_tensor_proto(value))
            return response

        warmed = set()
        for record in records(f"{folder}/assets.extra/tf_serving_warmup_requests"):
            request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
            answer(request)
            warmed.add(request.model_spec.signature_name)
        assert warmed == {name for name in signatures if name.startswith("serving")}

        with tf.io.TFRecordWriter(responses) as writer:
            for record in records(requests):
                response = answer(predict_pb2.PredictRequest.FromString(record))
                writer.write(response.SerializeToString())


if __name__ == "__main__":
    serve(*sys.argv[1:])
