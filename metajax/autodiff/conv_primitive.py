"""A convolution that stays fast on CPUs under `vmap` and repeated differentiation.

`vmap` makes `lax.conv` grouped, and its gradients have other layouts, which XLA's CPU backend runs
tens of times slower inside loops. This module therefore defines a bilinear primitive, whose
transposes are the same primitive with another `result_role` (input, kernel or output). Derivatives
of every order, forward and reverse, are thus lowered by `conv_cpu` or `conv_accelerator`.
"""

import functools
from collections.abc import Sequence
from typing import Protocol, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from metajax.autodiff.conv_accelerator import compute_on_accelerator
from metajax.autodiff.conv_cpu import compute_on_cpu
from metajax.autodiff.conv_forms import INPUT, KERNEL, OUTPUT, Geometry


class _AxisData(Protocol):
    """The description of a `vmap` axis that JAX passes to a batching rule."""

    size: int


def _evaluate_abstract(
    first: ShapedArray, second: ShapedArray, *, result_role: int, geometry: Geometry
) -> ShapedArray:
    shape = geometry.shapes[result_role]
    return first.update(shape=first.shape[: -len(shape)] + shape, weak_type=False)


def _transpose_operand(
    operand_index: int,
    cotangent: jax.Array,
    *operands: jax.Array | ad.UndefinedPrimal,
    result_role: int,
    geometry: Geometry,
) -> jax.Array:
    roles = [role for role in range(3) if role != result_role]
    array_by_role = {result_role: cotangent, roles[1 - operand_index]: operands[1 - operand_index]}
    return conv_p.bind(
        *(array_by_role[role] for role in sorted(array_by_role)),
        result_role=roles[operand_index],
        geometry=geometry,
    )


def _batch_operands(
    axis_data: _AxisData,
    operands: Sequence[jax.Array],
    batch_axes: Sequence[int | None],
    *,
    result_role: int,
    geometry: Geometry,
) -> tuple[jax.Array, int | None]:
    if all(axis is None for axis in batch_axes):  # JAX calls this rule for unbatched operands too.
        return conv_p.bind(*operands, result_role=result_role, geometry=geometry), None
    if result_role != KERNEL and batch_axes[int(result_role == OUTPUT)] is None:
        # Tasks that share a kernel are one batch of images.
        index, image_axis = int(result_role == INPUT), -len(geometry.shapes[INPUT])
        images = jnp.moveaxis(operands[index], cast(int, batch_axes[index]), image_axis - 1)
        task_shape = images.shape[: image_axis - 1]
        merged = list(operands)
        merged[index] = images.reshape(*task_shape, -1, *images.shape[image_axis + 1 :])
        result = conv_p.bind(
            *merged,
            result_role=result_role,
            geometry=geometry.replace_image_count(merged[index].shape[image_axis]),
        )
        shape = (*task_shape, axis_data.size, *geometry.shapes[result_role])
        return result.reshape(shape), len(task_shape)
    first, second = (
        lax.broadcast(operand, (axis_data.size,))
        if axis is None
        else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, batch_axes, strict=True)
    )
    return conv_p.bind(first, second, result_role=result_role, geometry=geometry), 0


conv_p = Primitive("metajax_conv")
conv_p.def_impl(jax.jit(conv_p.bind, static_argnames=("result_role", "geometry")))
conv_p.def_abstract_eval(_evaluate_abstract)
ad.defbilinear(
    conv_p, functools.partial(_transpose_operand, 0), functools.partial(_transpose_operand, 1)
)
batching.fancy_primitive_batchers[conv_p] = _batch_operands
mlir.register_lowering(conv_p, mlir.lower_fun(compute_on_accelerator, multiple_results=False))
mlir.register_lowering(
    conv_p, mlir.lower_fun(compute_on_cpu, multiple_results=False), platform="cpu"
)
