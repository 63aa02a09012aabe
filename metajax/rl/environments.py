"""The environment interface, and 2D navigation."""

import numbers
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from metajax import trees
from metajax.rl.observations import Observation
from metajax.types import InputError, Key, PyTree

type TaskParams = PyTree
"""The values that define one task, such as a goal position."""
type EnvironmentState = PyTree
"""The state of one episode."""
type Info = Mapping[str, ArrayLike]
"""Scalar diagnostics of one step."""
type Transition = (
    tuple[EnvironmentState, Observation, ArrayLike, ArrayLike]
    | tuple[EnvironmentState, Observation, ArrayLike, ArrayLike, Info]
    | tuple[EnvironmentState, Observation, ArrayLike, ArrayLike, ArrayLike, Info]
)
"""`(state, observation, reward)`, then `done`, `done, info` or `terminated, truncated, info`."""


class HostSimulator(Protocol):
    """The Python side of an environment whose episodes have state on the host."""

    def check_distribution(self, distribution: PyTree) -> None:
        """Raises `InputError` if a policy's distribution does not fit the action space."""

    def release_episode(self, state: EnvironmentState) -> jax.Array:
        """Frees an episode's host state, and returns true. The result must be used."""

    def raise_pending_error(self) -> None:
        """Raises the first exception of a callback since the last call, if there was one."""


class Environment(NamedTuple):
    """A distribution of RL tasks, defined by pure functions of a single episode.

    Attributes:
        sample_task: `key -> task`, where `task` is any pytree.
        reset: `(key, task) -> (state, observation)`. An observation is any pytree of arrays, such
            as a vector, a uint8 image or a dict.
        step: `(key, task, state, action) -> (state, observation, reward, done)`, where `reward` and
            `done` are scalars. A fifth result, `info`, is a dict of scalars to report. With six,
            `(state, observation, reward, terminated, truncated, info)`, the value after a
            truncation or the horizon is estimated, and not taken as zero. `step` is still called
            after an episode's end, and those results are masked.
        horizon: the maximum number of steps in an episode.
        info_reductions: for a key of `info`, its reduction over an episode's steps: "any", "sum",
            "mean", "last", "max" or "min". The default is "any" for booleans, "success" and
            "is_success", and else "mean". NaN marks a step without a value.
        host: set by `from_gymnasium`.

    Examples:
        A task is a reward per step, so the return is `horizon * task`:

        >>> import jax, jax.numpy as jnp
        >>> from metajax import rl
        >>> env = rl.Environment(
        ...     sample_task=lambda key: 2.0,
        ...     reset=lambda key, task: ((), jnp.ones(1)),
        ...     step=lambda key, task, state, action: (state, jnp.ones(1), task, False),
        ...     horizon=3,
        ... )
        >>> agent = rl.Agent(env, rl.categorical_policy(2, hidden=()), rollouts=1)
        >>> params = agent.policy.init(jax.random.key(0), jnp.ones(1))
        >>> rl.evaluate(agent, params, tasks=1, rates=[]).mean
        6.0
    """

    sample_task: Callable[[Key], TaskParams]
    reset: Callable[[Key, TaskParams], tuple[EnvironmentState, Observation]]
    step: Callable[[Key, TaskParams, EnvironmentState, jax.Array], Transition]
    horizon: int
    info_reductions: Mapping[str, str] = {}
    host: HostSimulator | None = None


class StepResult(NamedTuple):
    """Any form of `Transition`. `truncated` is `None` if the environment has only `done`."""

    state: EnvironmentState
    observation: Observation
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike | None
    info: Info


def check_horizon(horizon: int) -> None:
    """Raises `InputError` unless `horizon` is a positive integer."""
    if not (isinstance(horizon, numbers.Integral) and horizon >= 1):
        raise InputError(f"Expected an integer horizon >= 1; got {horizon=}.")


def describe_result(result: object) -> str:
    """Returns the type of a function's result, with the types of a tuple's items."""
    if not isinstance(result, tuple | list):
        return "an array" if hasattr(result, "shape") else f"a {type(result).__name__}"
    names = ("array" if hasattr(item, "shape") else type(item).__name__ for item in result)
    return f"{len(result)} values ({', '.join(names)})"


def _check_numeric(name: str, tree: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)):
            raise InputError(
                f"Expected arrays or numbers in the environment's {name}; got {leaf!r} at "
                f"{trees.format_path((jax.tree_util.DictKey(name), *path))}."
            )


