import keras
import numpy as np
import pytest
from helpers import array, assert_close, normal, pixels, randomize
from keras import applications, layers

import mcn_keras as mcn
from mcn_keras.graph.outputs import output_kind
from mcn_keras.graph.taps import TapFinder
from mcn_keras.graph.trace import all_layers, trace


def convnet(*top, shape=(28, 28, 1)):
    body = [
        layers.Conv2D(4, 3, activation="relu", name="c1"),
        layers.MaxPooling2D(),
        layers.Conv2D(6, 3, name="c2"),
        layers.BatchNormalization(name="n2"),
        layers.MaxPooling2D(name="p2"),
    ]
    return keras.Sequential([keras.Input(shape), *body, *top])


def classifier(activation, units=3):
    return convnet(layers.Flatten(), layers.Dense(units, activation))


def nested():
    base = convnet()
    base.trainable = False
    x = keras.Input((28, 28, 1))
    y = layers.GlobalAveragePooling2D()(base(layers.Rescaling(0.5)(x), training=False))
    return keras.Model(x, layers.Dense(3, "softmax")(y))


def with_shared_layer_and_operations():
    x, shared = keras.Input((6,)), layers.Dense(6, "tanh")
    return keras.Model(x, keras.ops.softmax(layers.Dense(3)(shared(shared(x) * 2 + x))))


def sequence():
    body = [layers.Conv1D(4, 5, 2), layers.Conv1D(6, 3, 2), layers.GlobalMaxPooling1D()]
    return keras.Sequential([keras.Input((41, 2)), *body, layers.Dense(1)])


def dense(*front, shape=(5,)):
    body = [layers.Dense(8, "relu"), layers.Dense(8, "relu"), layers.Dense(2)]
    return keras.Sequential([keras.Input(shape), *front, *body])


MODELS = {
    "softmax": lambda: classifier("softmax"),
    "sigmoid": lambda: classifier("sigmoid", 1),
    "logits": lambda: classifier(None),
    "bounded": lambda: classifier("tanh"),
    "softmax_layer": lambda: convnet(layers.Flatten(), layers.Dense(3), layers.Softmax()),
    "cast_last": lambda: convnet(
        layers.Flatten(), layers.Dense(3, "softmax"), layers.Activation(None)
    ),
    "conv_top": lambda: convnet(layers.Conv2D(3, 5, activation="softmax"), layers.Flatten()),
    "no_top": convnet,
    "nested": nested,
    "shared": with_shared_layer_and_operations,
    "sequence": sequence,
    "dense": dense,
    "flattened": lambda: dense(layers.Flatten(), shape=(4, 4)),
    "one_layer": lambda: keras.Sequential([keras.Input((3,)), layers.Dense(2)]),
    "zoo": lambda: mcn.create_model("mcn8", width=1 / 16, class_names=["a", "b"]),
}


def example(model):
    return normal(4, *model.inputs[0].shape[1:])


def state(model):
    return model.get_weights(), [layer.trainable for layer in all_layers(model)], model.to_json()


@pytest.mark.parametrize("extend", [mcn.append_mcn, mcn.grow])
@pytest.mark.parametrize("name", MODELS)
def test_it_starts_the_same_learns_at_once_and_leaves_the_original(name, extend):
    model = randomize(MODELS[name]())
    x, before = example(model), state(model)
    extended, expected = extend(model, freeze=True), array(model(x))
    np.testing.assert_array_equal(array(extended(x)), expected)
    assert mcn.class_names_of(extended) == mcn.class_names_of(model)

    target = normal(*expected.shape, seed=1)
    extended.compile(keras.optimizers.SGD(1e-3), "mse", run_eagerly=True)
    first = extended.train_on_batch(x, target)
    assert np.mean((array(extended(x, training=True)) - target) ** 2) < first
    if name in ("softmax", "softmax_layer", "cast_last", "conv_top", "shared"):
        assert output_kind(model) == output_kind(extended) == "softmax"
        assert_close(array(extended(x)).sum(axis=1), np.ones(4))
    assert_close(mcn.fold(extended)(x), array(extended(x)), 1e-4)
    np.testing.assert_equal(state(model), before)


@pytest.mark.every_backend
def test_a_new_classifier_and_the_freeze_flag(tmp_path):
    model = nested()
    frozen = mcn.append_mcn(model, classes=7, blocks=3, filters=8)
    assert frozen.output_shape == (None, 7)
    assert sum(isinstance(layer, mcn.MCNBlock) for layer in frozen.layers) == 3
    assert all(weight.path.startswith("head_") for weight in frozen.trainable_weights)
    assert not mcn.append_mcn(model, 7, freeze=False).get_layer("c1").trainable
    assert mcn.append_mcn(convnet(), 7, freeze=False).get_layer("c1").trainable
    frozen.save(tmp_path / "m.keras")
    again, x = keras.models.load_model(tmp_path / "m.keras"), example(model)
    np.testing.assert_array_equal(array(again(x)), array(frozen(x)))


def test_statistics_pinned_by_training_false_stay_pinned():
    x, base = keras.Input((28, 28, 1)), convnet()
    model = keras.Model(x, layers.Dense(2)(layers.Flatten()(base(x, training=False))))
    assert not mcn.grow(model).get_layer("n2").trainable
    model = keras.Model(x, layers.Dense(2)(layers.Flatten()(base(x))))
    assert mcn.grow(model).get_layer("n2").trainable


