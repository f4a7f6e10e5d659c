"""`mcn_fast` as the CIFAR-10 speed records are scored: six views, and compilation set apart.

    python benchmarks/record.py cifar10.npz --epochs 24 31 --batch-size 1000

Choose among the lines by validation accuracy.
"""

import argparse
import time

import keras

import mcn_keras as mcn
from mcn_keras.inference import score
from mcn_keras.training import Settings, device, fitting, recipes


class Clock(keras.callbacks.Callback):
    async_safe = True

    def __init__(self):
        super().__init__()
        self.ends = []

    def on_train_batch_end(self, step, logs=None):
        self.ends.append(time.perf_counter())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, nargs="+", default=[24])
    parser.add_argument("--batch-size", type=int, default=1000)
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    dataset = mcn.load_dataset(arguments.data, limit=arguments.limit)
    for epochs in arguments.epochs:
        keras.utils.set_random_seed(0)
        model, clock = mcn.create_model("mcn_fast"), Clock()
        settings = Settings("mcn_fast", epochs=epochs, batch_size=arguments.batch_size)
        plan, start = (
            recipes.make_plan(settings, dataset, device.detect_device()),
            time.perf_counter(),
        )
        fitting.fit(model, dataset, plan, [clock], validate_once=True)
        first, steps = min(clock.ends), len(clock.ends)
        print(
            f"{epochs} epochs: {(max(clock.ends) - first) * steps / (steps - 1):.2f} s training, "
            f"{first - start:.0f} s compiling; six views: "
            f"validation {score(model, dataset.validation, 6).accuracy:.2%}, "
            f"test {score(model, dataset.test, 6).accuracy:.2%}; "
            f"one view: test {score(model, dataset.test).accuracy:.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
