import math

import keras
import numpy as np
import pytest
from helpers import array, gradients, normal, randomize
from hypothesis import given
from hypothesis import strategies as st

import mcn_keras as mcn
from mcn_keras import theory
from mcn_keras.models import DenseMCN, TreeNetwork

blocks = st.fixed_dictionaries(
    {
        "normalize": st.booleans(),
        "sigma": st.sampled_from(["leaky_relu", "tanh", "gelu", "softplus"]),
        "gamma": st.sampled_from(["exp", "exp", "silu", None]),
        "negative_slope": st.sampled_from([0.15, 2.0]),
    }
)


def steepest_found(model, low, high):
    """The largest l1 norm of an output's gradient, which is its slope in the maximum norm."""
    shape = (64, *model.input_shape[1:])
    x = np.random.default_rng(0).uniform(low, high, shape).astype("float32")
    x[:32] = np.where(x[:32] > (low + high) / 2, high, low)
    model.trainable = False  # Keeps normalisation in inference mode.
    size = min(math.prod(model.output_shape[1:]), 4)
    slopes = [
        gradients(model, x, lambda y, i=i: keras.ops.sum(keras.ops.reshape(y, (64, -1))[:, -1 - i]))
        for i in range(size)
    ]
    return max(np.abs(found[0][0]).reshape(64, -1).sum(axis=1).max() for found in slopes)


@given(
    st.lists(blocks, min_size=1, max_size=3),
    st.sampled_from([(1,), (3,), (4, 2), (3, 3, 2)]),
    st.floats(-3, 3),
    st.floats(0.01, 8),
    st.integers(0, 100),
)
def test_the_lipschitz_bound_is_never_exceeded(forms, shape, low, extent, seed):
    keras.utils.set_random_seed(seed)
    x = skip = x0 = keras.Input(shape)
    for form in forms:
        skip, x = x, mcn.MCNBlock(1, 2, **form)([x, skip, x0])
    model = randomize(keras.Model(x0, x), seed, negative_scales=True)
    bound = theory.lipschitz_bound(model, low, low + extent)
    assert steepest_found(model, low, low + extent) <= bound < math.inf


@pytest.mark.every_backend
def test_the_bound_is_tight_for_the_exp_branch_and_for_terms_that_cancel():
    block = mcn.MCNBlock(1, 1, normalize=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), block])
    block.set_operators(A_tilde=[[1.0]], alpha=2.0, beta=3.0)
    assert theory.lipschitz_bound(model, -1, 1) == pytest.approx(6 * math.exp(2), rel=1e-3)
    block.set_operators(L=[[5.0]], W=[[-5.0]], beta=0.0)
    assert theory.lipschitz_bound(model) == pytest.approx(5, rel=1e-3)


@pytest.mark.parametrize("name", ["mcn_small", "mcn6", "locality_unshared", "tree"])
def test_whole_models_have_a_bound(name):
    options = {"width": 0.05, "input_shape": (8, 8, 3)}
    model = TreeNetwork(4, 3) if name == "tree" else mcn.create_model(name, **options)
    assert 0 < steepest_found(model, 0, 255) <= theory.lipschitz_bound(model, 0, 255) < math.inf


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x + (-1.0),
        lambda x: keras.ops.pad(x, ((0, 0), (0, 1)), constant_values=-1),
        lambda x: keras.layers.Dense(2, lora_rank=1)(x),
    ],
)
def test_constants_and_adapters_that_the_rules_would_miss_are_refused(build):
    x = keras.Input((2,))
    with pytest.raises(ValueError, match="No Lipschitz bound"):
        theory.lipschitz_bound(keras.Model(x, build(x)))


def test_softmax_on_another_axis_and_overflow():
    layers = keras.layers
    steps = [layers.Dense(2), layers.Reshape((2, 1)), layers.Softmax(1), layers.Flatten()]
    model = keras.Sequential([keras.Input((1,)), *steps, layers.Dense(1)])
    model.set_weights([np.array([[0, 10]]), np.zeros(2), np.array([[1], [0]]), np.zeros(1)])
    assert 2.5 <= theory.lipschitz_bound(model) < 5.1
    model.set_weights([weight * 1e37 for weight in model.get_weights()])
    assert theory.lipschitz_bound(model) == math.inf


def test_what_has_no_known_bound_is_refused():
    with pytest.raises(ValueError, match="LayerNormalization"):
        theory.lipschitz_bound(
            keras.Sequential([keras.Input((2,)), keras.layers.LayerNormalization()])
        )
    with pytest.raises(ValueError, match="low <= high"):
        theory.lipschitz_bound(DenseMCN(2, 2), 1, 0)
    with pytest.raises(ValueError, match="no built MCN blocks"):
        theory.covering_number(TreeNetwork(2, 2))


def test_the_orders_of_magnitude_follow_the_papers_formulas():
    model = theory.square(1)  # W, A = 1, -1; then L, W, A = 1, -1/2, 1/2, and a bias.
    size, kappas = 2 + 4, (1 + 2 * 1, 1 + 2 * 1.5)
    assert theory.covering_number(model, 0.5) == pytest.approx(
        size * 2 * math.log(2 * math.prod(kappas) / 0.5)
    )
    assert theory.estimation_term(model, 100) == pytest.approx(size * 4 * math.log(200) / 100)
    assert f"{theory.estimation_term(model, 100)}" == "O(1.3e+00)"


@pytest.mark.every_backend
def test_the_projection_residual_of_a_linear_model_is_that_of_least_squares():
    x, y = normal(40, 3), normal(40, 2, seed=1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    best, squares, *_ = np.linalg.lstsq(np.c_[x, np.ones(40)], y)
    found = theory.projection_residual(model, x, y)
    assert found.residual == pytest.approx(squares.sum() / 40, rel=1e-4)
    assert found.loss == pytest.approx(np.square(array(model(x)) - y).sum() / 40, rel=1e-4)
    model.set_weights([best[:3], best[3]])
    assert theory.projection_residual(model, x, y).loss == pytest.approx(found.residual, rel=1e-4)


@pytest.mark.every_backend
def test_the_residual_of_an_mcn_is_the_loss_where_the_gradient_vanishes():
    model, x = randomize(DenseMCN(2, 2, blocks=1)), normal(30, 2) / 2
    # Each point twice, with targets either side of the answer.
    answers = array(model(x))
    stationary = theory.projection_residual(model, np.r_[x, x], np.r_[answers + 1, answers - 1])
    assert list(stationary) == pytest.approx([1, 1, 1], rel=1e-4)
    # A change of the weights can make up this error to first order, so nothing is left of it.
    moved = theory.projection_residual(model, x, answers + 0.5)
    assert moved.loss == pytest.approx(0.25, rel=1e-4) and moved.residual < 1e-8
    with pytest.raises(ValueError, match="limit"):
        theory.projection_residual(DenseMCN(2, 200), normal(1000, 2), normal(1000))
