"""Sampling of episodes with a policy."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from metajax.examples import zero_padding
from metajax.rl.environments import (
    Environment,
    EnvironmentState,
    Info,
    TaskParams,
    start_episode,
    step_episode,
)
from metajax.rl.info_metrics import reduce_info
from metajax.rl.observations import Observation
from metajax.rl.policies import Policy
from metajax.types import Key, Metrics, Params

type _RolloutCarry = tuple[EnvironmentState, Observation, jax.Array]
"""Each episode's `(state, observation, is_active)`."""
type _StepOutputs = tuple[Rollouts, Info, jax.Array | None]
"""One step of all episodes, its `info`, and whether it was terminal."""


class Truncation(NamedTuple):
    """Each episode's observation after its last step, and whether that state is not terminal."""

    final_observations: Observation
    is_truncated: jax.Array


class Rollouts(NamedTuple):
    """Episodes of one task, as `(episodes, horizon, ...)` arrays, zero where `mask` is false."""

    observations: Observation
    actions: jax.Array
    rewards: jax.Array
    mask: jax.Array
    log_probs: jax.Array  # Of `actions`, under the behaviour policy.
    info: Metrics | None = None  # `(episodes,)` reductions of the environment's `info`.
    truncation: Truncation | None = None  # If the environment tells truncation from termination.

    @property
    def mean_return(self) -> jax.Array:
        """The undiscounted return, averaged over episodes."""
        return self.rewards.sum(-1).mean(-1)


def collect_rollouts(
    env: Environment, policy: Policy, params: Params, task: TaskParams, key: Key, episode_count: int
) -> Rollouts:
    """Samples `episode_count` episodes of `task`. No gradient flows through the result."""
    params = jax.lax.stop_gradient(params)

    def step_episodes(carry: _RolloutCarry, key: Key) -> tuple[_RolloutCarry, _StepOutputs]:
        states, observations, is_active = carry
        keys = jax.random.split(key, episode_count + 1)
        distribution = policy.apply(params, observations)
        actions = distribution.sample(keys[0])
        log_probs = zero_padding(distribution.log_prob(actions), is_active)
        step_batch = jax.vmap(functools.partial(step_episode, env), (0, None, 0, 0, 0))
        result = step_batch(keys[1:], task, states, observations, actions)
        float_rewards = jnp.asarray(result.reward, float)
        transitions = Rollouts(
            observations=zero_padding(observations, is_active),
            actions=zero_padding(actions, is_active),
            rewards=zero_padding(float_rewards, is_active),
            mask=is_active,
            log_probs=log_probs,
        )
        next_observations, is_terminal = result.observation, None
        stays_active = is_active & ~jnp.asarray(result.terminated, bool)
        if result.truncated is not None:
            is_terminal = is_active & ~stays_active
            stays_active &= ~jnp.asarray(result.truncated, bool)
            # An ended episode keeps its final observation in the carry.
            next_observations = jax.vmap(optax.tree.where)(
                is_active, next_observations, observations
            )
        next_carry = result.state, next_observations, stays_active
        return next_carry, (transitions, result.info, is_terminal)

    reset_key, key = jax.random.split(key)
    reset_batch = jax.vmap(functools.partial(start_episode, env), (0, None))
    states, observations = reset_batch(jax.random.split(reset_key, episode_count), task)
    carry = states, observations, jnp.ones(episode_count, bool)
    (states, observations, _), time_major = jax.lax.scan(
        step_episodes, carry, jax.random.split(key, env.horizon)
    )
    rollouts, info, is_terminal = jax.tree.map(
        lambda leaf: jax.lax.stop_gradient(leaf.swapaxes(0, 1)), time_major
    )
    if env.host:
        # The compiler would remove a callback whose result is unused.
        is_released = jax.vmap(env.host.release_episode)(states)
        rollouts = rollouts._replace(rewards=zero_padding(rollouts.rewards, is_released))
    if is_terminal is not None:
        is_truncated = ~is_terminal.any(-1)
        observations = zero_padding(observations, is_truncated)
        truncation = Truncation(jax.lax.stop_gradient(observations), is_truncated)
        rollouts = rollouts._replace(truncation=truncation)
    return rollouts._replace(info=reduce_info(info, rollouts.mask, env.info_reductions) or None)
