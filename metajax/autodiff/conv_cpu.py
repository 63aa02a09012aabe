"""The CPU's lowering of a convolution and its transposes.

XLA's CPU backend is fast only on matrix products, fused loops, and an ungrouped, channels-last
forward convolution. `compute_on_cpu` emits only these, on blocks that fit a core's cache.
"""

import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from metajax import trees
from metajax.autodiff import winograd
from metajax.autodiff.blocks import map_blocks, sum_blocks
from metajax.autodiff.conv_forms import (
    INPUT,
    KERNEL,
    MAX_UNROLLED_TAPS,
    OUTPUT,
    Geometry,
    convolve_with_lax,
    merge_groups,
    multiply_matrices,
    pad_images,
    reverse_geometry,
    scatter_patches,
    slice_patches,
    split_groups,
    take_patches,
)

MIN_NATIVE_CHANNELS = 8  # Below this, XLA's own kernel cannot fill its vector registers.
_BLOCK_PIXELS = 1500  # The patches of this many pixels fit in a core's cache.
_THIN_BLOCK_PIXELS = 8000  # The same, below `MIN_NATIVE_CHANNELS`.
_MAX_BATCHED_PATCH_ELEMENTS = 2**23  # Of all tasks; about the size of the shared cache.

type Form = Callable[[jax.Array, jax.Array, int, Geometry], jax.Array]
"""`(first, second, result_role, geometry) -> result`, in any shape of the result's size."""


def _compute_with_patches(
    first: jax.Array, second: jax.Array, result_role: int, geometry: Geometry
) -> jax.Array:
    """Computes the array at `result_role` as one matrix product for each block of images."""
    *kernel_size, channel_count, _ = geometry.shapes[KERNEL]
    is_thin = channel_count < MIN_NATIVE_CHANNELS

    def compute_block(first: jax.Array, second: jax.Array) -> jax.Array:
        block_geometry = geometry.replace_image_count(
            len(second if result_role == INPUT else first)
        )
        rows = lax.collapse(second, 0, -1)
        if result_role == INPUT:
            patches = multiply_matrices(rows, lax.collapse(first, 0, -1).T, geometry)
            result = scatter_patches(patches, block_geometry)
        else:
            # With few channels, only planar patches are gathered in vectors.
            uses_planes = is_thin and sum(kernel_size) <= MAX_UNROLLED_TAPS
            patches = (
                slice_patches(first, geometry).T if uses_planes else take_patches(first, geometry)
            )
            result = multiply_matrices(
                patches if result_role == OUTPUT else patches.T, rows, geometry
            )
        return result.reshape(block_geometry.shapes[result_role])

    pixel_count = math.prod(geometry.shapes[OUTPUT][1:-1])
    block_size = (_THIN_BLOCK_PIXELS if is_thin else _BLOCK_PIXELS) / pixel_count
    if result_role == KERNEL:
        return sum_blocks(compute_block, (first, second), block_size)
    if result_role == INPUT:
        return map_blocks(functools.partial(compute_block, first), second, block_size)
    return map_blocks(lambda inputs: compute_block(inputs, second), first, block_size)


def _compute_depthwise(
    first: jax.Array, second: jax.Array, result_role: int, geometry: Geometry
) -> jax.Array:
    """Computes the array at `result_role` as a sum over taps; each channel has one filter."""
    first, second = trees.widen_floats((first, second))
    if result_role == INPUT:
        rank = len(geometry.strides)
        # The trailing zeros cover the inputs beyond the last window.
        cotangent = pad_images(second, ((0, stride - 1, stride - 1) for stride in geometry.strides))
        reverse = reverse_geometry(geometry)._replace(strides=(1,) * rank)
        return _compute_depthwise(cotangent, jnp.flip(first, range(rank)), OUTPUT, reverse)
    pad_widths = [(low, high, 0) for low, high in geometry.padding]
    kernel_size, output_size = geometry.shapes[KERNEL][:-2], geometry.shapes[OUTPUT][1:-1]

    def slice_taps(inputs: jax.Array) -> list[jax.Array]:
        # Without the barrier, each tap of the fused loop would test for padding.
        padded = lax.optimization_barrier(pad_images(inputs, pad_widths))
        slices_by_axis = (
            [
                slice(start, start + (size - 1) * stride + 1, stride)
                for start in range(0, tap_count * dilation, dilation)
            ]
            for tap_count, size, stride, dilation in zip(
                kernel_size, output_size, geometry.strides, geometry.dilation, strict=True
            )
        )
        return [padded[:, *slices] for slices in itertools.product(*slices_by_axis)]

    def compute_outputs(inputs: jax.Array) -> jax.Array:
        weights = second.reshape(-1, *[1] * (inputs.ndim - 1), inputs.shape[-1])
        return functools.reduce(jnp.add, map(jnp.multiply, slice_taps(inputs), weights))

    def compute_kernel(inputs: jax.Array, cotangent: jax.Array) -> jax.Array:
        return jnp.stack([(x * cotangent).sum(range(x.ndim - 1)) for x in slice_taps(inputs)])

    block_size = _BLOCK_PIXELS / math.prod(output_size)
    if result_role == KERNEL:
        return sum_blocks(compute_kernel, (first, second), block_size)
    return map_blocks(compute_outputs, first, block_size)


