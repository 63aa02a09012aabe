"""Sampling without replacement, at a cost that does not depend on the population's size."""

import jax
import jax.numpy as jnp

# Up to this many draws, the quadratic loop is faster than sorting.
_MAX_SEQUENTIAL_DRAWS = 512


def _decode_ranks(ranks: jax.Array) -> jax.Array:
    """Decodes a Lehmer code, in which each draw is a rank among the values not yet drawn."""
    draw_count = len(ranks)
    draw_indices = jnp.arange(draw_count, dtype=jnp.int32)
    if draw_count > _MAX_SEQUENTIAL_DRAWS:
        # No draw depends on a later one, so padding at the end changes nothing.
        first, second = jax.vmap(_decode_ranks)(jnp.pad(ranks, (0, draw_count % 2)).reshape(2, -1))
        # `second` holds ranks among the values that `first` leaves.
        undrawn_counts = jnp.sort(first) - draw_indices[: len(first)]
        second += jnp.searchsorted(undrawn_counts, second, side="right")
        return jnp.concatenate([first, second])[:draw_count]

    def skip_drawn_value(iteration: jax.Array, ranks: jax.Array) -> jax.Array:
        draw_index = draw_count - 2 - iteration
        is_skipping = (draw_indices > draw_index) & (ranks >= ranks[draw_index])
        return ranks + is_skipping.astype(jnp.int32)

    return jax.lax.fori_loop(0, draw_count - 1, skip_drawn_value, ranks)


def sample_without_replacement(
    random_bits: jax.Array, population_size: int | jax.Array
) -> jax.Array:
    """Maps uint32 `(samples, ...)` to integers below `population_size`, distinct along axis 0.

    Each ordered sample is equally likely. `n` samples take time of order `n * log(n) ** 2`.
    """
    draw_indices = jnp.expand_dims(
        jnp.arange(len(random_bits), dtype=jnp.int32), range(1, random_bits.ndim)
    )
    ranks = (random_bits % (population_size - draw_indices).astype(jnp.uint32)).astype(jnp.int32)
    return jnp.apply_along_axis(_decode_ranks, 0, ranks)
