"""Tests of meta-RL against enumeration, finite differences and reference implementations."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

from metajax import InputError, adapt, rl
from metajax.rl import advantages, objectives, training
from metajax.rl.objectives import Experience, WeightedRollouts
from metajax.rl.policies import Categorical, Gaussian
from metajax.rl.rollouts import Rollouts, collect_rollouts
from tests.support import (
    assert_trees_close,
    assert_trees_equal,
    cast_to_float64,
    compute_finite_differences,
    has_different_leaves,
)

KEY = jax.random.key(0)

# An MDP small enough to enumerate. Action a leads to state a; action 0 in state 1 is terminal.
TABULAR_POLICY = rl.Policy(None, lambda logits, states: Categorical(logits[states]))
REWARDS, HORIZON, DISCOUNT, INNER_LR = np.array([[1.0, -0.5], [2.0, 0.3]]), 3, 0.9, 0.7
LOGITS = np.array([[0.2, -0.4], [0.1, 0.6]])


def enumerate_episodes():
    """Returns every episode as a batch of one, weighted by its raw discounted returns."""
    episodes_by_actions = {}
    for actions in itertools.product(range(2), repeat=HORIZON):
        states = np.array([0, *actions[:-1]])
        is_terminal = (states == 1) & (np.array(actions) == 0)
        mask = np.cumsum(is_terminal) - is_terminal == 0
        rewards = REWARDS[states, actions] * mask
        weights = np.cumsum((rewards * DISCOUNT ** np.arange(HORIZON))[::-1])[::-1]
        log_probs = special.log_softmax(LOGITS, 1)[states, actions] * mask
        rollout = Rollouts(states * mask, np.array(actions) * mask, rewards, mask, log_probs)
        episodes_by_actions[rollout.actions.tobytes()] = WeightedRollouts(rollout, weights)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves)[:, None], *episodes_by_actions.values())


def compute_episode_probabilities(logits):
    (states, actions, _, mask, *_), _ = enumerate_episodes()
    return jnp.where(mask, jax.nn.softmax(logits)[states, actions], 1).prod((1, 2))


def compute_expected_return(logits):
    return compute_episode_probabilities(logits) @ enumerate_episodes().weights[:, 0, 0]


def compute_expectation(logits, episode_fn):
    return jnp.tensordot(
        compute_episode_probabilities(logits), jax.vmap(episode_fn)(enumerate_episodes()), 1
    )


def apply_reinforce_step(logits, batch):
    """Applies REINFORCE analytically: a softmax's score is one-hot minus probabilities."""
    (states, actions, *_), weights = jax.tree.map(lambda x: x[0], batch)
    scores = jax.nn.one_hot(actions, 2) - jax.nn.softmax(logits)[states]
    return logits.at[states].add(INNER_LR * weights[:, None] * scores)


def compute_expected_meta_gradient(estimator):
    def average_over_outer_batches(inner_batch):
        adapted_logits = apply_reinforce_step(logits, inner_batch)

        def compute_meta_gradient(outer_batch):
            behavior_distribution = TABULAR_POLICY.apply(
                adapted_logits, outer_batch.rollouts.observations
            )
            outer_rollouts = outer_batch.rollouts._replace(
                log_probs=behavior_distribution.log_prob(outer_batch.rollouts.actions)
            )
            inner_batches = jax.tree.map(lambda leaf: leaf[None], inner_batch)
            outer_batch = outer_batch._replace(rollouts=outer_rollouts)
            experience = Experience(
                inner_batches, outer_batch, behavior_distribution, outer_batch.weights[0, 0] - 0.4
            )
            compute_loss = lambda params: objectives.compute_outer_loss(
                TABULAR_POLICY, estimator, params, experience, optimizer=INNER_LR
            )
            return -jax.grad(compute_loss, has_aux=True)(logits)[0]

        return compute_expectation(adapted_logits, compute_meta_gradient)

    logits = jnp.asarray(LOGITS)
    return compute_expectation(logits, average_over_outer_batches)


