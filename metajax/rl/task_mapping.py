"""The placement of rollouts: in chunks of tasks, on all devices or, for a host simulator, on one.

Python environments run one at a time, so more devices would only wait for each other, and XLA
aborts the process when a CPU device waits long in a collective.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metajax import parallel, tracing
from metajax.rl.environments import Environment, trace_observation
from metajax.rl.observations import is_vector
from metajax.types import InputError, PyTree

# A rollout consists of many small operations, so batching tasks is faster even on a CPU.
_MAX_CHUNK_SIZE = 32
_MAX_CHUNK_ELEMENTS = 2**22


def count_observed_values(env: Environment, episode_count: int) -> int:
    """Returns the size of all observations in `episode_count` episodes."""
    step_size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(trace_observation(env)))
    return episode_count * env.horizon * step_size


def choose_rollout_chunk_size(env: Environment, episode_count: int) -> int:
    """Returns how many tasks to sample under one `vmap`, so that images fit in memory."""
    if is_vector(trace_observation(env)):
        return _MAX_CHUNK_SIZE
    task_count = _MAX_CHUNK_ELEMENTS // count_observed_values(env, episode_count)
    return max(1, min(_MAX_CHUNK_SIZE, task_count))


def map_rollouts(
    env: Environment, fn: parallel.TaskFn, shared: PyTree, task_count: int, chunk_size: int
) -> PyTree:
    """Stacks `fn(shared, index)`, which samples episodes of `env`, over tasks."""
    if not env.host:
        return parallel.map_over_tasks(fn, shared, task_count, chunk_size)
    if task_count < 1:
        raise InputError(f"Expected meta_batch or tasks >= 1; got {task_count}.")
    even_size = math.ceil(task_count / math.ceil(task_count / chunk_size))
    return jax.lax.map(functools.partial(fn, shared), jnp.arange(task_count), batch_size=even_size)


def run_rollouts(env: Environment, program: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Returns `program(*args)`. With a host simulator, uses one device and raises its errors."""
    if not (env.host and tracing.is_concrete(args)):
        return program(*args)
    local_args = jax.tree.map(
        lambda x: (
            x.addressable_data(0) if isinstance(x, jax.Array) and x.is_fully_replicated else x
        ),
        args,
    )
    results = program(*local_args)
    if tracing.is_concrete(results):
        jax.block_until_ready(results)
        env.host.raise_pending_error()
    return results
