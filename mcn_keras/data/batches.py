"""The input pipeline of every backend: shuffled, shifted and mirrored uint8 batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mcn_keras.data.dataset import Split
from mcn_keras.data.parallel import map_ahead

Batch = tuple[np.ndarray, np.ndarray]
GREY = 120


class Draw(NamedTuple):
    """One batch's images, and how each is augmented."""

    positions: np.ndarray
    offsets: np.ndarray
    mirrored: np.ndarray
    holes: np.ndarray


def draws(
    count: int, batch_size: int, epochs: int, seed: int, shift: int, flip: bool
) -> Iterator[Draw]:
    """`count // batch_size` full batches an epoch, which depend on the seed alone.

    With `flip`, an image is mirrored in every other epoch, which shows both views sooner than
    coin tosses would.
    """
    mirrored_first = np.random.default_rng(seed).random(count) < 0.5
    for epoch in range(epochs):
        random = np.random.default_rng([seed, epoch + 1])
        order = random.permutation(count)
        for start in range(0, count - batch_size + 1, batch_size):
            positions = order[start : start + batch_size]
            offsets = random.integers(0, 2 * shift + 1, (2, batch_size))
            mirrored = (mirrored_first[positions] ^ bool(epoch % 2)) & flip
            yield Draw(positions, offsets, mirrored, holes=random.random((batch_size, 2)))


def training_batches(
    split: Split,
    batch_size: int,
    epochs: int,
    seed: int,
    *,
    shift: int = 0,
    flip: bool = False,
    cutout: int = 0,
    padding: str = "reflect",
    threads: int = 1,
) -> Iterator[Batch]:
    """Shuffled batches, with each image moved by up to `shift` pixels, perhaps mirrored, and
    greyed over in a square of side `cutout`."""

    def make(draw: Draw) -> Batch:
        images = augment(split.images(draw.positions), draw.offsets, draw.mirrored, shift, padding)
        if cutout:
            corners = (draw.holes * (np.array(images.shape[1:3]) - cutout + 1)).astype(int)
            squares = sliding_window_view(images, (cutout, cutout), axis=(1, 2), writeable=True)
            squares[np.arange(len(images)), corners[:, 0], corners[:, 1]] = GREY
        return images, split.labels[draw.positions]

    return map_ahead(make, draws(len(split), batch_size, epochs, seed, shift, flip), threads)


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


def filled_up(images: np.ndarray, batch_size: int) -> np.ndarray:
    """A last, short batch with blank images added, which saves compiling for a second shape."""
    return np.pad(images, ((0, batch_size - len(images)), (0, 0), (0, 0), (0, 0)))