@pytest.mark.core
def test_emaml_is_unbiased_and_original_estimator_omits_sampling_term(float64):
    logits = jnp.asarray(LOGITS)
    assert_trees_close(compute_episode_probabilities(logits).sum(), 1.0)
    exact_gradient = compute_finite_differences(
        lambda params: compute_expectation(
            params, lambda batch: compute_expected_return(apply_reinforce_step(params, batch))
        ),
        logits,
    )
    adapted_returns = jax.vmap(
        lambda batch: compute_expected_return(apply_reinforce_step(logits, batch))
    )(enumerate_episodes())
    sampling_term = compute_finite_differences(
        lambda params: compute_episode_probabilities(params) @ adapted_returns, logits
    )
    assert np.abs(sampling_term).max() > 0.01
    assert_trees_close(
        jax.jit(compute_expected_meta_gradient, static_argnums=0)("emaml"), exact_gradient, 1e-8
    )
    assert_trees_close(
        jax.jit(compute_expected_meta_gradient, static_argnums=0)("original"),
        exact_gradient - sampling_term,
        1e-8,
    )


@pytest.mark.core
@pytest.mark.slow
def test_dice_gradient_and_hessian_are_unbiased_and_lvc_preserves_gradient(float64):
    logits = jnp.asarray(LOGITS)

    def compute_derivative(differentiate, estimator, batch):
        return -differentiate(
            lambda params: objectives.compute_inner_loss(TABULAR_POLICY, estimator, params, batch)
        )(logits)

    def compute_expected_derivative(differentiate, estimator):
        return jax.jit(
            lambda: compute_expectation(
                logits, lambda batch: compute_derivative(differentiate, estimator, batch)
            )
        )()

    assert_trees_close(
        compute_expected_derivative(jax.grad, "dice"),
        jax.jit(jax.grad(compute_expected_return))(logits),
        1e-12,
    )
    assert_trees_close(
        compute_expected_derivative(jax.hessian, "dice"),
        jax.jit(jax.hessian(compute_expected_return))(logits),
        1e-12,
    )
    assert has_different_leaves(
        compute_expected_derivative(jax.hessian, "original"),
        compute_expected_derivative(jax.hessian, "dice"),
    )
    assert has_different_leaves(
        compute_expected_derivative(jax.hessian, "original"),
        compute_expected_derivative(jax.hessian, "lvc"),
    )
    # DiCE remains unbiased off-policy, as in a line search.
    perturbed_logits = logits + jnp.array([[0.3, 0.0], [-0.2, 0.1]])
    compute_dice_gradient = lambda batch: (
        -jax.grad(objectives.compute_inner_loss, 2)(TABULAR_POLICY, "dice", perturbed_logits, batch)
    )
    assert_trees_close(
        compute_expectation(logits, compute_dice_gradient),
        jax.grad(compute_expected_return)(perturbed_logits),
        1e-12,
    )
    compute_episode_gradients = lambda estimator: jax.vmap(
        lambda batch: compute_derivative(jax.grad, estimator, batch)
    )(enumerate_episodes())
    assert_trees_close(
        compute_episode_gradients("lvc"), compute_episode_gradients("original"), 1e-12
    )


def test_distributions_match_scipy(float64):
    p, q = Gaussian(jnp.array([0.3]), jnp.array([-0.5])), Gaussian(jnp.ones(1), jnp.array([0.2]))
    reference_p, reference_q = stats.norm(0.3, np.exp(-0.5)), stats.norm(1, np.exp(0.2))
    assert_trees_close(p.log_prob(jnp.array([2.0])), reference_p.logpdf(2))
    assert_trees_close(
        p.kl(q), reference_p.expect(lambda x: reference_p.logpdf(x) - reference_q.logpdf(x))
    )
    assert (
        stats.kstest(p._replace(mean=jnp.full(5000, 0.3)).sample(KEY), reference_p.cdf).pvalue
        > 0.001
    )
    probabilities_p, probabilities_q = np.array([0.2, 0.8]), np.array([0.6, 0.4])
    assert_trees_close(
        Categorical(np.log(probabilities_p)).kl(Categorical(np.log(probabilities_q) + 3)),
        stats.entropy(probabilities_p, probabilities_q),
    )


