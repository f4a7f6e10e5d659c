import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal
from keras import ops

from mcn_keras.layers.locally_connected import LocallyConnected2D
from mcn_keras.training import Muon, NesterovSGD
from mcn_keras.training.optimizers import orthogonalize

pytestmark = pytest.mark.every_backend


def run(optimizer, start, steps=4):
    variable = keras.Variable(start, name="kernel")
    for step in range(steps):
        optimizer.apply([ops.array(normal(*start.shape, seed=step + 1))], [variable])
    return array(variable)


def by_svd(matrix):
    u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vt


@pytest.mark.parametrize("shape", [(20, 6), (6, 20)])
def test_newton_schulz_acts_on_the_singular_values(shape):
    assert_close(orthogonalize(ops.array(normal(*shape))), by_svd(normal(*shape)), 1e-4)


def test_muon_turns_a_kernel_and_keeps_its_norm():
    kernel, velocity = normal(3, 3, 2, 4).astype(float), 0
    norm = np.linalg.norm(kernel)
    for step in range(4):
        gradient = normal(3, 3, 2, 4, seed=step + 1)
        velocity = 0.6 * velocity + gradient
        kernel -= (
            0.1
            * norm
            / 2
            * by_svd((gradient + 0.6 * velocity).reshape(18, 4)).reshape(kernel.shape)
        )
        kernel *= norm / np.linalg.norm(kernel)
    assert_close(run(Muon(0.1, 0.6), normal(3, 3, 2, 4)), kernel, 1e-4)


def test_muon_is_adam_on_other_weights():
    adam = keras.optimizers.Adam(0.02, beta_2=0.99)
    assert_close(run(Muon(0.1, adam_ratio=0.2), normal(5, 3)), run(adam, normal(5, 3)))


def test_nesterov_sgd_follows_pytorchs_definition():
    weight, velocity = normal(5, 3).astype(float), 0
    for step in range(4):
        gradient = normal(5, 3, seed=step + 1) + 0.05 * weight
        velocity = 0.9 * velocity + gradient
        weight -= 0.1 * (gradient + 0.9 * velocity)
    assert_close(run(NesterovSGD(0.1, l2=0.05), normal(5, 3)), weight)


@pytest.mark.parametrize("optimizer", [Muon, NesterovSGD])
def test_an_embeddings_repeated_rows_train_as_a_dense_layers_do(optimizer):
    tokens, start, ends = np.array([0, 2, 2, 2]), np.arange(6.0).reshape(3, 2), []
    for layer, x in (
        (keras.layers.Embedding(3, 2), tokens),
        (keras.layers.Dense(2, use_bias=False), np.eye(3)[tokens]),
    ):
        model = keras.Sequential([keras.Input(x.shape[1:]), layer])
        model.set_weights([start])
        model.compile(optimizer(0.1), "mse", run_eagerly=True)
        model.train_on_batch(x, np.ones((4, 2)))
        ends.append(model.get_weights()[0])
    np.testing.assert_allclose(*ends, rtol=1e-5)


def test_muon_lets_a_bias_of_any_rank_leave_zero():
    layer = LocallyConnected2D(4, 3)
    model = keras.Sequential([keras.Input((6, 6, 1)), layer])
    model.compile(Muon(0.1), "mse")
    model.fit(np.zeros((30, 6, 6, 1)), np.ones((30, 4, 4, 4)), batch_size=1, verbose=0)
    assert array(layer.bias).mean() > 0.2
