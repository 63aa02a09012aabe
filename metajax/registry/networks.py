"""The entries of the built-in networks. Builders import Flax, which `import metajax` does not."""

import functools
from typing import Any

import jax

from metajax.model_wrappers import lift
from metajax.registry.entries import NetworkEntry
from metajax.registry.options import Options, advanced_option
from metajax.types import Network, Params, Shape

_CIFAR_SIZE = 32
_MIN_DOWNSCALED_SIZE = 32


class WidthOptions(Options):
    """The options of a network with one width."""

    filters: int = advanced_option(
        64, "The width of an MLP, or of the first of four blocks.", minimum=1
    )


class ConvolutionOptions(Options):
    """The options of a convolutional network."""

    bn_momentum: float = advanced_option(
        0.0, "Batch norm's momentum; 0 keeps the last batch's statistics.", maximum=1
    )
    dtype: str = advanced_option(
        "float32", "The dtype that convolutions compute in.", choices=("float32", "bfloat16")
    )

    def get_compute_dtype(self) -> str | None:
        """Returns a module's `dtype`, where `None` follows the inputs."""
        return None if self.dtype == "float32" else self.dtype


class Conv4Options(ConvolutionOptions, WidthOptions):
    """The options of the four-block networks."""


class PyramidOptions(Conv4Options):
    """The options of the four-block network whose width doubles in each block."""

    filters: int = 32


class DropoutOptions(ConvolutionOptions):
    """The options of the convolutional networks that have dropout."""

    dropout: float = advanced_option(0.0, "The dropout rate.", maximum=0.99)


def _build_conv4(options: Conv4Options, input_shape: Shape, **variant: Any) -> Network:
    from metajax.models import Conv4

    return lift(Conv4(options.bn_momentum, options.get_compute_dtype(), options.filters, **variant))


def _build_pyramid(options: PyramidOptions, input_shape: Shape) -> Network:
    from metajax.models import PyramidConv4

    downscale = max(1, min(input_shape[:2]) // _MIN_DOWNSCALED_SIZE)
    return lift(
        PyramidConv4(options.bn_momentum, options.get_compute_dtype(), options.filters, downscale)
    )


def _build_wide_conv4(options: DropoutOptions, input_shape: Shape) -> Network:
    from metajax.models import WideConv4

    return lift(
        WideConv4(options.bn_momentum, options.get_compute_dtype(), dropout=options.dropout)
    )


def _build_resnet12(options: DropoutOptions, input_shape: Shape) -> Network:
    from metajax.models import ResNet12

    module = ResNet12(
        options.bn_momentum,
        options.get_compute_dtype(),
        dropout=options.dropout,
        block_size=5 if input_shape[0] > _CIFAR_SIZE else 2,
    )
    return lift(module)


def _build_mlp(options: WidthOptions, input_shape: Shape, **variant: Any) -> Network:
    from metajax import models

    return lift(models.MLP((options.filters, options.filters), **variant))


def _flatten_inputs(params: Params, inputs: jax.Array) -> jax.Array:
    return jax.lax.collapse(inputs, 1)


def _make_conv4_entry(**variant: Any) -> NetworkEntry[Conv4Options]:
    build = functools.partial(_build_conv4, **variant)
    return NetworkEntry(Conv4Options, build, requires_images=True)


CONV4 = _make_conv4_entry()
STRIDED = _make_conv4_entry(strided=True)
MAML_CONV4 = _make_conv4_entry(use_scale=False)
MAML_STRIDED = _make_conv4_entry(strided=True, use_scale=False, average=True)
REPTILE_CONV4 = _make_conv4_entry(round_up=True)
PYRAMID = NetworkEntry(PyramidOptions, _build_pyramid, requires_images=True)
WIDE = NetworkEntry(DropoutOptions, _build_wide_conv4, requires_images=True)
RESNET12 = NetworkEntry(DropoutOptions, _build_resnet12, requires_images=True)
MLP = NetworkEntry(WidthOptions, _build_mlp)
MAML_MLP = NetworkEntry(
    WidthOptions,
    functools.partial(_build_mlp, kernel_init=jax.nn.initializers.truncated_normal(0.01)),
)
IDENTITY = NetworkEntry(Options, lambda options, input_shape: lift(_flatten_inputs, {}))
