"""Pretrained weights, frozen backbones, users' own models, growing and comparing."""

import json
import re
from dataclasses import replace

import huggingface_hub
import keras
import numpy as np
import pytest
from helpers import array, assert_close, pixels, small_arrays, write_folder
from keras import layers

import mcn_keras as mcn
from mcn_keras.data.images import read_image
from mcn_keras.graph.frozen import freeze_backbone
from mcn_keras.logger import Logger
from mcn_keras.models import imagenet, input_scale
from mcn_keras.models.endings import with_ending
from mcn_keras.training import Settings, features
from mcn_keras.training.comparison import Comparison, HeadResult
from mcn_keras.training.devices import Device
from mcn_keras.training.fit import fit
from mcn_keras.training.plan import make_plan


@pytest.fixture(scope="module")
def imagenet_file():
    try:
        return imagenet.download()
    except OSError as error:
        pytest.skip(str(error))


def torch_resnet18(path, images):
    """The forward pass from the file's own names, in plain PyTorch."""
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file
    from torch.nn import functional as F

    state = load_file(path)

    def unit(x, conv, norm, stride):
        weight = state[f"{conv}.weight"]
        parts = (state[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *parts)

    x = (torch.tensor(images) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    x = F.max_pool2d(unit(x.permute(0, 3, 1, 2), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        stride = 2 if f"{name}.downsample.0.weight" in state else 1
        y = unit(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        if stride == 2:
            x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
        x = (x + unit(y, f"{name}.conv2", f"{name}.bn2", 1)).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def real_photo():
    from sklearn.datasets import load_sample_image

    return load_sample_image("flower.jpg")[None, 100:324, 200:424]


@pytest.mark.slow
def test_imagenet_logits_match_pytorch(imagenet_file):
    model = mcn.create_model("resnet18", weights="imagenet", classifier_activation=None)
    expected = torch_resnet18(imagenet_file, real_photo())
    assert np.abs(array(model(real_photo())) - expected).max() < 1e-4


def test_imagenet_weights_load_from_a_folder_and_know_a_flower(imagenet_file, tmp_path):
    model = mcn.create_model("resnet18", weights=imagenet_file.parent)
    daisy = 985
    assert daisy in np.argsort(array(model(real_photo()))[0])[-3:]
    model.save(tmp_path / "m.keras")
    with pytest.warns(UserWarning, match="head_mcn1"):
        headed = mcn.create_model("resnet18_mcn", weights=tmp_path / "m.keras", classes=3)
    np.testing.assert_equal(
        headed.get_layer("stem").get_weights(), model.get_layer("stem").get_weights()
    )


def test_other_weights_and_other_models_are_refused(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"something else")
    with pytest.raises(ValueError, match="SHA-256"):
        mcn.create_model("resnet18", weights=tmp_path)
    with pytest.raises(ValueError, match="resnet18 family only"):
        mcn.create_model("vgg19", weights="imagenet")


@pytest.mark.slow
def test_photos_get_the_pretrained_backbone_and_are_told(imagenet_file, tmp_path, capsys):
    write_folder(tmp_path / "photos", each=14)
    run = mcn.train(data=tmp_path / "photos", out=tmp_path / "run", image_size=32, epochs=6)
    assert "Chose resnet18_mcn on ImageNet weights" in capsys.readouterr().out
    assert (run.settings.weights, run.settings.freeze_backbone) == ("imagenet", True)
    assert run.metrics["train_accuracy"] > 0.8


def test_photos_train_from_scratch_when_the_hub_is_out_of_reach(tmp_path, monkeypatch, capsys):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    write_folder(tmp_path / "photos")
    assert (
        mcn.train(data=tmp_path / "photos", out=tmp_path / "run", epochs=1).model.name
        == "mcn_small"
    )
    assert "could not be downloaded" in capsys.readouterr().out


@pytest.mark.every_backend
@pytest.mark.parametrize("bytes_in_memory", [0, 2**30])
def test_cached_features_train_the_head_as_images_do(monkeypatch, bytes_in_memory):
    monkeypatch.setattr(features, "MAX_BYTES_IN_MEMORY", bytes_in_memory)
    dataset, histories = mcn.load_dataset(small_arrays()), []
    device = Device("cpu", "test", "float32", keras.backend.backend() == "jax")
    cache = features.FeatureCache(dataset, Logger(False))
    for used in (None, cache):
        keras.utils.set_random_seed(0)
        model = mcn.create_model("mcn6", width=1 / 16, input_shape=(8, 8, 3), classes=3)
        freeze_backbone(model)
        plan = make_plan(Settings(epochs=3, flip=True), dataset, model, device)
        histories.append(fit(model, dataset, replace(plan, optimizer="sgd"), cache=used).history)
    assert cache.seconds > 0
    for key in ("loss", "val_loss"):
        assert histories[1][key] == pytest.approx(histories[0][key], 1e-3)


def test_fine_tuning_moves_kernels_but_not_the_backbones_statistics(digits_run, tmp_path):
    options = {"freeze_backbone": True, "epochs": 1, "fine_tune_epochs": 1, "validation_share": 0}
    run = mcn.train(weights=digits_run.folder, out=tmp_path, verbose=False, **options)
    for name, same in (("stage1_conv", False), ("stage1_bn", True), ("whiten", True)):
        old, new = (
            model.get_layer(name).get_weights()[-1] for model in (digits_run.model, run.model)
        )
        assert np.array_equal(old, new) == same
    assert (
        len((tmp_path / "history.csv").read_text().splitlines()) == 1 + run.metrics["epochs"] == 3
    )


@pytest.fixture(scope="module")
def own_file(tmp_path_factory):
    """A plain Keras model, briefly trained on digits scaled to 0-1."""
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(8, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = keras.Sequential([keras.Input((8, 8, 1)), *body, layers.Dense(10, "softmax")])
    train = mcn.load_dataset("digits").train
    model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
    model.fit(train.images() / 255, train.labels, epochs=2, verbose=0)
    model.save(path := tmp_path_factory.mktemp("own") / "mine.keras")
    return path


def test_a_users_file_is_improved_at_its_own_input_scale(own_file, tmp_path):
    test, before = mcn.load_dataset("digits").test, own_file.read_bytes()
    original = keras.models.load_model(own_file)
    accuracy = (array(original(test.images() / 255)).argmax(axis=1) == test.labels).mean()
    run = mcn.train(own_file, "digits", tmp_path, epochs=5, verbose=False)
    assert run.settings.input_scale == "0-1"
    assert mcn.evaluate(own_file, "digits").accuracy == accuracy
    assert (
        mcn.evaluate(tmp_path, "digits").accuracy == run.metrics["test_accuracy"] > accuracy + 0.05
    )
    first = original.layers[0]
    np.testing.assert_equal(run.model.get_layer(first.name).get_weights(), first.get_weights())
    assert own_file.read_bytes() == before


@pytest.mark.parametrize("mode", ["tf", "torch", "caffe"])
def test_keras_applications_scales_are_found_and_reproduced(mode):
    images = pixels(36, 8, 8, 3)
    scaled = keras.applications.imagenet_utils.preprocess_input(images.astype("float32"), mode=mode)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), layers.Conv2D(6, 3), layers.BatchNormalization(momentum=0)]
    )
    model(scaled, training=True)
    assert input_scale.guess_scale(model, images, None, None)[0] == mode
    assert_close(input_scale.taking_raw_pixels(model, mode)(images), array(model(scaled)), 1e-4)


@pytest.mark.parametrize(("divisor", "scale"), [(1, "0-255"), (255, "0-1")])
def test_an_adapted_normalization_shows_its_scale(divisor, scale):
    norm = layers.Normalization()
    norm.adapt(pixels(9, 4, 4, 3) / divisor)
    assert input_scale.evident_scale(keras.Sequential([keras.Input((4, 4, 3)), norm])) == scale


def test_class_names_do_not_make_a_model_take_raw_pixels(own_file, tmp_path):
    named = mcn.append_mcn(own_file, class_names=["a", "b"])
    with pytest.raises(ValueError, match="Give its input scale"):
        input_scale.taking_raw_pixels(named, None)
    options = {"epochs": 1, "limit": 32, "input_scale": "0-255", "saved_model": False}
    trained = mcn.train(own_file, "digits", tmp_path, verbose=False, **options).model
    assert {input_scale.evident_scale(x) for x in (trained, mcn.fold(trained))} == {"0-255"}


def test_predict_and_export_take_an_input_scale_and_ask_without_one(own_file, tmp_path):
    write_folder(tmp_path, ("a",), each=1)
    with pytest.raises(ValueError, match="--input-scale"):
        mcn.predict(own_file, tmp_path)
    image = read_image(tmp_path / "a" / "000.png", (8, 8, 1))[None].astype("float32")
    expected = array(keras.models.load_model(own_file)(image / 255))
    (answer,) = mcn.predict(own_file, tmp_path, input_scale="0-1")
    assert_close(np.array([list(answer.probabilities.values())]), expected)
    version = mcn.export(own_file, tmp_path / "out", input_scale="0-1")
    assert_close(
        layers.TFSMLayer(str(version), "serving_default")(image)["probabilities"], expected
    )


def test_a_model_with_augmentation_layers_grows_in_bfloat16(own_file, tmp_path):
    parts = [keras.Input((8, 8, 1)), layers.RandomRotation(0.01), keras.models.load_model(own_file)]
    options = {"max_blocks": 1, "epochs": 1, "precision": "mixed_bfloat16", "verbose": False}
    run = mcn.train_deeper(keras.Sequential(parts), "digits", tmp_path, **options)
    assert run.metrics["test_accuracy"] > 0.7


def test_a_sigmoid_becomes_two_named_classes():
    model = keras.Sequential([keras.Input((2, 2, 1)), layers.Flatten(), layers.Dense(1, "sigmoid")])
    x = pixels(3, 2, 2, 1) / 255
    both = with_ending(model, "classification", ("cat", "dog"))(x)
    assert_close(both, np.hstack([1 - array(model(x)), array(model(x))]))


@pytest.mark.slow
def test_growing_keeps_blocks_that_help(own_file, tmp_path):
    run = mcn.train_deeper(own_file, "digits", tmp_path, max_blocks=2, verbose=False)
    steps = json.loads((tmp_path / "metrics.json").read_text())["growth"]
    kept = [step for step in steps if step["kept"]]
    assert len(kept) > 1 and kept[-1]["loss"] < kept[0]["loss"]
    assert sum(isinstance(layer, mcn.MCNBlock) for layer in run.model.layers) == len(kept) - 1
    assert "loss and accuracy by depth" in (tmp_path / "report.html").read_text()


def test_growing_never_returns_a_worse_model(digits_run, tmp_path):
    mcn.train_deeper(
        digits_run.folder, "digits", tmp_path, learning_rate=50.0, epochs=1, verbose=False
    )
    result = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_equal(result.get_weights(), digits_run.model.get_weights())


@pytest.mark.slow
def test_the_compared_heads_have_equal_size_and_beat_chance(own_file):
    result = mcn.compare("digits", own_file, seeds=2, epochs=2, limit=400, verbose=False)
    sizes = {kind: head.parameters for kind, head in result.heads.items()}
    assert sizes.pop("linear") == 8 * 10 + 10
    assert max(sizes.values()) < 1.06 * min(sizes.values())
    assert all(len(head.accuracies) == 2 for head in result.heads.values())
    assert min(result.heads[kind].accuracy for kind in sizes) > 0.5
    assert "two convolutions, same taps" in str(result)


@pytest.mark.parametrize(
    ("ours", "words"),
    [([0.70, 0.71], "10.00 points behind.*beyond"), ([0.79, 0.83], "0.50 points ahead.*within")],
)
def test_the_verdict_says_when_mcn_loses(ours, words):
    results = {"mcn": HeadResult("MCN", 1, ours), "conv": HeadResult("conv", 1, [0.80, 0.81])}
    assert re.search(words, Comparison(results, 1000, 0).verdict())


def test_a_backbone_that_reuses_a_layer_can_be_cached(tmp_path, capsys):
    relu, images = layers.ReLU(), keras.Input((8, 8, 3))
    x = layers.Rescaling(1 / 255)(images)
    for filters in (4, 6, 8):
        x = relu(layers.Conv2D(filters, 3, 2, "same")(x))
    model = keras.Model(images, layers.Dense(7)(layers.GlobalAveragePooling2D()(x)))
    run = mcn.train(
        model, small_arrays(), tmp_path, epochs=12, freeze_backbone=True, saved_model=False
    )
    assert "Running the frozen backbone once" in capsys.readouterr().out
    assert run.metrics["train_accuracy"] > 0.9
