import itertools

import keras
import numpy as np
import pytest
from helpers import POLICIES, array, assert_close, gradients, normal, randomize
from hypothesis import given
from hypothesis import strategies as st

import mcn_keras as mcn

pytestmark = pytest.mark.every_backend
KINDS = {1: mcn.LocallyConnected1D, 2: mcn.LocallyConnected2D}


@st.composite
def geometries(draw):
    axes = st.tuples(*[st.integers(1, 3)] * (rank := draw(st.integers(1, 2))))
    kernel, strides = draw(axes), draw(axes)
    return rank, kernel, strides, tuple(k + draw(st.integers(0, 4)) for k in kernel)


@given(geometries(), st.sampled_from(["valid", "same"]))
def test_with_tied_weights_it_is_a_convolution(geometry, padding):
    rank, kernel_size, strides, size = geometry
    x, kernel, bias = normal(2, *size, 3), normal(*kernel_size, 3, 4, seed=1), normal(4, seed=2)
    layer = KINDS[rank](4, kernel_size, strides, padding, activation="tanh")
    layer.build(x.shape)
    shapes = [weight.shape for weight in layer.weights]
    layer.set_weights(list(map(np.broadcast_to, (kernel.reshape(-1, 4), bias), shapes)))
    expected = np.tanh(array(keras.ops.conv(x, kernel, strides, padding)) + bias)
    assert_close(layer(x), expected, 1e-4)
    assert layer.compute_output_shape(x.shape) == expected.shape


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_each_position_has_its_own_weights_laid_out_as_in_keras_2(data_format):
    first = data_format == "channels_first"
    x = normal(*((2, 3, 6, 7) if first else (2, 6, 7, 3)))
    layer = mcn.LocallyConnected2D(
        4, (3, 2), (1, 2), data_format=data_format, bias_initializer="normal"
    )
    y, (kernel, bias) = array(layer(x)), layer.get_weights()
    assert (kernel.shape, bias.shape) == ((12, 18, 4), (4, 3, 4))
    y = y - bias.reshape(y.shape[1:])
    for place, (i, j) in enumerate(itertools.product(range(4), range(3))):
        window = np.s_[i : i + 3, 2 * j : 2 * j + 2]
        patch, found = (x[..., *window], y[..., i, j]) if first else (x[:, *window], y[:, i, j])
        assert_close(found, patch.reshape(2, -1) @ kernel[place])


def test_gradients_match_those_of_a_tied_convolution():
    x, kernel = normal(2, 5, 5, 3), normal(3, 3, 3, 4, seed=1)
    conv, local = (
        kind(4, 3, 2, "same", use_bias=False)
        for kind in (keras.layers.Conv2D, mcn.LocallyConnected2D)
    )
    for layer, weight in ((conv, kernel), (local, np.tile(kernel.reshape(-1, 4), (9, 1, 1)))):
        layer.build(x.shape)
        layer.set_weights([weight])
    ([conv_x], [conv_kernel]), ([local_x], [local_kernel]) = (
        gradients(layer, x, lambda y: keras.ops.sum(y**2)) for layer in (conv, local)
    )
    assert_close(local_x, conv_x, 1e-4)
    assert_close(local_kernel.sum(axis=0), conv_kernel.reshape(-1, 4), 1e-4)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_it_saves_and_folds_to_stock_layers(data_format, tmp_path):
    options = {"data_format": data_format, "bias_initializer": "normal", "activation": "relu"}
    model = keras.Sequential(
        [
            keras.Input((5, 6, 3)),
            mcn.LocallyConnected2D(4, 3, 2, "same", kernel_regularizer="l2", **options),
            keras.layers.Reshape((6, -1)),
            mcn.LocallyConnected1D(2, 2, kernel_constraint="max_norm", implementation=3, **options),
        ]
    )
    x = normal(2, 5, 6, 3)
    randomize(model).save(tmp_path / "m.keras")
    mcn.fold(model).save(tmp_path / "plain.keras")
    loaded, plain = (keras.models.load_model(tmp_path / f"{name}.keras") for name in ("m", "plain"))
    assert [x.get_config() for x in loaded.layers] == [x.get_config() for x in model.layers]
    assert len(loaded.losses) == 1 and loaded.layers[-1].kernel.constraint
    assert_close(loaded(x), array(model(x)))
    assert_close(plain(x), array(model(x)))


@pytest.mark.parametrize(
    ("options", "shape", "cause"),
    [
        ({"padding": "causal"}, (8, 8, 3), "padding"),
        ({"strides": (1, 0)}, (8, 8, 3), "strides"),
        ({"strides": (1, 1, 1)}, (8, 8, 3), "strides"),
        ({"implementation": 4}, (8, 8, 3), "implementation"),
        ({}, (None, 8, 3), "known axes"),
        ({}, (2, 8, 3), "does not fit"),
        ({}, (4000, 4000, 64), "limit"),
    ],
)
def test_bad_arguments_are_named(options, shape, cause):
    with pytest.raises(ValueError, match=cause):
        mcn.LocallyConnected2D(4, 3, **options)(keras.Input(shape))


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_it_and_a_graph_level_compute_in_half_precision(policy):
    for make, x in (
        (lambda **k: mcn.LocallyConnected1D(3, 2, padding="same", **k), normal(2, 4, 3)),
        (lambda **k: mcn.layers.GraphLevel([[0, 1], [2]], 4, **k), normal(2, 3)),
    ):
        full, half = make(), make(dtype=policy)
        expected, _ = array(full(x)), half(x)
        half.set_weights(full.get_weights())
        assert_close(half(x), expected, 0.03)


def test_another_size_is_refused_even_with_as_many_entries():
    layer = mcn.LocallyConnected2D(4, 3)
    layer(normal(1, 4, 6, 3))
    with pytest.raises(ValueError, match="shape"):
        layer(normal(1, 6, 4, 3))
