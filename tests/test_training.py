import csv
import json
import re
import tomllib
from dataclasses import replace

import filelock
import keras
import numpy as np
import pytest
from helpers import array, small_arrays, write_folder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mcn_keras as mcn
from mcn_keras.data.batches import Sampler
from mcn_keras.training import Settings
from mcn_keras.training.devices import Device
from mcn_keras.training.fit import fit
from mcn_keras.training.plan import create_optimizer, make_plan
from mcn_keras.training.settings import read_config

CPU = Device("cpu", "test", "float32", False)


def quick(out, model="mcn6", data=None, **options):
    options = {"width": 1 / 16, "epochs": 2, "verbose": False} | options
    return mcn.train(model, data or small_arrays(), out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_run_folder_agrees_with_itself(digits_run):
    folder, dataset = digits_run.folder, mcn.load_dataset("digits")
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["test_accuracy"] > 0.95
    assert (metrics["train_images"], metrics["epochs"]) == (1293, 6)

    model = keras.models.load_model(folder / "model.keras")
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    probabilities = model.predict(dataset.test.images(), verbose=0)
    losses = keras.losses.sparse_categorical_crossentropy(dataset.test.labels, probabilities)
    assert metrics["test_loss"] == pytest.approx(array(losses).mean(), 1e-4)
    served = keras.layers.TFSMLayer(str(folder / "saved_model" / "1"), "serving_default")
    served_classes = served(dataset.test.images().astype("float32"))["class_id"].numpy()
    for classes in (probabilities.argmax(axis=1), served_classes):
        assert (classes == dataset.test.labels).mean() == metrics["test_accuracy"]

    with (folder / "history.csv").open() as file:
        losses = [float(row["val_loss"]) for row in csv.DictReader(file)]
    events = EventAccumulator(str(folder / "logs" / "validation")).Reload().Tensors("epoch_loss")
    assert [event.tensor_proto.float_val[0] for event in events] == pytest.approx(losses)
    assert len(losses) == 6


def test_a_config_replays_its_run(digits_run, tmp_path):
    config = digits_run.folder / "config.toml"
    assert tomllib.loads(config.read_text())["record"]["versions"]["keras"] == keras.__version__
    again = mcn.train(config=config, out=tmp_path, verbose=False)
    assert again.settings == digits_run.settings
    assert again.history["loss"] == pytest.approx(digits_run.history["loss"], 2e-2)


def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path):
    names = ["<script>alert(1)</script>", "$\\bad{$ [/b]", "猫"]
    wrong_labels = np.roll(small_arrays()["y_test"], 4)
    run = quick(tmp_path, data=small_arrays(class_names=names, y_test=wrong_labels), verbose=True)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "猫" in page
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert page.count("<figure>") == round(12 * (1 - run.metrics["test_accuracy"])) > 0


def test_a_finished_run_and_other_peoples_files_are_never_overwritten(digits_run, tmp_path):
    (tmp_path / "config.toml").write_text("epochs = 1")
    for folder, cause in ((digits_run.folder, "finished run"), (tmp_path, "not empty")):
        before = contents(folder)
        with pytest.raises(FileExistsError, match=cause):
            quick(folder)
        assert contents(folder) == before


def test_a_folder_in_use_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(FileExistsError, match="Another"):
        quick(tmp_path)


def test_a_non_finite_loss_stops_the_run(tmp_path):
    with pytest.raises(FloatingPointError, match="non-finite in epoch"):
        quick(tmp_path, recipe="paper", model="resnet18", learning_rate=1e30, epochs=50)
    assert not (tmp_path / "model.keras").exists()


def test_non_finite_weights_are_never_saved(tmp_path):
    # The only step's loss is finite, and no validation follows it.
    options = {"epochs": 1, "batch_size": 36, "validation_share": 0, "recipe": "paper"}
    with pytest.raises(FloatingPointError, match="non-finite"):
        quick(tmp_path, "resnet18", learning_rate=1e39, **options)
    assert not [*tmp_path.rglob("*.keras"), *tmp_path.rglob("stage*.npz")]


