"""Checks that name a malformed environment or policy before training."""

import jax
import jax.numpy as jnp
import numpy as np

from metajax import tracing
from metajax.rl.environments import Environment, start_episode, trace_observation
from metajax.rl.objectives import index_leading_axis
from metajax.rl.observations import ObservationSpec, concatenate_features, convert_to_rows
from metajax.rl.policies import Distribution, Policy
from metajax.rl.rollouts import collect_rollouts
from metajax.rl.task_mapping import run_rollouts
from metajax.types import InputError, Key, Params, PyTree

_TRIAL_TASK_COUNT = 8
_TRIAL_VALUE_NAMES = ("observation", "log-probability of the action", "reward")


def check_environment(env: Environment, policy: Policy, params: Params = None) -> Distribution:
    """Raises `InputError` if a function of `env` is impure, or if `reset` is malformed.

    Args:
        params: the parameters of `policy`, which gives the type of an action; by default, new ones.

    Returns:
        The policy's distribution for a batch of one, with zeros as its parameters.
    """

    def start_new_task(key: Key) -> PyTree:
        task = env.sample_task(key)
        return task, *start_episode(env, key, task)

    def compute_distribution() -> Distribution:
        observation = jax.tree.map(jnp.asarray, start_new_task(key)[2])
        policy_params = policy.init(key, observation) if params is None else params
        return policy.apply(policy_params, index_leading_axis(observation, None))

    def take_first_step(key: Key) -> PyTree:
        task, state, _ = start_new_task(key)
        return env.step(key, task, state, index_leading_axis(distribution.sample(key), 0))

    key = jax.random.key(0)
    tracing.check_pure("The environment's sample_task or reset", start_new_task, key)
    distribution = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_distribution))
    if env.host:
        env.host.check_distribution(distribution)
    tracing.check_pure("The environment's step", take_first_step, key)
    return distribution


def _find_nonfinite_values(env: Environment, policy: Policy) -> list[tuple[int, str]]:
    """Returns the time steps and names of trial episodes' non-finite values, in causal order."""

    def run_episode(key: Key) -> list[jax.Array]:
        task = env.sample_task(key)
        params = policy.init(key, jax.tree.map(jnp.asarray, start_episode(env, key, task)[1]))
        rollouts = collect_rollouts(env, policy, params, task, key, 1)
        observations = concatenate_features(
            convert_to_rows(rollouts.observations, (1, env.horizon))
        )
        values = observations, rollouts.log_probs.T, rollouts.rewards.T
        return [~jnp.isfinite(rows).all(-1) for rows in values]

    keys = jax.random.split(jax.random.key(0), _TRIAL_TASK_COUNT)
    if not tracing.is_concrete(keys):  # The caller is being traced.
        return []
    # The program runs once, and optimising it would take most of the time.
    program = jax.jit(jax.vmap(run_episode), compiler_options={"xla_backend_optimization_level": 0})
    flags = run_rollouts(env, program, keys)
    positions = np.argwhere(np.stack(jax.device_get(flags), -1).any(0)).tolist()
    return [(time_step, _TRIAL_VALUE_NAMES[index]) for time_step, index in positions]


def check_trial_episodes(env: Environment, policy: Policy) -> None:
    """Runs `check_environment`, and raises `InputError` if trial episodes are not finite."""
    distribution = check_environment(env, policy)
    # Random actions spare the compilation of the network, unless they fail.
    random_policy = Policy(lambda *_: None, lambda *_: distribution)
    faults = _find_nonfinite_values(env, random_policy) and _find_nonfinite_values(env, policy)
    if any(name != "observation" for _, name in faults):  # A policy may clip infinite inputs.
        time_step, name = faults[0]
        raise InputError(
            f"Expected the {name} to be finite in the environment's trial episodes; got NaN or "
            f"infinity at time step {time_step}."
        )


def check_independent_rows(env: Environment, policy: Policy, params: Params) -> None:
    """Raises `InputError` if a lifted network's output depends on other rows of its batch."""
    nodes = jax.tree.leaves(params, lambda node: isinstance(node, ObservationSpec))
    if not (tracing.is_concrete(params) and any(isinstance(x, ObservationSpec) for x in nodes)):
        return
    rng, observation = np.random.default_rng(0), trace_observation(env)
    rows = jax.tree.map(lambda x: rng.integers(0, 2, (3, *x.shape)).astype(x.dtype), observation)
    changed_rows = jax.tree.map(lambda x: np.concatenate([x[:1], x[1:] == 0], dtype=x.dtype), rows)
    apply_policy = jax.jit(lambda *args: policy.apply(*args))
    outputs = (jax.tree.leaves(apply_policy(params, x)) for x in (rows, changed_rows))
    for first, second in zip(*outputs, strict=True):
        if first.shape[:1] == (3,) and not np.allclose(first[0], second[0], equal_nan=True):
            raise InputError(
                "Expected an action's probability to depend on its own observation alone; got a "
                "policy whose output changes with the other rows of a batch."
            )
