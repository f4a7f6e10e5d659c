"""Reading a folder of photos: time and peak memory, beside `image_dataset_from_directory`.

    python benchmarks/folders.py 5000 50000

Each contender opens the folder and draws two epochs of shuffled batches. The photos are generated
224-pixel JPEGs, so 50,000 need 8 GB of temporary space for the cache.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from racing import race

SIDE, BATCH = 224, 64


def write_photos(root, count):
    """All differ, in their coarse shapes as photos do, so that finding copies costs as much."""

    def write(number):
        random = np.random.default_rng(number)
        coarse = Image.fromarray(random.integers(0, 192, (3, 3, 3), "uint8")).resize((40, 40))
        detail = Image.fromarray(coarse + random.integers(0, 64, (40, 40, 3), "uint8") // 2)
        (root / str(number % 10)).mkdir(parents=True, exist_ok=True)
        detail.resize((SIDE, SIDE)).save(root / str(number % 10) / f"{number}.jpg", quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, range(count)))


def timed(open_folder):
    start = time.perf_counter()
    epoch = open_folder()
    yield {"open_seconds": time.perf_counter() - start}
    while True:
        start = time.perf_counter()
        yield (sum(len(labels) for _, labels in epoch()) / (time.perf_counter() - start),)


def ours(root):
    import mcn_keras as mcn
    from mcn_keras.data.batches import Sampler, drawn_images

    def epoch(split):
        sampler = Sampler(len(split), BATCH, 0)
        first = sampler.first_epoch()
        for draw in (sampler.draw(first, step) for step in range(sampler.steps_in(0))):
            yield drawn_images(split, draw), split.labels[draw.positions]

    yield
    yield from timed(lambda: partial(epoch, mcn.load_dataset(root).train))


def stock(root):
    import keras

    def open_folder():
        options = {"batch_size": BATCH, "image_size": (SIDE, SIDE), "verbose": False}
        return keras.utils.image_dataset_from_directory(root, **options).as_numpy_iterator

    yield
    yield from timed(open_folder)


def main():
    for count in map(int, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["MCN_CACHE_DIR"], root = f"{scratch}/cache", Path(scratch) / "photos"
            write_photos(root, count)
            contenders = {"ours, first time": ours, "ours, again": ours, "stock Keras": stock}
            results = race({name: partial(run, root) for name, run in contenders.items()}, laps=2)
        for name, result in results.items():
            print(
                f"{count:6} photos  {name:17}open {result.facts['open_seconds']:5.1f} s"
                f"{result.rates[0]:9.0f} images/s{result.peak_megabytes:6.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
