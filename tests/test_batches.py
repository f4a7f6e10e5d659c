import numpy as np
import pytest
from helpers import pixels
from hypothesis import given
from hypothesis import strategies as st

from mcn_keras.data import Split
from mcn_keras.data.batches import Sampler, augment, drawn_images
from mcn_keras.training.devices import share


def batches(split, batch_size, epochs, seed, shift=0, flip=False, cutout=0):
    sampler = Sampler(len(split), batch_size, seed, shift, flip)
    epoch = sampler.first_epoch()
    for number in range(epochs):
        for step in range(sampler.steps_in(number)):
            draw = sampler.draw(epoch, step)
            yield drawn_images(split, draw, shift, cutout), split.labels[draw.positions]
        epoch = sampler.epoch_after(epoch, np.zeros(len(split)), split.labels)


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
    ((images, _),) = batches(split, 64, 1, 0, shift=2)
    assert len(np.unique(images, axis=0)) > 15


def test_two_epochs_show_each_image_once_in_each_orientation():
    stored = pixels(12, 4, 4, 3)
    seen = [
        (label, np.array_equal(image, stored[label]), np.array_equal(image[:, ::-1], stored[label]))
        for batch in batches(Split.whole(stored, np.arange(12)), 4, 2, 0, flip=True)
        for image, label in zip(*batch, strict=True)
    ]
    assert sorted(seen) == [
        (n, upright, not upright) for n in range(12) for upright in (False, True)
    ]


def test_cutout_greys_one_square_of_each_image_and_not_the_stored_ones():
    stored = np.zeros((40, 8, 9, 3), "uint8")
    ((images, _),) = batches(Split.whole(stored, np.zeros(40)), 40, 1, 0, cutout=3)
    holes = images.all(axis=-1)
    assert (holes.sum(axis=(1, 2)) == 9).all() and (holes.any(axis=1).sum(axis=1) == 3).all()
    assert len(np.unique(holes, axis=0)) > 15 and not stored.any()


def test_jitter_scales_each_image_about_grey_and_moves_it():
    stored = np.tile(np.array([100, 140], "uint8").reshape(1, 2, 1, 1), (500, 1, 1, 1))
    sampler = Sampler(500, 500, 0)
    draw = sampler.draw(sampler.first_epoch(), 0)
    images = drawn_images(Split.whole(stored, np.zeros(500)), draw, jitter=0.25)
    dark, light = images.reshape(500, 2).T.astype(float)
    assert [(light - dark).min(), (light - dark).max()] == pytest.approx([30, 50], abs=1)
    assert np.percentile((light + dark) / 2, [0, 100]) == pytest.approx([104, 136], abs=1)


def test_batches_depend_on_the_seed_alone():
    def images(seed):
        split = Split.whole(pixels(50, 4, 4, 3), np.arange(50))
        return [x for x, _ in batches(split, 8, 3, seed, shift=1, flip=True)]

    assert len(images(0)) == 18
    assert np.array_equal(images(0), images(0))
    assert not np.array_equal(images(0), images(1))


def test_later_epochs_show_the_least_sure_images_in_their_other_orientation():
    sampler = Sampler(100, 10, 0, flip=True, hard_share=0.3)
    first, labels = sampler.first_epoch(), np.arange(100) % 2
    second = sampler.epoch_after(first, np.where(np.arange(100) < 30, 0.3, 1.0), labels)
    assert (sorted(first.order), sorted(second.order)) == (list(range(100)), list(range(30)))
    third = sampler.epoch_after(second, np.zeros(100), labels)
    assert (second.mirrored != first.mirrored).all()
    assert np.flatnonzero(third.mirrored != second.mirrored).tolist() == list(range(30))
    assert [sampler.steps_before(epoch) for epoch in range(4)] == [0, 10, 13, 16]


def test_doubtful_labels_are_rationed_but_an_unlearnt_class_is_not():
    labels = np.repeat([0, 0, 0, 0, 0, 1], 20)
    confidence = np.repeat([0.001, 0.3, 0.9, 0.9, 0.9, 0.001], 20)
    sampler = Sampler(120, 10, 0, hard_share=0.35)
    shown = sampler.epoch_after(sampler.first_epoch(), confidence, labels).order
    assert np.bincount(shown // 20).tolist()[0] == 8 and (shown >= 100).sum() == 20


@given(st.integers(1, 4), st.integers(0, 2))
def test_replicas_get_disjoint_parts_of_the_same_batch(replicas, step):
    sampler, split = Sampler(40, 12, 0, 2, True), Split.whole(pixels(40, 6, 6, 3), np.arange(40))

    def images(rows):
        return drawn_images(split, sampler.draw(sampler.first_epoch(), step, rows), 2, cutout=2)

    parts = [images(share(12, number, replicas)) for number in range(replicas)]
    np.testing.assert_array_equal(np.concatenate(parts), images(slice(None)))