def _check_same_types(name: str, before: PyTree, after: PyTree) -> None:
    """Raises `InputError` unless `lax.scan` can carry `before` to `after`."""

    def is_compatible(old: jax.Array, new: jax.Array) -> bool:
        old_type, new_type = jax.typeof(old), jax.typeof(new)
        is_promoted = old_type.weak_type and jnp.result_type(old, new) == new_type.dtype
        return old_type.shape == new_type.shape and (
            is_promoted or old_type.dtype == new_type.dtype
        )

    _check_numeric(name, after)
    is_same_structure = trees.has_same_structure(before, after)
    if not is_same_structure or not jax.tree.all(jax.tree.map(is_compatible, before, after)):
        expected, actual = jax.tree.map(lambda x: jax.typeof(x).str_short(), (before, after))
        raise InputError(
            f"Expected Environment.step to keep the structure, shapes and dtypes of the {name} "
            f"from reset, {expected}; got {actual}."
        )


def start_episode(
    env: Environment, key: Key, task: TaskParams
) -> tuple[EnvironmentState, Observation]:
    """Calls `env.reset`, and raises `InputError` for a malformed result."""
    result = env.reset(key, task)
    if not (isinstance(result, tuple | list) and len(result) == 2 and jax.tree.leaves(result[1])):
        raise InputError(
            "Environment.reset must return (state, observation), with at least one array in "
            f"observation; got {describe_result(result)}."
        )
    state, observation = result
    _check_numeric("state", state)
    _check_numeric("observation", observation)
    return state, observation


def trace_observation(env: Environment) -> Observation:
    """Returns the shapes and dtypes of one observation."""
    return jax.eval_shape(
        lambda key: start_episode(env, key, env.sample_task(key))[1], jax.random.key(0)
    )


def step_episode(
    env: Environment,
    key: Key,
    task: TaskParams,
    state: EnvironmentState,
    observation: Observation,
    action: jax.Array,
) -> StepResult:
    """Calls `env.step`, and raises `InputError` for a malformed result."""
    match env.step(key, task, state, action):
        case [new_state, new_observation, reward, done]:
            result = StepResult(new_state, new_observation, reward, done, None, {})
        case [new_state, new_observation, reward, done, Mapping() as info]:
            result = StepResult(new_state, new_observation, reward, done, None, dict(info))
        case [new_state, new_observation, reward, done, truncated, Mapping() as info]:
            result = StepResult(new_state, new_observation, reward, done, truncated, dict(info))
        case other:
            raise InputError(
                "Environment.step must return (state, observation, reward), followed by (done), "
                "(done, info) or (terminated, truncated, info), where info is a dict; got "
                f"{describe_result(other)}."
            )
    _check_same_types("state", state, result.state)
    _check_same_types("observation", observation, result.observation)
    scalars = result.reward, result.terminated, False if result.truncated is None else truncated
    if not all(jnp.isscalar(value) for value in scalars):
        shapes = (getattr(value, "shape", repr(value)) for value in result[2:5])
        raise InputError(
            "Environment.step must return a scalar reward and a scalar done; got shapes "
            "reward={}, done={}, truncated={}.".format(*shapes)
        )
    _check_numeric("info", result.info)
    if any(jnp.ndim(leaf) for leaf in jax.tree.leaves(result.info)):
        info_shapes = jax.tree.map(jnp.shape, result.info)
        raise InputError(f"Expected scalars in the environment's info; got shapes {info_shapes}.")
    return result


def navigation() -> Environment:
    """Builds the 2D navigation environment, in which a point moves towards an unobserved goal.

    The goal is uniform in `[-0.5, 0.5]^2`. Goals, actions and observations have the shape `(2,)`,
    and the observation is the position. An episode starts at the origin, and has at most 100
    steps::

        position = position + 0.1 * clip(action, -1, 1)
        reward = -norm(position - goal)
        done = all(abs(position - goal) < 0.01)

    References:
        Finn, Abbeel and Levine (2017), https://arxiv.org/abs/1703.03400

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from metajax import rl
        >>> env, key, goal = rl.navigation(), jax.random.key(0), jnp.array([0.4, 0.4])
        >>> state, _ = env.reset(key, goal)
        >>> _, _, reward, done = env.step(key, goal, state, jnp.array([5.0, 0.0]))
        >>> round(float(reward), 3), bool(done)
        (-0.5, False)
    """

    def step_environment(
        key: Key, goal: jax.Array, position: jax.Array, action: jax.Array
    ) -> Transition:
        position = position + 0.1 * jnp.clip(action, -1, 1)
        offset = position - goal
        return position, position, -jnp.linalg.norm(offset), (jnp.abs(offset) < 0.01).all()

    return Environment(
        sample_task=lambda key: jax.random.uniform(key, (2,), minval=-0.5, maxval=0.5),
        reset=lambda key, goal: (jnp.zeros(2), jnp.zeros(2)),
        step=step_environment,
        horizon=100,
    )
