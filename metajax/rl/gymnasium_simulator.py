"""Gymnasium episodes behind JAX callbacks, each of which serves a whole batch."""

import copy
import itertools
import logging
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metajax.rl import info_metrics
from metajax.rl.environments import TaskParams, Transition
from metajax.rl.gymnasium_episodes import (
    EnvironmentPool,
    HostEnvironment,
    HostStep,
    MakeEnvFn,
    is_real_scalar,
)
from metajax.rl.gymnasium_spaces import stack_observations
from metajax.rl.observations import Observation
from metajax.rl.policies import Categorical, Gaussian
from metajax.types import InputError, Key, Leaf, PyTree

_ENDED = 0  # The handle of an episode that has no environment.
_MAX_HANDLE = 2**31 - 1


class _EpisodeState(NamedTuple):
    """Identifies a host episode. The step count orders its callbacks, and exposes a reuse."""

    handle: Leaf
    step_count: Leaf


_STATE_TYPES = _EpisodeState(*[jax.ShapeDtypeStruct((), np.int32)] * 2)


def _describe_rows(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)


def _write_rows(destination: PyTree, indices: np.ndarray | slice, rows: PyTree) -> None:
    for leaf, leaf_rows in zip(jax.tree.leaves(destination), jax.tree.leaves(rows), strict=True):
        leaf[indices] = leaf_rows


