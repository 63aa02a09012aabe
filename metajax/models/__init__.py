"""Flax networks for few-shot learning, and their CPU-optimised layers."""

from metajax.autodiff.conv import conv_general_dilated
from metajax.models.layers import BatchNorm, Conv, max_pool
from metajax.models.networks import MLP, Conv4, PyramidConv4, ResNet12, WideConv4

__all__ = [
    "MLP",
    "BatchNorm",
    "Conv",
    "Conv4",
    "PyramidConv4",
    "ResNet12",
    "WideConv4",
    "conv_general_dilated",
    "max_pool",
]
