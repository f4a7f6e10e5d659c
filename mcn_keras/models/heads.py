"""What follows a backbone: MCN blocks, or the convolutions they are compared with; a classifier.

Every layer made here is named `head_*`, which is how a head is told from its backbone.
"""

import math
from collections.abc import Sequence

from keras import KerasTensor, layers

from mcn_keras.graph.names import HEAD_PREFIX, LOGITS, OUTPUT_UNITS, POOL, PREDICTIONS, VALUES
from mcn_keras.graph.taps import Tap
from mcn_keras.layers import BatchNorm, MCNBlock, NamedClasses
from mcn_keras.layers.geometry import positive_int
from mcn_keras.layers.types import Activation, Config
from mcn_keras.models.parts import conv, conv_norm_relu, he_initializer, norm_relu
from mcn_keras.models.style import BlockStyle

HEADS = (None, "conv", "mcn")
# The authors' 0.01 and 0.01 leave x0 almost unheard in a short run.
LIVELY_GAMMA = {"alpha_initializer": 0.5, "beta_initializer": 1.0}
# Wide, deep features are the easiest to memorise the training set from.
DROPOUT, MIN_DROPPED_CHANNELS = 0.4, 256

type Taps = tuple[Tap, Tap, Tap]
"""`x`, `skip` and `x0`, in the order of a block's inputs."""


def wired_block(
    taps: Taps, name: str, style: BlockStyle, strides: int = 1, **options: object
) -> Tap:
    """An MCN block whose strides come from its taps, so that image sizes may be unknown."""
    x, skip, x0 = style.inputs(*taps)
    stride = x.stride * strides
    block = MCNBlock(
        strides=strides,
        skip_strides=stride // skip.stride,
        x0_strides=stride // x0.stride,
        kernel_initializer=he_initializer(),
        name=name,
        **style.options(options),
    )
    return Tap(block([x.tensor, skip.tensor, x0.tensor]), stride)


def _blocks(taps: Taps, forms: Sequence[Config], prefix: str, style: BlockStyle) -> KerasTensor:
    """A block for each form. Each takes the previous block's input as its `skip`."""
    x, skip, x0 = taps
    for number, form in enumerate(forms, start=1):
        skip, x = x, wired_block((x, skip, x0), f"{prefix}mcn{number}", style, **form)
    return x.tensor


def paper_head(
    head: str, taps: Taps, linear_filters: int, max_filters: int, style: BlockStyle
) -> KerasTensor:
    """The authors' two layers, `"mcn"` or `"conv"`, of which the second strides.

    With `style.taps`, the convolutions read what the blocks read, and have as many weights.
    """
    if head == "mcn":
        form = {"linear_filters": linear_filters, "max_filters": max_filters}
        forms = [form] * ((style.blocks or 2) - 1) + [form | {"strides": 2}]
        return _blocks(taps, forms, HEAD_PREFIX, style)
    filters = linear_filters + max_filters
    if not style.taps:
        x = conv_norm_relu(taps[0].tensor, filters, f"{HEAD_PREFIX}conv1")
        return conv_norm_relu(x, filters, f"{HEAD_PREFIX}conv2", strides=2)
    deep, middle, early = (tap.tensor.shape[-1] for tap in taps)
    budget = (deep + filters) * filters + (middle + deep + 2 * early) * max_filters
    filters = _filters_for(9 * budget, 9 * (2 * deep + middle + 2 * early))
    stride = taps[0].stride
    first = _summed([(tap, 3) for tap in taps], filters, stride, f"{HEAD_PREFIX}conv1")
    reads = [(tap, 3) for tap in (Tap(first, stride), taps[0], taps[2])]
    return _summed(reads, filters, 2 * stride, f"{HEAD_PREFIX}conv2")


def _filters_for(budget: int, fan_in: int) -> int:
    """With which `fan_in` weights a filter, and a square 3x3 convolution, use up the budget."""
    return max(round((math.sqrt(fan_in**2 + 36 * budget) - fan_in) / 18), 1)


