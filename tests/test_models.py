import math

import keras
import numpy as np
import pytest
from helpers import array, assert_close, gradients, pixels, randomize

import mcn_keras as mcn
from mcn_keras.graph.names import in_head
from mcn_keras.graph.trace import trace

FAMILIES = ["mcn_small", "mcn8", "baseline7", "vgg19_mcn", "resnet18_conv", "resnext29_mcn"]


def trainable(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def tiny(name, **options):
    return mcn.create_model(name, width=1 / 16, **options)


def test_names():
    heads = [f"{b}{h}" for b in ("vgg19", "resnet18", "resnext29") for h in ("", "_conv", "_mcn")]
    depths = [f"{kind}{depth}" for kind in ("mcn", "baseline") for depth in range(6, 12)]
    local = [f"locality_{kind}" for kind in ("shared", "unshared", "dense2", "dense5")]
    ours = ["mcn_small", "mcn_fast", "dense_mcn", "series_mcn"]
    assert sorted(mcn.list_models()) == sorted([*heads, *depths, *local, *ours])
    assert mcn.list_models("resnet*") == ["resnet18", "resnet18_conv", "resnet18_mcn"]
    with pytest.raises(ValueError, match="Did you mean 'resnet18_mcn'"):
        mcn.create_model("ResNet18-mcn")


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [("resnet18", 10, 11_173_962), ("resnext29_mcn", 100, 124_294_056), ("vgg19", 10, 20_040_522)],
)
def test_published_parameter_counts(name, classes, count):
    assert trainable(mcn.create_model(name, classes=classes)) == count


@pytest.mark.parametrize("depth", range(6, 12))
@pytest.mark.parametrize("width", [1, 0.25])
def test_depth_study_pairs_have_equal_depth_and_size(depth, width):
    pair = [mcn.create_model(f"{kind}{depth}", width=width) for kind in ("mcn", "baseline")]
    kinds = (keras.layers.Conv2D, keras.layers.Dense, mcn.MCNBlock)
    assert [sum(isinstance(x, kinds) for x in model.layers) for model in pair] == [depth, depth]
    assert trainable(pair[1]) == pytest.approx(trainable(pair[0]), rel=0.02)
    if (depth, width) == (8, 1):
        assert round(trainable(pair[0]), -5) == 10_600_000


def test_resnext_head_is_wired_as_the_authors_wired_it():
    model = tiny("resnext29_mcn")
    s1, s2, s3 = (model.get_layer(f"stage{n}_block3_out").output for n in (1, 2, 3))
    first, second = model.get_layer("head_mcn1"), model.get_layer("head_mcn2")
    assert list(map(id, first.input)) == [id(s3), id(s2), id(s1)]
    assert list(map(id, second.input)) == [id(first.output), id(s3), id(s1)]
    assert second.operator_strides == {"LW": (2, 2), "A": (2, 2), "A_tilde": (8, 8)}


def test_depth_study_blocks_read_the_previous_blocks_input():
    model = tiny("mcn8")
    blocks = [layer for layer in model.layers if isinstance(layer, mcn.MCNBlock)]
    x0 = model.get_layer("stage3_pool").output
    for block, skip in zip(blocks, [x0] + [block.input[0] for block in blocks], strict=False):
        assert block.input[1] is skip and block.input[2] is x0


@pytest.mark.every_backend
@pytest.mark.parametrize("name", ["mcn_small", "mcn7", "resnext29_mcn"])
def test_every_weight_gets_a_gradient(name):
    model, images = tiny(name), pixels(4, 32, 32, 3).astype("float32")
    _, found = gradients(model, images, lambda y: keras.ops.sum(keras.ops.log(y[:, 0])))
    for weight, gradient in zip(model.trainable_weights, found, strict=True):
        assert np.isfinite(gradient).all() and gradient.any(), weight.path


@pytest.mark.parametrize("name", FAMILIES)
def test_other_sizes_and_grayscale(name):
    for shape in [(8, 8, 1), (37, 50, 3), (None, None, 3)]:
        images = pixels(2, shape[0] or 21, shape[1] or 28, shape[2])
        output = array(tiny(name, input_shape=shape, classes=3)(images))
        assert_close(output.sum(axis=1), np.ones(2))


