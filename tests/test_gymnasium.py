"""Tests of wrapped Gymnasium environments, against episodes that are stepped directly."""

import dataclasses
import gc
import subprocess
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium import spaces

import metajax
from metajax import InputError, rl
from metajax.rl.gymnasium_spaces import make_action_decoder, stack_observations
from metajax.rl.policies import Categorical
from metajax.rl.rollouts import collect_rollouts
from tests.support import assert_trees_equal

KEY = jax.random.key(0)
UNIFORM_POLICY = rl.Policy(
    lambda key, observation: {},
    lambda params, observations: Categorical(jnp.zeros((*observations["position"].shape[:-1], 3))),
)


class WalkEnv(gymnasium.Env):
    """A walk that terminates at `goal` and is truncated at `-goal`. It logs its own episodes."""

    observation_space = spaces.Dict(
        position=spaces.Box(-20, 20, (1,)), image=spaces.Box(0, 255, (3, 3, 1), np.uint8)
    )
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, goal, log):
        self.goal, self.log, self.is_closed = goal, log, False
        log["envs"].append(self)

    def make_observation(self):
        image = self.np_random.integers(0, 256, (3, 3, 1), np.uint8)
        return {"position": np.float32([self.position]), "image": image}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.has_ended = 0, False
        return self.make_observation(), {}

    def step(self, action):
        assert (self.has_ended, self.is_closed) == (False, False)
        self.position += action
        self.log["step_count"] += 1
        terminated, truncated = self.position == self.goal, self.position == -self.goal
        self.has_ended = terminated or truncated
        info = {"position": self.position, "text": "ignored"}
        info |= {"is_success": 1.0} if terminated else {}
        return self.make_observation(), action * self.goal, terminated, truncated, info

    def close(self):
        self.is_closed = True


def sample_goal(key):
    return 2 * jax.random.rademacher(key, ())


def wrap_walk(env_class=WalkEnv, **options):
    log = {"envs": [], "step_count": 0}
    options = {"horizon": 6, "info_reductions": {"position": "last"}} | options
    return rl.from_gymnasium(lambda goal: env_class(goal, log), sample_goal, **options), log


def count_open_envs(log):
    return sum(not env.is_closed for env in log["envs"])


def test_batched_rollouts_match_direct_episodes_and_free_their_environments():
    env, log = wrap_walk()
    keys, log["step_count"] = jax.random.split(KEY, 2), 0
    collect = jax.jit(
        jax.vmap(lambda goal, key: collect_rollouts(env, UNIFORM_POLICY, {}, goal, key, 12))
    )
    batch = jax.device_get(collect(jnp.array([2, -2]), keys))
    assert log["step_count"] == batch.mask.sum()
    endings = set()
    for task_index, goal in enumerate([2, -2]):
        for index, key in enumerate(jax.random.split(jax.random.split(keys[task_index])[0], 12)):
            episode = jax.tree.map(lambda leaf, at=(task_index, index): leaf[at], batch)
            direct_env = WalkEnv(goal, {"envs": [], "step_count": 0})
            observation, _ = direct_env.reset(seed=int(jax.random.bits(key, dtype=np.uint32)))
            for step in range(6):
                for name, values in episode.observations.items():
                    assert_trees_equal(values[step], observation[name])
                observation, reward, terminated, truncated, _ = direct_env.step(
                    episode.actions[step] - 1
                )
                assert episode.rewards[step] == reward
                if terminated or truncated:
                    break
            endings.add((terminated, truncated))
            assert episode.mask.sum() == step + 1
            assert episode.info == {"is_success": terminated, "position": direct_env.position}
            assert episode.truncation.is_truncated == (not terminated)
            if not terminated:
                assert_trees_equal(episode.truncation.final_observations, observation)
    assert len(endings) == 3
    for goal in (3, 5):
        jax.block_until_ready(collect(jnp.array([goal, -goal]), keys))
        assert count_open_envs(log) == 24
    env_count = len(log["envs"])
    jax.block_until_ready(collect(jnp.array([5, -5]), keys))
    assert len(log["envs"]) == env_count


def test_environments_are_closed_with_their_wrapper():
    env, log = wrap_walk()
    assert count_open_envs(log)
    del env
    gc.collect()
    assert not count_open_envs(log)


def test_box_actions_are_scaled_to_finite_bounds_and_clipped():
    space = spaces.Box(np.float32([[10, -np.inf, 0]]), np.float32([[20, np.inf, np.inf]]))
    decode_action = make_action_decoder(space)
    assert decode_action(np.float32([0.5, -7, -7])).tolist() == [[17.5, -7, 0]]
    assert decode_action(np.float32([-3, 7, 7])).tolist() == [[10, 7, 7]]


def test_discrete_observations_are_one_hot_and_large_integers_do_not_wrap():
    space = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 2**40, (), np.int64)])
    one_hot, counts = stack_observations(space, [(6, 2**35)])
    assert (one_hot.tolist(), counts.tolist()) == ([[0, 1, 0]], [2**35])


