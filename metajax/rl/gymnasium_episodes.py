"""Checked Gymnasium episodes, on a pool of reused environments."""

import inspect
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from metajax.rl.environments import TaskParams, describe_result
from metajax.rl.gymnasium_spaces import describe_actions, make_action_decoder
from metajax.types import InputError

type MakeEnvFn = Callable[[TaskParams], gymnasium.Env]

_OLD_API_HINT = "An environment with the old Gym API needs Shimmy's GymV21CompatibilityV0."


class HostStep(NamedTuple):
    """The result of `gymnasium.Env.step`."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


def is_real_scalar(value: object) -> bool:
    """Returns whether `value` is a real number, a boolean, or an array of one with no axes."""
    if isinstance(value, float | bool | numbers.Real):
        return True
    return getattr(value, "shape", None) == () and np.asarray(value).dtype.kind in "biuf"


def _find_time_limit(env: gymnasium.Env) -> int | None:
    limits = [env.spec and env.spec.max_episode_steps]
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            limits.append(env._max_episode_steps)  # Without a spec, there is no public attribute.
        env = env.env
    return min(filter(None, limits), default=None)


class HostEnvironment:
    """One task's `gymnasium.Env`, whose results are checked against Gymnasium's API."""

    def __init__(self, make_env: MakeEnvFn, task: TaskParams) -> None:
        self.task_id = identify_task(task)
        self.env = make_env(jax.tree.map(lambda x: x.copy() if x.ndim else x.item(), task))
        if not isinstance(self.env, gymnasium.Env):
            raise InputError(
                f"Expected make_env to return a gymnasium.Env; got a {type(self.env).__name__}. "
                f"{_OLD_API_HINT}"
            )
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(self.env, name, None), gymnasium.Space):
                raise InputError(f"Expected env.{name} to be a gymnasium.Space; got {space!r}.")
        self.action_type = describe_actions(self.env.action_space)
        self.time_limit = _find_time_limit(self.env)
        self.step_count = 0
        self._decode_action = make_action_decoder(self.env.action_space)

    def reset(self, seed: int) -> Any:
        """Starts an episode, and returns its first observation."""
        self.step_count = 0
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "seed" in (signature := inspect.signature(self.env.unwrapped.reset)).parameters:
                raise
            raise InputError(
                f"Expected env.reset to take seed; got reset{signature}. {_OLD_API_HINT}"
            ) from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise InputError(
                f"Expected env.reset to return (observation, info); got {describe_result(result)}. "
                f"{_OLD_API_HINT}"
            )
        return result[0]

    def step(self, action: np.ndarray) -> HostStep:
        """Takes one of the policy's actions."""
        self.step_count += 1
        result = self.env.step(self._decode_action(action))
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            raise InputError(
                "Expected env.step to return (observation, reward, terminated, truncated, info); "
                f"got {describe_result(result)}. {_OLD_API_HINT}"
            )
        _, reward, terminated, truncated, _ = result
        if not (is_real_scalar(reward) and math.isfinite(reward)):
            raise InputError(
                f"Expected env.step to return a finite scalar reward; got {reward!r} at time step "
                f"{self.step_count - 1}."
            )
        if not (is_real_scalar(terminated) and is_real_scalar(truncated)):
            raise InputError(
                f"Expected env.step to return two booleans; got {terminated=}, {truncated=}."
            )
        return HostStep(*result)


def identify_task(task: TaskParams) -> Hashable:
    """Returns a value that is equal for equal tasks of NumPy leaves."""
    return tuple(leaf.tobytes() for leaf in jax.tree.leaves(task))


class EnvironmentPool:
    """Lends environments, and keeps no more than were ever lent at once. Not thread-safe."""

    def __init__(self, make_env: MakeEnvFn) -> None:
        self._make_env = make_env
        self._idle_by_task: dict[Hashable, list[HostEnvironment]] = {}
        self._open_by_id: dict[int, HostEnvironment] = {}

    def acquire(self, task: TaskParams) -> HostEnvironment:
        """Returns an idle environment of `task`, or else a new one in place of the oldest."""
        if (task_id := identify_task(task)) in self._idle_by_task:
            return self._pop_idle(task_id)
        environment = HostEnvironment(self._make_env, task)
        if id(environment.env.unwrapped) in self._open_by_id:
            raise InputError(
                "Expected make_env to return a new environment on each call, because episodes run "
                f"side by side; got {environment.env.unwrapped} twice."
            )
        self._open_by_id[id(environment.env.unwrapped)] = environment
        if self._idle_by_task:
            oldest_env = self._pop_idle(next(iter(self._idle_by_task))).env
            del self._open_by_id[id(oldest_env.unwrapped)]
            oldest_env.close()
        return environment

    def release(self, environment: HostEnvironment) -> None:
        """Makes `environment` available to later episodes of its task."""
        self._idle_by_task.setdefault(environment.task_id, []).append(environment)

    def close(self) -> None:
        """Closes all environments, lent or idle."""
        self._idle_by_task.clear()
        while self._open_by_id:
            self._open_by_id.popitem()[1].env.close()

    def _pop_idle(self, task_id: Hashable) -> HostEnvironment:
        environment = self._idle_by_task[task_id].pop()
        if not self._idle_by_task[task_id]:
            del self._idle_by_task[task_id]
        return environment
