import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, pixels, randomize
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import mcn_keras as mcn


def norms(model):
    return sum(isinstance(layer, layers.BatchNormalization) for layer in model.layers)


def check_fold(model, x, norms_left):
    before = model.get_weights()
    folded = mcn.fold(model)
    assert_close(folded(x), array(model(x)), 2e-5)
    assert norms(folded) == norms_left
    np.testing.assert_equal(model.get_weights(), before)
    return folded


@given(
    rank=st.integers(0, 3),
    size=st.integers(3, 6),
    strides=st.integers(1, 3),
    kernel_size=st.integers(1, 3),
    gamma=st.sampled_from(["exp", "tanh", None]),
    sigma=st.sampled_from(["leaky_relu", "relu", "gelu"]),
    negative=st.booleans(),
)
def test_a_folded_block_is_the_same_function(
    rank, size, strides, kernel_size, gamma, sigma, negative
):
    x = normal(3, *[size] * rank, 3)
    block = mcn.MCNBlock(2, 3, kernel_size, strides if rank else 1, gamma=gamma, sigma=sigma)
    model = randomize(keras.Sequential([keras.Input(x.shape[1:]), block]))
    if negative:
        block.norm.gamma.assign(-array(block.norm.gamma))
    exact = not negative and gamma is not None and sigma != "gelu"
    folded = check_fold(model, x, norms_left=not exact)
    assert all(type(op) is getattr(layers, type(op).__name__, None) for op in folded.operations)


def test_the_bound_on_exp_survives_folding():
    block = mcn.MCNBlock(2, 8, normalize=False, alpha_initializer=1.0, beta_initializer=1.0)
    check_fold(keras.Sequential([keras.Input((3,)), block]), 10 * normal(50, 3), 0)


@pytest.mark.parametrize("name", ["mcn_small", "resnext29_mcn"])
def test_a_mixed_precision_model_folds_to_float32(name):
    exact = randomize(mcn.create_model(name, width=1 / 16, classifier_activation=None))
    keras.config.set_dtype_policy("mixed_bfloat16")
    mixed = mcn.create_model(name, width=1 / 16, classifier_activation=None)
    mixed.set_weights(exact.get_weights())
    folded, images = mcn.fold(mixed), pixels(2, 32, 32, 3)
    assert {layer.compute_dtype for layer in folded.layers} == {"float32"}
    assert norms(folded) == 0
    assert_close(folded(images), array(exact(images)), 1e-4)


@pytest.mark.parametrize(
    ("before", "negative", "norms_left"),
    [
        (lambda: [layers.Conv2D(4, 3, use_bias=False)], True, 0),
        (lambda: [layers.DepthwiseConv2D(3, depth_multiplier=2)], True, 0),
        (lambda: [layers.SeparableConv2D(4, 3)], True, 0),
        (lambda: [layers.Conv2D(6, 3, 2, "same", groups=2)], True, 0),
        (lambda: [layers.Conv2D(8, 3, groups=4)], True, 0),
        (lambda: [layers.Conv2D(4, 3), layers.MaxPooling2D(2)], False, 0),
        (lambda: [layers.Conv2D(4, 3), layers.MaxPooling2D(2)], True, 1),
        (lambda: [layers.Conv2D(4, 3), layers.BatchNormalization()], True, 0),
        (lambda: [layers.Conv2D(4, 3, activation="relu")], False, 1),
        (lambda: [layers.Conv2D(4, 3), layers.ReLU()], False, 1),
        (lambda: [layers.Conv2D(4, 3), layers.ZeroPadding2D()], False, 1),
        (lambda: [layers.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])], False, 1),
    ],
)
def test_normalisation_folds_only_where_that_is_exact(before, negative, norms_left):
    model = keras.Sequential([keras.Input((8, 8, 4)), *before(), layers.BatchNormalization()])
    check_fold(randomize(model, negative_scales=negative), normal(2, 8, 8, 4), norms_left)


def test_a_convolution_that_is_read_twice_or_used_twice():
    x, conv = keras.Input((4, 4, 3)), layers.Conv2D(3, 1)
    y = conv(x)
    y = layers.BatchNormalization()(conv(layers.BatchNormalization()(y) + y))
    check_fold(randomize(keras.Model(x, y)), normal(2, 4, 4, 3), 1)


def test_nested_models_are_opened_and_dropout_removed():
    def inner():
        x = keras.Input((4,))
        return keras.Model(x, layers.Dense(4, name="same_name")(x))

    parts = [inner(), layers.BatchNormalization(), layers.Dropout(0.5), keras.Sequential([inner()])]
    folded = check_fold(randomize(keras.Sequential([keras.Input((4,)), *parts])), normal(2, 4), 0)
    assert [type(layer) for layer in folded.layers[1:]] == [layers.Dense] * 2


def test_what_stock_keras_cannot_load_is_refused():
    class Doubling(layers.Layer):
        def call(self, x):
            return 2 * x

    def square(x):
        return x * x

    for layer in (Doubling(), mcn.MCNBlock(2, 2, sigma=square)):
        with pytest.raises(ValueError, match="stock Keras cannot load"):
            mcn.fold(keras.Sequential([keras.Input((2,)), layer]))
    with pytest.raises(ValueError, match="Functional"):
        mcn.fold(keras.Sequential([layers.Dense(1)]))


@pytest.mark.slow
def test_the_keras_export_loads_without_this_package(python, tmp_path):
    model = randomize(mcn.create_model("resnext29_mcn", width=1 / 32, class_names=["é", "b"]))
    path = mcn.export(model, tmp_path, format="keras")
    np.save(tmp_path / "in.npy", images := pixels(2, 32, 32, 3))
    code = """
import numpy as np, keras
np.save("out.npy", keras.models.load_model("model.keras").predict(np.load("in.npy"), verbose=0))
"""
    python(code, without=["mcn_keras"], cwd=tmp_path)
    assert_close(np.load(tmp_path / "out.npy"), array(model(images)), 1e-4)
    assert mcn.class_names_of(mcn.models.files.load_model(path)) == ("é", "b")
    with pytest.raises(FileExistsError):
        mcn.export(model, path, format="keras")
