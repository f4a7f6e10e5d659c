"""Training a head on a frozen ImageNet ResNet18: cached features beside the backbone inside `fit`.

    python benchmarks/transfer.py cifar100.npz --limit 10000

All three train the same head with the same recipe. The times include compilation and the cache.
"""

import argparse
import time
from dataclasses import replace

import keras

import mcn_keras as mcn
from mcn_keras.inference import score
from mcn_keras.logger import QUIET
from mcn_keras.training.features import FeatureCache
from mcn_keras.training.fit import fit
from mcn_keras.training.plan import make_plan
from mcn_keras.training.settings import Settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--image-size", type=int, default=64)
    arguments = parser.parse_args()
    shape = (arguments.image_size, arguments.image_size, 3)
    dataset = mcn.load_dataset(
        arguments.data, image_shape=shape, limit=arguments.limit, validation_share=0
    )
    backbone = mcn.create_model("resnet18", weights="imagenet", input_shape=shape)
    settings, classes = Settings(epochs=arguments.epochs), len(dataset.class_names)
    plan = make_plan(settings, dataset, mcn.append_mcn(backbone, classes))
    cache = FeatureCache(dataset, QUIET)
    contenders = {
        "cached features": (backbone, plan, cache),
        # Folded, the stock layers are at their fastest.
        "stock layers in fit, float32": (
            mcn.fold(backbone),
            replace(plan, precision="float32"),
            None,
        ),
        "our layers in fit": (backbone, plan, None),
    }
    times = []
    for name, (base, its_plan, its_cache) in contenders.items():
        keras.utils.set_random_seed(0)
        model, start = mcn.append_mcn(base, classes), time.perf_counter()
        fit(model, dataset, its_plan, cache=its_cache)
        times.append(time.perf_counter() - start)
        test = score(model, dataset.test)
        print(
            f"{name:30}{times[-1]:6.0f} s {times[-1] / times[0]:5.2f}x  "
            f"accuracy {test.accuracy:.2%}  loss {test.loss:.5f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
