"""Training and inference steps: ours, beside stock Keras and PyTorch.

    python benchmarks/steps.py mcn8 resnet18_mcn resnext29_mcn:16

All use Nesterov SGD. Ours pays for its input pipeline; the peers' batches are ready in memory.
"""

import argparse
import math
import time
from functools import partial

import numpy as np
from racing import race, rate_of

LAP_SECONDS = 1.2


def random_data(count):
    images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), "uint8")
    return images, np.arange(count, dtype="int32") % 10


def laps_of(train, infer, batch, **facts):
    """`train(steps)` returns the seconds a step. A lap gives both rates."""
    start = time.perf_counter()
    train(1)
    facts["first_step_seconds"] = time.perf_counter() - start
    infer()
    steps = 1 if facts["first_step_seconds"] > 20 else math.ceil(LAP_SECONDS / train(1))
    yield facts
    while True:
        seconds = train(steps)
        steps = math.ceil(LAP_SECONDS / seconds)
        yield batch / seconds, batch * rate_of(infer, LAP_SECONDS / 3)


def keras_laps(model, batch, fit, **facts):
    import keras

    class Clock(keras.callbacks.Callback):
        async_safe = True

        def on_train_batch_end(self, step, logs=None):
            ends.append(time.perf_counter())

    def train(steps):
        ends[:] = [time.perf_counter()]
        fit(steps, [Clock()])
        # Where steps are short, the first also holds the start of `fit`.
        return (max(ends) - ends[steps > 2]) / (steps - (steps > 2))

    ends, infer = [], partial(model.predict_on_batch, random_data(batch)[0])
    parameters = sum(math.prod(w.shape) for w in model.trainable_weights)
    return laps_of(train, infer, batch, parameters=parameters, **facts)


def ours(name, batch, precision):
    import keras

    import mcn_keras as mcn
    from mcn_keras.data import Dataset, Split
    from mcn_keras.graph.counting import count_multiply_adds
    from mcn_keras.training.devices import detect_device
    from mcn_keras.training.plan import make_plan
    from mcn_keras.training.recipes import RecipeBuilder
    from mcn_keras.training.settings import Overrides, Settings

    yield
    images, labels = random_data(4 * batch)
    rows = np.arange(1000 * batch) % len(images)
    split = Split(images, labels[rows], rows)
    dataset = Dataset("random", tuple("0123456789"), (32, 32, 3), split, split, split, True)
    precision = precision or detect_device().precision
    keras.config.set_dtype_policy(precision)
    model = mcn.create_model(name)
    settings = Settings(recipe="paper", batch_size=batch, precision=precision, strategy="single")
    plan = make_plan(settings, dataset, model, family="")
    parts = RecipeBuilder(model, dataset, plan, Overrides())
    model.compile(**parts.compile_args())

    def fit(steps, callbacks):
        model.fit(parts.batches(range(steps)), callbacks=callbacks, shuffle=False, verbose=0)

    facts = {"multiply_adds": count_multiply_adds(model), "precision": precision}
    yield from keras_laps(model, batch, fit, **facts)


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
    autocast = partial(torch.autocast, where, torch.bfloat16, enabled=tuned and bfloat16)

    def train(steps):
        start = time.perf_counter()
        model.train()
        for _ in range(steps):
            with autocast():
                loss = torch.nn.functional.cross_entropy(forward(images), labels.long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        float(model.top.bias.detach()[0])  # Waits for an accelerator.
        return (time.perf_counter() - start) / steps

    def infer():
        model.eval()
        with torch.no_grad(), autocast():
            forward(images).cpu()

    parameters = sum(weight.numel() for weight in model.parameters())
    yield from laps_of(train, infer, batch, parameters=parameters)


def matrix_product(precision):
    import keras

    yield
    side = 2048
    x = keras.ops.cast(keras.random.normal((side, side)), precision.removeprefix("mixed_"))

    def multiply():
        keras.ops.convert_to_numpy(keras.ops.matmul(x, x)[0, 0])

    multiply()
    yield {}
    while True:
        yield (2 * side**3 * rate_of(multiply, 0.3),)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL[:BATCH]")
    parser.add_argument("--peers", default="stock,eager,tuned,compiled")
    parser.add_argument("--float32", action="store_true", help="as on a CPU without bfloat16")
    arguments, peak = parser.parse_args(argv), None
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
        facts, rates = results["ours"].facts, results["ours"].rates
        if peak is None:
            (peak,) = race({"": partial(matrix_product, facts["precision"])})[""].rates
            print(f"Matrix products in {facts['precision']}: {peak / 1e9:.0f} GFLOP/s")
        # A training step is three times the forward pass, as direct convolutions would count it.
        share = 6 * facts["multiply_adds"] * rates[0] / peak
        print(f"{name}, batch {job[1]}: our training is {share:.0%} of the matrix rate")
        for key, result in results.items():
            train, infer = (
                f"{theirs:9.1f}/s {mine / theirs:5.2f}x"
                for mine, theirs in zip(rates, result.rates, strict=True)
            )
            print(
                f"  {key:9}train{train}   infer{infer}{result.peak_megabytes:8.0f} MB"
                f"  first step {result.facts['first_step_seconds']:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
