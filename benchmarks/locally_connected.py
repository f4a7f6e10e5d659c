"""Forward plus backward through Figure 6's layers: ours, beside tf-keras's three implementations.

    pip install --no-deps tf-keras && python benchmarks/locally_connected.py

Only its first implementation has our weights' layout, so the answers are checked against that.
"""

import argparse
from functools import partial

import numpy as np
from racing import race, rate_of

# Side, channels and filters. Inputs are padded beforehand, since implementation 1 cannot pad.
LAYERS = ((33, 3, 16), (17, 16, 32), (9, 32, 64), (5, 64, 128))


def contender(implementation, batch, side, channels, filters):
    import tensorflow as tf
    import tf_keras

    import mcn_keras as mcn

    yield
    x = tf.random.normal((batch, side, side, channels))
    peer = tf_keras.layers.LocallyConnected2D(filters, 3, 2, implementation=implementation or 1)
    layer, expected = peer if implementation else mcn.LocallyConnected2D(filters, 3, 2), peer(x)
    layer(x)
    layer.set_weights(peer.get_weights())
    np.testing.assert_allclose(layer(x), expected, atol=1e-4)

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.square(layer(x)))
        return tape.gradient(loss, [x, *layer.trainable_weights])

    step(x)
    yield {}
    while True:
        yield (rate_of(partial(step, x), 0.2),)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    batch = parser.parse_args(argv).batch
    for form in LAYERS:
        results = race({number: partial(contender, number, batch, *form) for number in range(4)})
        ours, *peers = (1000 / result.rates[0] for result in results.values())
        times = ", ".join(f"{time:.1f}" for time in peers)
        print(f"{form}: {ours:.2f} ms against {times}: {min(peers) / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
