"""`mcn_fast` beside the CIFAR-10 record's recipe, as such records are scored: on a GPU, with six
views, and with compilation set apart.

    python benchmarks/record.py cifar10.npz --epochs 24 40

Choose among our lines by validation accuracy. The last line is the share of a step's time that
goes when its batches are made beforehand.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from accuracy import MATCHES
from racing import in_new_process


def ours(arguments):
    import keras

    import mcn_keras as mcn
    from mcn_keras.inference import score
    from mcn_keras.training.fit import fit
    from mcn_keras.training.plan import make_plan
    from mcn_keras.training.recipes import RecipeBuilder
    from mcn_keras.training.settings import Overrides, Settings

    dataset = mcn.load_dataset(arguments.data)
    for epochs in arguments.epochs:
        keras.utils.set_random_seed(0)
        model, ends = mcn.create_model("mcn_fast"), []
        plan = make_plan(Settings(epochs=epochs, batch_size=arguments.batch_size), dataset, model)
        clock = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, ends=ends: ends.append(time.perf_counter())
        )
        unvalidated = replace(dataset, validation=dataset.validation.sample(0, 0))
        start = time.perf_counter()
        fit(model, unvalidated, plan, Overrides([clock]))
        # The first epoch holds the compilation, so it is counted at the pace of the others.
        steps = plan.sampler(len(dataset.train)).steps_before
        seconds = (ends[-1] - ends[0]) * steps(epochs) / (steps(epochs) - steps(1))
        print(
            f"ours, {epochs} epochs: {seconds:.2f} s training, "
            f"{ends[-1] - start - seconds:.0f} s compiling; six views: "
            f"validation {score(model, dataset.validation, views=6).accuracy:.2%}, "
            f"test {score(model, dataset.test, views=6).accuracy:.2%}; "
            f"one view: test {score(model, dataset.test).accuracy:.2%}",
            flush=True,
        )

    keras.config.set_dtype_policy(plan.precision)
    model, plan = mcn.create_model("mcn_fast"), replace(plan, hard_share=1.0, distillation=0.0)
    parts = RecipeBuilder(model, dataset, plan, Overrides())
    model.compile(**parts.compile_args())
    one_epoch = range(parts.sampler.steps_in(0))
    ready = [parts.training_batch(step, slice(None)) for step in one_epoch]
    prepared = parts.strategy.feed(lambda step, rows: ready[step], one_epoch, plan.batch_size)
    times = []
    for batches in [parts.batches(one_epoch), prepared] * 4:
        start = time.perf_counter()
        model.fit(batches, shuffle=False, verbose=0)
        times.append((time.perf_counter() - start) / len(one_epoch))
    made, given = np.median(np.reshape(times[2:], (-1, 2)), axis=0)
    print(
        f"a step: {1000 * made:.2f} ms, or {1000 * given:.2f} ms on ready batches: "
        f"{1 - given / made:.0%} is spent waiting",
        flush=True,
    )


def peer(arguments):
    import airbench_peer

    data, (widths, epochs, batch, _) = dict(np.load(arguments.data)), MATCHES["mcn_fast"]
    batch = min(batch, len(data["x_train"]))
    _, *runs = (airbench_peer.train(data, widths, epochs, batch, n, views=6) for n in range(4))
    seconds, accuracy = np.mean(runs, axis=0)
    print(f"the record's recipe: {seconds:.2f} s; six views: test {accuracy:.2%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, nargs="+", default=[24])
    parser.add_argument("--batch-size", type=int, default=1000)
    arguments = parser.parse_args()
    for contender in (peer, ours):
        in_new_process(contender, arguments)


if __name__ == "__main__":
    main()
