"""Keras layers. This subpackage depends on Keras alone."""

from mcn_keras.layers.batch_norm import BatchNorm
from mcn_keras.layers.block import MCNBlock
from mcn_keras.layers.fast_conv import FastConv2D
from mcn_keras.layers.graph_level import GraphLevel
from mcn_keras.layers.grouped_conv import GroupedConv2D
from mcn_keras.layers.locally_connected import LocallyConnected1D, LocallyConnected2D
from mcn_keras.layers.named_classes import NamedClasses

__all__ = [
    "BatchNorm",
    "FastConv2D",
    "GraphLevel",
    "GroupedConv2D",
    "LocallyConnected1D",
    "LocallyConnected2D",
    "MCNBlock",
    "NamedClasses",
]
