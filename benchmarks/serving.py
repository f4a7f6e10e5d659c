"""Our SavedModel beside `model.export()` of the stock Keras network, in a graph session.

python benchmarks/serving.py mcn8 resnet18_mcn resnext29_mcn
"""

import os
import sys
import tempfile
import time
from functools import partial

import numpy as np
from racing import race

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def served(folder, batch):
    import tensorflow as tf

    yield
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], folder)
    signature = loaded.signature_def["serving_default"]
    images = np.random.default_rng(0).uniform(0, 255, (batch, 32, 32, 3)).astype("float32")
    feed = {tensor.name: images for tensor in signature.inputs.values()}
    request = partial(session.run, [tensor.name for tensor in signature.outputs.values()], feed)
    request()
    yield {}
    while True:
        start, requests = time.perf_counter(), 0
        while time.perf_counter() - start < 0.7:
            request()
            requests += 1
        yield batch * requests / (time.perf_counter() - start)


def main():
    import keras_peers

    import mcn_keras as mcn

    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            folders = {
                "ours": str(mcn.export(mcn.create_model(name), scratch)),
                "stock": f"{scratch}/stock",
            }
            keras_peers.network(name).export(folders["stock"], verbose=False)
            for batch in (1, 64):
                results = race(
                    {key: partial(served, folder, batch) for key, folder in folders.items()}
                )
                ours, stock = (result.rate for result in results.values())
                rates = f"{ours:.1f} and {stock:.1f} images/s"
                print(f"{name}, batch {batch}: {rates}, {ours / stock:.2f}x", flush=True)


if __name__ == "__main__":
    main()