@pytest.mark.core
@pytest.mark.parametrize("gae_lambda", [1.0, 0.7])
def test_float32_advantages_match_float64_reference(gae_lambda):
    rng = np.random.default_rng(0)
    mask = np.arange(100) < rng.integers(20, 120, (8, 1))
    observations = np.cumsum(rng.normal(size=(8, 100, 3)), 1)
    # Duplicate, constant and zero features make the normal equations singular.
    observations = (
        np.dstack([observations, observations[..., :1], np.ones((8, 100)), np.zeros((8, 100))])
        * mask[..., None]
    )
    rewards = (observations[..., 0] + rng.normal(size=(8, 100))) * mask
    time_offsets = np.arange(100) - np.arange(100)[:, None]
    compute_discounted_sums = lambda values, discount: (
        values @ np.triu(discount ** np.abs(time_offsets)).T
    )
    clipped, t = observations.clip(-10, 10), np.broadcast_to(np.arange(100) / 100, (8, 100))
    features = np.dstack([clipped, clipped**2, t, t**2, t**3, t**0]) * mask[..., None]
    normal_matrix = features[mask].T @ features[mask] + 1e-5 * np.eye(16)
    values = features @ np.linalg.solve(
        normal_matrix, features[mask].T @ compute_discounted_sums(rewards, 0.99)[mask]
    )
    td_errors = rewards + 0.99 * np.pad(values[:, 1:], ((0, 0), (0, 1))) - values
    expected = compute_discounted_sums(td_errors, 0.99 * gae_lambda)
    rollouts = Rollouts(
        jnp.asarray(observations), None, jnp.asarray(rewards), jnp.asarray(mask), None
    )
    actual = advantages.compute_advantages(rollouts, 0.99, gae_lambda)
    assert np.abs(actual - expected).max() < 2e-3 * expected.std()
    weights = np.asarray(advantages.standardize_advantages(actual, rollouts.mask)[0]) * mask.sum()
    assert_trees_close(
        [weights[mask].mean(), weights[mask].std(), np.abs(weights[~mask]).max()], [0, 1, 0]
    )


def make_corridor_environment(terminal_value=0.0):
    """Builds a 1D environment whose task is a direction. It emits `terminal_value` once done."""

    def step_environment(key, direction, state, action):
        position, is_finished = state
        position = position + 2.0 * action - 1
        replace_if_finished = lambda x: jnp.where(is_finished, terminal_value, x)
        done = jnp.abs(position) >= 3
        reward = replace_if_finished(direction * (2.0 * action - 1))
        return (
            (position, is_finished | done),
            jnp.where(is_finished | done, terminal_value, position)[None],
            reward,
            done,
        )

    reset_environment = lambda key, direction: ((jnp.zeros(()), jnp.zeros((), bool)), jnp.zeros(1))
    return rl.Environment(
        lambda key: jax.random.rademacher(key, (), float), reset_environment, step_environment, 8
    )


CORRIDOR_AGENT = rl.Agent(
    make_corridor_environment(), rl.categorical_policy(2, (8,)), rollouts=10, inner_lr=0.3
)


@pytest.mark.slow
def test_meta_step_ignores_transitions_after_done():
    def run_meta_step(terminal_value):
        agent = dataclasses.replace(
            CORRIDOR_AGENT, env=make_corridor_environment(terminal_value), estimator="dice"
        )
        return rl.meta_step(agent, rl.TRPO(), meta_batch=3)(rl.init(agent, rl.TRPO()))

    expected = run_meta_step(0.0)
    assert 0 < expected[1]["kl"] <= 0.01
    assert_trees_equal(run_meta_step(jnp.nan), expected)


