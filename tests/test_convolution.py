"""Every fast path against the definition."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, gradients, normal, randomize, reference_operator
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from mcn_keras import MCNBlock
from mcn_keras.layers import FastConv2D, patches, spectral
from mcn_keras.layers.convolution import convolve


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 5)), min_size=1, max_size=3))
def test_the_spectral_path_is_a_convolution(axes):
    size, kernel_size = zip(*axes, strict=True)
    x, kernel = normal(2, *size, 3), normal(*kernel_size, 3, 4, seed=1)
    expected = reference_operator(x, kernel, np.zeros(4), [1] * len(size))
    assert_close(spectral.spectral_convolve(ops.array(x), ops.array(kernel)), expected)


@given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=3))
def test_the_patch_path_is_a_convolution(axes):
    size, kernel_size, strides = zip(*axes, strict=True)
    x, kernel = normal(2, *size, 3), normal(*kernel_size, 3, 4, seed=1)
    before = tuple((k - 1) // 2 for k in kernel_size)
    found = patches.patch_convolve(ops.array(x), ops.array(kernel), strides, before)
    assert_close(found, reference_operator(x, kernel, np.zeros(4), strides))


@pytest.mark.every_backend
@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 1.5e-2)])
@pytest.mark.parametrize("side", [1, 2, 4, 8])
def test_fast_conv_equals_the_stock_layer(side, policy, tolerance):
    x, cotangent = normal(128, side, side, 96), ops.array(normal(128, side, side, 128, seed=1))
    assert spectral.is_faster(128, (side, side), (3, 3, 96, 128)) == (side > 1)
    fast, stock = (
        FastConv2D(128, 3, padding="same", dtype=policy),
        keras.layers.Conv2D(128, 3, padding="same"),
    )
    fast.build(x.shape)
    stock.build(x.shape)
    stock.set_weights(randomize(fast).get_weights())
    results = [
        [layer(x), gradients(layer, x, lambda y: ops.sum(ops.cast(y, "float32") * cotangent))]
        for layer in (fast, stock)
    ]
    for ours, expected in zip(*map(keras.tree.flatten, results), strict=True):
        assert_close(ours, array(expected), tolerance)


@pytest.mark.every_backend
@pytest.mark.parametrize("size", [(5,), (3, 4), (2, 3, 2)])
def test_a_pointwise_convolution_in_training_is_a_product(size):
    x, kernel, ones = normal(2, *size, 3), normal(*[1] * len(size), 3, 4, seed=1), [1] * len(size)
    found = convolve(ops.array(x), ops.array(kernel), ones, training=True)
    assert_close(found, reference_operator(x, kernel, np.zeros(4), ones))


@pytest.mark.every_backend
@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 3), (1, 4), (2, 4), (3, 5)])
def test_a_volumes_stride_may_be_wider_than_its_kernel(kernel_size, stride):
    x, kernel = normal(2, *[2 * stride] * 3, 3), normal(*[kernel_size] * 3, 3, 4, seed=1)
    found = convolve(ops.array(x), ops.array(kernel), [stride] * 3)
    assert_close(found, reference_operator(x, kernel, np.zeros(4), [stride] * 3))


def test_one_image_is_not_worth_transforming_the_kernel_for():
    assert not spectral.is_faster(1, (4, 4), (3, 3, 384, 384))


@pytest.mark.parametrize("size", [(1,), (1, 1), (2, 2), (3, 1), (1, 2, 2), (2, 3, 3), (4, 4, 4)])
@pytest.mark.parametrize("strides", [1, 2, 4])
def test_bfloat16_gradients_hold_no_stale_memory(size, strides):
    x, found = normal(16, *size, 16), []
    for policy in ("float32", "mixed_bfloat16"):
        keras.utils.set_random_seed(0)
        block = MCNBlock(8, 8, strides=strides, normalize=False, dtype=policy)
        block(x)
        for length in (300, 3000, 30_000):
            ops.full((length,), np.nan)  # Leaves NaN in memory that is about to be reused.
        found.append(gradients(block, x, lambda y: ops.sum(ops.cast(y[..., :8], "float32")))[1][0])
    assert_close(found[1], found[0], 2e-2)


def test_a_bfloat16_bias_gradient_counts_every_position():
    block = MCNBlock(2, 2, normalize=False, dtype="mixed_bfloat16")
    x = normal(64, 16, 16, 3)
    block(x)
    _, found = gradients(block, x, lambda y: ops.sum(ops.cast(y, "float32")))
    assert found[1][:2].tolist() == [64 * 16 * 16] * 2
