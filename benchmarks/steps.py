"""Training steps: ours through `model.fit`, beside stock Keras and PyTorch.

    python benchmarks/steps.py mcn8 resnet18_mcn resnext29_mcn:16

All use Nesterov SGD. Ours pays for its input pipeline; the peers' batches are ready in memory.
"""

import argparse
import math
import os
import time
from functools import partial

import numpy as np
from racing import race

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
LAP_SECONDS = 1.5


def random_data(count):
    random = np.random.default_rng(0)
    return random.integers(0, 256, (count, 32, 32, 3), "uint8"), np.arange(
        count, dtype="int32"
    ) % 10


def laps_of(run, batch, parameters):
    """`run(steps)` returns the seconds a step."""
    start = time.perf_counter()
    run(2)
    first = time.perf_counter() - start
    steps = max(2, round(LAP_SECONDS / run(2)))
    yield {"parameters": parameters, "first_steps_seconds": first}
    while True:
        yield batch / run(steps)


def keras_laps(model, batch, fit):
    import keras

    class Clock(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, step, logs=None):
            ends.append(time.perf_counter())

    def run(steps):
        ends.clear()
        fit(steps, [Clock()])
        return (max(ends) - min(ends)) / (steps - 1)

    ends = []
    return laps_of(run, batch, sum(math.prod(w.shape) for w in model.trainable_weights))


def ours(name, batch, precision):
    import keras

    import mcn_keras as mcn
    from mcn_keras.data import Dataset, Split
    from mcn_keras.training import Settings, device, fitting, recipes

    here = device.detect_device()
    yield
    split = Split.whole(*random_data(4 * batch))
    dataset = Dataset("random", tuple("0123456789"), (32, 32, 3), split, split, split, True)
    settings = Settings(recipe="paper", batch_size=batch, precision=precision, epochs=10**5)
    plan = recipes.make_plan(settings, dataset, here)
    keras.config.set_dtype_policy(plan.precision)
    model = mcn.create_model(name, classifier_activation=None)
    fitting.compile_for(model, plan, 4)

    def fit(steps, callbacks):
        batches = fitting.with_static_shapes(fitting.image_batches(split, plan), steps)
        model.fit(batches, steps_per_epoch=steps, callbacks=callbacks, verbose=0, shuffle=False)

    yield from keras_laps(model, batch, fit)


def stock_keras(name, batch):
    import keras
    import keras_peers

    yield
    model = keras_peers.network(name)
    optimizer = keras.optimizers.SGD(0.01, 0.9, nesterov=True, weight_decay=3.5e-3)
    model.compile(optimizer, "sparse_categorical_crossentropy")

    def fit(steps, callbacks):
        model.fit(*random_data(steps * batch), batch, callbacks=callbacks, verbose=0)

    yield from keras_laps(model, batch, fit)


def pytorch(name, batch, tuned, compiled=False, bfloat16=True):
    import torch
    import torch_peers

    yield
    where = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = tuned
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = torch_peers.network(name).to(where, memory_format=layout)
    options = {"nesterov": True, "weight_decay": 3.5e-3, "fused": tuned or None}
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, **options)
    images, labels = (torch.tensor(array, device=where) for array in random_data(batch))
    images = (images.permute(0, 3, 1, 2) / 64 - 2).contiguous(memory_format=layout)
    forward = torch.compile(model) if compiled else model

    def run(steps):
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast(where, torch.bfloat16, enabled=tuned and bfloat16):
                loss = torch.nn.functional.cross_entropy(forward(images), labels.long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        float(model.top.bias.detach()[0])  # Waits for an accelerator.
        return (time.perf_counter() - start) / steps

    yield from laps_of(run, batch, sum(weight.numel() for weight in model.parameters()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL[:BATCH]")
    parser.add_argument("--peers", default="stock,eager,tuned,compiled")
    parser.add_argument("--float32", action="store_true", help="as on a CPU without bfloat16")
    arguments = parser.parse_args()
    for item in arguments.models:
        name, _, batch = item.partition(":")
        job, half = (name, int(batch or 128)), not arguments.float32
        peers = {
            "stock": partial(stock_keras, *job),
            "eager": partial(pytorch, *job, tuned=False),
            "tuned": partial(pytorch, *job, tuned=True, bfloat16=half),
            "compiled": partial(pytorch, *job, tuned=True, compiled=True, bfloat16=half),
        }
        contenders = {"ours": partial(ours, *job, None if half else "float32")}
        results = race(contenders | {key: peers[key] for key in arguments.peers.split(",") if key})
        if len({result.facts["parameters"] for result in results.values()}) > 1:
            raise SystemExit(f"These are not the same network: {results}")
        print(f"{name}, batch {job[1]}")
        for key, result in results.items():
            ratio, start = results["ours"].rate / result.rate, result.facts["first_steps_seconds"]
            print(
                f"  {key:9}{result.rate:10.1f} images/s  ours is {ratio:5.2f}x"
                f"{result.peak_megabytes:8.0f} MB  start {start:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
