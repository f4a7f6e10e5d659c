"""Arrays as people save them are read correctly, or refused with the cause."""

import numpy as np
import pytest
from helpers import small_arrays

from mcn_keras.data import arrays, load_dataset

CLEAN = small_arrays()


def changed(prefix, change):
    return CLEAN | {key: change(value) for key, value in CLEAN.items() if key.startswith(prefix)}


def with_value(key, value, dtype="float32"):
    array = CLEAN[key].astype(dtype)
    array[5] = value
    return CLEAN | {key: array}


def load(tmp_path, content):
    np.savez(tmp_path / "data.npz", **content)
    return load_dataset(tmp_path / "data.npz", validation_share=0)


@pytest.mark.parametrize(
    "content",
    [
        changed("x", lambda x: x / 255),
        changed("x", lambda x: (x / 255).astype("float16")),
        changed("x", lambda x: x.astype("float64")),
        changed("x", lambda x: x.astype("int64")),
        changed("x", lambda x: x.transpose(0, 3, 1, 2)),
        changed("x", lambda x: x.astype("uint16") * 257),
        changed("x", np.asfortranarray),
        changed("y", lambda y: y + 1),
        changed("y", lambda y: y + 1) | {"class_names": ["a", "b", "c"]},
        changed("x", lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], -1)),
        changed("y", lambda y: y[:, None]),
        changed("y", lambda y: np.eye(3)[y]),
        changed("y", lambda y: y.astype("float32")),
        changed("y", lambda y: y.astype("uint8")),
        changed("y", lambda y: np.array(["ant", "bée", "cat"])[y]),
        {key.capitalize(): value for key, value in CLEAN.items()},
        CLEAN | {"extra": np.array([{}])},
    ],
)
def test_usual_forms_read_like_the_clean_one(tmp_path, content):
    dataset = load(tmp_path, content)
    assert len(dataset.class_names) == 3
    for split, name in ((dataset.train, "train"), (dataset.test, "test")):
        np.testing.assert_array_equal(split.images(), CLEAN[f"x_{name}"], strict=True)
        np.testing.assert_array_equal(split.labels, CLEAN[f"y_{name}"])


def test_rescaling_is_reported_and_byte_names_are_decoded(tmp_path):
    names = np.array([name.encode() for name in ("é", "b", "c")])
    dataset = load(tmp_path, changed("x", lambda x: x / 255) | {"class_names": names})
    assert dataset.class_names == ("é", "b", "c")
    assert "multiplied by 255" in dataset.notes[0]


def test_grayscale_gets_a_channel_and_no_mirroring(tmp_path):
    dataset = load(tmp_path, changed("x", lambda x: x[..., 0]))
    assert (dataset.image_shape, dataset.mirror) == ((8, 8, 1), False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (with_value("x_train", np.nan), "x_train has NaN or infinite pixels, first in row 5"),
        (with_value("x_test", np.inf), "x_test has NaN"),
        (changed("x_test", lambda x: x / 255), "x_test has pixels from 0 to 1, but x_train"),
        (changed("x", lambda x: x[..., None, None]), r"shape \(36, 8, 8, 3, 1, 1\)"),
        (changed("x", lambda x: x[..., :2]), r"shape \(36, 8, 8, 2\)"),
        (changed("x_test", lambda x: x[:0]), "x_test is empty"),
        (changed("x_test", lambda x: x[:, :6]), r"x_test.*\(6, 8\).*\(8, 8\)"),
        (changed("y_train", lambda y: y[1:]), "36 rows but y_train has 35"),
        (with_value("y_train", -1), r"y_train\[5\] is -1"),
        (with_value("y_train", 0.5), r"y_train\[5\] is 0.5"),
        (with_value("y_train", np.nan), r"y_train\[5\] is nan"),
        (with_value("y_train", 999), "reach 999"),
        (with_value("y_test", 3), r"y_test\[5\] is 3, out of range"),
        (CLEAN | {"class_names": ["a", "b"]}, "2 classes of class_names"),
        (CLEAN | {"class_names": ["a", "b", "a"]}, "repeats 'a'"),
        (CLEAN | {"class_names": np.array(["a", "b", "c"], object)}, "could run code"),
        (changed("y", lambda y: np.eye(3)[y] * 0.7 + 0.1), "sum to 1 but are not one-hot"),
        (changed("y", np.zeros_like), "two classes"),
        (small_arrays(y_test=None), "lacks y_test"),
        ({"images": CLEAN["x_train"]}, "lacks x_train and y_train. It holds: images"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, content)


def test_unreadable_and_oversized_files(tmp_path, monkeypatch):
    path = tmp_path / "data.npz"
    with pytest.raises(FileNotFoundError, match=r"data\.npz"):
        load_dataset(path)
    path.write_text("x_train")
    with pytest.raises(ValueError, match=r"cannot be read as an \.npz"):
        load_dataset(path)
    monkeypatch.setattr(arrays, "MAX_NPZ_BYTES", 1000)
    with pytest.raises(ValueError, match="past the limit"):
        load(tmp_path, CLEAN)


def test_validation_comes_from_the_training_split():
    dataset = load_dataset("digits", limit=200)
    assert (len(dataset.train), len(dataset.validation), len(dataset.test)) == (200, 144, 360)
    assert dataset.validation.store is dataset.train.store is not dataset.test.store
    assert not set(dataset.validation.rows) & set(dataset.train.rows)
    assert dataset.train.images().max() == 255
