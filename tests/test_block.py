import keras
import numpy as np
import pytest
from helpers import (
    POLICIES,
    array,
    assert_close,
    gradients,
    leaky,
    normal,
    randomize,
    reference_block,
)
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from mcn_keras import MCNBlock
from mcn_keras.layers.activations import bounded_exp

pytestmark = pytest.mark.every_backend

KEYS = ["L", "W", "A", "A_tilde", "L_bias", "W_bias", "A_bias", "A_tilde_bias", "alpha", "beta"]


@pytest.mark.parametrize(("case", "strides"), [("same", 1), ("strided", 2)])
def test_matches_the_authors_code(shared, case, strides):
    with np.load(shared("block_reference.npz")) as stored:
        data = {k.removeprefix(f"{case}_"): stored[k] for k in stored if k.startswith(case)}
    inputs = [data[key].astype("float32") for key in ("x", "skip", "x0")]
    for normalize, key in ((False, "raw"), (True, "out")):
        block = MCNBlock(4, 7, strides=strides, normalize=normalize)
        block(inputs)
        block.set_operators(**{key: data[key] for key in KEYS})
        assert_close(block(inputs, training=True), data[key])
    found, _ = gradients(
        block, inputs, lambda y: ops.sum(y * ops.cast(data["cotangent"], "float32"))
    )
    for gradient, key in zip(found, ("grad_x", "grad_skip", "grad_x0"), strict=True):
        assert_close(gradient, data[key])


@st.composite
def cases(draw):
    rank = draw(st.integers(0, 3))

    def each_axis(most):
        return draw(st.tuples(*[st.integers(1, most)] * rank))

    output, strides, shapes = each_axis(4), [each_axis(3) for _ in range(3)], []
    for stride in strides:
        size = [n * s - draw(st.integers(0, s - 1)) for n, s in zip(output, stride, strict=True)]
        shapes.append((2, *size, draw(st.integers(1, 4))))
    sizes = {key: each_axis(4) for key in ("kernel_size", "skip_kernel_size", "x0_kernel_size")}
    return shapes, strides, sizes


def smallest_strides(shape, output_shape):
    return [
        next(s for s in range(1, n + 1) if len(range(0, n, s)) == wanted)
        for n, wanted in zip(shape[1:-1], output_shape[1:-1], strict=True)
    ]


@given(cases(), st.booleans())
def test_matches_numpy_at_any_rank_size_and_stride(case, infer):
    shapes, strides, options = case
    if not infer:
        options |= {"skip_strides": strides[1], "x0_strides": strides[2]}
    block = MCNBlock(2, 3, strides=strides[0] or 1, normalize=False, **options)
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    shape = block([keras.Input(batch_shape=shape) for shape in shapes]).shape
    randomize(block)
    if infer:
        strides[1:] = [smallest_strides(source, shape) for source in shapes[1:]]
    expected = reference_block(block.get_operators(), inputs, strides)
    assert shape == expected.shape
    assert_close(block(inputs), expected)


@pytest.mark.parametrize("size", [(7, 10), (4, 4)])
def test_one_input_serves_as_all_three_even_of_unknown_size(size):
    block, x = MCNBlock(2, 3, strides=2, normalize=False), normal(2, *size, 3)
    images = keras.Input((None, None, 3))
    model = randomize(keras.Model(images, block(images)))
    expected = reference_block(block.get_operators(), [x] * 3, [(2, 2)] * 3)
    assert_close(model.predict(x, verbose=0), expected)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"sigma": "tanh"}, {"sigma": np.tanh}),
        ({"sigma": None}, {"sigma": lambda x: x}),
        ({"negative_slope": 0.5}, {"sigma": lambda x: np.maximum(x, x / 2)}),
        ({"sigma": keras.layers.LeakyReLU(0.5)}, {"sigma": lambda x: np.maximum(x, x / 2)}),
        ({"gamma": "tanh"}, {"gamma": np.tanh}),
        ({"gamma": None}, {"gamma": None}),
    ],
)
def test_activations_are_options_that_survive_saving(options, reference, tmp_path):
    x = normal(5, 4)
    model = keras.Sequential([keras.Input((4,)), MCNBlock(2, 3, normalize=False, **options)])
    operators = randomize(model).layers[0].get_operators()
    model.save(tmp_path / "m.keras")
    expected = reference_block(operators, [x] * 3, [()] * 3, **reference)
    assert_close(keras.models.load_model(tmp_path / "m.keras")(x), expected)


