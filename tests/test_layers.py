import keras
import numpy as np
import pytest
from helpers import array, assert_close, gradients, normal, randomize, reference_operator
from keras import ops

from mcn_keras.layers import BatchNorm, GroupedConv2D, NamedClasses

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize(("size", "strides"), [(6, 1), (6, 2), (7, 2)])
def test_grouped_convolution_matches_numpy(size, strides):
    layer, x = GroupedConv2D(6, 2, strides=strides), normal(2, size, size, 4)
    output = layer(x)
    groups = zip(np.split(x, 2, -1), np.split(array(layer.kernel), 2, -1), strict=True)
    parts = [reference_operator(part, k, np.zeros(3), (strides,) * 2) for part, k in groups]
    assert_close(output, np.concatenate(parts, -1))


def test_groups_must_divide_the_channels():
    with pytest.raises(ValueError, match="5 input channels"):
        GroupedConv2D(6, 2)(normal(1, 4, 4, 5))


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 2e-2)])
@pytest.mark.parametrize("options", [{}, {"scale": False}, {"trainable": False}])
@pytest.mark.parametrize("shape", [(3, 2, 5, 4), (4, 1, 1, 4), (6, 4), (3, 5, 4), (2, 2, 3, 2, 4)])
def test_batch_norm_equals_the_stock_layer(policy, tolerance, options, shape):
    x, cotangent, results = 2 + 3 * normal(*shape), ops.array(normal(*shape, seed=1)), []
    for kind in (BatchNorm, keras.layers.BatchNormalization):
        layer = kind(momentum=0.7, epsilon=1e-3, dtype=policy, **options)
        layer.build(shape)
        outputs = [randomize(layer)(x, training=True), layer(x)]
        found = gradients(layer, x, lambda y: ops.sum(ops.cast(y, "float32") * cotangent))
        results.append(keras.tree.flatten([outputs, found, layer.weights]))
    for ours, stock in zip(*results, strict=True):
        assert_close(ours, array(stock), tolerance)


def test_a_class_name_is_needed_for_each_output():
    with pytest.raises(ValueError, match="2"):
        NamedClasses(["a", "b"])(normal(1, 3))
