"""Tests of pytree observations, lifted policies, optax inner rules, `info` and truncation."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import metajax
from metajax import InputError, rl
from metajax.rl import advantages, objectives
from metajax.rl.info_metrics import reduce_info
from metajax.rl.rollouts import Rollouts, Truncation
from tests.support import assert_trees_close, assert_trees_equal, has_different_leaves

KEY = jax.random.key(0)
NAVIGATION = rl.navigation()._replace(horizon=4)


def test_mlp_and_baseline_on_dict_equal_those_on_one_array():
    rng = np.random.default_rng(0)
    image, vector = rng.integers(0, 256, (10, 8, 2, 2), np.uint8), rng.normal(size=(10, 8, 3))
    nested = {"image": image, "vector": (vector.astype(np.float32),)}
    flat = np.dstack([image.reshape(10, 8, 4) / 255, vector]).astype(np.float32)
    policy, returns = rl.categorical_policy(2, ()), rng.normal(size=(10, 8)).astype(np.float32)

    @jax.jit
    def compute_outputs(observations):
        params = policy.init(KEY, jax.tree.map(lambda leaf: leaf[0, 0], observations))
        rollouts = Rollouts(observations, None, None, np.ones((10, 8), bool), None)
        return policy.apply(params, observations), advantages.fit_linear_baseline(rollouts, returns)

    assert_trees_close(compute_outputs(nested), compute_outputs(flat), 1e-4)


def test_image_baseline_fits_brightness_and_not_noise():
    rng = np.random.default_rng(0)
    brightness, noise = rng.uniform(0, 200, (20, 20)), rng.normal(size=(20, 20))
    images = brightness[..., None, None, None] + rng.uniform(0, 50, (20, 20, 32, 32, 3))
    rollouts = Rollouts(images.astype(np.uint8), None, None, np.ones((20, 20), bool), None)
    returns = np.float32(brightness / 10 + noise)
    residuals = returns - jax.jit(advantages.fit_linear_baseline)(rollouts, returns)
    assert np.corrcoef(residuals.ravel(), noise.ravel())[0, 1] > 0.9


def test_truncation_bootstraps_and_termination_does_not():
    """A reward of 1 in every step has the value `1 / (1 - discount)`, however early it is cut."""
    mask = np.arange(6) < np.array([[2], [3], [5], [6]])
    rollouts = Rollouts(np.zeros((4, 6, 1), np.float32), None, np.float32(mask), mask, None)
    compute_advantages = jax.jit(lambda batch: advantages.compute_advantages(batch, 0.9, 1.0))

    def compute_with_ending(is_truncated):
        truncation = Truncation(np.zeros((4, 1), np.float32), np.full(4, is_truncated))
        return compute_advantages(rollouts._replace(truncation=truncation))

    assert np.abs(compute_with_ending(True)).max() < 0.01
    terminated = compute_with_ending(False)
    assert terminated[3, 0] - terminated[0, 0] == pytest.approx(sum(0.9 ** np.arange(2, 6)), 1e-4)


def test_final_values_solve_bellman_equation():
    """Two states alternate, and only the first has a reward."""
    states = (np.arange(4) + np.array([[0], [1], [0]])) % 2
    mask = np.arange(4) < np.array([[4], [4], [3]])
    observations = np.float32(states * mask)[..., None]
    rollouts = Rollouts(observations, None, np.float32((states == 0) & mask), mask, None)
    truncation = Truncation(np.float32([[0], [1], [1]]), np.ones(3, bool))
    values = jax.jit(lambda: advantages.estimate_final_values(rollouts, truncation, 0.9))()
    assert_trees_close(values, np.array([1, 0.9, 0.9]) / (1 - 0.81), 1e-3)


def test_info_reductions_skip_masked_and_missing_steps():
    values, mask = np.float32([[3, -1, np.nan, 9]]), np.array([[True, True, True, False]])
    names = ("sum", "last", "max", "min", "any")
    info = dict.fromkeys((*names, "default", "return"), values)
    info |= {"late": values > 5, "success": np.float32([[0, 1, 0, 0]])}
    metrics = jax.jit(lambda: reduce_info(info, mask, {name: name for name in names}))()
    assert {name: value.item() for name, value in metrics.items()} == {
        **{"sum": 2, "last": -1, "max": 3, "min": -1, "any": 1},
        **{"default": 1, "info_return": 1, "late": 0, "success": 1},
    }
    with pytest.raises(InputError, match=r"info_reductions.*got \['typo'\]"):
        reduce_info(info, mask, {"typo": "sum"})


def replace_step(transform):
    return NAVIGATION._replace(step=lambda *args: transform(*NAVIGATION.step(*args)))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (NAVIGATION._replace(horizon=None), "horizon=None"),
        (NAVIGATION._replace(reset=lambda key, task: task), r"\(state, observation\).*an array"),
        (NAVIGATION._replace(reset=lambda key, task: (task, {"a": "b"})), "'b' at observation/a"),
        (replace_step(lambda *result: result[1:]), "step must return.*got 3 values"),
        (replace_step(lambda *result: (*result, False)), "info is a dict; got 5 values"),
        (replace_step(lambda s, x, *rest: (s, {"x": x}, *rest)), "of the observation.*got {'x'"),
        (replace_step(lambda s, x, *rest: (s, x > 0, *rest)), r"float32\[2\]; got bool\[2\]"),
        (replace_step(lambda s, *rest: (s[:1], *rest)), "of the state"),
        (replace_step(lambda s, x, r, done: (s, x, None, done)), "reward=None"),
        (replace_step(lambda s, *rest: (s, *rest, {"state": s})), "scalars in the .* info"),
        (
            replace_step(lambda s, x, r, done: (s, x, np.random.rand(), done)),
            "step.*outside its key",
        ),
        (replace_step(lambda s, x, r, done: (s, x, jnp.log(r), done)), "reward to be finite"),
        (
            replace_step(lambda s, x, *rest: (s, x / 0 * 0, *rest)),
            "observation to be finite.*step 1",
        ),
    ],
)
def test_malformed_environment_is_named(env, message):
    with pytest.raises(InputError, match=message):
        rl.meta_step(rl.Agent(env, rl.gaussian_policy(2, ())), rl.TRPO())


class LinenDropoutNetwork(nn.Module):
    @nn.compact
    def __call__(self, inputs, train):
        return nn.Dropout(0.5, deterministic=not train)(nn.Dense(2)(inputs))


def build_equinox_batch_norm():
    layers = [eqx.nn.BatchNorm(2, "batch", mode="batch")]
    return metajax.lift(*eqx.nn.make_with_state(eqx.nn.Sequential)(layers))


@pytest.mark.parametrize(
    "build_network",
    [
        lambda: metajax.lift(nn.BatchNorm()),
        lambda: metajax.lift(nnx.BatchNorm(2, rngs=nnx.Rngs(0))),
        build_equinox_batch_norm,
        lambda: metajax.lift(lambda scale, x: scale * (x - x.mean(0)), jnp.ones(())),
    ],
)
def test_policy_with_batch_statistics_is_refused(build_network, allow_rank_promotion):
    agent = rl.Agent(NAVIGATION, rl.gaussian_policy(2, network=build_network()))
    with pytest.raises(InputError, match="its own observation alone"):
        rl.init(agent, rl.TRPO())


@pytest.mark.parametrize(
    "build_model",
    [
        LinenDropoutNetwork,
        lambda: nnx.Sequential(
            nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        ),
        lambda: eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=KEY), eqx.nn.Dropout(0.5)]),
    ],
)
def test_lifted_policy_has_no_dropout(build_model, allow_rank_promotion):
    policy = rl.categorical_policy(2, network=metajax.lift(build_model()))
    logits = jax.jit(lambda x: policy.apply(policy.init(KEY, x[0, 0]), x).logits)(
        jnp.ones((4, 5, 2))
    )
    assert np.all(logits != 0)
    assert_trees_close(logits, np.broadcast_to(logits[0, 0], (4, 5, 2)))


def test_invalid_policy_and_inner_rule_are_named():
    network = metajax.lift(nn.Dense(3))
    with pytest.raises(InputError, match=r"\(examples, actions\) = \(1, 2\); got \(1, 3\)"):
        rl.meta_step(rl.Agent(NAVIGATION, rl.gaussian_policy(2, network=network)), rl.TRPO())
    with pytest.raises(InputError, match="hidden of type Network"):
        rl.gaussian_policy(2, network)
    with pytest.raises(InputError, match=r"rl\.Policy; got a Network"):
        rl.Agent(NAVIGATION, network)
    with pytest.raises(InputError, match="inner_lr to be a number or an optax"):
        rl.Agent(NAVIGATION, rl.gaussian_policy(2), inner_lr=optax.sgd)
    with pytest.raises(InputError, match="pass inner_steps"):
        rl.evaluate(
            rl.Agent(NAVIGATION, rl.gaussian_policy(2), inner_lr=optax.sgd(1)), {}, rates=[1]
        )


@pytest.mark.slow
def test_optax_inner_rule_keeps_momentum_and_equals_its_replay():
    agent = rl.Agent(NAVIGATION, rl.gaussian_policy(2, ()), inner_lr=optax.sgd(0.1, momentum=0.5))

    @jax.jit
    def compute_params():
        params = agent.policy.init(KEY, jnp.zeros(2))
        stages = rl.explore(agent, params, jnp.ones(2), KEY, inner_steps=2)
        grads = jax.vmap(
            jax.grad(lambda *args: objectives.compute_inner_loss(agent.policy, "original", *args))
        )(stages.params, stages.batch)
        expected = jax.tree.map(lambda x, g: x - 0.1 * (1.5 * g[0] + g[1]), params, grads)
        batches = objectives.index_leading_axis(stages.batch, slice(2))
        replayed = objectives.replay_adaptation(
            agent.policy, "lvc", params, batches, optimizer=agent.inner_lr
        )
        return objectives.index_leading_axis(stages.params, 2), replayed, expected

    explored, replayed, expected = compute_params()
    assert_trees_close([explored, replayed], [expected, expected])


class ImageNetwork(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        features = nn.Dense(4, name="encoder")(inputs["observation"]["image"].mean((1, 2)))
        features = nn.BatchNorm(use_running_average=True)(features)
        return nn.Dense(2, name="head")(jnp.hstack([features, inputs["context"]]))


def make_image_agent():
    def make_observation(position):
        return {"image": jnp.uint8(128 + 100 * position) * jnp.ones((3, 3, 2), jnp.uint8)}

    def step_environment(*args):
        position, _, reward, done = NAVIGATION.step(*args)
        return position, make_observation(position), reward, done, {"negated": -reward}

    env = NAVIGATION._replace(
        reset=lambda key, goal: (jnp.zeros(2), make_observation(jnp.zeros(2))),
        step=step_environment,
        info_reductions={"negated": "sum"},
    )
    network = metajax.freeze(metajax.lift(ImageNetwork()), lambda path: "encoder" in path)
    policy = rl.with_context(rl.gaussian_policy(2, network=network), size=1, gain=2.0)
    return rl.Agent(env, policy, rollouts=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "optimizer"), [("maml", rl.TRPO()), ("reptile", optax.adamw(0.1))]
)
def test_frozen_leaves_and_state_of_image_policy_stay_constant(
    algo, optimizer, allow_rank_promotion
):
    agent = dataclasses.replace(make_image_agent(), algo=algo)
    initial_state = rl.init(agent, optimizer)
    train_state, metrics = rl.meta_step(agent, optimizer, meta_batch=3)(initial_state)
    before, after = (x.params["policy"]["mean"] for x in (initial_state, train_state))
    assert has_different_leaves(before["network"]["head"], after["network"]["head"])
    assert_trees_equal(before["state"], after["state"])
    assert (
        before["network"]["encoder"]["kernel"].value is after["network"]["encoder"]["kernel"].value
    )
    assert not [x for x in jax.tree.leaves_with_path(train_state.opt_state) if "encoder" in str(x)]
    assert_trees_close(
        [metrics["negated_before"], metrics["negated"]],
        [-metrics["return_before"], -metrics["return"]],
    )
