"""Keras layers. This subpackage depends on Keras alone."""

from mcn_keras.layers.batch_norm import BatchNorm
from mcn_keras.layers.block import MCNBlock
from mcn_keras.layers.fast_conv import FastConv2D
from mcn_keras.layers.grouped_conv import GroupedConv2D
from mcn_keras.layers.named_classes import NamedClasses

__all__ = ["BatchNorm", "FastConv2D", "GroupedConv2D", "MCNBlock", "NamedClasses"]