@pytest.mark.parametrize(("activation", "reference"), [("leaky_relu", leaky), ("tanh", np.tanh)])
def test_normalisation_follows_the_authors(activation, reference):
    block, x = MCNBlock(2, 3, activation=activation), normal(6, 3, 3, 4)
    output = block(x, training=True)
    raw = reference_block(block.get_operators(), [x] * 3, [(1, 1)] * 3)
    mean, variance = raw.mean((0, 1, 2)), raw.var((0, 1, 2))
    assert_close(output, reference((raw - mean) / np.sqrt(variance + 1e-5)))
    assert_close(block.norm.moving_mean, 0.1 * mean)
    assert_close(block.norm.moving_variance, 0.9 + 0.1 * variance)


def test_initializers_and_regularizers():
    block = MCNBlock(2, 3, bias_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.5))
    block(normal(1, 4, 4, 3))
    operators = block.get_operators()
    assert sorted(operators) == sorted(KEYS)
    assert operators["alpha"] == operators["beta"] == np.float32(0.01)
    assert (operators["W_bias"] == 1).all()
    assert not np.allclose(operators["A"], operators["A_tilde"])
    assert_close(sum(block.losses), 0.5 * sum((operators[key] ** 2).sum() for key in KEYS[:4]))


def test_a_bad_operator_changes_nothing():
    block = MCNBlock(2, 3)
    with pytest.raises(ValueError, match="no weights yet"):
        block.get_operators()
    block(normal(1, 4))
    before = block.get_operators()
    with pytest.raises(ValueError, match=r"`W` must have shape \(4, 3\). Received: \(3,\)"):
        block.set_operators(L=np.ones((4, 2)), W=np.ones(3))
    with pytest.raises(ValueError, match="'V'"):
        block.set_operators(V=1)
    np.testing.assert_equal(block.get_operators(), before)
    block.set_operators(W=np.ones((4, 3)))
    np.testing.assert_equal(block.get_operators(), before | {"W": np.ones((4, 3))})


def test_gamma_is_exp_up_to_8_and_keeps_rising():
    exact = np.linspace(-20, 8, 281, dtype="float32")
    np.testing.assert_allclose(array(bounded_exp(ops.array(exact))), np.exp(exact), rtol=2e-6)
    beyond = np.array([[8, 8.5, 12, 89, 1000]], "float32")
    layer = keras.layers.Activation(bounded_exp)
    assert (np.diff(array(layer(beyond))) > 0).all()
    assert (gradients(layer, beyond, ops.sum)[0][0] > 0).all()
    assert array(bounded_exp(ops.array(3e38))) < np.finfo("float16").max


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("size", [(), (6,), (4, 4), (2, 3, 3)])
def test_large_inputs_stay_finite(policy, normalize, size):
    block = MCNBlock(
        2, 3, normalize=normalize, alpha_initializer=1, beta_initializer=1, dtype=policy
    )
    x = 2000 * normal(8, *size, 3)
    output = block(x, training=True)
    assert keras.backend.standardize_dtype(output.dtype) == policy.removeprefix("mixed_")
    found = gradients(block, x, lambda y: ops.mean(ops.cast(y, "float32")))
    for value in keras.tree.flatten([output, found, block.weights]):
        assert np.isfinite(array(value)).all()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(17, 17, 2), (35, 35, 2), (17, 17, 2)], {}, r"`skip` of shape \(None, 35, 35, 2\).*17"),
        ([(8, 8, 2), (8, 8, 2), (4, 8, 2)], {}, r"`x0` of shape \(None, 4, 8, 2\).*\(8, 8\)"),
        ([(4, 4, 2), (8, 8, 2), (4, 4, 2)], {"skip_strides": 4}, r"skip_strides=\(4, 4\)"),
        ([(None, None, 2)] * 3, {}, "Pass `skip_strides`"),
        ([(4, 4, 2), (4, 2), (4, 4, 2)], {}, r"\(None, 4, 2\)"),
        ([(4, 4, 2)] * 2, {}, r"\[x, skip, x0\]"),
        ([(4, 4, None)] * 3, {}, "channel"),
        ([(4,)] * 3, {"strides": 2}, "cannot be strided"),
        ([(4, 4, 2)] * 3, {"kernel_size": (3, 3, 3)}, "2 spatial axes"),
    ],
)
def test_shapes_that_cannot_work_are_named(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        MCNBlock(2, 3, **options)([keras.Input(shape) for shape in shapes])


def test_sizes_that_would_broadcast_are_refused():
    block = MCNBlock(2, 3)
    block([normal(1, 4, 4, 2)] * 3)
    with pytest.raises(ValueError, match="cannot be aligned"):
        block([normal(1, 4, 4, 2), normal(1, 1, 1, 2), normal(1, 4, 4, 2)])


@pytest.mark.parametrize(
    "options",
    [{"linear_filters": 0}, {"max_filters": 2.5}, {"strides": (1, -1)}, {"negative_slope": -1}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MCNBlock(**options)