class GymnasiumSimulator:
    """Runs a family of Gymnasium environments for compiled rollouts, as a `HostSimulator`.

    Attributes:
        horizon: the given horizon, or else the environments' time limit.
        info_reductions: the given reductions, and defaults for the other scalars in `info`.
    """

    def __init__(
        self,
        make_env: MakeEnvFn,
        trial_tasks: Sequence[TaskParams],
        horizon: int | None,
        info_reductions: Mapping[str, str],
    ) -> None:
        self._pool = EnvironmentPool(make_env)
        weakref.finalize(self, self._pool.close)
        # Callbacks come from XLA's threads, and environments need not be thread-safe.
        self._lock = threading.Lock()
        self._episodes: dict[int, HostEnvironment] = {}
        self._handle_counter = itertools.count()
        self._pending_error: BaseException | None = None
        first = self._pool.acquire(trial_tasks[0])
        self._space, self._action_type = first.env.observation_space, first.action_type
        self._pool.release(first)
        self._required_limit = first.time_limit if horizon is None else None
        if (horizon := first.time_limit if horizon is None else horizon) is None:
            raise InputError(
                "Expected a horizon, or an environment with a time limit (max_episode_steps); got "
                "neither."
            )
        self.horizon = horizon
        self._observation_types = _describe_rows(stack_observations(self._space, [first.reset(0)]))
        default_reductions = {
            name: info_metrics.choose_reduction(name, value)
            for task in trial_tasks
            for step in self._check_reproducibility(task)
            for name, value in step.info.items()
            if isinstance(name, str) and is_real_scalar(value)
        }
        if unseen_names := info_reductions.keys() - default_reductions.keys():
            logging.warning(
                "info_reductions has the keys %s, but trial episodes reported only the scalars %s.",
                sorted(unseen_names),
                sorted(default_reductions),
            )
        self.info_reductions = default_reductions | dict(info_reductions)

    def _acquire(self, task: TaskParams) -> HostEnvironment:
        environment = self._pool.acquire(task)
        if environment.action_type != self._action_type:
            raise InputError(
                f"Expected every task's action_space to have the kind and the size "
                f"{self._action_type[1]} of the first; got {environment.env.action_space}."
            )
        if self._required_limit not in (None, environment.time_limit):
            raise InputError(
                "Expected a horizon, because the tasks have different time limits; got "
                f"{self._required_limit} and {environment.time_limit}."
            )
        return environment

    def _run_trial_episode(self, environment: HostEnvironment) -> tuple[PyTree, list[HostStep]]:
        """Returns the observations and rewards under fixed random actions, and all steps."""
        rng, (is_discrete, size) = np.random.default_rng(0), self._action_type
        observations, steps = [copy.deepcopy(environment.reset(0))], []
        for _ in range(self.horizon):
            action = rng.integers(size) if is_discrete else rng.normal(size=size)
            step = environment.step(np.asarray(action))
            observations.append(copy.deepcopy(step.observation))
            steps.append(step._replace(info=dict(step.info)))
            if step.terminated or step.truncated:
                break
        rows = stack_observations(
            environment.env.observation_space, observations, check_bounds=True
        )
        if _describe_rows(rows) != self._observation_types:
            raise InputError(
                f"Expected every task's observation_space to have the shapes of {self._space}; got "
                f"{environment.env.observation_space}."
            )
        return (rows, np.array([step.reward for step in steps])), steps

    def _check_reproducibility(self, task: TaskParams) -> list[HostStep]:
        """Repeats one episode on a new and on a reused environment, and returns its steps."""
        first, second = self._acquire(task), self._acquire(task)
        expected, steps = self._run_trial_episode(first)
        for environment in (second, first):
            actual, _ = self._run_trial_episode(environment)
            self._pool.release(environment)
            if not jax.tree.all(jax.tree.map(np.array_equal, actual, expected)):
                raise InputError(
                    "Expected equal episodes for the same task, seed and actions; got different "
                    "observations or rewards, so the environment has randomness or state outside "
                    "its seed. Call super().reset(seed=seed), draw from self.np_random, and keep "
                    "no state across resets, as NormalizeObservation and NormalizeReward do."
                )
        return steps

    def _call_host(
        self, process_rows: Callable[..., PyTree], result_types: PyTree, *args: PyTree
    ) -> PyTree:
        """Calls `process_rows(results, *args)` once for all `vmap` axes, merged into one.

        It fills in `results`, which start as zeros. The first leaf of `args` is a scalar.
        """

        def run_callback(*args: PyTree) -> PyTree:
            args = jax.tree.map(np.asarray, args)
            first_leaf = jax.tree.leaves(args)[0]
            batch_shape, row_count = first_leaf.shape, first_leaf.size
            rows = jax.tree.map(lambda x: x.reshape(row_count, *x.shape[len(batch_shape) :]), args)
            results = jax.tree.map(lambda x: np.zeros((row_count, *x.shape), x.dtype), result_types)
            with self._lock:
                # XLA would replace an exception by its own type, and skip the release.
                try:
                    if self._pending_error is None:
                        process_rows(results, *rows)
                except BaseException as error:
                    self._pending_error = error
                    logging.error("A Gymnasium environment failed: %r", error)
                is_valid = np.full(batch_shape, self._pending_error is None)
            return is_valid, jax.tree.map(lambda x: x.reshape(batch_shape + x.shape[1:]), results)

        output_types = jax.ShapeDtypeStruct((), bool), result_types
        return jax.pure_callback(run_callback, output_types, *args, vmap_method="broadcast_all")

    def _reset_rows(self, results: PyTree, seeds: np.ndarray, tasks: TaskParams) -> None:
        (handles, _), observations = results
        first_observations = []
        for index, seed in enumerate(seeds.tolist()):
            environment = self._acquire(jax.tree.map(operator.itemgetter(index), tasks))
            handles[index] = handle = next(self._handle_counter) % _MAX_HANDLE + 1
            self._episodes[handle] = environment
            first_observations.append(environment.reset(seed))
        _write_rows(observations, slice(None), stack_observations(self._space, first_observations))

    def _step_rows(self, results: PyTree, states: _EpisodeState, actions: np.ndarray) -> None:
        # Episodes that have ended, or whose policy has diverged, are not stepped.
        is_finite = np.isfinite(actions).reshape(len(actions), -1).all(-1)
        is_active = states.handle != _ENDED
        next_states, observations, rewards, terminated, truncated, info = results
        rewards[is_active & ~is_finite] = np.nan
        self._release_rows(None, states.handle[~is_finite])
        indices, steps = np.flatnonzero(is_active & is_finite), []
        if not len(indices):
            return
        active_states = (leaf[indices].tolist() for leaf in states)
        for handle, step_count, action in zip(*active_states, actions[indices], strict=True):
            environment = self._episodes.get(handle)
            if environment is None or environment.step_count != step_count:
                raise InputError(
                    "Expected each state of a Gymnasium episode to be stepped once; got a state "
                    f"of time step {step_count} again. Under jax.vmap, give each call its own key."
                )
            steps.append(environment.step(action))
        stacked_observations = stack_observations(self._space, [x.observation for x in steps])
        _write_rows(observations, indices, stacked_observations)
        _, rewards[indices], terminated[indices], truncated[indices], infos = zip(
            *steps, strict=True
        )
        for name, values in info.items():
            reported_values = [step_info.get(name) for step_info in infos]
            values[indices] = [x if is_real_scalar(x) else np.nan for x in reported_values]
        has_ended = terminated | truncated
        self._release_rows(None, states.handle[has_ended])
        next_states.handle[indices] = np.where(has_ended, _ENDED, states.handle)[indices]
        next_states.step_count[:] = states.step_count + 1

    def _release_rows(self, _: None, handles: np.ndarray) -> None:
        for handle in handles.tolist():
            if environment := self._episodes.pop(handle, None):
                self._pool.release(environment)

    def reset_episode(self, key: Key, task: TaskParams) -> tuple[_EpisodeState, Observation]:
        """Starts an episode whose seed comes from `key`, as `Environment.reset`."""
        result_types = _STATE_TYPES, self._observation_types
        seed = jax.random.bits(key, dtype=np.uint32)
        return self._call_host(self._reset_rows, result_types, seed, task)[1]

    def step_episode(
        self, key: Key, task: TaskParams, state: _EpisodeState, action: jax.Array
    ) -> Transition:
        """Takes one step, as `Environment.step`. The reward is NaN after an exception."""
        is_discrete, size = self._action_type
        if jnp.shape(action) != (() if is_discrete else (size,)):
            self._refuse_policy(f"actions of shape {jnp.shape(action)}")
        number, flag = jax.ShapeDtypeStruct((), np.float32), jax.ShapeDtypeStruct((), bool)
        info_types = dict.fromkeys(self.info_reductions, number)
        result_types = _STATE_TYPES, self._observation_types, number, flag, flag, info_types
        is_valid, (state, observation, reward, terminated, truncated, info) = self._call_host(
            self._step_rows, result_types, state, action
        )
        return state, observation, jnp.where(is_valid, reward, jnp.nan), terminated, truncated, info

    def _refuse_policy(self, actual: str) -> None:
        is_discrete, size = self._action_type
        raise InputError(
            f"Expected a policy like rl.{'categorical' if is_discrete else 'gaussian'}_policy("
            f"actions={size}) for the environment's action_space; got {actual}."
        )

    def check_distribution(self, distribution: PyTree) -> None:
        """Raises `InputError` if a built-in distribution does not fit the action space."""
        if isinstance(distribution, Categorical | Gaussian):
            size = distribution[0].shape[-1]
            if (isinstance(distribution, Categorical), size) != self._action_type:
                self._refuse_policy(f"a {type(distribution).__name__} with actions={size}")

    def release_episode(self, state: _EpisodeState) -> jax.Array:
        """Returns the environment of an unfinished episode to the pool."""
        is_valid, _ = self._call_host(self._release_rows, None, state.handle)
        return is_valid

    def raise_pending_error(self) -> None:
        """Raises a callback's exception, after closing the environments that it left behind."""
        with self._lock:
            error, self._pending_error = self._pending_error, None
            if error is not None:
                self._episodes.clear()
                self._pool.close()
                raise error