def test_navigation_rollouts_match_reference_and_have_zero_gradient():
    env, goal = rl.navigation(), jnp.array([0.3, -0.15])
    policy = rl.Policy(None, lambda mean, x: Gaussian(0 * x + mean[None], jnp.full((1, 2), -30.0)))
    sample_rollouts = lambda mean: collect_rollouts(env, policy, mean, goal, KEY, 1)
    rollouts = sample_rollouts(jnp.array([7.0, -0.5]))
    assert rollouts.mask.sum() == 3
    assert_trees_close(rollouts.actions[0, 0], np.array([7, -0.5]))
    assert_trees_close(rollouts.mean_return, -np.hypot(0.2, 0.1) - np.hypot(0.1, 0.05))
    assert not jax.grad(lambda mean: sample_rollouts(mean).mean_return)(jnp.array([0.1, 0.1])).any()


@pytest.mark.slow
def test_adapted_fisher_product_equals_kl_hessian_vector_product(float64):
    env = rl.navigation()._replace(horizon=5)
    agent = rl.Agent(env, rl.gaussian_policy(2, (3,)), rollouts=4, inner_steps=2)
    train_state = cast_to_float64(rl.init(agent, rl.TRPO()))
    # Zero biases would evaluate the ReLUs at zero, where they are not differentiable.
    train_state = train_state._replace(
        params=jax.tree.map(lambda leaf: leaf + 0.1, train_state.params)
    )
    stacked_experience = jax.jit(
        lambda train_state: training._collect_experience(agent, train_state, 1)[0]
    )(train_state)
    experience = jax.tree.map(lambda leaf: np.asarray(leaf)[0], stacked_experience)
    flat_params, unravel = ravel_pytree(jax.device_get(train_state.params))
    mask = experience.outer_batch.rollouts.mask
    vector = np.random.default_rng(0).normal(size=flat_params.shape)

    def compute_distribution(flat_params):
        return objectives.compute_outer_loss(
            agent.policy, "original", unravel(flat_params), experience, optimizer=0.1
        )[1]

    compute_kl = lambda flat_params: experience.behavior_distribution.kl(
        compute_distribution(flat_params)
    )[mask].mean()
    assert_trees_close(jax.jit(compute_kl)(flat_params), 0.0, 1e-12)
    expected = jax.jit(lambda: jax.jvp(jax.grad(compute_kl), (flat_params,), (vector,))[1])()
    compute_product = jax.jit(
        lambda: training._compute_adapted_fisher_product(
            agent, (unravel(flat_params), unravel(vector)), experience
        )
    )
    assert_trees_close(ravel_pytree(compute_product())[0], expected, 1e-9)


def test_context_gain_scales_learning_rate_quadratically():
    linear_policy = rl.Policy(
        lambda key, inputs: jnp.ones(len(inputs)), lambda weights, inputs: inputs @ weights
    )
    policy = rl.with_context(linear_policy, size=1, gain=10.0, scale=np.float32([2, 3]))
    params, observations = policy.init(None, jnp.zeros(2)), jnp.ones((4, 2))
    assert_trees_close(policy.apply(params, observations), np.full(4, 5))
    compute_loss = lambda params, inputs: -policy.apply(params, inputs).mean()
    adapted_params = adapt(
        compute_loss,
        params,
        observations,
        optimizer=1e-3,
        select={"context": True, "policy": False},
    )
    assert_trees_close(
        policy.apply(adapted_params, observations), np.full(4, 5 + np.tanh(10**2 * 1e-3))
    )


def test_trpo_accepts_backtracks_or_rejects_natural_gradient_step(float64):
    fisher_matrix, grads, initial_params = np.diag([1.0, 4.0]), jnp.array([1.0, 2.0]), jnp.zeros(2)

    def take_step(kl_scale, sign=1):
        compute_loss_and_kl = lambda x: (sign * grads @ x, kl_scale * x @ fisher_matrix @ x / 2)
        return rl.TRPO(0.01, damping=0.0).step(
            initial_params, 0.0, grads, lambda v: fisher_matrix @ v, compute_loss_and_kl
        )[0]

    natural_step = -np.array([1, 0.5]) * np.sqrt(2 * 0.01 / 2)
    assert_trees_close(take_step(1.0), natural_step)
    assert_trees_close(take_step(2.0), 0.8**2 * natural_step)
    assert_trees_equal(take_step(1.0, sign=-1), initial_params)


