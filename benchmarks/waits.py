"""Everything else that users wait for, on a small and a large input, beside the stock Keras way.

python benchmarks/waits.py [commands] [models] [blocks]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from racing import in_new_process, rate_of

MCN = [sys.executable, "-m", "mcn_keras_cli"]
STOCK_PREDICT = """
import sys, keras
model = keras.models.load_model(sys.argv[1])
size = model.input_shape[1:3]
data = keras.utils.image_dataset_from_directory(sys.argv[2], None, image_size=size, shuffle=False)
model.predict(data, verbose=0)
"""
STOCK_EVALUATE = """
import sys, keras, numpy
model, data = keras.models.load_model(sys.argv[1]), numpy.load(sys.argv[2])
model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
model.evaluate(data["x_test"], data["y_test"], batch_size=256, verbose=0)
"""


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def show(title, ours, stock=None, unit="s"):
    beside = f"   stock {stock:8.2f} {unit} {stock / ours:5.2f}x" if stock else ""
    print(f"{title:48}{ours:8.2f} {unit}{beside}", flush=True)


def save_models(folder):
    import mcn_keras as mcn

    mcn.create_model("mcn8").save(folder / "ours.keras")
    mcn.fold(mcn.create_model("mcn8")).save(folder / "stock.keras")


def commands():
    def run(*command):
        options = {"check": True, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return seconds(subprocess.run, list(map(str, command)), **options)

    python = partial(run, sys.executable, "-c")
    show("mcn --help", run(*MCN, "--help"))
    show("import mcn_keras", python("import mcn_keras"), python("import keras"))
    images = np.random.default_rng(0).integers(0, 256, (10_000, 32, 32, 3), "uint8")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_new_process(save_models, folder)
        ours, stock = folder / "ours.keras", folder / "stock.keras"
        for count in (1, 10_000):
            (files := folder / str(count)).mkdir()
            for number, image in enumerate(images[:count]):
                Image.fromarray(image).save(files / f"{number}.jpg")
            times = run(*MCN, "predict", ours, files), python(STOCK_PREDICT, stock, files)
            show(f"mcn predict, mcn8, {count:,} files", *times)
        for count in (100, 10_000):
            x, y, data = images[:count], np.arange(count) % 10, folder / "data.npz"
            np.savez(data, x_train=x[:100], y_train=y[:100], x_test=x, y_test=y)
            times = run(*MCN, "evaluate", ours, "--data", data), python(STOCK_EVALUATE, stock, data)
            show(f"mcn evaluate, mcn8, {count:,} images", *times)


def models():
    import keras
    import keras_peers

    import mcn_keras as mcn

    keras.layers.Dense(1)(np.ones((1, 1)))
    for name in ("mcn8", "resnext29_mcn"):
        show(
            f"create_model, {name}",
            seconds(mcn.create_model, name),
            seconds(keras_peers.network, name),
        )
        show(f"fold, {name}", seconds(mcn.fold, mcn.create_model(name)))
    for name in ("MobileNetV2", "DenseNet201"):
        model = getattr(keras.applications, name)(weights=None)
        copy = seconds(lambda x: keras.models.clone_model(x).set_weights(x.get_weights()), model)
        show(f"append_mcn, {name} (stock: one copy)", seconds(mcn.append_mcn, model, 5), copy)
        show(f"fold, {name} (stock: one copy)", seconds(mcn.fold, model), copy)


def blocks():
    import keras
    import keras_peers

    import mcn_keras as mcn
    from mcn_keras.training.devices import detect_device

    def milliseconds(policy, shape, make):
        keras.config.set_dtype_policy(policy)
        inputs = keras.Input(shape[1:])
        # The layer before makes the block's input need a gradient.
        x = make(keras.layers.Dense(shape[-1])(inputs))
        model = keras.Model(inputs, keras.ops.mean(x, tuple(range(1, len(shape)))))
        model.compile("sgd", "mse")
        data = np.random.default_rng(0).normal(size=shape).astype("float32"), np.zeros(shape[0])
        model.train_on_batch(*data)
        return 1000 / rate_of(lambda: model.train_on_batch(*data), 0.8)

    for title, shape, filters in (
        ("dense", (32, 64), 64),
        ("dense", (4096, 512), 512),
        ("1-D", (32, 32, 32), 64),
        ("1-D", (32, 1024, 128), 128),
        ("2-D", (8, 224, 224, 16), 32),
        ("3-D", (8, 6, 6, 6, 32), 64),
        ("3-D", (4, 32, 32, 32, 16), 32),
    ):
        split = filters // 2, filters // 2
        ours = milliseconds(
            detect_device().precision, shape, lambda x, s=split: mcn.MCNBlock(*s)(x)
        )
        stock = milliseconds("float32", shape, lambda x, s=split: keras_peers.block(x, x, x, *s))
        show(f"{title} block, a step on {shape}", ours, stock, "ms")


def main(argv=None):
    groups = {function.__name__: function for function in (commands, models, blocks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP")
    for name in parser.parse_args(argv).groups or groups:
        in_new_process(groups[name])


if __name__ == "__main__":
    main()
