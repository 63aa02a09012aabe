"""The linear baseline (Duan et al. 2016) and generalised advantages (Schulman et al. 2016)."""

import math

import jax
import jax.numpy as jnp

from metajax.examples import zero_padding
from metajax.linalg import matmul, serialize_vmap_on_cpu
from metajax.losses import compute_masked_mean
from metajax.rl.observations import Observation, concatenate_features, convert_to_rows
from metajax.rl.rollouts import Rollouts, Truncation
from metajax.types import Shape

_RIDGE = 1e-5
# The fit is cubic in the feature count, and with a feature for each step it would reproduce the
# returns and leave no advantage. Images and longer vectors are therefore downsampled.
_MAX_VECTOR_SIZE = 512
_MAX_DOWNSAMPLED_SIZE = 64
_MIN_STEPS_PER_DOWNSAMPLED_VALUE = 20
_VALUE_ITERATION_COUNT = 100


def compute_discounted_sums(values: jax.Array, discount: float) -> jax.Array:
    """Computes `sums[:, t] = values[:, t] + discount * sums[:, t + 1]` on `(episodes, horizon)`."""

    def accumulate_step(next_sum: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
        discounted_sum = value + discount * next_sum
        return discounted_sum, discounted_sum

    return jax.lax.scan(accumulate_step, jnp.zeros_like(values[:, 0]), values.T, reverse=True)[1].T


def _solve_ridge_regression(features: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the coefficients for `(rows, features)` and `(rows,)` or `(rows, targets)`."""
    # The normal equations are ill-conditioned in float32, so factorise the augmented matrix by QR.
    size, column_norms = features.shape[1], jnp.sqrt((features**2).sum(0) + _RIDGE)
    target_count = math.prod(targets.shape[1:])
    ridge_rows = jnp.pad(jnp.diag(_RIDGE**0.5 / column_norms), ((0, 0), (0, target_count)))
    data_rows = jnp.column_stack([features / column_norms[None], targets])
    r = jnp.linalg.qr(jnp.vstack([data_rows, ridge_rows]), "r")
    if targets.ndim == 1:
        return jax.scipy.linalg.solve_triangular(r[:-1, :-1], r[:-1, -1]) / column_norms
    coefficients = jax.scipy.linalg.solve_triangular(r[:size, :size], r[:size, size:])
    return coefficients / column_norms[:, None]


def _downsample(rows: jax.Array, max_size: int) -> jax.Array:
    """Shortens the longest axes of `(rows, ...)` until a row has at most `max_size` values."""
    if rows.ndim <= 2 and rows[0].size <= _MAX_VECTOR_SIZE:
        return rows
    shape = list(rows.shape[1:])
    while math.prod(shape) > max_size:
        shape[shape.index(max(shape))] -= 1
    return jax.image.resize(rows.astype(float), (len(rows), *shape), "linear")


def _extract_features(observations: Observation, batch_shape: Shape, step_count: int) -> jax.Array:
    """Returns `(*batch_shape, features)` values in [-10, 10], for a fit to `step_count` steps."""
    if getattr(observations, "ndim", None) != len(batch_shape) + 1 or (
        observations.shape[-1] > _MAX_VECTOR_SIZE
    ):
        max_size = max(
            1, min(_MAX_DOWNSAMPLED_SIZE, step_count // _MIN_STEPS_PER_DOWNSAMPLED_VALUE)
        )
        rows = convert_to_rows(observations, batch_shape)
        rows = jax.tree.map(lambda leaf: _downsample(leaf, max_size), rows)
        observations = concatenate_features(rows).reshape(*batch_shape, -1)
    return jnp.clip(observations, -10, 10)


def fit_linear_baseline(rollouts: Rollouts, returns: jax.Array) -> jax.Array:
    """Fits `returns` to the observations, their squares and a cubic in time, by ridge regression.

    Returns:
        The fitted values, as `(episodes, horizon)`.
    """
    observations = _extract_features(rollouts.observations, returns.shape, returns.size)
    observations = observations.astype(returns.dtype)
    scaled_time = jnp.arange(returns.shape[1], dtype=returns.dtype) / 100
    time_powers = jnp.broadcast_to(jnp.vander(scaled_time, 4), (*returns.shape, 4))
    features = jnp.concatenate([observations, observations**2, time_powers], -1)
    features = jax.lax.collapse(zero_padding(features, rollouts.mask), 0, 2)
    coefficients = serialize_vmap_on_cpu(_solve_ridge_regression)(features, returns.ravel())
    return matmul(features, coefficients).reshape(returns.shape)


def estimate_final_values(rollouts: Rollouts, truncation: Truncation, discount: float) -> jax.Array:
    """Estimates the `(episodes,)` values after the last steps, which are zero if terminal.

    It runs fitted value iteration on a linear value function. That has no time features, because a
    time limit is not part of the decision process.
    """
    rewards, mask = rollouts.rewards, rollouts.mask
    episode_count, horizon = mask.shape

    def compute_features(observations: Observation, mask: jax.Array) -> jax.Array:
        values = _extract_features(observations, mask.shape, rewards.size).astype(rewards.dtype)
        features = jnp.concatenate([values, values**2, jnp.ones_like(values[..., :1])], -1)
        return zero_padding(features, mask).reshape(mask.size, -1)

    # A step's target is its return plus a discounted final value, so the fit is linear in those.
    final_discounts = zero_padding(discount ** compute_discounted_sums(mask * 1.0, 1), mask)
    targets = jnp.dstack(
        [
            compute_discounted_sums(rewards, discount),
            final_discounts[..., None] * jnp.eye(episode_count)[:, None],
        ]
    )
    coefficients = serialize_vmap_on_cpu(_solve_ridge_regression)(
        compute_features(rollouts.observations, mask), targets.reshape(mask.size, -1)
    )
    affine_map = matmul(compute_features(*truncation), coefficients)
    # The range that the observed rewards allow keeps an extrapolation from diverging.
    effective_horizon = 1 / (1 - discount) if discount < 1 else horizon
    bounds = (
        effective_horizon * rewards.min().clip(max=0),
        effective_horizon * rewards.max().clip(0),
    )

    def update_values(_: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.clip(affine_map[:, 0] + matmul(affine_map[:, 1:], values), *bounds)

    initial_values = (
        effective_horizon * compute_masked_mean(rewards, mask) * truncation.is_truncated
    )
    return jax.lax.fori_loop(0, _VALUE_ITERATION_COUNT, update_values, initial_values)


def compute_advantages(rollouts: Rollouts, discount: float, gae_lambda: float) -> jax.Array:
    """Computes `(episodes, horizon)` advantages by GAE, with a baseline fitted to `rollouts`.

    The value after an episode's last step is zero, unless `rollouts.truncation` marks the episode.
    """
    rewards = rollouts.rewards
    if rollouts.truncation is not None:
        final_values = estimate_final_values(rollouts, rollouts.truncation, discount)
        is_last_step = rollouts.mask & ~jnp.pad(rollouts.mask[:, 1:], ((0, 0), (0, 1)))
        rewards += discount * final_values[:, None] * is_last_step
    values = fit_linear_baseline(rollouts, compute_discounted_sums(rewards, discount))
    td_errors = rewards + discount * jnp.pad(values[:, 1:], ((0, 0), (0, 1))) - values
    return compute_discounted_sums(td_errors, discount * gae_lambda)


def standardize_advantages(advantages: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Standardises `advantages` over the unmasked steps, and divides them by the step count.

    A sum weighted by the result equals the reference implementation's mean over time steps.

    Returns:
        The weights, and the scalar by which the centred advantages were multiplied.
    """
    centered = zero_padding(advantages - compute_masked_mean(advantages, mask), mask)
    scale = 1 / ((jnp.sqrt(compute_masked_mean(centered**2, mask)) + 1e-8) * mask.sum())
    return centered * scale, scale
