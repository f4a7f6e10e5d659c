"""Test data, and references that share no code with the package."""

import itertools

import keras
import numpy as np
from PIL import Image

POLICIES = ["float32", "mixed_bfloat16", "mixed_float16"]


def array(tensor):
    return np.asarray(keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32")))


def assert_close(actual, expected, tolerance=1e-5):
    """The largest error, relative to the largest expected value."""
    actual, expected = array(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype="uint8")


def gradients(layer, inputs, loss_of):
    """The gradients of `loss_of(layer(inputs, training=True))`: for inputs, and for weights."""
    inputs = keras.tree.map_structure(keras.ops.convert_to_tensor, inputs)
    flat, weights = keras.tree.flatten(inputs), layer.trainable_weights
    if keras.backend.backend() == "jax":
        import jax

        def loss(inputs, values):
            frozen = [variable.value for variable in layer.non_trainable_variables]
            return loss_of(layer.stateless_call(values, frozen, inputs, training=True)[0])

        found = keras.tree.flatten(
            jax.jit(jax.grad(loss, (0, 1)))(inputs, [w.value for w in weights])
        )
    elif keras.backend.backend() == "torch":
        import torch

        sources = [x.requires_grad_() for x in flat] + [w.value for w in weights]
        found = torch.autograd.grad(loss_of(layer(inputs, training=True)), sources)
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(flat)
            loss = loss_of(layer(inputs, training=True))
        found = tape.gradient(loss, flat + weights)
    found = [array(gradient) for gradient in found]
    return found[: len(flat)], found[len(flat) :]


def randomize(model, seed=0, negative_scales=False):
    """Moves biases, scalars and statistics off their neutral starting values, as training does."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if len(weight.shape) > 1 or weight.name in ("mean", "variance", "count"):
            continue
        if weight.name in ("gamma", "moving_variance") or not weight.shape:
            value = random.uniform(0.5, 1.5, weight.shape)
            if negative_scales and weight.name == "gamma":
                value[0] *= -1
        else:
            value = random.normal(0, 0.2, weight.shape)
        weight.assign(np.asarray(value, "float32"))
    return model


def reference_operator(x, kernel, bias, strides):
    """A convolution from its definition, in float64, with PyTorch's padding of `k // 2`."""
    taps = kernel.shape[:-2]
    padded = np.pad(x.astype(float), [(0, 0), *(((k - 1) // 2, k // 2) for k in taps), (0, 0)])
    total = bias.astype(float)
    for tap in itertools.product(*map(range, taps)):
        window = [slice(t, t + n, s) for t, n, s in zip(tap, x.shape[1:-1], strides, strict=True)]
        total = total + padded[:, *window] @ kernel[tap]
    return total


def leaky(x):
    return np.where(x > 0, x, 0.15 * x)


def reference_block(operators, inputs, strides, sigma=leaky, gamma=np.exp):
    def apply(name, which):
        kernel, bias = operators[name], operators[f"{name}_bias"]
        return reference_operator(inputs[which], kernel, bias, strides[which])

    lower = np.maximum(apply("W", 0), sigma(apply("A", 1)))
    if gamma:
        lower += operators["beta"] * gamma(operators["alpha"] * apply("A_tilde", 2))
    return np.concatenate([apply("L", 0), lower], axis=-1)


def coloured(classes=3, each=12, size=8, seed=0):
    """Noisy images in which the class decides the strongest channel."""
    labels = np.repeat(np.arange(classes), each)
    images = pixels(len(labels), size, size, 3, seed=seed) // 2
    images[np.arange(len(labels)), :, :, labels % 3] += 120
    return images, labels


def small_arrays(**changes):
    (x_train, y_train), (x_test, y_test) = coloured(), coloured(each=4, seed=1)
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    return {key: value for key, value in (arrays | changes).items() if value is not None}


def write_folder(root, names=("a", "b", "c"), each=6, size=8, seed=0):
    images, labels = coloured(len(names), each, size, seed)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{number:03}.png")
    return images, labels


def photo(height=60, width=90):
    """Smooth, colourful, and different under every turn and flip."""
    return Image.fromarray(pixels(3, 4, 3, seed=5)).resize(
        (width, height), Image.Resampling.BICUBIC
    )


def scene(seed, side=32):
    """A smooth picture with values under 100, unlike that of any other seed."""
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 100, (4, 4, 3), "uint8"))
    return np.array(coarse.resize((side, side), Image.Resampling.BILINEAR))


def save_image(path, image, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, *arguments, **options)
    return path


def write_scenes(root, names="abc", each=10, seed=0, side=16):
    """Class k is tinted in channel k. Returns the files."""
    tints = np.eye(3, dtype="uint8") * 150
    return [
        save_image(root / name / f"{k}{i:03}.png", scene([seed, k, i], side) + tints[k % 3])
        for k, name in enumerate(names)
        for i in range(each)
    ]


def colour_model(order):
    """Right on `write_scenes`, for pixels of 0-1: output j is the class tinted in `order[j]`."""
    pool = keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential([keras.Input((16, 16, 3)), pool, keras.layers.Dense(3, "softmax")])
    model.set_weights([8 * np.eye(3)[:, order], np.array([-0.1, 0, 0.1])])
    return model


def files_in(split):
    return {split.marks.files[row] for row in split.rows}
