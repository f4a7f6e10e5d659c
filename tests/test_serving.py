import io
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import array, assert_close, normal, photo, pixels, randomize
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from serving_helpers import meta_graph, needs_xla, serve

import mcn_keras as mcn
from mcn_keras.data.images import read_image
from mcn_keras.deploy import exporting, preprocess, saved_model, serving_graph

NAMES = ["chat noir", "猫", "<b>"]


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return randomize(
        mcn.create_model("mcn6", width=1 / 4, input_shape=(24, 32, 3), class_names=NAMES)
    )


@pytest.fixture(scope="module")
def version(model, tmp_path_factory):
    return mcn.export(model, tmp_path_factory.mktemp("served"))


def linear_model(*tail, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *tail])


def encoded(image, format, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"].update({0x010F: "maker", 0x0112: orientation})
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def with_alpha(image):
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def little_endian_exif(orientation):
    entry = b"\x12\x01\x03\x00\x01\x00\x00\x00" + bytes([orientation, 0, 0, 0])
    return b"Exif\x00\x00II*\x00\x08\x00\x00\x00\x01\x00" + entry + bytes(4)


FILES = {
    **{f"turned{n}.jpg": encoded(photo(), "jpeg", n) for n in range(1, 10)},
    "little_endian.jpg": encoded(photo(), "jpeg", exif=little_endian_exif(6)),
    "progressive.jpg": encoded(photo(301, 203), "jpeg", progressive=True),
    "gray.jpg": encoded(photo().convert("L"), "jpeg"),
    "cmyk.jpg": encoded(photo().convert("CMYK"), "jpeg"),
    "turned.png": encoded(photo(), "png", 6),
    "small.png": encoded(photo(9, 11), "png"),
    "gray.png": encoded(photo().convert("L"), "png"),
    "gray_alpha.png": encoded(with_alpha(photo().convert("L")), "png"),
    "alpha.png": encoded(with_alpha(photo()), "png"),
    "palette.png": encoded(photo().quantize(16), "png", transparency=3),
    "one_bit.png": encoded(photo().convert("1"), "png"),
    "deep.png": encoded(Image.fromarray(np.asarray(photo())[..., 0].astype("uint16") * 257), "png"),
    "turned.webp": encoded(photo(), "webp", 8, lossless=True),
    "lossy.webp": encoded(photo(), "webp"),
    "alpha.webp": encoded(with_alpha(photo()), "webp", lossless=True),
    "plain.bmp": encoded(photo(), "bmp"),
    "plain.gif": encoded(photo(), "gif"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("channels", [1, 3])
def test_the_graph_reads_a_file_as_training_does(name, channels):
    shape = (24, 32, channels)
    served = preprocess.read_image(tf.constant(FILES[name]), shape).numpy()
    difference = np.abs(served - read_image(io.BytesIO(FILES[name]), shape))
    assert difference.max() <= 1  # Pillow's fixed-point weights round some exact halves down.


@given(st.tuples(*[st.integers(1, 70)] * 4))
def test_the_graph_resizes_as_pillow_does(sizes):
    image = pixels(*sizes[:2], 3)
    expected = Image.fromarray(image).resize(sizes[:1:-1], Image.Resampling.BILINEAR)
    difference = np.abs(
        preprocess.resize(tf.constant(image[None]), *sizes[2:])[0] - np.array(expected, "float32")
    )
    assert difference.max() <= 1


@pytest.mark.slow
def test_one_file_gets_one_answer_everywhere(model, version, tmp_path):
    files = []
    for name in ("turned6.jpg", "alpha.png", "small.png", "turned.webp"):
        files.append(tmp_path / NAMES[1] / name)
        files[-1].parent.mkdir(exist_ok=True)
        files[-1].write_bytes(FILES[name])
    predictions = mcn.predict(model, files)
    expected = np.array([list(answer.probabilities.values()) for answer in predictions])
    assert np.abs(expected - expected[0]).max() > 2e-2

    raw = np.asarray(Image.open(files[2]), "float32")[None]
    from_bytes, from_pixels = serve(
        version, {"image_bytes": [file.read_bytes() for file in files]}, {"images": raw}
    )
    assert_close(from_bytes["probabilities"], expected, 2e-3)
    assert_close(from_pixels["probabilities"], expected[2:3], 2e-3)
    assert [label.decode() for label in from_bytes["label"]] == [p.label for p in predictions]
    assert from_bytes["class_id"].tolist() == expected.argmax(axis=1).tolist()
    assert mcn.evaluate(model, tmp_path).loss == pytest.approx(-np.log(expected[:, 1]).mean(), 1e-5)


def test_signatures_have_fixed_names_and_suit_batching_and_rest(digits_run):
    signatures = meta_graph(digits_run.folder / "saved_model" / "1").signature_def

    def described(tensors):
        return {k: (t.dtype, [d.size for d in t.tensor_shape.dim]) for k, t in tensors.items()}

    assert described(signatures["serving_default"].inputs) == {
        "images": (tf.float32, [-1, -1, -1, 1])
    }
    assert described(signatures["serving_bytes"].inputs) == {"image_bytes": (tf.string, [-1])}
    for name in ("serving_default", "serving_bytes"):
        assert described(signatures[name].outputs) == {
            "probabilities": (tf.float32, [-1, 10]),
            "class_id": (tf.int64, [-1]),
            "label": (tf.string, [-1]),
        }


@pytest.mark.parametrize("as_constants", [True, False])
def test_weights_are_stored_once_and_any_batch_gets_the_models_answer(
    as_constants, tmp_path, monkeypatch
):
    if not as_constants:
        monkeypatch.setattr(serving_graph, "MAX_CONSTANT_WEIGHTS", 0)
    model = randomize(mcn.create_model("mcn6", width=0.75))
    assert serving_graph.has_two_paths(mcn.fold(model), views=1) == as_constants
    version = mcn.export(model, tmp_path)
    stored = sum(file.stat().st_size for file in version.rglob("*.*"))
    assert 0.9 < stored / (4 * model.count_params()) < 1.2
    served = keras.layers.TFSMLayer(str(version), "serving_default")
    images = pixels(40, 32, 32, 3).astype("float32")
    expected = model.predict(images, verbose=0)
    for count in (1, 31, 32, 40):
        assert_close(served(images[:count])["probabilities"], expected[:count], 1e-4)


def test_keras_runs_a_saved_model_as_a_layer(model, version):
    layer = keras.layers.TFSMLayer(str(version), call_endpoint="serving_default")
    images = pixels(2, 24, 32, 3).astype("float32")
    assert_close(layer(images)["probabilities"], array(model(images)), 1e-4)


@pytest.mark.slow
def test_resnext_serves_without_xla_with_onednn_on_and_off(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model = mcn.create_model("resnext29_mcn", width=1 / 32, classifier_activation=None)
    version, images = mcn.export(randomize(model), tmp_path), pixels(3, 32, 32, 3).astype("float32")
    assert not needs_xla(version)
    expected = array(keras.ops.softmax(mcn.fold(model)(images)))
    for onednn in "01":
        (answer,) = serve(version, {"images": images}, TF_ENABLE_ONEDNN_OPTS=onednn)
        assert_close(answer["probabilities"], expected, 1e-4)


def test_stock_grouped_convolutions_export_without_xla_or_not_at_all(tmp_path):
    model = linear_model(keras.layers.Conv2D(4, 3, groups=2), shape=(8, 8, 4))
    model.export(tmp_path / "stock", verbose=False)
    assert needs_xla(tmp_path / "stock")
    assert not needs_xla(mcn.export(model, tmp_path / "ours"))
    model = randomize(linear_model(keras.layers.Conv1D(4, 3, groups=2), shape=(8, 4)))
    version, x = mcn.export(model, tmp_path / "1d"), normal(2, 8, 4)
    assert not needs_xla(version)
    assert_close(
        keras.layers.TFSMLayer(str(version), "serving_default")(x)["outputs"], array(model(x))
    )
    model = linear_model(keras.layers.Conv2D(4, 3, data_format="channels_first"), shape=(2, 8, 8))
    with pytest.raises(ValueError, match="needs XLA"):
        mcn.export(model, tmp_path / "no")


@pytest.mark.slow
def test_an_export_from_jax_needs_no_xla(python, model, tmp_path):
    pytest.importorskip("jax")
    model.save(tmp_path / "m.keras")
    python(
        "import mcn_keras; mcn_keras.export('m.keras', 'out')", cwd=tmp_path, KERAS_BACKEND="jax"
    )
    assert not needs_xla(tmp_path / "out" / "1")
    images = pixels(2, 24, 32, 3).astype("float32")
    (answer,) = serve(tmp_path / "out" / "1", {"images": images})
    assert_close(answer["probabilities"], array(model(images)), 1e-4)
    assert answer["label"][0].decode() in NAMES


def test_an_appended_grouped_backbone_exports_without_xla(tmp_path):
    body = [
        keras.layers.Conv2D(8, 3, 2),
        keras.layers.Conv2D(8, 3, 2, groups=2),
        keras.layers.Conv2D(8, 3, groups=8),
    ]
    appended = mcn.append_mcn(keras.Sequential([keras.Input((32, 32, 3)), *body]), classes=2)
    version, images = mcn.export(appended, tmp_path, input_scale="0-255"), normal(2, 32, 32, 3)
    assert not needs_xla(version)
    served = keras.layers.TFSMLayer(str(version), "serving_default")(images)
    assert_close(served["probabilities"], array(appended(images)), 1e-4)


def test_a_model_of_unknown_size_sees_each_file_at_its_own(tmp_path):
    model = randomize(mcn.create_model("mcn6", width=1 / 16, input_shape=(None, None, 3)))
    served = tf.saved_model.load(mcn.export(model, tmp_path)).signatures["serving_bytes"]
    answer = served(image_bytes=tf.constant([FILES["small.png"], FILES["plain.bmp"]]))
    expected = [array(model(np.asarray(image)[None]))[0] for image in (photo(9, 11), photo())]
    assert_close(answer["probabilities"], expected, 1e-4)


def test_regressions_and_binary_classifiers(tmp_path):
    x = normal(4, 3)
    for activation in (None, "sigmoid"):
        model = linear_model(mcn.MCNBlock(2, 2), keras.layers.Dense(1, activation))
        served = tf.saved_model.load(mcn.export(model, tmp_path)).signatures["serving_default"]
        answer, y = served(inputs=tf.constant(x)), array(model(x))
        key, expected = ("probabilities", np.hstack([1 - y, y])) if activation else ("outputs", y)
        assert_close(answer[key], expected)


def test_a_version_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    (tmp_path / "9").mkdir()
    (tmp_path / "notes").mkdir()
    model, seen = linear_model(keras.layers.Dense(2)), []

    def fail_at_the_last_step(*_):
        seen.extend(entry.name for entry in tmp_path.iterdir() if entry.name.isdecimal())
        raise OSError("disk full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(saved_model, "write_warmup", fail_at_the_last_step)
        mcn.export(model, tmp_path)
    assert seen == ["9"]
    assert mcn.export(model, tmp_path) == tmp_path / "10"
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["10", "9", "notes"]
    with pytest.raises(ValueError, match="folder above"):
        mcn.export(model, tmp_path / "10")


def test_simultaneous_exports_get_different_versions(tmp_path):
    drafts = [tmp_path / f"draft{number}" for number in range(16)]
    for draft in drafts:
        (draft / draft.name).mkdir(parents=True)
    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(lambda draft: exporting._publish(draft, tmp_path), drafts))
    assert sorted(int(version.name) for version in versions) == list(range(1, 17))


@pytest.mark.slow
@pytest.mark.parametrize("name", mcn.list_models())
def test_every_model_steps_reloads_and_exports(name, tmp_path):
    model, images = mcn.create_model(name, width=1 / 32), pixels(4, 32, 32, 3).astype("float32")
    before = array(model.trainable_weights[0])
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    assert np.isfinite(model.train_on_batch(images, np.arange(4)))
    assert not np.array_equal(array(model.trainable_weights[0]), before)
    model.save(tmp_path / "m.keras")
    version = mcn.export(keras.models.load_model(tmp_path / "m.keras"), tmp_path / "out")
    assert not needs_xla(version)
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        loaded = tf.compat.v1.saved_model.load(session, ["serve"], str(version))
        signature = loaded.signature_def["serving_default"]
        feed = {signature.inputs["images"].name: images}
        served = session.run(signature.outputs["probabilities"].name, feed)
    assert_close(served, array(model(images)), 1e-4)