def _compute_groups(
    first: jax.Array, second: jax.Array, result_role: int, geometry: Geometry
) -> jax.Array:
    """Computes each group as a task. Every array has its groups along the last axis."""
    shapes = tuple((*shape[:-1], shape[-1] // geometry.group_count) for shape in geometry.shapes)
    first, second = (split_groups(x, geometry.group_count) for x in (first, second))
    result = compute_on_cpu(
        first, second, result_role=result_role, geometry=geometry._replace(shapes=shapes)
    )
    return merge_groups(result)


def _compute_at_unit_stride(
    first: jax.Array, second: jax.Array, result_role: int, geometry: Geometry
) -> jax.Array:
    """Computes the array at `result_role` in Winograd's form, or as XLA's own convolution."""
    if result_role == KERNEL:
        return winograd.compute_kernel_gradient(first, second, geometry)
    convolve = (
        winograd.compute_outputs if winograd.is_faster(geometry, first.dtype) else convolve_with_lax
    )
    if result_role == OUTPUT:
        return convolve(first, second, geometry)
    return convolve(second, jnp.flip(first, range(first.ndim - 2)).mT, reverse_geometry(geometry))


def _choose_form(result_role: int, geometry: Geometry, dtype: DTypeLike) -> Form:
    """Returns the fastest form for one task."""
    *kernel_size, channel_count, filter_count = geometry.shapes[KERNEL]
    if geometry.group_count > 1:
        is_depthwise = channel_count == 1 and filter_count == geometry.group_count
        has_few_taps = math.prod(kernel_size) <= MAX_UNROLLED_TAPS
        return _compute_depthwise if is_depthwise and has_few_taps else _compute_groups
    is_matrix_product = max(kernel_size) <= 1
    if max(geometry.strides) > 1 or channel_count < MIN_NATIVE_CHANNELS or is_matrix_product:
        return _compute_with_patches
    if result_role == KERNEL and not winograd.is_faster(geometry, dtype):
        return _compute_with_patches
    return _compute_at_unit_stride


def compute_on_cpu(
    first: jax.Array, second: jax.Array, *, result_role: int, geometry: Geometry
) -> jax.Array:
    """Computes the array at `result_role` from the other two. Extra leading axes index tasks."""
    form, shape = _choose_form(result_role, geometry, first.dtype), geometry.shapes[result_role]

    def compute_task(operands: tuple[jax.Array, ...]) -> jax.Array:
        return (
            form(operands[0], operands[1], result_role, geometry).reshape(shape).astype(first.dtype)
        )

    if not (task_shape := first.shape[: -len(shape)]):
        return compute_task((first, second))
    operands = tuple(lax.collapse(x, 0, len(task_shape)) for x in (first, second))
    patch_size = math.prod((*geometry.shapes[OUTPUT][:-1], *geometry.shapes[KERNEL][:-1]))
    if (
        form is _compute_with_patches
        and math.prod(task_shape) * patch_size <= _MAX_BATCHED_PATCH_ELEMENTS
    ):
        results = jax.vmap(compute_task)(operands)  # XLA's threads share one batched product.
    else:
        results = lax.map(compute_task, operands)  # `vmap` would make a convolution grouped.
    return results.reshape(*task_shape, *shape)