@pytest.mark.parametrize(
    ("env_id", "horizon"), [("FrozenLake-v1", 100), ("MountainCarContinuous-v0", 999)]
)
def test_horizon_defaults_to_time_limit(env_id, horizon):
    assert rl.from_gymnasium(lambda _: gymnasium.make(env_id), lambda key: ()).horizon == horizon


def replace_step_result(index, value):
    def step(self, action):
        result = list(WalkEnv.step(self, action))
        result[index] = value(result[index]) if callable(value) else value
        return tuple(result)

    return {"step": step}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"step": lambda self, action: WalkEnv.step(self, action)[:4]}, "got 4 values.*old Gym"),
        ({"reset": lambda self: None}, "env.reset to take seed"),
        (
            {"reset": lambda self, seed: WalkEnv.reset(self)[0]},
            r"\(observation, info\); got a dict",
        ),
        ({"reset": lambda self, seed: WalkEnv.reset(self)}, "randomness or state outside its seed"),
        (replace_step_result(0, lambda x: {"image": x["image"]}), "to have the keys"),
        (replace_step_result(0, lambda x: x | {"image": x["image"] / 2}), "'image'.*float64"),
        (replace_step_result(0, lambda x: x | {"position": np.zeros(2)}), r"shape \(2,\)"),
        (replace_step_result(0, lambda x: x | {"position": np.float32([21])}), "21"),
        (replace_step_result(1, np.ones(1)), "finite scalar reward"),
        (replace_step_result(1, np.nan), "finite scalar reward; got nan"),
        (replace_step_result(2, None), "terminated=None"),
        ({"action_space": spaces.MultiDiscrete([2, 2])}, "action_space.*MultiDiscrete"),
        ({"observation_space": spaces.Text(3)}, "space of observation.*Text"),
        ({"observation_space": None}, "env.observation_space"),
    ],
)
def test_malformed_environment_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        wrap_walk(type("MalformedEnv", (WalkEnv,), overrides))


def test_invalid_arguments_are_named():
    with pytest.raises(InputError, match="Expected a horizon"):
        wrap_walk(horizon=None)
    with pytest.raises(InputError, match=r"info_reductions.*'median'"):
        wrap_walk(info_reductions={"position": "median"})
    shared_env = gymnasium.make("CartPole-v1")
    with pytest.raises(InputError, match="a new environment on each call"):
        rl.from_gymnasium(lambda _: shared_env, sample_goal)
    with pytest.raises(InputError, match="make_env to be a function"):
        rl.from_gymnasium(shared_env, sample_goal)
    with pytest.raises(InputError, match=r"rl\.from_gymnasium"):
        rl.Agent(shared_env, UNIFORM_POLICY)
    env, _ = wrap_walk()
    for policy in (rl.categorical_policy(2, ()), rl.gaussian_policy(3, ())):
        with pytest.raises(InputError, match=r"like rl\.categorical_policy\(actions=3\)"):
            rl.meta_step(rl.Agent(env, policy), rl.TRPO())


def test_stepping_one_state_twice_is_refused():
    env, _ = wrap_walk()
    state, _ = env.reset(KEY, 2)
    rewards = [float(env.step(KEY, 2, state, jnp.array(2))[2]) for _ in range(2)]
    np.testing.assert_array_equal(rewards, [2, np.nan])
    with pytest.raises(InputError, match="stepped once"):
        env.host.raise_pending_error()


@pytest.mark.slow
def test_experiment_resumes_exactly_after_environment_error(tmp_path):
    class FailingEnv(WalkEnv):
        def step(self, action):
            if self.log["step_count"] == self.log.get("failure_step"):
                del self.log["failure_step"]
                raise ZeroDivisionError("simulated failure")
            return super().step(action)

    env, log = wrap_walk(FailingEnv)
    agent = rl.Agent(env, rl.categorical_policy(3, ()), "reptile", rollouts=4)
    options = {"name": "walk", "steps": 3, "meta_batch": 4, "episodes": 3, "validations": 0}
    records = []

    def schedule_failure(record):
        records.append(record)
        log["failure_step"] = log["step_count"] + 5

    with pytest.raises(ZeroDivisionError, match="simulated failure"):
        metajax.experiment(tmp_path, agent, optax.sgd(1.0), callback=schedule_failure, **options)
    assert (len(records), count_open_envs(log)) == (1, 0)
    assert {"is_success_before", "is_success", "position"} < records[0].keys()
    params, _, result = metajax.experiment(tmp_path, agent, optax.sgd(1.0), **options)
    new_agent = dataclasses.replace(agent, env=wrap_walk()[0])
    assert_trees_equal(params, rl.train(new_agent, optax.sgd(1.0), steps=3, meta_batch=4).params)
    assert_trees_equal(rl.load(tmp_path, agent=new_agent)[1], params)
    assert len(result["metrics"]["is_success"]["scores"]) == 4


@pytest.mark.slow
def test_missing_gymnasium_error_names_the_extra():
    code = "import sys; sys.modules['gymnasium'] = None; from metajax import rl; "
    command = [sys.executable, "-c", code + "rl.from_gymnasium(print, print)"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "metajax[gymnasium]" in result.stderr.splitlines()[-1]
