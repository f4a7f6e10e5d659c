import tracemalloc

import keras
import numpy as np
import pytest
from helpers import array
from hypothesis import given, settings
from hypothesis import strategies as st

import mcn_keras as mcn
from mcn_keras import theory

LINE = np.linspace(-1, 1, 2**13 + 1)[:, None]
few = settings(max_examples=6)


def points(inputs):
    x = np.random.default_rng(0).uniform(-1, 1, (4000, inputs)).astype("float32").astype(float)
    return np.concatenate([x, np.sign(x[:200]), np.sign(x[:500]) * np.abs(x[:500]) ** 0.1])


def error(model, x, expected):
    assert {type(layer) for layer in model.layers[1:-1]} <= {mcn.MCNBlock}
    return np.abs(array(model(x)).ravel() - np.ravel(expected)).max()


@pytest.mark.every_backend
@pytest.mark.parametrize("steps", [1, 2, 5, 9, 12])
def test_the_square_has_exactly_the_stated_error(steps):
    model = theory.square(steps=steps)
    found = error(model, LINE, LINE**2)
    assert found <= model.error_bound
    assert [found, model.error_bound] == pytest.approx([4.0 ** -(steps + 1)] * 2, abs=4.8e-7)


@few
@given(st.integers(2, 9), st.integers(1, 12))
def test_products(factors, steps):
    model, x = theory.product(factors, steps), points(factors)
    assert model.error_bound / 30 < error(model, x, x.prod(axis=1)) <= model.error_bound


@few
@given(st.lists(st.floats(-5, 5, width=32), min_size=1, max_size=9), st.integers(1, 12))
def test_polynomials(coefficients, steps):
    model = theory.polynomial(coefficients, steps)
    assert error(model, LINE, np.polyval(coefficients[::-1], LINE)) <= model.error_bound + 1e-37
    assert model.error_bound <= 8 * np.abs(coefficients).sum() * (4.0 ** -(steps + 1) + 5e-7)


@pytest.mark.parametrize(
    ("kind", "frequency", "steps"),
    [("cos", 1, 1), ("cos", 0.3, 5), ("cos", 8, 8), ("sin", 2.5, 4), ("sin", 1024, 12)],
)
def test_waves(kind, frequency, steps):
    model, x = {"cos": theory.cosine, "sin": theory.sine}[kind](frequency, steps), points(1)
    x = x.astype("float32").astype(float)
    assert error(model, x, getattr(np, kind)(np.pi * frequency * x)) <= model.error_bound
    assert model.error_bound < 20 * 4.0 ** -(steps + 1) + 2e-5 + 2e-6 * frequency


def basis_function(x):
    return np.cos(2 * np.pi * x[:, 0]) * np.sin(1.5 * np.pi * x[:, 1]) + 0.5


@pytest.mark.parametrize(
    ("function", "inputs", "order", "most"),
    [
        (lambda x: np.abs(x[:, 0] - 0.3), 1, 16, 0.04),
        (lambda x: np.abs(x[:, 0] - points(1)[0, 0]) ** 0.5, 1, 4, 0.4),
        (basis_function, 2, 4, 1e-3),
        (lambda x: np.exp(x[:, 0] * x[:, 1] / 2) - x[:, 2] ** 2, 3, 3, 0.5),
        (lambda x: 0 * x[:, 0], 2, 2, 1e-9),
    ],
)
def test_fourier_series(function, inputs, order, most):
    model, x = theory.fourier(function, inputs, order, steps=7), points(inputs)
    assert error(model, x, function(x)) <= model.error_bound < most + model.network_error
    assert model.network_error < 0.005


def test_the_bound_allows_for_the_worst_rounding():
    x = (0xB55AAD + np.array([[512, -512], [-512, 512]])) / 2**24
    model = theory.product(2, 12)
    assert error(model, x, x.prod(axis=1)) <= model.error_bound


def test_a_term_off_the_hyperbolic_cross_is_left_out():
    assert theory.fourier(basis_function, 2, order=3, steps=2).series_error > 0.99


def test_a_construction_saves_and_exports(tmp_path):
    model = theory.product(3, 3)
    model.save(tmp_path / "m.keras")
    version = mcn.export(keras.models.load_model(tmp_path / "m.keras"), tmp_path / "served")
    served = keras.layers.TFSMLayer(str(version), call_endpoint="serving_default")
    x = points(3).astype("float32")
    (found,) = served(x).values()
    assert np.abs(array(found)[:, 0] - x.prod(axis=1)).max() <= model.error_bound


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: theory.square(0), "steps"),
        (lambda: theory.square(10**9), "at most 12"),
        (lambda: theory.product(10**9), "factors"),
        (lambda: theory.polynomial([1, np.nan]), "finite"),
        (lambda: theory.cosine(1e9), "frequency"),
        (lambda: theory.fourier(np.sin, 4), "inputs"),
        (lambda: theory.fourier(np.sin, 3, 10**6), "at most 8"),
        (lambda: theory.fourier(np.sin, 2), "a value a row"),
    ],
)
def test_what_is_too_large_or_wrong_is_refused_before_it_is_allocated(build, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            build()
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
