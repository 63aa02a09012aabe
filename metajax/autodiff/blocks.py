"""Loops over blocks of an array's axis, so that a block's intermediate values stay in cache."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

type BlockFn = Callable[..., jax.Array]


def choose_block_size(length: int, preferred_size: float) -> int:
    """Returns a size near `preferred_size` whose blocks cover `length` with little overlap."""
    count = max(1, round(length / max(preferred_size, 1)))
    sizes = [math.ceil(length / other) for other in range(count, count + count // 2 + 1)]
    return min(sizes, key=lambda size: -length % size)


def _slice_block(
    arrays: Sequence[jax.Array], index: jax.Array | int, size: int, axis: int
) -> list[jax.Array]:
    # A dynamic slice is clamped, so the last block overlaps the one before it.
    return [lax.dynamic_slice_in_dim(x, index * size, size, axis) for x in arrays]


def map_blocks(fn: BlockFn, array: jax.Array, preferred_size: float, axis: int = 0) -> jax.Array:
    """Returns `fn(array)`, for an `fn` that treats the indices of `axis` independently."""
    length = array.shape[axis]
    if (size := choose_block_size(length, preferred_size)) == length:
        return fn(array)

    @jax.jit  # Traced once for both its shape and the loop.
    def compute_block(index: jax.Array) -> jax.Array:
        return fn(*_slice_block([array], index, size, axis))

    def write_block(index: jax.Array, result: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(result, compute_block(index), index * size, axis)

    block = compute_block.eval_shape(0)
    shape = list(block.shape)
    shape[axis] = length
    # The blocks overwrite this. XLA would share zeros among loops, and copy them for each.
    initial = jnp.full(shape, array[(0,) * array.ndim], block.dtype)
    return lax.fori_loop(0, math.ceil(length / size), write_block, initial)


def sum_blocks(fn: BlockFn, arrays: Sequence[jax.Array], preferred_size: float) -> jax.Array:
    """Returns `fn(*arrays)`, for a sum over the leading axis that is linear in the last array."""
    length = len(arrays[0])
    if (size := choose_block_size(length, preferred_size)) == length:
        return fn(*arrays)

    @jax.jit
    def compute_block(index: jax.Array) -> jax.Array:
        *others, last = _slice_block(arrays, index, size, 0)
        if length % size:
            is_new = jnp.arange(size, dtype=index.dtype) >= (index + 1) * size - length
            last = jnp.where(jnp.expand_dims(is_new, range(1, last.ndim)), last, 0)
        return fn(*others, last)

    zeros = jnp.zeros_like(compute_block.eval_shape(0))
    return lax.fori_loop(
        0, math.ceil(length / size), lambda index, total: total + compute_block(index), zeros
    )