@pytest.mark.parametrize(
    ("estimator", "optimizer"),
    [pytest.param("original", rl.TRPO(0.02), marks=pytest.mark.core), ("lvc", optax.adam(0.02))],
)
@pytest.mark.slow
def test_meta_training_improves_one_step_return(estimator, optimizer):
    env, policy = rl.navigation()._replace(horizon=20), rl.gaussian_policy(2, (16,))
    agent = rl.Agent(env, policy, estimator=estimator, inner_lr=0.5)
    evaluate_return = lambda params: rl.evaluate(agent, params, tasks=60, rates=[0.5]).mean
    train_state = rl.train(agent, optimizer, steps=50, meta_batch=12)
    # Zero actions have a return of -7.7, which is optimal without adaptation.
    assert evaluate_return(train_state.params) > max(
        -5.5, evaluate_return(rl.init(agent, optimizer).params) + 1
    )


@pytest.mark.parametrize("algo", ["fomaml", "reptile", "pretrain"])
@pytest.mark.slow
def test_fomaml_reptile_and_pretrain_solve_single_task(algo):
    env = CORRIDOR_AGENT.env._replace(sample_task=lambda key: jnp.ones(()))
    agent = dataclasses.replace(CORRIDOR_AGENT, env=env, algo=algo)
    train_state = rl.train(agent, optax.adam(0.05), steps=40, meta_batch=3)
    assert rl.evaluate(agent, train_state.params, rates=[]).mean > 2.5


@pytest.mark.slow
def test_emaml_weight_is_scaled_return_minus_leave_one_out_baseline():
    agent = dataclasses.replace(CORRIDOR_AGENT, estimator="emaml", discount=1.0)
    collect_experience = jax.jit(
        lambda train_state: training._collect_experience(agent, train_state, 2)
    )
    experience, metrics = jax.device_get(collect_experience(rl.init(agent, rl.TRPO())))
    rollouts = jax.tree.map(lambda leaf: leaf[0], experience.outer_batch.rollouts)
    raw_advantages = np.asarray(advantages.compute_advantages(rollouts, 1.0, 1.0))[rollouts.mask]
    return_difference = metrics["return"][0, 1] - metrics["return"][1, 1]
    assert return_difference != 0
    assert_trees_close(
        experience.emaml_weight[0],
        agent.rollouts * return_difference / (raw_advantages.std() * raw_advantages.size),
        1e-4,
    )


def test_invalid_method_settings_raise_input_error():
    with pytest.raises(InputError, match=r"algo='reptile' has no outer loss.*got TRPO"):
        rl.meta_step(dataclasses.replace(CORRIDOR_AGENT, algo="reptile"), rl.TRPO())
    with pytest.raises(InputError, match=r"estimator='dice' requires .*\['maml'\]; got 'fomaml'"):
        dataclasses.replace(CORRIDOR_AGENT, algo="fomaml", estimator="dice")
    with pytest.raises(InputError, match=r"algo must be one of .*; got 'anil'"):
        dataclasses.replace(CORRIDOR_AGENT, algo="anil")
    with pytest.raises(InputError, match=r"estimator must be one of .*; got 'exact'"):
        dataclasses.replace(CORRIDOR_AGENT, estimator="exact")


@pytest.mark.parametrize("result_index", [2, 3])
def test_nonscalar_reward_or_done_raises_input_error(result_index):
    def step_environment(*args):
        results = CORRIDOR_AGENT.env.step(*args)
        return tuple(
            jnp.asarray(result)[None] if index == result_index else result
            for index, result in enumerate(results)
        )

    agent = dataclasses.replace(
        CORRIDOR_AGENT, env=CORRIDOR_AGENT.env._replace(step=step_environment)
    )
    with pytest.raises(InputError, match=r"scalar reward and a scalar done; got .*\(1,\)"):
        rl.evaluate(agent, rl.init(CORRIDOR_AGENT, rl.TRPO()).params)
