"""A family of Gymnasium environments as one `Environment`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from metajax import tracing
from metajax.rl.environments import Environment, TaskParams, check_horizon
from metajax.rl.info_metrics import check_reductions
from metajax.types import InputError, Key

_TRIAL_TASK_COUNT = 3


def from_gymnasium(
    make_env: Callable[[TaskParams], Any],
    sample_task: Callable[[Key], TaskParams],
    *,
    horizon: int | None = None,
    info_reductions: Mapping[str, str] | None = None,
) -> Environment:
    """Wraps a parameterised family of Gymnasium environments, after checking trial episodes.

    A terminated episode has no further value. The value after a truncation or the horizon is
    estimated. Each episode's seed derives from the run's seed, so runs repeat and resume exactly.

    Observations keep the structure of their space, with `Discrete` and `MultiDiscrete` values
    one-hot. A `Discrete(n, start)` action space takes `categorical_policy(n)`. A `Box` takes a
    `gaussian_policy` of its size, whose range [-1, 1] maps to the bounds; actions are clipped.

    Args:
        make_env: `task -> gymnasium.Env`, a new one on each call. The leaves of `task` are Python
            scalars and NumPy arrays.
        sample_task: `key -> task`, a pytree drawn with `jax.random`.
        horizon: the maximum number of steps; by default, the environments' time limit.
        info_reductions: as in `Environment`. The metrics are its keys, and the scalars in `info`
            during the trial episodes. A step may lack a key.

    Examples:
        >>> import gymnasium, jax
        >>> from metajax import rl
        >>> env = rl.from_gymnasium(
        ...     lambda gravity: gymnasium.make("Pendulum-v1", g=gravity),
        ...     lambda key: jax.random.uniform(key, minval=2.0, maxval=12.0),
        ... )
        >>> state, observation = env.reset(jax.random.key(0), 9.8)
        >>> env.horizon, observation.shape
        (200, (3,))
    """
    try:
        from metajax.rl.gymnasium_simulator import GymnasiumSimulator
    except ImportError as error:
        raise InputError(
            "rl.from_gymnasium requires gymnasium. Install the extra metajax[gymnasium]."
        ) from error
    for name, function in {"make_env": make_env, "sample_task": sample_task}.items():
        if not callable(function):
            raise InputError(f"Expected {name} to be a function; got {function!r}.")
    if horizon is not None:
        check_horizon(horizon)
    check_reductions(info_reductions or {})
    tracing.check_pure("sample_task", sample_task, jax.random.key(0))
    trial_tasks = [
        jax.device_get(jax.tree.map(jnp.asarray, sample_task(jax.random.key(index))))
        for index in range(_TRIAL_TASK_COUNT)
    ]
    host = GymnasiumSimulator(make_env, trial_tasks, horizon, info_reductions or {})
    return Environment(
        sample_task, host.reset_episode, host.step_episode, host.horizon, host.info_reductions, host
    )