@pytest.mark.slow
def test_partial_training_moves_only_the_head(tmp_path):
    first = quick(tmp_path / "full", "resnet18")
    options = {"weights": tmp_path / "full" / "model.keras", "freeze_backbone": True, "width": None}
    part = quick(tmp_path / "part", "resnet18_mcn", **options)
    loaded = keras.models.load_model(part.folder / "model.keras")
    backbone = [layer for layer in first.model.layers if not layer.name.startswith("head_")]
    for layer in backbone:
        np.testing.assert_equal(loaded.get_layer(layer.name).get_weights(), layer.get_weights())
    assert array(loaded.get_layer("head_mcn1").norm.moving_mean).any()
    with pytest.raises(ValueError, match="do not fit the backbone"):
        quick(tmp_path / "other", "vgg19_mcn", **options)
    with pytest.raises(ValueError, match="needs trained weights"):
        quick(tmp_path / "other", freeze_backbone=True)
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_folder_names_become_served_labels(tmp_path):
    write_folder(tmp_path / "données", ("é", "猫", "z"), each=30)
    run = quick(tmp_path / "résultat", "mcn_small", tmp_path / "données", epochs=15, width=0.25)
    file = next((tmp_path / "données" / "猫").iterdir())
    served = keras.layers.TFSMLayer(str(run.folder / "saved_model" / "1"), "serving_bytes")
    label = served(keras.ops.array([file.read_bytes()]))["label"].numpy()[0].decode()
    assert label == mcn.predict(run.folder, file)[0].label == "猫"


@pytest.mark.every_backend
@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_fit_learns_at_each_precision(precision):
    dataset = mcn.load_dataset(small_arrays())
    model = mcn.create_model("mcn6", width=1 / 16, input_shape=(8, 8, 3), classes=3)
    settings = Settings(
        epochs=10, precision=precision, jit_compile=keras.backend.backend() == "jax"
    )
    history = fit(model, dataset, make_plan(settings, dataset, model, CPU)).history
    assert history["accuracy"][-1] == 1
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}


@pytest.mark.every_backend
def test_fit_sees_all_images_and_then_the_hardest():
    dataset = mcn.load_dataset(small_arrays(), validation_share=0)
    model = mcn.create_model("mcn6", width=1 / 16, input_shape=(8, 8, 3), classes=3)
    plan = make_plan(
        Settings(epochs=3, batch_size=8, learning_rate=0.0, flip=False), dataset, model
    )
    history = fit(
        model, dataset, replace(plan, label_smoothing=0, hard_share=0.5, precision="float32")
    ).history
    sampler, confidence, losses = Sampler(36, 8, plan.seed, hard_share=0.5), np.full(36, 0.25), []
    epoch = sampler.first_epoch()
    for _ in range(3):
        for rows in epoch.order.reshape(-1, 8):
            answers = array(model(dataset.train.images(rows), training=True))
            confidence[rows] = answers[np.arange(8), dataset.train.labels[rows]]
        losses.append(-np.log(confidence[epoch.order]).mean())
        epoch = sampler.epoch_after(epoch, confidence, dataset.train.labels)
    assert history["loss"] == pytest.approx(losses, 1e-4)


