"""Each output is scored against the right class."""

import keras
import numpy as np
import pytest
from helpers import colour_model, randomize, scene, write_scenes

import mcn_keras as mcn
from mcn_keras.models.class_order import evident_outputs


@pytest.mark.parametrize("names", [["10", "2", "9"], ["0", "1", "2"], ["cat", "dog", "fox"]])
@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_a_nameless_models_order_and_scale_are_found(names, order, tmp_path):
    write_scenes(tmp_path, names)
    result = mcn.evaluate(colour_model(order), tmp_path)
    assert (result.accuracy, result.class_names) == (1, tuple(names[k] for k in order))
    assert ("answers show" in result.notes[-1]) == (order != [0, 1, 2])


def test_a_run_names_a_nameless_models_outputs(tmp_path):
    write_scenes(tmp_path / "photos", ["0", "1", "2"])
    options = {"epochs": 1, "head": False, "saved_model": False, "verbose": False}
    run = mcn.train(colour_model([2, 0, 1]), tmp_path / "photos", tmp_path / "run", **options)
    assert (mcn.class_names_of(run.model), run.metrics["test_accuracy"]) == (("2", "0", "1"), 1)


def test_chance_and_a_constant_answer_are_no_evidence_of_an_order():
    random, labels = np.random.default_rng(0), np.arange(200) % 10
    for predicted in (*random.integers(0, 10, (50, 200)), np.full(200, 3)):
        assert evident_outputs(predicted, labels, 10).tolist() == list(range(10))
    assert evident_outputs(np.zeros(40, int), np.arange(40) % 2, 2).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("names", "classes", "labels", "expected"),
    [
        (["1", "2", "3"], None, [1, 2], [0, 1]),
        (["a", "b", "c"], None, [1, 2, 3], [0, 1, 2]),
        (["a", "b", "c"], None, [1, 2], [1, 2]),
        (None, 3, [1, 2, 3], [0, 1, 2]),
        (None, 4, [1, 2, 3], [1, 2, 3]),
    ],
)
def test_labels_that_start_at_one(names, classes, labels, expected):
    model = mcn.create_model("mcn6", width=1 / 16, class_names=names, classes=classes)
    data = {"x_test": np.stack([scene(n) for n in labels]), "y_test": labels}
    assert mcn.evaluate(model, data).labels.tolist() == expected


def test_a_backbones_scale_is_found_from_the_labels(tmp_path):
    # Its tanh tells dark from light only on small pixels.
    parts = [keras.layers.Conv2D(4, 1, activation="tanh"), keras.layers.GlobalAveragePooling2D()]
    backbone, labels = (
        randomize(keras.Sequential([keras.Input((8, 8, 3)), *parts])),
        np.arange(60) % 2,
    )
    backbone.layers[0].kernel.assign(np.ones((1, 1, 3, 4)))
    images = np.stack([scene(n, 8) + 50 + 80 * (n % 2) for n in range(60)])
    run = mcn.train(
        backbone, (images, labels), tmp_path, epochs=1, saved_model=False, verbose=False
    )
    assert run.settings.input_scale != "0-255"
