"""Winograd's F(m, 3) along each spatial axis (Lavin and Gray, https://arxiv.org/abs/1509.09308).

A tile of `m + 2` inputs and a kernel of 3 taps give `m` outputs from `m + 2` multiplications, not
`3 * m`. The transformed arrays have the layout `(points, tiles, channels)`, so that all these
multiplications are one batched matrix product.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from metajax.autodiff.blocks import map_blocks, sum_blocks
from metajax.autodiff.conv_forms import KERNEL, OUTPUT, Geometry, pad_images

_TAP_COUNT = 3
# The interpolation points besides infinity. Pairs of opposite sign keep the transforms sparse. The
# relative error in float32 is 6e-7, 2e-6 and 2e-6 at 64 channels.
_POINTS_BY_TILE_SIZE = {
    4: (0, 0.75, -0.75, 1.5, -1.5),
    5: (0, 0.5, -0.5, 1, -1, 2),
    6: (0, 0.5, -0.5, 1, -1, 2, -2),
}
# The transforms of a block stay in cache; fewer tiles would not amortise reading the kernel.
_BLOCK_ELEMENTS, _MIN_BLOCK_TILES, _BLOCK_FILTERS = 2**14, 128, 64
# Measured costs of transforming one element, in multiplications of the matrix product.
_TILE_COST_PER_POINT, _KERNEL_COST = 4, 20
_MIN_SAVED_MULTIPLICATIONS = 2**24  # A smaller saving does not repay the longer compilation.


def _combine_arrays(matrix: np.ndarray, arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Returns `matrix @ arrays`, stacked along `axis`, as sums that XLA fuses and vectorises."""
    term_rows = (
        [weight * x for weight, x in zip(row, arrays, strict=True) if abs(weight) > 1e-9]
        for row in matrix.tolist()
    )
    return jnp.stack([functools.reduce(jnp.add, terms) for terms in term_rows], axis)


class _Tiling:
    """The transforms of a convolution whose outputs are cut into tiles of side `tile_size`."""

    def __init__(self, geometry: Geometry, tile_size: int) -> None:
        self.geometry, self.tile_size = geometry, tile_size
        image_count, *self.output_size, filter_count = geometry.shapes[OUTPUT]
        self.rank, self.point_count = len(self.output_size), tile_size + _TAP_COUNT - 1
        self.tile_counts = [math.ceil(size / tile_size) for size in self.output_size]
        self.total_tile_count = image_count * math.prod(self.tile_counts)
        # The loop is over blocks of the operand whose transform is larger.
        self.splits_filters = filter_count > self.total_tile_count
        block_tile_count = max(_BLOCK_ELEMENTS / max(geometry.shapes[KERNEL]), _MIN_BLOCK_TILES)
        self.block_image_count = block_tile_count / math.prod(self.tile_counts)

    def estimate_cost(self) -> int:
        """Returns the time of a convolution, in multiplications of a matrix product."""
        channel_count, filter_count = self.geometry.shapes[KERNEL][-2:]
        tile_cost = _TILE_COST_PER_POINT * self.point_count * (channel_count + filter_count)
        product_cost = (self.total_tile_count + _KERNEL_COST) * channel_count * filter_count
        return self.point_count**self.rank * (product_cost + self.total_tile_count * tile_cost)

    def _make_vandermonde(self, coefficient_count: int) -> np.ndarray:
        """Returns the matrix that evaluates a polynomial at each point, and at infinity."""
        rows = np.vander(_POINTS_BY_TILE_SIZE[self.tile_size], coefficient_count, increasing=True)
        return np.vstack([rows, np.eye(coefficient_count)[-1]])

    def _make_kernel_matrix(self, dtype: DTypeLike) -> np.ndarray:
        # One product by the Kronecker power is as fast as sums of slices, and needs no compilation.
        matrix = functools.reduce(np.kron, [self._make_vandermonde(_TAP_COUNT)] * self.rank)
        matrix = matrix.reshape(*[self.point_count] * self.rank, -1)
        # A tile's points have the last spatial axis first.
        return matrix.reshape(-1, matrix.shape[-1], order="F").astype(dtype)

    def _transform_tiles(
        self, matrix: np.ndarray, images: jax.Array, low_padding: Sequence[int]
    ) -> jax.Array:
        span = matrix.shape[1]
        last_starts = [(count - 1) * self.tile_size for count in self.tile_counts]
        limits = zip(low_padding, last_starts, images.shape[1:-1], strict=True)
        x = pad_images(images, ((low, last + span - low - size, 0) for low, last, size in limits))
        for axis, last_start in enumerate(last_starts):
            slices = [
                lax.slice_in_dim(x, start, start + last_start + 1, self.tile_size, 2 * axis + 1)
                for start in range(span)
            ]
            x = _combine_arrays(matrix, slices, 0)
        return x.reshape(self.point_count**self.rank, -1, images.shape[-1])

    def transform_inputs(self, inputs: jax.Array) -> jax.Array:
        """Maps `(images, *size, channels)` to `(points, tiles, channels)`."""
        matrix = np.linalg.inv(self._make_vandermonde(self.point_count)).T
        return self._transform_tiles(matrix, inputs, [low for low, _ in self.geometry.padding])

    def transform_cotangent(self, cotangent: jax.Array) -> jax.Array:
        """Computes the transpose of `restore_outputs`."""
        matrix = self._make_vandermonde(self.tile_size)
        return self._transform_tiles(matrix, cotangent, [0] * self.rank)

    def transform_kernel(self, kernel: jax.Array) -> jax.Array:
        """Maps `(*taps, channels, filters)` to `(points, channels, filters)`."""
        return jnp.tensordot(self._make_kernel_matrix(kernel.dtype), lax.collapse(kernel, 0, -2), 1)

    def restore_outputs(self, products: jax.Array) -> jax.Array:
        """Maps `(points, tiles, filters)` to `(images, *size, filters)`."""
        matrix, filter_count = self._make_vandermonde(self.tile_size).T, products.shape[-1]
        x = products.reshape(*[self.point_count] * self.rank, -1, *self.tile_counts, filter_count)
        for axis in reversed(range(self.rank)):
            x = _combine_arrays(matrix, jnp.unstack(x), 2 * axis + 2)
        x = x.reshape(-1, *(count * self.tile_size for count in self.tile_counts), filter_count)
        return lax.slice(x, [0] * x.ndim, (len(x), *self.output_size, filter_count))

    def restore_kernel(self, products: jax.Array) -> jax.Array:
        """Computes the transpose of `transform_kernel`."""
        taps = jnp.tensordot(self._make_kernel_matrix(products.dtype).T, products, 1)
        return taps.reshape(*self.geometry.shapes[KERNEL][:-1], -1)


