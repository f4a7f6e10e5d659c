"""Models by name."""

import fnmatch
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Unpack

import keras

from mcn_keras.models.assemble import ModelOptions
from mcn_keras.models.backbones import VGG19, ResNet18, ResNeXt29
from mcn_keras.models.depth_study import LAYERS_PER_STAGE, MCN, Baseline
from mcn_keras.models.fast import MCNFast, MCNSmall
from mcn_keras.models.locality import KINDS, Locality
from mcn_keras.models.tabular import dense_mcn, series_mcn
from mcn_keras.suggest import did_you_mean


class Entry(NamedTuple):
    family: str
    build: Callable[..., keras.Model]
    summary: str


def _entries() -> dict[str, Entry]:
    entries = {
        "mcn_small": Entry("fast", MCNSmall, "the default for images: trains in minutes on a CPU"),
        "mcn_fast": Entry("fast", MCNFast, "wider than mcn_small, and more accurate"),
        "dense_mcn": Entry("tabular", dense_mcn, "the default for vectors"),
        "series_mcn": Entry("tabular", series_mcn, "the default for 1-D series"),
    }
    for name, build, kind in (("mcn", MCN, "MCN blocks"), ("baseline", Baseline, "convolutions")):
        for depth in LAYERS_PER_STAGE:
            summary = f"depth study: {depth} weight layers, ending in {kind}"
            entries[f"{name}{depth}"] = Entry("depth_study", partial(build, depth), summary)
    for backbone in (VGG19, ResNet18, ResNeXt29):
        title = backbone.__name__
        family = title.lower()
        entries[family] = Entry(family, backbone, f"{title} alone")
        for head, kind in (("conv", "convolutions"), ("mcn", "MCN blocks")):
            entries[f"{family}_{head}"] = Entry(
                family, partial(backbone, head), f"{title} and two {kind}"
            )
    for kind, summary in KINDS.items():
        entries[f"locality_{kind}"] = Entry(
            "locality", partial(Locality, kind), f"locality study: {summary}"
        )
    return entries


REGISTRY = _entries()


def list_models(pattern: str = "*") -> list[str]:
    """Names the registered models.

    Args:
        pattern: A shell-style pattern that the names must match.

    Returns:
        The names, for `create_model` and `train`.

    Example:

    ```python
    assert "resnet18_mcn" in mcn.list_models("resnet*")
    ```
    """
    return fnmatch.filter(REGISTRY, pattern.lower())


def find_entry(name: str) -> Entry:
    if name not in REGISTRY:
        raise ValueError(
            f"There is no model {name!r}.{did_you_mean(name, REGISTRY)} `mcn list` names them all."
        )
    return REGISTRY[name]


def create_model(name: str = "mcn_small", **options: Unpack[ModelOptions]) -> keras.Model:
    """Builds a registered model. One for images takes 0-255 pixels.

    Args:
        name: A name from `list_models`.
        **options: Such as `input_shape`, `class_names`, `weights`, `width` and `task`.
            `help(mcn.models.assemble.ModelOptions)` lists them all.

    Returns:
        An uncompiled `keras.Model`.

    Example:

    ```python
    model = mcn.create_model("resnet18_mcn", class_names=["cat", "dog"], input_shape=(64, 64, 3))
    ```
    """
    return find_entry(name).build(**options)
