"""The geometry of a convolution, and the operations that its lowerings are made of.

The roles `INPUT`, `KERNEL` and `OUTPUT` index the arrays of a convolution. The array at
`result_role` is computed from the other two, `first` and `second`, in that order. As an operand of
a transpose, the output is a cotangent. A tap is one spatial position of the kernel.
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from metajax.types import Shape

INPUT, KERNEL, OUTPUT = range(3)
MAX_UNROLLED_TAPS = 49  # Code for each tap of a larger kernel would take too long to compile.


class Geometry(NamedTuple):
    """The static parameters of a convolution. `shapes` are the input's, kernel's and output's."""

    shapes: tuple[Shape, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    precision: lax.PrecisionLike

    @property
    def group_count(self) -> int:
        """The number of groups of channels, each of which has its own filters."""
        return self.shapes[INPUT][-1] // self.shapes[KERNEL][-2]

    def replace_image_count(self, image_count: int) -> "Geometry":
        """Returns the geometry of the same convolution on `image_count` images."""
        input_shape, kernel_shape, output_shape = self.shapes
        shapes = (image_count, *input_shape[1:]), kernel_shape, (image_count, *output_shape[1:])
        return self._replace(shapes=shapes)


def convolve_with_lax(inputs: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    image_axes = (0, inputs.ndim - 1, *range(1, inputs.ndim - 1))
    dimension_numbers = lax.ConvDimensionNumbers(
        image_axes, (inputs.ndim - 1, inputs.ndim - 2, *range(inputs.ndim - 2)), image_axes
    )
    return lax.conv_general_dilated(
        inputs,
        kernel,
        geometry.strides,
        geometry.padding,
        None,
        geometry.dilation,
        dimension_numbers,
        geometry.group_count,
        precision=geometry.precision,
    )


def reverse_geometry(geometry: Geometry) -> Geometry:
    """Returns the geometry of the flipped-kernel convolution from outputs to inputs (stride 1)."""
    input_shape, (*kernel_size, _, filter_count), output_shape = geometry.shapes
    spans = (np.subtract(kernel_size, 1) * geometry.dilation).tolist()
    padding = tuple(
        (span - low, span - high) for span, (low, high) in zip(spans, geometry.padding, strict=True)
    )
    kernel_shape = (*kernel_size, filter_count // geometry.group_count, input_shape[-1])
    return geometry._replace(shapes=(output_shape, kernel_shape, input_shape), padding=padding)


def merge_groups(groups: jax.Array) -> jax.Array:
    """Maps `(groups, ..., channels)` to `(..., groups * channels)`, for an array of any role."""
    return lax.collapse(jnp.moveaxis(groups, 0, -2), -2)


def split_groups(array: jax.Array, group_count: int) -> jax.Array:
    """Computes the inverse of `merge_groups`."""
    return jnp.moveaxis(array.reshape(*array.shape[:-1], group_count, -1), -2, 0)


def pad_images(images: jax.Array, widths: Iterable[tuple[int, int, int]]) -> jax.Array:
    """Pads the spatial axes with zeros, by `(low, high, interior)` widths; negative ones crop."""
    return lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *widths, (0, 0, 0)])


def multiply_matrices(left: jax.Array, right: jax.Array, geometry: Geometry) -> jax.Array:
    # On a CPU, a bfloat16 product is fast only with a float32 result.
    result_dtype = jnp.float32 if left.dtype == jnp.bfloat16 else left.dtype
    return jnp.dot(left, right, precision=geometry.precision, preferred_element_type=result_dtype)


def slice_patches(images: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the `(taps * channels, pixels)` patches, by copying rows of each channel's plane."""
    planes = lax.optimization_barrier(lax.collapse(images, 0, -1).T).reshape(-1, *images.shape[:-1])
    # XLA only fuses a concatenation of a few operands, so each axis has its own.
    for axis in reversed(range(images.ndim - 2)):
        stride, dilation = geometry.strides[axis], geometry.dilation[axis]
        pad_widths = [(0, 0, 0)] * planes.ndim
        pad_widths[axis + 2] = (*geometry.padding[axis], 0)
        planes = lax.pad(planes, jnp.zeros((), planes.dtype), pad_widths)
        span = (geometry.shapes[OUTPUT][axis + 1] - 1) * stride + 1
        starts = range(0, geometry.shapes[KERNEL][axis] * dilation, dilation)
        taps = [lax.slice_in_dim(planes, start, start + span, stride, axis + 2) for start in starts]
        planes = jnp.concatenate(taps)
    return lax.collapse(planes, 1)


def _index_patches(geometry: Geometry) -> np.ndarray:
    """Returns the input pixel of each output pixel and tap, flattened; -1 stands for padding."""
    input_size = geometry.shapes[INPUT][1:-1]
    kernel_size, output_size = geometry.shapes[KERNEL][:-2], geometry.shapes[OUTPUT][1:-1]
    output_position, kernel_position = np.split(
        np.indices(output_size + kernel_size).reshape(2 * len(input_size), -1).T, 2, 1
    )
    position = (
        output_position * geometry.strides
        + kernel_position * geometry.dilation
        - [low for low, _ in geometry.padding]
    )
    indices = np.ravel_multi_index(tuple(position.T), input_size, mode="clip")
    return np.where(((position >= 0) & (position < input_size)).all(1), indices, -1)


def _take_rows(images: jax.Array, indices: np.ndarray) -> jax.Array:
    """Returns the rows `indices` of each `(rows, channels)` image, with zeros for -1."""
    rows = images.at[:, indices.clip(0).astype(np.int32)].get(mode="promise_in_bounds")
    return jnp.where(indices[None, :, None] < 0, 0, rows)


def take_patches(images: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the `(pixels, taps * channels)` patches, by copying each pixel's channels."""
    # The barrier keeps XLA from computing `images` again for each tap.
    pixels = lax.collapse(lax.optimization_barrier(images), 1, -1)
    row_size = math.prod(geometry.shapes[KERNEL][:-1])
    return _take_rows(pixels, _index_patches(geometry)).reshape(-1, row_size)


def scatter_patches(patches: jax.Array, geometry: Geometry) -> jax.Array:
    """Computes the transpose of `take_patches`, by a gather per pixel, which vectorises."""
    image_count, *input_size, channel_count = geometry.shapes[INPUT]
    pixel_indices = _index_patches(geometry)
    term_indices = np.argsort(pixel_indices, stable=True)[np.sum(pixel_indices < 0) :]
    pixel_indices = pixel_indices[term_indices]
    ranks = np.arange(len(pixel_indices)) - np.searchsorted(pixel_indices, pixel_indices)
    index_table = np.full((ranks.max(initial=0) + 1, math.prod(input_size)), -1)
    index_table[ranks, pixel_indices] = term_indices
    patches = patches.reshape(image_count, -1, channel_count)
    if len(index_table) > MAX_UNROLLED_TAPS:
        terms = _take_rows(patches, index_table.ravel())
        return terms.reshape(image_count, *index_table.shape, channel_count).sum(1)
    return functools.reduce(jnp.add, (_take_rows(patches, row) for row in index_table))
