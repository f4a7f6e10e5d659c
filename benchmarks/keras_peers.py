"""The same networks as a Keras user would write them, from stock layers in float32."""

import keras
from keras import layers, ops


def conv(x, filters, size=3, strides=1, **options):
    if not (rank := len(x.shape) - 2):
        return layers.Dense(filters)(x)
    return getattr(layers, f"Conv{rank}D")(filters, size, strides, "same", **options)(x)


def norm(x):
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)


def unit(x, filters, size=3, strides=1, groups=1, relu=True):
    x = norm(conv(x, filters, size, strides, groups=groups, use_bias=False))
    return layers.ReLU()(x) if relu else x


class Gamma(layers.Layer):
    def build(self, _):
        start = keras.initializers.Constant(0.01)
        self.alpha, self.beta = self.add_weight((), start), self.add_weight((), start)

    def call(self, z):
        return self.beta * ops.exp(self.alpha * z)


def block(x, skip, x0, linear=128, lower=256, strides=1):
    side = x.shape[1] // strides
    L, W, A, A_tilde = (
        conv(source, filters, strides=source.shape[1] // side)
        for source, filters in ((x, linear), (x, lower), (skip, lower), (x0, lower))
    )
    bottom = layers.Add()([Gamma()(A_tilde), layers.Maximum()([W, layers.LeakyReLU(0.15)(A)])])
    return layers.LeakyReLU(0.15)(norm(layers.Concatenate()([L, bottom])))


def depth_study(x, counts):
    for filters, count in zip((64, 128, 256), counts, strict=False):
        for _ in range(count):
            x = unit(x, filters)
        x = layers.MaxPooling2D()(x)
    skip = x0 = x
    for count in counts[3:]:
        for _ in range(count):
            skip, x = x, block(x, skip, x0)
        x = layers.MaxPooling2D()(x)
    return x


def basic(x, filters, strides):
    return unit(unit(x, filters, 3, strides), filters, relu=False)


def bottleneck(x, filters, strides):
    x = unit(unit(x, 2 * filters, 1), 2 * filters, 3, strides, groups=8)
    return unit(x, filters, 1, relu=False)


def headed(x, branch, widths, repeats, filters):
    maps = [unit(x, 64)]
    for stage, width in enumerate(widths):
        x = maps[-1]
        for repeat in range(repeats):
            strides = 2 if stage and not repeat else 1
            shortcut = x if x.shape[-1] == width else unit(x, width, 1, strides, relu=False)
            x = layers.ReLU()(layers.Add()([shortcut, branch(x, width, strides)]))
        maps.append(x)
    x0, skip, x = maps[-3:]
    return block(block(x, skip, x0, *filters), x, x0, *filters, strides=2)


def network(name):
    images = keras.Input((32, 32, 3))
    x = layers.Rescaling(1 / 64, -2)(images)
    if name == "resnet18_mcn":
        x = headed(x, basic, (64, 128, 256, 512), 2, (128, 256))
    elif name == "resnext29_mcn":
        x = headed(x, bottleneck, (256, 512, 1024), 3, (256, 1792))
    else:
        doubled = int(name.removeprefix("mcn")) - 6
        x = depth_study(x, [1] * (5 - doubled) + [2] * doubled)
    return keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))
