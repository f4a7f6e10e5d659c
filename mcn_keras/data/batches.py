"""The input pipeline of every backend: shuffled, shifted and mirrored uint8 batches."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mcn_keras.data.dataset import Split
from mcn_keras.data.parallel import map_ahead

Batch = tuple[np.ndarray, np.ndarray]


def training_batches(
    split: Split,
    batch_size: int,
    epochs: int,
    seed: int,
    *,
    shift: int = 0,
    flip: bool = False,
    padding: str = "reflect",
    threads: int = 1,
) -> Iterator[Batch]:
    """`len(split) // batch_size` full batches an epoch, which depend on the seed alone.

    Each image is moved by up to `shift` pixels. With `flip`, it is mirrored in every other
    epoch, which shows both views sooner than coin tosses would.
    """
    mirrored_first = np.random.default_rng(seed).random(len(split)) < 0.5

    def plans() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for epoch in range(epochs):
            random = np.random.default_rng([seed, epoch + 1])
            order = random.permutation(len(split))
            for start in range(0, len(split) - batch_size + 1, batch_size):
                positions = order[start : start + batch_size]
                offsets = random.integers(0, 2 * shift + 1, (2, batch_size))
                yield positions, offsets, (mirrored_first[positions] ^ bool(epoch % 2)) & flip

    def make(plan: tuple[np.ndarray, np.ndarray, np.ndarray]) -> Batch:
        positions, offsets, mirrored = plan
        images = augment(split.images(positions), offsets, mirrored, shift, padding)
        return images, split.labels[positions]

    return map_ahead(make, plans(), threads)


def augment(
    images: np.ndarray, offsets: np.ndarray, mirrored: np.ndarray, shift: int, padding: str
) -> np.ndarray:
    """Pads by `shift`, mirrors the chosen images, and crops each at its own (row, column)."""
    if not shift and not mirrored.any():
        return images
    count, height, width, _ = images.shape
    margins = ((0, 0), (shift, shift), (shift, shift), (0, 0))
    padded = np.pad(images, margins, padding)  # type: ignore[call-overload]
    # One item a pixel lets NumPy move the channels together.
    pixels = padded.view(f"V{images.shape[-1]}")[..., 0]
    pixels[mirrored] = pixels[mirrored, :, ::-1]
    windows = sliding_window_view(pixels, (height, width), axis=(1, 2))
    crops = np.ascontiguousarray(windows[np.arange(count), offsets[0], offsets[1]])
    return crops.view("uint8").reshape(images.shape)


def ordered_batches(split: Split, batch_size: int) -> Iterator[Batch]:
    """Every image once, in order."""
    for start in range(0, len(split), batch_size):
        positions = slice(start, start + batch_size)
        yield split.images(positions), split.labels[positions]