@pytest.mark.every_backend
def test_distillation_mixes_in_each_images_last_answer_ever_more():
    dataset = mcn.load_dataset(small_arrays(), validation_share=0)
    images = keras.Input((8, 8, 3))
    dense = keras.layers.Dense(3, kernel_initializer="zeros", bias_initializer="normal")
    blank = keras.layers.Flatten()(keras.layers.Rescaling(0)(images))
    model = keras.Model(images, keras.layers.Activation("softmax")(dense(blank)))
    options = {"epochs": 3, "batch_size": 12, "label_smoothing": 0.1, "distillation": 0.9}
    plan = make_plan(Settings(recipe="paper", weight_decay=0.0, **options), dataset, model, CPU)
    plan = replace(plan, optimizer="sgd_by_tenths", learning_rate=1.0)
    bias, velocity, last = dense.get_weights()[1].astype(float), 0, np.zeros((36, 3))
    fit(model, dataset, plan)
    sampler = plan.sampler(36)
    epoch = sampler.first_epoch()
    for step in range(9):
        rows, answer = epoch.order.reshape(3, 12)[step % 3], np.exp(bias) / np.exp(bias).sum()
        share = 0.1 * step * (step >= 3)
        wanted = (1 - share) * (0.9 * np.eye(3)[dataset.train.labels[rows]] + 0.1 / 3)
        gradient, last[rows] = answer - (wanted + share * last[rows]).mean(axis=0), answer
        velocity = 0.9 * velocity + gradient
        bias = bias - 0.1 ** ((step >= 6) + (step >= 8)) * (gradient + 0.9 * velocity)
        if step % 3 == 2:
            epoch = sampler.epoch_after(epoch, None, None)
    np.testing.assert_allclose(dense.get_weights()[1], bias, atol=1e-5)


def test_only_large_data_is_trained_on_its_hardest_images():
    small = mcn.load_dataset(small_arrays())
    large = replace(small, train=small.train.subset(np.arange(48_000) % len(small.train)))
    model = mcn.create_model(width=0.1)
    plan = make_plan(Settings(), large, model)
    assert (plan.epochs, plan.hard_share, plan.sampler(48_000).steps_before(8)) == (8, 0.4, 712)
    assert make_plan(Settings(hard_share=1), large, model).epochs == 4
    assert make_plan(Settings(), small, model).hard_share == 1
    assert make_plan(Settings(), large, mcn.create_model(weights="cifar10")).hard_share == 1


def test_the_paper_recipe_has_the_authors_settings():
    dataset = mcn.load_dataset("digits", image_shape=(32, 32, 1))
    plan = make_plan(Settings(recipe="paper"), dataset, mcn.create_model("resnext29", width=0.02))
    assert (plan.epochs, plan.batch_size, plan.shift, plan.label_smoothing) == (300, 100, 4, 0)
    optimizer = create_optimizer(plan, steps=3000)
    assert (optimizer.l2, optimizer.momentum) == (3.5e-3, 0.9)
    for step, drops in ((199, 0), (200, 1), (479, 1), (480, 2), (2799, 9), (2999, 10)):
        optimizer.iterations.assign(step)
        assert float(optimizer.learning_rate) == pytest.approx(0.01 * 0.7**drops)
    plan = make_plan(Settings(recipe="paper"), dataset, mcn.create_model("mcn6", width=0.05))
    assert (plan.epochs, plan.learning_rate) == (250, 1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffepochs = 3\r\nbatch_size = 8\r\nflip = false",
        'epochs = "3"\nbatch-size = 8.0\nFlip = "False"',
    ],
)
def test_a_config_as_people_type_it(tmp_path, text):
    (tmp_path / "c.toml").write_bytes(text.encode())
    assert Settings(**read_config(tmp_path / "c.toml")) == Settings(
        epochs=3, batch_size=8, flip=False
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("epoch = 3", "Did you mean 'epochs'"),
        ("epochs = 2.5", "epochs should be a valid integer"),
        ("epochs = true", "epochs should be a number"),
        ("epochs = 0", "equal to 1. Received: 0"),
        ("learning_rate = nan", "finite"),
        ('learning_rate = "0,1"', "should be a valid number"),
        ('recipe = "quick"', "'fast' or 'paper'"),
        ("model = mcn8", "line 1"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"c\.toml.*{cause}"):
        read_config(tmp_path / "c.toml")


def test_probabilities_are_calibrated_despite_label_smoothing(digits_run):
    result = mcn.evaluate(digits_run.model, "digits")
    assert result.confidence.mean() == pytest.approx(result.accuracy, abs=0.03)
