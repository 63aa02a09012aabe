"""Measures one adaptation step on CartPole with a varied push force, against another task's step.

python -m benchmarks.gymnasium_adaptation [SEED]
"""

import sys

import gymnasium
import jax
import numpy as np

from metajax import rl
from metajax.training.scores import compute_interval
from metajax.types import Key, Params

_TEST_SEED = 2000
_TEST_TASK_COUNT = 100


def make_cartpole(force: float) -> gymnasium.Env:
    """Returns CartPole with the given push force. A negative one swaps the two actions."""
    env = gymnasium.make("CartPole-v1", max_episode_steps=100, disable_env_checker=True)
    env.unwrapped.force_mag = force
    return env


def sample_force(key: Key) -> jax.Array:
    """Samples a force of 5 to 15 N, with either sign."""
    sign_key, size_key = jax.random.split(key)
    return jax.random.rademacher(sign_key, ()) * jax.random.uniform(size_key, minval=5, maxval=15)


def measure_returns(agent: rl.Agent, params: Params) -> dict[str, np.ndarray]:
    """Returns each test task's mean return, before and after adapting, on the same seeds."""
    task_keys, adapt_keys, test_keys = jax.random.split(
        jax.random.key(_TEST_SEED), (3, _TEST_TASK_COUNT)
    )
    tasks = jax.vmap(sample_force)(task_keys)

    @jax.jit
    @jax.vmap
    def adapt_policy(task: jax.Array, key: Key) -> Params:
        return rl.explore(agent, params, task, key, inner_steps=1).params

    @jax.jit
    @jax.vmap
    def compute_returns(task_params: Params, task: jax.Array, key: Key) -> jax.Array:
        return rl.explore(agent, task_params, task, key, rates=[]).batch.rollouts.mean_return[0]

    stages, mirrored_stages = (adapt_policy(x, adapt_keys) for x in (tasks, -tasks))
    params_by_name = {
        "before": jax.tree.map(lambda leaf: leaf[:, 0], stages),
        "own task": jax.tree.map(lambda leaf: leaf[:, 1], stages),
        "another task": jax.tree.map(lambda leaf: np.roll(leaf[:, 1], 1, axis=0), stages),
        "opposite task": jax.tree.map(lambda leaf: leaf[:, 1], mirrored_stages),
    }
    return {
        name: np.asarray(compute_returns(task_params, tasks, test_keys))
        for name, task_params in params_by_name.items()
    }


def print_returns(seed: int) -> None:
    """Trains, and prints mean returns and paired differences with their 95% intervals."""
    env = rl.from_gymnasium(make_cartpole, sample_force)
    agent = rl.Agent(env, rl.categorical_policy(2, hidden=[]), inner_lr=8.0)
    trained = rl.train(agent, rl.TRPO(0.02), steps=30, meta_batch=10, seed=seed, progress=False)
    returns = measure_returns(agent, trained.params)
    for name in ("before", "another task", "opposite task"):
        returns[f"own task - {name}"] = returns["own task"] - returns[name]
    for name, values in returns.items():
        print(f"{name}: {values.mean():.1f} ± {compute_interval(values):.1f}")


if __name__ == "__main__":
    print_returns(int(sys.argv[1]) if sys.argv[1:] else 0)
