"""The input pipeline of every backend: shuffled, shifted and mirrored uint8 batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mcn_keras.data.dataset import Split

type Batch = tuple[np.ndarray, np.ndarray]
GREY, SPREAD = 120, 64
# Added to the confidences before they are ranked, so that easy images come back now and then.
CONFIDENCE_NOISE = 0.1
# Below this share of its class's median confidence, an image is often mislabelled. Such images may
# fill only a share of an epoch.
DOUBTFUL_BELOW, MAX_DOUBTFUL = 0.25, 0.2


class Epoch(NamedTuple):
    """The positions of the images that an epoch shows, and which of all images lie mirrored."""

    number: int
    order: np.ndarray
    mirrored: np.ndarray


class Draw(NamedTuple):
    """One batch's images, and how each is augmented."""

    positions: np.ndarray
    offsets: np.ndarray
    mirrored: np.ndarray
    holes: np.ndarray
    lights: np.ndarray


@dataclass(frozen=True)
class Sampler:
    """Chooses each step's images. It holds no state, so any step can be drawn again.

    The first epoch shows the `first_share` of the images, and later ones the `hard_share` that the
    model was least sure of. With `flip`, an image is mirrored every other time, which shows both
    views sooner than coin tosses would.
    """

    count: int
    batch_size: int
    seed: int
    shift: int = 0
    flip: bool = False
    hard_share: float = 1.0
    first_share: float = 1.0

    def steps_in(self, epoch: int) -> int:
        return max(
            int(self.count * (self.hard_share if epoch else self.first_share)) // self.batch_size, 1
        )

    def steps_before(self, epoch: int) -> int:
        return self.steps_in(0) + (epoch - 1) * self.steps_in(1) if epoch else 0

    def first_epoch(self) -> Epoch:
        random = np.random.default_rng(self.seed)
        order = random.permutation(self.count)[: self.steps_in(0) * self.batch_size]
        return Epoch(0, order, (random.random(self.count) < 0.5) & self.flip)

    def epoch_after(self, last: Epoch, confidence: np.ndarray, labels: np.ndarray) -> Epoch:
        """`confidence` is the probability that the model last gave to each image's label."""
        number, mirrored = last.number + 1, last.mirrored.copy()
        mirrored[last.order] ^= self.flip
        random = np.random.default_rng([self.seed, number])
        size = self.steps_in(number) * self.batch_size
        ease = random.normal(confidence if self.hard_share < 1 else 0, CONFIDENCE_NOISE, self.count)
        if self.hard_share < 1:
            doubtful = np.flatnonzero(
                confidence < DOUBTFUL_BELOW * _class_medians(confidence, labels)
            )
            ease[random.permutation(doubtful)[int(MAX_DOUBTFUL * size) :]] += 2
        return Epoch(number, random.permutation(np.argsort(ease)[:size]), mirrored)

    def draw(self, epoch: Epoch, step: int, rows: slice = slice(None)) -> Draw:
        """`rows` picks one replica's part of the batch."""
        size, random = self.batch_size, np.random.default_rng([self.seed, epoch.number, step + 1])
        positions = epoch.order[step * size : (step + 1) * size][rows]
        offsets = random.integers(0, 2 * self.shift + 1, (2, size))[:, rows]
        holes, lights = random.random((2, size, 2))[:, rows]
        return Draw(positions, offsets, epoch.mirrored[positions], holes, 2 * lights - 1)


def _class_medians(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each value, the median of its class."""
    counts = np.bincount(labels)
    middles = np.cumsum(counts) - counts + (counts - 1) // 2
    return values[np.lexsort((values, labels))][middles[labels]]


def drawn_images(
    split: Split,
    draw: Draw,
    shift: int = 0,
    cutout: int = 0,
    jitter: float = 0.0,
    padding: str = "reflect",
) -> np.ndarray:
    """Each is moved by up to `shift`, perhaps mirrored, changed in contrast and brightness by up
    to `jitter`, and greyed in a square of side `cutout`."""
    images = augment(split.inputs(draw.positions), draw.offsets, draw.mirrored, shift, padding)
    if jitter:
        contrast, brightness = (jitter * draw.lights.T).astype("float32")[..., None, None, None]
        changed = images * (1 + contrast)
        changed += SPREAD * brightness - GREY * contrast + 0.5
        images = changed.clip(0, 255, out=changed).astype("uint8")
    if cutout:
        corners = (draw.holes * (np.array(images.shape[1:3]) - cutout + 1)).astype(int)
        squares = sliding_window_view(images, (cutout, cutout), axis=(1, 2), writeable=True)
        squares[np.arange(len(images)), corners[:, 0], corners[:, 1]] = GREY
    return images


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
        yield split.inputs(positions), split.labels[positions]


def filled_up(inputs: np.ndarray, batch_size: int) -> np.ndarray:
    """A last, short batch filled up with its last row, which saves compiling for a second shape."""
    return np.pad(inputs, [(0, batch_size - len(inputs))] + [(0, 0)] * (inputs.ndim - 1), "edge")
