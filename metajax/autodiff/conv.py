"""Translates JAX's stock convolution, in any layout, to the primitive of `conv_primitive`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, primitives

from metajax import trees
from metajax.autodiff.conv_forms import (
    INPUT,
    KERNEL,
    OUTPUT,
    Geometry,
    pad_images,
    reverse_geometry,
)
from metajax.autodiff.conv_primitive import conv_p


def can_replace(equation: JaxprEqn) -> bool:
    """Returns whether `equation` is a stock convolution that `evaluate_equation` computes."""
    if equation.primitive is not primitives.conv_general_dilated_p:
        return False
    avals = [cast(ShapedArray, x.aval) for x in (*equation.invars, *equation.outvars)]
    has_static_sizes = all(isinstance(size, int) and size for x in avals for size in x.shape)
    is_uniform = avals[0].dtype == avals[-1].dtype
    return has_static_sizes and is_uniform and avals[0].ndim > 2 and not has_explicit_axes(equation)


def has_explicit_axes(equation: JaxprEqn) -> bool:
    """Returns whether the result is explicitly sharded, so that reshaping needs a new sharding."""
    mesh = cast(ShapedArray, equation.outvars[0].aval).sharding.mesh
    return jax.sharding.AxisType.Explicit in mesh.axis_types


def _convolve(
    inputs: jax.Array, kernel: jax.Array, geometry: Geometry, input_dilation: tuple[int, ...]
) -> jax.Array:
    """Computes a channels-last convolution; a transposed one is the input role of a strided one."""
    if max(input_dilation) == 1:
        return conv_p.bind(inputs, kernel, result_role=OUTPUT, geometry=geometry)
    groups = jnp.flip(kernel, range(kernel.ndim - 2)).reshape(
        *kernel.shape[:-1], geometry.group_count, -1
    )
    strided = reverse_geometry(geometry)._replace(strides=input_dilation)
    flipped = groups.swapaxes(-1, -3).reshape(strided.shapes[KERNEL])
    return conv_p.bind(flipped, inputs, result_role=INPUT, geometry=strided)


def evaluate_equation(equation: JaxprEqn, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Computes a stock convolution's `equation` with `conv_p`."""
    params = equation.params
    specs, strides, dilation = (
        params["dimension_numbers"],
        params["window_strides"],
        params["rhs_dilation"],
    )
    # The stock gradient of a kernel is a convolution whose batch and channel axes are swapped.
    is_kernel_gradient = params["feature_group_count"] == 1 and (
        params["batch_group_count"] > 1 or specs.lhs_spec[0] > specs.lhs_spec[1]
    )
    # The array axes in channels-last order, with the taps first in a kernel.
    lhs_axes, rhs_axes, result_axes = [
        (b, *spatial, a) if is_kernel_gradient else (a, *spatial, b) for a, b, *spatial in specs
    ]
    if is_kernel_gradient:
        result_axes = (*specs.out_spec[2:], *specs.out_spec[:2])
        strides, dilation = dilation, strides
    else:
        rhs_axes = (*specs.rhs_spec[2:], specs.rhs_spec[1], specs.rhs_spec[0])
    first, second = jnp.transpose(lhs, lhs_axes), jnp.transpose(rhs, rhs_axes)
    input_dilation = params["lhs_dilation"]
    if max(input_dilation) > 1 and (is_kernel_gradient or max(strides) > 1):
        first = pad_images(first, ((0, 0, rate - 1) for rate in input_dilation))
        input_dilation = (1,)
    if trees.is_in_shard_map():
        first, second = (
            trees.match_varying_axes(first, second),
            trees.match_varying_axes(second, first),
        )
    shape = tuple(cast(ShapedArray, equation.outvars[0].aval).shape[axis] for axis in result_axes)
    geometry = Geometry(
        (first.shape, shape, second.shape)
        if is_kernel_gradient
        else (first.shape, second.shape, shape),
        strides,
        tuple((int(low), int(high)) for low, high in params["padding"]),
        dilation,
        params["precision"],
    )
    if is_kernel_gradient:
        result = conv_p.bind(first, second, result_role=KERNEL, geometry=geometry)
    else:
        result = _convolve(first, second, geometry, input_dilation)
    return jnp.moveaxis(result, range(result.ndim), result_axes)


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    **options: Any,
) -> jax.Array:
    """Computes `jax.lax.conv_general_dilated`, with fast CPU derivatives under `vmap`.

    Accepts the same arguments: any rank, kernel size, stride, padding, dilation, group count and
    layout. A convolution whose result has another dtype is passed to `jax.lax` unchanged.

    Args:
        lhs: the inputs; `(batch, in_channels, *spatial)` in the default layout.
        rhs: the kernel; `(out_channels, in_channels, *kernel_size)` in the default layout.

    Returns:
        An array of shape `(batch, out_channels, *output_size)` in the default layout.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metajax.models import conv_general_dilated
        >>> inputs, kernel = jnp.array([[[1.0, 2.0, 4.0]]]), jnp.array([[[-1.0, 1.0]]])
        >>> conv_general_dilated(inputs, kernel, (1,), "VALID").tolist()
        [[[1.0, 2.0]]]
    """
    convolve_with_lax: Callable[..., jax.Array] = functools.partial(
        lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        **options,
    )
    # Tracing validates the arguments, and resolves their defaults and abbreviations.
    equation = jax.make_jaxpr(convolve_with_lax)(lhs, rhs).eqns[-1]
    if not can_replace(equation):
        return convolve_with_lax(lhs, rhs)
    return evaluate_equation(equation, lhs, rhs)
