import numpy as np
from helpers import pixels
from hypothesis import given
from hypothesis import strategies as st

from mcn_keras.data import Split
from mcn_keras.data.batches import augment, training_batches


@given(
    st.tuples(st.integers(4, 9), st.integers(4, 9), st.sampled_from([1, 3])),
    st.integers(0, 3),
    st.sampled_from(["reflect", "constant"]),
)
def test_augmentation_equals_a_loop_over_images(shape, shift, padding):
    random, images = np.random.default_rng(0), pixels(6, *shape)
    offsets, mirrored = random.integers(0, 2 * shift + 1, (2, 6)), np.arange(6) % 2 == 0
    result = augment(images, offsets, mirrored, shift, padding)
    np.testing.assert_array_equal(images, pixels(6, *shape))
    for image, (top, left), mirror, crop in zip(images, offsets.T, mirrored, result, strict=True):
        padded = np.pad(
            image[:, ::-1] if mirror else image, [(shift, shift)] * 2 + [(0, 0)], padding
        )
        np.testing.assert_array_equal(crop, padded[top : top + shape[0], left : left + shape[1]])


def test_copies_of_an_image_get_different_crops():
    split = Split.whole(np.repeat(pixels(1, 8, 8, 3), 64, axis=0), np.zeros(64))
    ((images, _),) = training_batches(split, 64, 1, 0, shift=2)
    assert len(np.unique(images, axis=0)) > 15


def test_two_epochs_show_each_image_once_in_each_orientation():
    stored = pixels(12, 4, 4, 3)
    seen = [
        (label, np.array_equal(image, stored[label]), np.array_equal(image[:, ::-1], stored[label]))
        for batch in training_batches(Split.whole(stored, np.arange(12)), 4, 2, 0, flip=True)
        for image, label in zip(*batch, strict=True)
    ]
    assert sorted(seen) == [
        (n, upright, not upright) for n in range(12) for upright in (False, True)
    ]


def test_cutout_greys_one_square_of_each_image_and_not_the_stored_ones():
    stored = np.zeros((40, 8, 9, 3), "uint8")
    ((images, _),) = training_batches(Split.whole(stored, np.zeros(40)), 40, 1, 0, cutout=3)
    holes = images.all(axis=-1)
    assert (holes.sum(axis=(1, 2)) == 9).all() and (holes.any(axis=1).sum(axis=1) == 3).all()
    assert len(np.unique(holes, axis=0)) > 15 and not stored.any()


def test_batches_depend_on_the_seed_alone():
    def batches(seed, threads):
        split = Split.whole(pixels(50, 4, 4, 3), np.arange(50))
        return [
            x for x, _ in training_batches(split, 8, 3, seed, shift=1, flip=True, threads=threads)
        ]

    assert len(batches(0, 1)) == 18
    assert np.array_equal(batches(0, 1), batches(0, 4))
    assert not np.array_equal(batches(0, 1), batches(1, 1))
