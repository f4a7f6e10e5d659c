"""Adding MCN blocks to any Keras model: `append_mcn` and `grow`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import keras
from keras import KerasTensor, layers

from mcn_keras.graph.copier import Copier
from mcn_keras.graph.names import HEAD_PREFIX, PREDICTIONS, in_head
from mcn_keras.graph.outputs import check_single_path, class_names_of, open_activation
from mcn_keras.graph.taps import Tap, TapFinder, Tensors
from mcn_keras.graph.trace import Call, tensors_in, trace
from mcn_keras.layers.geometry import positive_int
from mcn_keras.layers.types import Activation, Config
from mcn_keras.models import heads
from mcn_keras.models.files import ModelOrPath, load_model
from mcn_keras.models.heads import Taps
from mcn_keras.models.style import USUAL, BlockStyle


def append_mcn(
    model: ModelOrPath,
    classes: int | None = None,
    blocks: int = 2,
    taps: Sequence[str] | None = None,
    freeze: bool = True,
    *,
    filters: int | None = None,
    class_names: Sequence[str] | None = None,
    classifier_activation: Activation = "softmax",
    style: BlockStyle = USUAL,
) -> keras.Model:
    """A copy of a Functional or Sequential model with an MCN head. It takes the same inputs.

    Args:
        model: The model, which is left untouched, or a `.keras` file.
        classes: The classes of a new classifier, which replaces the model's own. With `None`,
            the head instead adds a correction to the model's output (before its activation),
            which starts at zero: the copy begins with exactly the same predictions.
        blocks: The number of blocks.
        taps: The names of the layers that give `x`, `skip` and `x0`. Default: the last feature
            map and the ends of the two stages before it.
        freeze: Whether to freeze the copied layers. Otherwise each keeps its `trainable` flag.
        filters: Each block's channels. Default: those of `x`, between 32 and 512.
        class_names: Names for the new classifier's classes. Sets `classes`.
        classifier_activation: The new classifier's activation; `None` gives logits.
        style: A `BlockStyle`, for other changes to the blocks.

    Returns:
        A new, uncompiled `keras.Model`.

    Example:

    ```python
    backbone = keras.applications.MobileNetV2((96, 96, 3), include_top=False, weights=None)
    model = mcn.append_mcn(backbone, class_names=["cat", "dog"])
    ```
    """
    style = replace(style, blocks=style.blocks or blocks)
    _check_filters(filters)

    def head(aligned: Taps) -> KerasTensor:
        size = filters or heads.default_filters(aligned[0].tensor)
        return heads.transfer_head("mcn", aligned, size, style)

    surgery = Surgery(load_model(model), freeze, demote_head=True)
    if classes is None and not class_names:
        return surgery.correct_output(taps, head)
    classes = heads.class_count(classes, class_names)
    return surgery.replace_top(taps, head, classes, classifier_activation, class_names)


def grow(
    model: ModelOrPath,
    *,
    freeze: bool = False,
    filters: int | None = None,
    style: BlockStyle = USUAL,
) -> keras.Model:
    """A copy of the model with one more MCN block, and exactly the same predictions.

    The block reads the last feature map and adds to it through a projection that starts at zero,
    so the function is unchanged in training mode too, whatever the normalisation statistics.

    Args:
        model: Any model that `append_mcn` takes.
        freeze: Whether to freeze all but the new block.
        filters: The block's channels. Default: those of the map it reads, between 32 and 512.
        style: A `BlockStyle`, for changes to the block.

    Returns:
        A new, uncompiled `keras.Model`.

    Example:

    ```python
    model, x = mcn.create_model("mcn_small"), np.full((1, 32, 32, 3), 128.0)
    deeper = mcn.grow(model)
    assert np.array_equal(deeper(x), model(x))
    ```
    """
    _check_filters(filters)
    if style.blocks not in (None, 1):
        raise ValueError(f"`grow` adds one block at a time. Received: blocks={style.blocks}")
    surgery = Surgery(load_model(model), freeze, demote_head=False)
    x = surgery.finder.features_behind(surgery.output)
    number = 1 + sum(call.operation.name.endswith("_grown") for call in surgery.graph.calls)
    prefix = f"{HEAD_PREFIX}growth{number}_"

    def add_block(aligned: Taps, features: KerasTensor) -> KerasTensor:
        size = filters or heads.default_filters(features)
        block = heads.transfer_head("mcn", aligned, size, replace(style, blocks=1), prefix)
        return _corrected(features, block, f"{prefix}projection", f"{prefix}grown")

    return surgery.insert(x, surgery.finder.after_last_block(x), add_block, prefix, surgery.name)


def _check_filters(filters: int | None) -> None:
    if filters is not None and positive_int("filters", filters) < 4:
        raise ValueError(f"`filters` must be at least 4. Received: {filters=}")


class Surgery:
    """Builds new models from copies of one model's layers."""

    def __init__(self, model: keras.Model, freeze: bool, demote_head: bool) -> None:
        self.graph = trace(model)
        check_single_path(model)
        for call in self.graph.calls:
            if getattr(call.operation, "data_format", None) == "channels_first" and not isinstance(
                call.operation, layers.Cropping2D
            ):
                raise ValueError(
                    f"{call.operation.name!r} is channels-first; blocks are channels-last."
                )
            if hasattr(call.operation, "get_vocabulary"):
                raise ValueError(
                    f"{call.operation.name!r} holds a vocabulary, which cannot be copied. Pass "
                    "the part of the model that follows it."
                )
        self.name, self.class_names = model.name, class_names_of(model)
        self.output = tensors_in(self.graph.output)[0]
        self.finder = TapFinder(self.graph)
        self.freeze, self.demote_head = freeze, demote_head

    def replace_top(
        self,
        names: Sequence[str] | None,
        head: Callable[[Taps], KerasTensor],
        classes: int,
        activation: Activation,
        class_names: Sequence[str] | None,
    ) -> keras.Model:
        tensors = self._taps(names, self.finder.features_behind(self.output))
        inputs = self.graph.new_input()
        copies = self.graph.up_to(tensors).replay(inputs, self.copying())
        features = heads.global_pool(head(self._aligned(tensors, copies, HEAD_PREFIX)))
        output = heads.classifier(features, classes, activation, class_names)
        return keras.Model(inputs, output, name=f"{self.name}_mcn")

    def correct_output(
        self, names: Sequence[str] | None, head: Callable[[Taps], KerasTensor]
    ) -> keras.Model:
        self.graph, site = open_activation(self.graph)
        self.finder = TapFinder(self.graph)
        is_map = len(site.shape) > 2 and site.shape[1:-1] != (1,) * (len(site.shape) - 2)
        tensors = self._taps(names, site if is_map else self.finder.features_behind(site))
        if is_map and tensors[0].shape[:-1] != site.shape[:-1]:
            raise ValueError(
                f"To correct an output of shape {site.shape}, the first tap must have its size. "
                f"It has shape {tensors[0].shape}."
            )

        def correct(aligned: Taps, output: KerasTensor) -> KerasTensor:
            features = head(aligned) if is_map else heads.global_pool(head(aligned))
            return _corrected(output, features, f"{HEAD_PREFIX}correction", f"{HEAD_PREFIX}sum")

        return self.insert(site, tensors, correct, HEAD_PREFIX, f"{self.name}_mcn")

    def insert(
        self,
        site: KerasTensor,
        tensors: Tensors,
        change: Callable[[Taps, KerasTensor], KerasTensor],
        prefix: str,
        name: str,
    ) -> keras.Model:
        """A copy in which `change(taps, site)` stands for `site`."""
        inputs, apply = self.graph.new_input(), self.copying()
        before = self.graph.up_to([*tensors, site])
        values = before.run(inputs, apply)
        if any(x is site for call in before.calls for x in call.inputs):
            raise ValueError("The taps must come before the model's output layer.")
        copies = [values[id(tensor)] for tensor in tensors]
        values[id(site)] = change(self._aligned(tensors, copies, prefix), values[id(site)])
        model = keras.Model(inputs, self.graph.replay(inputs, apply, known=values), name=name)
        if self.class_names and not class_names_of(model):
            model.class_names = self.class_names
        return model

    def _taps(self, names: Sequence[str] | None, x: KerasTensor) -> Tensors:
        return self.finder.around(x) if names is None else self.finder.named(names)

    def _aligned(self, tensors: Tensors, copies: Sequence[KerasTensor], prefix: str) -> Taps:
        skip, x0 = (
            self.finder.pooling(tensors[i], tensors[0]).apply(copies[i], f"{prefix}{name}_pool")
            for i, name in ((1, "skip"), (2, "x0"))
        )
        return Tap(copies[0], 2), skip, x0

    def copying(self) -> Copier:
        def changes(call: Call) -> Config:
            layer, found = call.operation, {}
            if self.demote_head and in_head(layer) and layer.name != PREDICTIONS:
                found["name"] = f"base_{layer.name}"
            frozen = self.freeze and isinstance(layer, layers.Layer)
            return found | ({"trainable": False} if frozen else {})

        return Copier(changes)


def _corrected(x: KerasTensor, features: KerasTensor, projection: str, name: str) -> KerasTensor:
    """`x`, plus a projection of `features` that starts at zero."""
    options = {"use_bias": False, "kernel_initializer": "zeros", "name": projection}
    policy = x.dtype if x.dtype in ("float32", "float64") else f"mixed_{x.dtype}"
    correction = layers.Dense(x.shape[-1], dtype=policy, **options)(features)
    if len(correction.shape) < len(x.shape):
        correction = layers.Reshape(x.shape[1:], dtype=policy, name=f"{name}_shape")(correction)
    return layers.Add(dtype=policy, name=name)([x, correction])