def test_a_recurrent_layers_summary_is_kept():
    body = [layers.Embedding(9, 4, mask_zero=True), layers.LSTM(5, name="lstm"), layers.Dense(2)]
    appended = mcn.append_mcn(keras.Sequential([keras.Input((None,), dtype="int32"), *body]), 3)
    assert appended.get_layer("head_x_bn").input is appended.get_layer("lstm").output
    assert_close(appended(np.array([[3, 1, 0, 0]])), array(appended(np.array([[3, 1]]))))


def found_taps(model):
    graph = trace(model)
    finder = TapFinder(graph)
    tensors = finder.around(finder.features_behind(graph.output))
    return [graph.producer(tensor).operation.name for tensor in tensors]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "side", "taps"),
    [
        (applications.ResNet50, 64, ["conv5_block3_out", "conv4_block6_out", "conv3_block4_out"]),
        (applications.InceptionV3, 139, ["mixed10", "mixed7", "mixed2"]),
        (applications.VGG16, 70, ["block5_pool", "block5_conv3", "block4_conv3"]),
        (applications.MobileNetV2, 65, ["out_relu", "block_13_expand_relu", "block_6_expand_relu"]),
        (
            applications.EfficientNetB0,
            32,
            ["top_activation", "block6a_expand_activation", "block4a_expand_activation"],
        ),
    ],
)
def test_keras_applications(build, side, taps):
    model = randomize(build(weights=None, input_shape=(side, side, 3), classes=5))
    assert found_taps(model) == taps
    appended, x = mcn.append_mcn(model, filters=8), example(model)
    np.testing.assert_array_equal(array(appended(x)), array(model(x)))
    assert_close(mcn.fold(appended)(x), array(model(x)), 1e-3)


@pytest.mark.parametrize("sides", [(28, 28), (29, 35), (46, 31)])
def test_unknown_sizes_that_do_not_divide(sides):
    model, x = convnet(shape=(None, None, 1)), normal(2, *sides, 1)
    np.testing.assert_array_equal(array(mcn.append_mcn(model)(x)), array(model(x)))
    assert mcn.append_mcn(model, classes=3)(x).shape == (2, 3)


def test_sizes_35_17_and_8():
    body = [layers.Conv2D(4, 3, strides) for strides in (1, 2, 2)]
    appended = mcn.append_mcn(keras.Sequential([keras.Input((37, 37, 3)), *body]), classes=2)
    assert [x.shape[1] for x in appended.get_layer("head_mcn1").input] == [8, 16, 16]


def test_named_taps():
    appended = mcn.append_mcn(classifier(None), 2, taps=["n2", "c2", "c1"])
    shapes = [x.shape[1:] for x in appended.get_layer("head_mcn1").input]
    assert [shape[-1] for shape in shapes] == [6, 6, 4] and shapes[0][:2] == (11, 11)


def test_the_zoo_and_append_build_the_same_head():
    options = {"stem": "imagenet", "width": 1 / 8, "input_shape": (64, 64, 3)}
    zoo = randomize(mcn.models.ResNet18("mcn", **options))
    appended, images = mcn.append_mcn(mcn.models.ResNet18(**options), 10), pixels(2, 64, 64, 3)
    for layer in appended.layers:
        layer.set_weights(zoo.get_layer(layer.name).get_weights())
    np.testing.assert_array_equal(array(appended(images)), array(zoo(images)))


class Subclassed(keras.Model):
    def call(self, x):
        return x


def two_outputs():
    x = keras.Input((3,))
    return keras.Model(x, [layers.Dense(1)(x), layers.Dense(1)(x)])


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (Subclassed, {}, "subclassed"),
        (two_outputs, {}, "one input and one output"),
        (lambda: keras.Sequential([keras.Input((3,)), layers.ReLU()]), {}, "no layer with learnt"),
        (convnet, {"taps": ["p2", "c2", "cc1"]}, "Did you mean 'c1'"),
        (convnet, {"taps": ["c1", "c2", "p2"], "classes": 2}, "deepest first"),
        (convnet, {"taps": ["c1"]}, "three layer names"),
        (convnet, {"blocks": 0}, "blocks"),
        (convnet, {"classes": 0}, "classes"),
        (
            lambda: keras.Sequential(
                [keras.Input((3, 8, 8)), layers.Conv2D(2, 3, data_format="channels_first")]
            ),
            {},
            "channels-first",
        ),
    ],
)
def test_what_cannot_be_handled_says_why(build, options, cause):
    with pytest.raises(ValueError, match=cause):
        mcn.append_mcn(build(), **options)


def test_a_trained_model_grows_twice_with_the_same_predictions(digits_run):
    images = mcn.load_dataset("digits").test.images()
    model = keras.models.load_model(digits_run.folder / "model.keras")
    deeper = mcn.grow(mcn.grow(model))
    assert sum(isinstance(layer, mcn.MCNBlock) for layer in deeper.layers) == 2 + 2
    for training in (False, True):
        expected = array(model(images, training=training))
        np.testing.assert_array_equal(array(deeper(images, training=training)), expected)
