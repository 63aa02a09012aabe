"""Policy-gradient losses on stored rollouts, before and after adaptation."""

from typing import NamedTuple, NotRequired, TypedDict, Unpack

import jax
import jax.numpy as jnp

from metajax.examples import zero_padding
from metajax.inner_loop import adapt
from metajax.optimizers import Optimizer
from metajax.rl.policies import Distribution, Policy
from metajax.rl.rollouts import Rollouts
from metajax.types import Params, PyTree

ESTIMATORS = ("original", "emaml", "dice", "lvc")


class InnerLoopOptions(TypedDict):
    """The keyword arguments of `metajax.adapt` that an agent sets."""

    optimizer: float | Optimizer
    first_order: NotRequired[bool]


class WeightedRollouts(NamedTuple):
    """Rollouts with `(episodes, horizon)` weights: scaled advantages, zero on padding."""

    rollouts: Rollouts
    weights: jax.Array


class Experience(NamedTuple):
    """One task's stored data, constant during an outer step.

    Attributes:
        inner_batches: the batch of each inner step, stacked along a leading axis.
        outer_batch: the batch that the adapted policy sampled.
        behavior_distribution: the adapted policy's distribution on `outer_batch`.
        emaml_weight: the weight of E-MAML's score-function term: the return of `outer_batch` less
            a baseline, on the scale of that batch's weights.
        adapted_params: the adapted policy's trainable parameters, with `None` for the others.
    """

    inner_batches: WeightedRollouts
    outer_batch: WeightedRollouts
    behavior_distribution: Distribution
    emaml_weight: jax.Array
    adapted_params: Params = None


def index_leading_axis(tree: PyTree, index: int | slice | jax.Array | None) -> PyTree:
    """Returns `leaf[index]` for each leaf of `tree`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _compute_log_probs(policy: Policy, params: Params, rollouts: Rollouts) -> jax.Array:
    """Computes the `(episodes, horizon)` log-probabilities of the actions, zero on padding."""
    log_probs = policy.apply(params, rollouts.observations).log_prob(rollouts.actions)
    return zero_padding(log_probs, rollouts.mask)


def compute_inner_loss(
    policy: Policy, estimator: str, params: Params, batch: WeightedRollouts
) -> jax.Array:
    """Computes the surrogate loss of an inner step.

    At the parameters that sampled `batch`, the estimators have the same gradient, and differ in
    their Hessians.
    """
    surrogates = _compute_log_probs(policy, params, batch.rollouts)
    # The likelihood ratio equals DiCE's MagicBox operator at the sampling parameters, and remains
    # unbiased at the candidates of a line search.
    log_ratios = surrogates - batch.rollouts.log_probs
    if estimator == "lvc":
        surrogates = jnp.exp(log_ratios)
    elif estimator == "dice":
        # DiCE's sum over rewards, regrouped by action so that advantages can be the weights.
        cumulative_log_ratios = jnp.cumsum(log_ratios, -1)
        surrogates = jnp.exp(cumulative_log_ratios) - jnp.exp(cumulative_log_ratios - log_ratios)
    return -(surrogates * batch.weights).sum()


def replay_adaptation(
    policy: Policy,
    estimator: str,
    params: Params,
    inner_batches: WeightedRollouts,
    **options: Unpack[InnerLoopOptions],
) -> Params:
    """Recomputes the inner steps differentiably from the stored `inner_batches`."""

    def compute_loss(params: Params, batch: WeightedRollouts) -> jax.Array:
        return compute_inner_loss(policy, estimator, params, batch)

    steps = len(inner_batches.weights)
    return adapt(compute_loss, params, inner_batches, steps=steps, batch_per_step=True, **options)


def compute_outer_loss(
    policy: Policy,
    estimator: str,
    params: Params,
    experience: Experience,
    **options: Unpack[InnerLoopOptions],
) -> tuple[jax.Array, Distribution]:
    """Computes the negative importance-weighted advantage after adaptation.

    Returns:
        The scalar loss, and the adapted policy's distribution on `experience.outer_batch`.
    """
    inner_batches, (rollouts, weights) = experience.inner_batches, experience.outer_batch
    adapted_params = replay_adaptation(policy, estimator, params, inner_batches, **options)
    distribution = policy.apply(adapted_params, rollouts.observations)
    log_ratios = distribution.log_prob(rollouts.actions) - rollouts.log_probs
    objective = (jnp.exp(zero_padding(log_ratios, rollouts.mask)) * weights).sum()
    if estimator == "emaml":
        for step in range(len(inner_batches.weights)):
            previous_batches = index_leading_axis(inner_batches, slice(step))
            batch = index_leading_axis(inner_batches, step)
            step_params = replay_adaptation(policy, estimator, params, previous_batches, **options)
            log_probs = _compute_log_probs(policy, step_params, batch.rollouts)
            objective += experience.emaml_weight * log_probs.sum()
    return -objective, distribution
