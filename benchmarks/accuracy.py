"""Time to accuracy: `mcn.train` with its defaults, beside the record's recipe in tuned PyTorch.

    python benchmarks/accuracy.py cifar10.npz mcn_small mcn_fast

They take turns, each run in a new process. Both times include compilation; ours also includes
validating after each epoch and writing checkpoints. `--against fit` takes `mcn.recipe` in a plain
`model.fit` as the other contender.
"""

import argparse
import statistics
import tempfile
import time

import numpy as np
from racing import in_new_process

# The peer's widths, epochs and batch, and the seeds to run.
MATCHES = {"mcn_small": ((32, 128, 128), 4, 500, 3), "mcn_fast": ((64, 256, 256), 8, 2000, 2)}


def ours(data, name, seed):
    import mcn_keras as mcn

    with tempfile.TemporaryDirectory() as out:
        metrics = mcn.train(name, data, out, seed=seed, verbose=False).metrics
    return metrics["train_seconds"], metrics["test_accuracy"]


def peer(data, name, seed):
    import airbench_peer

    return airbench_peer.train(np.load(data), *MATCHES[name][:3], seed)


def fit(data, name, seed):
    import keras

    import mcn_keras as mcn

    dataset = mcn.load_dataset(data)
    keras.utils.set_random_seed(seed)
    model = mcn.create_model(name, class_names=dataset.class_names)
    recipe, start = mcn.recipe(model, dataset, seed=seed), time.perf_counter()
    model.compile(**recipe.compile_args)
    model.fit(
        recipe.batches,
        validation_data=recipe.validation,
        epochs=recipe.epochs,
        callbacks=recipe.callbacks,
        shuffle=False,
        verbose=0,
    )
    seconds = time.perf_counter() - start
    answers = model.predict(dataset.test.inputs(), 250, verbose=0).argmax(axis=1)
    return seconds, np.mean(answers == dataset.test.labels)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+", choices=MATCHES)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--against", choices=["peer", "fit"], default="peer")
    arguments = parser.parse_args(argv)
    for name in arguments.models:
        runs = {ours: [], peer if arguments.against == "peer" else fit: []}
        for seed in range(arguments.seeds or MATCHES[name][3]):
            for contender, results in runs.items():
                results.append(in_new_process(contender, arguments.data, name, seed))
                seconds, accuracy = results[-1]
                print(
                    f"  {contender.__name__}, seed {seed}: {accuracy:.2%} in {seconds:.1f} s",
                    flush=True,
                )
        mine, theirs = ([*map(statistics.fmean, zip(*x, strict=True))] for x in runs.values())
        print(
            f"{name}: {mine[1]:.2%} in {mine[0]:.1f} s, against {theirs[1]:.2%} in "
            f"{theirs[0]:.1f} s: {theirs[0] / mine[0]:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