def _choose_tiling(geometry: Geometry) -> _Tiling:
    return min(
        (_Tiling(geometry, size) for size in _POINTS_BY_TILE_SIZE), key=_Tiling.estimate_cost
    )


def is_faster(geometry: Geometry, dtype: DTypeLike) -> bool:
    """Returns whether this form applies to a stride-1 `geometry`, and beats the direct one."""
    # Rounding errors and NaN spread over a tile. A causal or unpadded layer must not do that,
    # because its users may fill the inputs beyond its reach with such values.
    is_centered = geometry.padding == ((1, 1), (1, 1)) and geometry.dilation == (1, 1)
    has_default_precision = geometry.precision in (None, (lax.Precision.DEFAULT,) * 2)
    is_accurate = dtype in (jnp.float32, jnp.float64) and has_default_precision
    if not (is_centered and is_accurate and geometry.shapes[KERNEL][:-2] == (_TAP_COUNT,) * 2):
        return False
    direct_cost = math.prod((*geometry.shapes[OUTPUT][:-1], *geometry.shapes[KERNEL]))
    saving = direct_cost - _choose_tiling(geometry).estimate_cost()
    return saving > max(_MIN_SAVED_MULTIPLICATIONS, direct_cost / 8)


def compute_outputs(inputs: jax.Array, kernel: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the convolution of `inputs` with `kernel`."""
    tiling = _choose_tiling(geometry)
    if tiling.splits_filters:
        tiles = tiling.transform_inputs(inputs)
        outputs = map_blocks(
            lambda block: tiling.restore_outputs(tiles @ tiling.transform_kernel(block)),
            kernel,
            _BLOCK_FILTERS,
            axis=-1,
        )
    else:
        weights = tiling.transform_kernel(kernel)
        outputs = map_blocks(
            lambda block: tiling.restore_outputs(tiling.transform_inputs(block) @ weights),
            inputs,
            tiling.block_image_count,
        )
    return lax.optimization_barrier(outputs)  # Otherwise each consumer repeats the last sums.


def compute_kernel_gradient(
    inputs: jax.Array, cotangent: jax.Array, geometry: Geometry
) -> jax.Array:
    """Returns the transpose of `compute_outputs` in its kernel, applied to `cotangent`."""
    tiling = _choose_tiling(geometry)
    if tiling.splits_filters:
        tiles = tiling.transform_inputs(inputs)
        return map_blocks(
            lambda block: tiling.restore_kernel(tiles.mT @ tiling.transform_cotangent(block)),
            cotangent,
            _BLOCK_FILTERS,
            axis=-1,
        )
    products = sum_blocks(
        lambda x, y: tiling.transform_inputs(x).mT @ tiling.transform_cotangent(y),
        (inputs, cotangent),
        tiling.block_image_count,
    )
    return tiling.restore_kernel(products)
