"""Our SavedModel beside `model.export()` of the stock Keras network, in a graph session.

python benchmarks/serving.py mcn8 resnet18_mcn resnext29_mcn
"""

import sys
import tempfile
from functools import partial

import numpy as np
from racing import in_new_process, race, rate_of

BATCHES = (1, 64)


def served(folder):
    import tensorflow as tf

    yield
    session = tf.compat.v1.Session(graph=tf.Graph())
    with session.graph.as_default():
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], folder)
    signature, requests = loaded.signature_def["serving_default"], {}
    outputs = [tensor.name for tensor in signature.outputs.values()]
    for batch in BATCHES:
        images = np.random.default_rng(0).uniform(0, 255, (batch, 32, 32, 3)).astype("float32")
        feed = {tensor.name: images for tensor in signature.inputs.values()}
        requests[batch] = partial(session.run, outputs, feed)
        requests[batch]()
    yield {}
    while True:
        yield [batch * rate_of(request, 0.6) for batch, request in requests.items()]


def export_both(name, scratch):
    import keras_peers

    import mcn_keras as mcn

    keras_peers.network(name).export(f"{scratch}/stock", verbose=False)
    return {"ours": str(mcn.export(mcn.create_model(name), scratch)), "stock": f"{scratch}/stock"}


def main(names):
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folders = in_new_process(export_both, name, scratch)
            ours, stock = race({k: partial(served, x) for k, x in folders.items()}).values()
        for batch, mine, theirs in zip(BATCHES, ours.rates, stock.rates, strict=True):
            print(
                f"{name}, batch {batch}: {mine:.1f} and {theirs:.1f} images/s, {mine / theirs:.2f}x"
            )
        print(f"  memory: {ours.peak_megabytes:.0f} and {stock.peak_megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