def _summed(reads: Sequence[tuple[Tap, int]], filters: int, stride: int, name: str) -> KerasTensor:
    """One convolutional layer that reads several maps, each with a kernel size of its own."""
    parts = [
        conv(tap.tensor, filters, f"{name}_{number}", size, stride // tap.stride)
        for number, (tap, size) in enumerate(reads, start=1)
    ]
    return norm_relu(layers.Add(name=name)(parts) if len(parts) > 1 else parts[0], name)


def transfer_head(
    head: str, taps: Taps, filters: int, style: BlockStyle, prefix: str = HEAD_PREFIX
) -> KerasTensor:
    """Our head for a trained backbone, whose `skip` and `x0` are at most twice the size of `x`.

    `head` is `"mcn"`, or `"conv"`, a control with as many weights: two convolutions of `x`, or
    with `style.taps` of all three taps.
    """
    # Backbones' activations come in any scale, and `exp` needs a known one.
    x, skip, x0 = (
        Tap(BatchNorm(center=False, scale=False, name=f"{prefix}{name}_bn")(tap.tensor), tap.stride)
        for name, tap in zip(("x", "skip", "x0"), taps, strict=True)
    )
    if x.tensor.shape[-1] >= MIN_DROPPED_CHANNELS:
        x = Tap(layers.Dropout(DROPOUT, name=f"{prefix}x_dropout")(x.tensor), x.stride)
    linear, lower = filters // 4, filters - filters // 4
    if head == "mcn":
        shared = {"linear_filters": linear, "max_filters": lower, "x0_kernel_size": 3}
        first = shared | LIVELY_GAMMA | {"kernel_size": 1, "skip_kernel_size": 3}
        later = shared | LIVELY_GAMMA | {"kernel_size": 3, "skip_kernel_size": 1}
        return _blocks((x, skip, x0), [first] + [later] * ((style.blocks or 2) - 1), prefix, style)

    deep, middle, early = (tap.tensor.shape[-1] for tap in (x, skip, x0))
    budget = deep * (filters + lower) + 9 * (middle + 2 * early) * lower + 9 * filters**2
    reads = [(x, 1), (skip, 3), (x0, 3)] if style.taps else [(x, 3)]
    filters = _filters_for(budget, sum(tap.tensor.shape[-1] * size**2 for tap, size in reads))
    return conv_norm_relu(
        _summed(reads, filters, x.stride, f"{prefix}conv1"), filters, f"{prefix}conv2"
    )


def default_filters(x: KerasTensor) -> int:
    return min(max(x.shape[-1], 32), 512)


def class_count(classes: int | None, names: Sequence[str] | None) -> int:
    if names and (isinstance(names, str) or len(set(names)) < len(names)):
        raise ValueError(f"`class_names` must be a list without repeats. Received: {names!r}")
    if names and classes not in (None, len(names)):
        raise ValueError(f"Received {len(names)} class names, but {classes=}")
    return len(names) if names else positive_int("classes", classes)


def global_pool(x: KerasTensor, pooling: str = "avg") -> KerasTensor:
    if len(x.shape) == 2:
        return x
    kind = {"avg": "Average", "max": "Max"}[pooling]
    return getattr(layers, f"Global{kind}Pooling{len(x.shape) - 2}D")(name=POOL)(x)


def classifier(
    features: KerasTensor, classes: int, activation: Activation, names: Sequence[str] | None = None
) -> KerasTensor:
    """A dense layer and its activation, in float32 under any policy."""
    logits = layers.Dense(classes, dtype="float32", name=LOGITS)(features)
    return predictions(logits, activation, names)


def predictions(
    logits: KerasTensor, activation: Activation, names: Sequence[str] | None
) -> KerasTensor:
    options = {"activation": activation, "dtype": "float32", "name": PREDICTIONS}
    return (NamedClasses(names, **options) if names else layers.Activation(**options))(logits)


def in_units(x: KerasTensor) -> KerasTensor:
    """A regression's ending. Training sets its scale, so that the layers before it stay near 1."""
    x = layers.Rescaling(1.0, dtype="float32", name=OUTPUT_UNITS)(x)
    return layers.Activation("linear", dtype="float32", name=VALUES)(x)
