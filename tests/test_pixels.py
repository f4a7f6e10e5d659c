"""Files and arrays keep their contrast, under one scale that the model remembers."""

import io
import struct

import keras
import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from helpers import assert_close, photo, pixels, save_image, scene
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mcn_keras as mcn
from mcn_keras.data.images import read_image
from mcn_keras.deploy import preprocess
from mcn_keras.graph.pixel_range import pixel_range_of

TINY = {"width": 1 / 16, "epochs": 1, "verbose": False}


@given(st.floats(-1e4, 1e4), st.floats(0.01, 1e5))
def test_a_float_array_of_any_range_keeps_its_contrast_and_order(low, span):
    x = low + span * np.random.default_rng(0).random((20, 8, 8))
    train = mcn.load_dataset((x, np.arange(20) % 2)).train
    found, given = train.inputs().ravel().astype(int), x[train.rows].ravel()
    assert np.ptp(found) >= 60 and (np.diff(found[given.argsort()]) >= 0).all()


@pytest.mark.parametrize(
    ("dtype", "top", "channels"),
    [
        ("uint16", 255, 1),
        ("uint16", 1023, 1),
        ("uint16", 4095, 3),
        ("uint16", 65535, 3),
        ("float32", 4095, 1),
    ],
)
def test_deep_files_share_one_scale(dtype, top, channels, tmp_path):
    # Each image has its own brightness, which a scale for each would erase.
    images = pixels(12, 8, 8, channels) // np.arange(1, 13)[:, None, None, None]
    for number, image in enumerate(images * (top / 255)):
        path = tmp_path / "ab"[number // 6] / f"{number:02}.tif"
        save_image(path, image[..., 0].astype(dtype))
        if channels == 3:
            path.write_bytes(tf.io.encode_png(image.round().astype(dtype)).numpy())
    train = mcn.load_dataset(tmp_path).train
    assert np.abs(train.inputs() - images[train.rows]).max() <= 1


@pytest.mark.slow
def test_the_scale_is_used_by_keras_predict_evaluate_and_the_exports(tmp_path):
    scans = np.stack([scene(n, 16)[..., 0] for n in range(40)]).astype("uint16") * 8 + 1000
    files = [
        save_image(tmp_path / "scans" / "ab"[n % 2] / f"{n}.png", x) for n, x in enumerate(scans)
    ]
    run = mcn.train("mcn6", tmp_path / "scans", tmp_path / "run", **TINY | {"epochs": 8})
    raw = np.repeat(scans[..., None], 3, -1).astype("float32")
    expected = keras.models.load_model(run.folder / "model.keras").predict(raw, verbose=0)
    assert np.ptp(expected[:, 0]) > 0.1

    def predicted(model):
        return np.array([list(x.probabilities.values()) for x in mcn.predict(model, files)])

    from_files = predicted(run.folder)
    assert_close(from_files, expected, 0.03)  # Decoded files are rounded to bytes.
    assert_close(predicted(mcn.export(run.folder, tmp_path / "plain.keras")), from_files, 1e-4)
    served = tf.saved_model.load(run.folder / "saved_model/1").signatures
    contents = tf.constant([file.read_bytes() for file in files])
    assert_close(served["serving_bytes"](image_bytes=contents)["probabilities"], from_files, 1e-3)
    assert_close(
        served["serving_default"](images=tf.constant(raw))["probabilities"], expected, 1e-3
    )
    assert mcn.export(run.folder, tmp_path / "model.onnx").exists()

    darker = save_image(tmp_path / "dark/a/0.png", scans[0] // 2 + 500)
    chance = mcn.predict(run.folder, darker)[0].probabilities["a"]
    assert mcn.evaluate(run.folder, tmp_path / "dark").loss == pytest.approx(-np.log(chance), 1e-3)
    options = TINY | {"width": None, "saved_model": False, "learning_rate": 0, "label_smoothing": 0}
    again = mcn.train(run.folder, tmp_path / "scans", tmp_path / "again", **options).model
    assert pixel_range_of(again) == pixel_range_of(run.model) == run.dataset.pixel_range


def test_a_white_drawing_on_transparency_lies_on_black_for_the_server_too(tmp_path):
    icon = np.full((8, 8, 4), 255, "uint8")
    icon[..., 3] = pixels(8, 8)
    path = save_image(tmp_path / "icon.png", icon)
    np.testing.assert_array_equal(read_image(path, (8, 8, 3))[..., 0], icon[..., 3])
    served = preprocess.read_image(tf.constant(path.read_bytes()), (8, 8, 3))
    np.testing.assert_array_equal(served[..., 0], icon[..., 3])


def test_a_mistyped_exif_tag_does_not_stop_a_photo_turning(tmp_path):
    tags = [(0x112, 3, 1, struct.pack("<HH", 6, 0)), (0x11A, 2, 3, b"72\0\0")]
    directory = struct.pack("<IH", 8, 2) + b"".join(struct.pack("<HHI4s", *x) for x in tags)
    exif, upright = b"Exif\0\0II*\0" + directory + bytes(4), np.asarray(photo(), int)
    path = save_image(tmp_path / "x.jpg", np.rot90(upright).astype("uint8"), exif=exif)
    assert np.abs(read_image(path, upright.shape) - upright).mean() < 4


def test_an_iphones_photo_is_read_upright():
    sideways, file = photo().rotate(90, expand=True), io.BytesIO()
    (exif := Image.Exif())[0x112] = 6
    pillow_heif.from_pillow(sideways).save(file, quality=95, exif=exif.tobytes())
    assert np.abs(read_image(file, (60, 90, 3)) - np.asarray(photo(), int)).mean() < 4