def test_keras_applications_arguments():
    def build(**options):
        return mcn.models.ResNet18(head="mcn", width=1 / 16, **options)

    assert build(include_top=False).output_shape == (None, 2, 2, 24)
    assert build(include_top=False, pooling="max").output_shape == (None, 24)
    source = keras.Input((20, 20, 3))
    assert build(input_tensor=keras.layers.Resizing(32, 32)(source)).input is source
    model, logits, images = build(), build(classifier_activation=None), pixels(2, 32, 32, 3)
    logits.set_weights(model.get_weights())
    assert_close(keras.ops.softmax(logits(images)), array(model(images)))
    assert not np.allclose(array(logits(images)).sum(axis=1), 1)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_probabilities_are_float32_under_any_policy(policy):
    keras.config.set_dtype_policy(policy)
    assert tiny("mcn6").predict(pixels(1, 32, 32, 3), verbose=0).dtype == "float32"


@pytest.mark.parametrize(
    "options",
    [
        {"width": 0},
        {"width": 1e6},
        {"classes": 0},
        {"pooling": "mean", "include_top": False},
        {"pooling": "avg"},
        {"input_shape": (32, 32)},
        {"head": "MCN"},
        {"input_tensor": np.zeros((1, 8, 8, 3))},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mcn.models.VGG19(**options)


def test_weights_load_from_a_file(tmp_path):
    source, images = randomize(tiny("mcn6", class_names=["x", "y"])), pixels(2, 32, 32, 3)
    source.save(tmp_path / "m.keras")
    source.save_weights(tmp_path / "m.weights.h5")
    loaded = tiny("mcn6", weights=tmp_path / "m.keras")
    assert mcn.class_names_of(loaded) == ("x", "y")
    for model in (loaded, tiny("mcn6", classes=2, weights=tmp_path / "m.weights.h5")):
        np.testing.assert_array_equal(array(model(images)), array(source(images)))
    with pytest.warns(UserWarning, match="head_logits"):
        tiny("mcn6", class_names=["p", "q"], weights=tmp_path / "m.keras")
    with pytest.raises(ValueError, match="do not fit the backbone"):
        mcn.create_model("mcn6", width=1 / 8, weights=tmp_path / "m.keras")


@pytest.mark.parametrize("name", ["mcn_small", "mcn8", "vgg19_mcn", "own"])
@pytest.mark.parametrize("taps", [1, 2, 3])
def test_a_style_reaches_every_familys_blocks(name, taps):
    style = mcn.BlockStyle(blocks=3, max_share=0.5, taps=taps, kernel_size=5, gamma_scale=0.3)
    if name == "own":
        model = mcn.append_mcn(mcn.create_model("resnet18", width=1 / 16), 3, style=style)
    else:
        model = mcn.create_model(name, width=1 / 16, style=style)
    blocks = [layer for layer in model.layers if isinstance(layer, mcn.MCNBlock)]
    assert len(blocks) == (6 if name in ("mcn_small", "mcn8") else 3)
    assert len(set(map(id, blocks[-1].input))) == taps
    for block in blocks:
        operators = block.get_operators()
        assert operators["L"].shape == operators["W"].shape and operators["L"].shape[0] == 5
        assert operators["alpha"] == operators["beta"] == np.float32(0.3)
    assert np.isfinite(model.predict_on_batch(np.zeros((1, 32, 32, 3)))).all()


@pytest.mark.parametrize("side", [9, 33, 35, 50])
def test_the_fast_models_taps_align_at_any_size(side):
    style = mcn.BlockStyle(taps=3)
    assert mcn.create_model(width=0.1, input_shape=(side, side + 1, 3), style=style).built


def test_a_style_can_drop_the_exp_branch_and_needs_blocks():
    style = mcn.BlockStyle(gamma_scale=0)
    assert (
        mcn.create_model("mcn6", width=0.1, style=style).get_layer("head_stage4_mcn1").gamma is None
    )
    with pytest.raises(ValueError, match="baseline6 has no MCN blocks, so gamma_scale"):
        mcn.create_model("baseline6", width=0.1, style=style)


@pytest.mark.parametrize("family", ["vgg19", "resnet18", "resnext29"])
def test_the_control_with_taps_reads_what_the_blocks_read_and_is_as_large(family):
    blocks = mcn.create_model(f"{family}_mcn", width=1 / 8)
    control = mcn.create_model(f"{family}_conv", width=1 / 8, style=mcn.BlockStyle(taps=3))

    def taps_of(model):
        graph = trace(model)
        read = [x for call in graph.calls if in_head(call.operation) for x in call.inputs]
        return {layer.name for x in read if not in_head(layer := graph.producer(x).operation)}

    def head_size(model):
        return sum(trainable(layer) for layer in model.layers if in_head(layer))

    assert taps_of(control) == taps_of(blocks) and len(taps_of(control)) == 3
    assert head_size(control) == pytest.approx(head_size(blocks), rel=0.03)
