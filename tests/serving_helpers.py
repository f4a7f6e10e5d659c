import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import predict_pb2

SIGNATURE_OF = {"images": "", "inputs": "", "image_bytes": "serving_bytes"}


def serve(version, *inputs, **environment):
    """Sends each `{input name: values}` to `model_server.py`, and returns the outputs."""
    with tempfile.TemporaryDirectory() as scratch:
        requests, responses = f"{scratch}/requests", f"{scratch}/responses"
        with tf.io.TFRecordWriter(requests) as writer:
            for ((name, values),) in (item.items() for item in inputs):
                request = predict_pb2.PredictRequest()
                request.model_spec.signature_name = SIGNATURE_OF[name]
                request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
                writer.write(request.SerializeToString())
        server = Path(__file__).with_name("model_server.py")
        result = subprocess.run(
            [sys.executable, server, version, requests, responses],
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        answers = map(
            predict_pb2.PredictResponse.FromString,
            tf.data.TFRecordDataset(responses).as_numpy_iterator(),
        )
        return [{k: tf.make_ndarray(v) for k, v in answer.outputs.items()} for answer in answers]


def meta_graph(version):
    content = (Path(version) / "saved_model.pb").read_bytes()
    return saved_model_pb2.SavedModel.FromString(content).meta_graphs[0]


def needs_xla(version):
    graph = meta_graph(version).graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    return any(node.op.startswith("Xla") or node.op == "PyFunc" for node in nodes) or any(
        "_XlaMustCompile" in item.attr and item.attr["_XlaMustCompile"].b
        for item in (*nodes, *functions)
    )
