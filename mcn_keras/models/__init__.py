"""Architectures, the registry, and their weights."""

from mcn_keras.models.append import append_mcn, grow
from mcn_keras.models.backbones import VGG19, ResNet18, ResNeXt29
from mcn_keras.models.compositional import (
    DAGNetwork,
    DenseMCN,
    ShallowNetwork,
    TreeNetwork,
    match_parameters,
)
from mcn_keras.models.dag import DAG
from mcn_keras.models.depth_study import MCN, Baseline
from mcn_keras.models.fast import MCNFast, MCNSmall
from mcn_keras.models.locality import Locality
from mcn_keras.models.registry import create_model, list_models
from mcn_keras.models.style import BlockStyle

__all__ = [
    "DAG",
    "MCN",
    "VGG19",
    "Baseline",
    "BlockStyle",
    "DAGNetwork",
    "DenseMCN",
    "Locality",
    "MCNFast",
    "MCNSmall",
    "ResNeXt29",
    "ResNet18",
    "ShallowNetwork",
    "TreeNetwork",
    "append_mcn",
    "create_model",
    "grow",
    "list_models",
    "match_parameters",
]
