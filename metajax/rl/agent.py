"""Adaptation of a policy to a task by policy gradients, and its evaluation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from metajax import optimizers, placement, trees
from metajax.inner_loop import Inner, unroll
from metajax.rl.advantages import compute_advantages, standardize_advantages
from metajax.rl.environments import (
    Environment,
    TaskParams,
    check_horizon,
)
from metajax.rl.info_metrics import average_info
from metajax.rl.methods import RL_METHODS
from metajax.rl.objectives import ESTIMATORS, WeightedRollouts, compute_inner_loss
from metajax.rl.policies import Policy
from metajax.rl.rollouts import collect_rollouts
from metajax.rl.task_mapping import choose_rollout_chunk_size, map_rollouts, run_rollouts
from metajax.rl.validation import check_environment
from metajax.task_program import TaskProgram
from metajax.training.scores import Scores
from metajax.types import InputError, Key, Metrics, Params

_PAPER_EVAL_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Agent:
    """A meta-RL problem and method: an environment, a policy and the inner loop's settings.

    Each inner step samples `rollouts` episodes, and follows the policy gradient with standardised
    advantages `A`::

        params = params + inner_lr * grad(mean(A * log_prob(actions)))(params)

    Attributes:
        env: the distribution of tasks.
        policy: the policy to adapt.
        algo: "maml", "fomaml", "reptile", or "pretrain", which trains without adaptation.
        estimator: MAML's meta-gradient estimator. "original" ignores the dependence of the inner
            steps' samples on the initial parameters; "emaml", "dice" and "lvc" include it.
        rollouts: the number of episodes in a batch.
        inner_lr: the inner learning rate, for a loss that is a mean over time steps; or an optax
            transformation, whose state lasts through a task's steps. Give Adam `eps_root > 0`.
        inner_steps: the number of inner steps in training, each on a new batch.
        discount: the discount factor of the returns in the advantages.
        gae_lambda: the lambda of generalised advantage estimation.

    References:
        - MAML: Finn, Abbeel and Levine (2017), https://arxiv.org/abs/1703.03400
        - E-MAML: Stadie et al. (2018), https://arxiv.org/abs/1803.01118
        - DiCE: Foerster et al. (2018), https://arxiv.org/abs/1802.05098
        - LVC: Rothfuss et al. (2019), https://arxiv.org/abs/1810.06784

    Examples:
        >>> from metajax import InputError, rl
        >>> env, policy = rl.navigation(), rl.gaussian_policy(actions=2)
        >>> rl.Agent(env, policy, estimator="lvc").algo
        'maml'
        >>> try:
        ...     rl.Agent(env, policy, algo="fomaml", estimator="lvc")
        ... except InputError as error:
        ...     print(error)
        estimator='lvc' requires algo to be one of ['maml']; got 'fomaml'.
    """

    env: Environment
    policy: Policy
    algo: str = "maml"
    estimator: str = "original"
    rollouts: int = 20
    inner_lr: float | optimizers.Optimizer = 0.1
    inner_steps: int = 1
    discount: float = 0.99
    gae_lambda: float = 1.0

    @property
    def has_inner_optimizer(self) -> bool:
        """Whether `inner_lr` is an optax transformation."""
        return optimizers.is_optimizer(self.inner_lr)

    def __post_init__(self) -> None:
        if not isinstance(self.env, Environment):
            raise InputError(
                f"Expected env to be an rl.Environment; got a {type(self.env).__name__}. Wrap "
                "Gymnasium environments with rl.from_gymnasium(make_env, sample_task)."
            )
        if not isinstance(self.policy, Policy):
            raise InputError(
                f"Expected policy to be an rl.Policy; got a {type(self.policy).__name__}. Pass "
                "network=metajax.lift(model) to rl.gaussian_policy or rl.categorical_policy."
            )
        check_horizon(self.env.horizon)
        if not (self.has_inner_optimizer or jnp.isscalar(self.inner_lr)):
            raise InputError(
                "Expected inner_lr to be a number or an optax transformation, such as "
                f"optax.sgd(0.1); got {self.inner_lr!r}."
            )
        if self.algo not in RL_METHODS:
            raise InputError(f"algo must be one of {list(RL_METHODS)}; got {self.algo!r}.")
        if self.estimator not in ESTIMATORS:
            raise InputError(
                f"estimator must be one of {list(ESTIMATORS)}; got {self.estimator!r}."
            )
        if self.estimator != "original" and not RL_METHODS[self.algo].accepts_estimator:
            valid_algos = [name for name, method in RL_METHODS.items() if method.accepts_estimator]
            raise InputError(
                f"estimator={self.estimator!r} requires algo to be one of {valid_algos}; "
                f"got {self.algo!r}."
            )


class AdaptationStage(NamedTuple):
    """A policy's parameters, the batch that it sampled, and the scale of that batch's weights."""

    params: Params
    batch: WeightedRollouts
    factor: jax.Array


def list_rates(agent: Agent, step_count: int) -> list[float]:
    """Returns the rates of `step_count` training steps. An optax rule has its own, and gets 1."""
    return [1.0 if agent.has_inner_optimizer else cast(float, agent.inner_lr)] * step_count


def _resolve_rates(
    agent: Agent, rates: Sequence[float] | None, inner_steps: int | None
) -> Sequence[float] | None:
    if rates is not None and inner_steps is not None:
        raise InputError(f"Expected rates or inner_steps, not both; got {rates=}, {inner_steps=}.")
    if rates is not None and len(rates) and agent.has_inner_optimizer:
        raise InputError(
            "An optax transformation as inner_lr sets its own rates, so pass inner_steps; got "
            f"{rates=}."
        )
    if inner_steps is not None and inner_steps < 0:
        raise InputError(f"Expected inner_steps >= 0; got {inner_steps}.")
    return rates if inner_steps is None else list_rates(agent, inner_steps)


def _run_stages(
    agent: Agent, params: Params, task: TaskParams, key: Key, rates: Sequence[float]
) -> AdaptationStage:
    """Runs `explore`. The stages' `params` have `None` for the leaves that are not trained."""
    # An optax rule can read the loss, which must then be the one that the outer step replays.
    estimator = agent.estimator if agent.has_inner_optimizer else "original"

    def compute_loss(
        trainable: Params, state: None, batch: WeightedRollouts, key: None
    ) -> tuple[jax.Array, None]:
        stage_params = trees.replace_inexact(params, trainable)
        return compute_inner_loss(agent.policy, estimator, stage_params, batch), state

    def run_stage(
        inner: Inner, key_and_rate: tuple[Key, jax.Array]
    ) -> tuple[Inner, AdaptationStage]:
        (key, rate), stage_params = key_and_rate, trees.replace_inexact(params, inner.params)
        rollouts = collect_rollouts(
            agent.env, agent.policy, stage_params, task, key, agent.rollouts
        )
        advantages = compute_advantages(rollouts, agent.discount, agent.gae_lambda)
        weights, advantage_scale = standardize_advantages(advantages, rollouts.mask)
        batch = WeightedRollouts(rollouts, weights)
        optimizer = agent.inner_lr if agent.has_inner_optimizer else rate
        next_inner = jax.lax.cond(
            rate == 0,
            lambda: inner,
            lambda: unroll(compute_loss, inner, batch, optimizer=optimizer)[0],
        )
        return next_inner, AdaptationStage(inner.params, batch, advantage_scale)

    start = Inner(trees.select_inexact(params))
    if agent.has_inner_optimizer:
        start, _ = unroll(compute_loss, start, None, optimizer=agent.inner_lr, steps=0)
    keys_and_rates = jax.random.split(key, len(rates) + 1), jnp.array([*rates, 0.0])
    return jax.lax.scan(run_stage, start, keys_and_rates)[1]


@placement.suspend_user_mesh
def explore(
    agent: Agent,
    params: Params,
    task: TaskParams,
    key: Key,
    rates: Sequence[float] | None = None,
    *,
    inner_steps: int | None = None,
) -> AdaptationStage:
    """Adapts the policy to one task, and returns the parameters and rollouts of every stage.

    For each inner step, it samples a batch and updates as `Agent` describes. It then samples
    a last batch with the adapted policy.

    Args:
        agent: the environment, the policy and the inner loop's settings.
        params: the policy's initial parameters.
        task: one task, as `agent.env.sample_task` returns.
        key: the random key for all rollouts.
        rates: the learning rate of each inner step.
        inner_steps: in place of `rates`, the number of steps with `agent.inner_lr`. The default is
            `agent.inner_steps`.

    Returns:
        A named tuple whose leaves have a leading axis of `stages = len(rates) + 1`. Its `params`
        are each stage's parameters. Its `batch.rollouts` has `observations`, `actions`, `rewards`,
        `mask` and `log_probs`, each `(stages, agent.rollouts, horizon, ...)`, and `info`, with
        `(stages, agent.rollouts)` values of each metric.

    Examples:
        One large step learns to choose the bandit's rewarded arm:

        >>> import jax, jax.numpy as jnp
        >>> from metajax import rl
        >>> bandit = rl.Environment(
        ...     sample_task=lambda key: 1,
        ...     reset=lambda key, arm: ((), jnp.zeros(1)),
        ...     step=lambda key, arm, state, action: (state, jnp.zeros(1), action == arm, True),
        ...     horizon=1,
        ... )
        >>> agent = rl.Agent(bandit, rl.categorical_policy(2, hidden=()))
        >>> params = agent.policy.init(jax.random.key(0), jnp.zeros(1))
        >>> stages = rl.explore(agent, params, 1, jax.random.key(0), rates=[50.0])
        >>> stages.batch.rollouts.rewards.shape, float(stages.batch.rollouts.rewards[-1].min())
        ((2, 20, 1), 1.0)
    """
    if (rates := _resolve_rates(agent, rates, inner_steps)) is None:
        rates = list_rates(agent, agent.inner_steps)
    params, task, key = placement.leave_user_mesh((params, task, key))
    params = jax.tree.map(jnp.asarray, params)
    run_stages = functools.partial(_run_stages, agent, rates=rates)
    stages = run_rollouts(agent.env, run_stages, params, task, key)
    stacked_params = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(rates) + 1, *x.shape)), params)
    return stages._replace(params=trees.replace_inexact(stacked_params, stages.params))


def explore_new_task(
    agent: Agent, params: Params, key: Key, rates: Sequence[float]
) -> AdaptationStage:
    """Samples a task from `key`, and explores it. Only trainable `params` are returned."""
    task_key, rollout_key = jax.random.split(key)
    return _run_stages(agent, params, agent.env.sample_task(task_key), rollout_key, rates)


def make_evaluator(
    agent: Agent, *, tasks: int = 40, rates: Sequence[float] | None = None, draw: int = 0
) -> Callable[[Params], Scores]:
    """Builds `evaluator(params) -> Scores`, which runs `evaluate` and is compiled only once."""
    if rates is None:
        later_rates = list_rates(agent, _PAPER_EVAL_STEPS - agent.inner_steps)
        rates = list_rates(agent, agent.inner_steps) + [rate / 2 for rate in later_rates]

    def compute_task_scores(params: Params, task_index: jax.Array) -> tuple[jax.Array, Metrics]:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), draw), task_index)
        rollouts = explore_new_task(agent, params, key, rates).batch.rollouts
        return rollouts.mean_return, average_info(rollouts.info, axis=-1)

    def compute_scores(max_chunk_size: int, params: Params) -> tuple[jax.Array, Metrics]:
        chunk_size = min(max_chunk_size, choose_rollout_chunk_size(agent.env, agent.rollouts))
        return map_rollouts(agent.env, compute_task_scores, params, tasks, chunk_size)

    program: Callable[[Params], tuple[jax.Array, Metrics]] = (
        jax.jit(functools.partial(compute_scores, max(tasks, 1)))
        if agent.env.host
        else TaskProgram(compute_scores, tasks, None)
    )

    @placement.suspend_user_mesh
    def evaluate_params(params: Params) -> Scores:
        returns, info = jax.device_get(run_rollouts(agent.env, program, params))
        values_by_name = {"return": returns, **info}
        metrics = {name: Scores(values, name) for name, values in values_by_name.items()}
        return metrics["return"]._replace(metrics=metrics if info else {})

    return evaluate_params


@placement.suspend_user_mesh
def evaluate(
    agent: Agent,
    params: Params,
    *,
    tasks: int = 40,
    rates: Sequence[float] | None = None,
    inner_steps: int | None = None,
    draw: int = 0,
) -> Scores:
    """Measures the stochastic policy's return on fixed tasks, before and after each inner step.

    A score is the undiscounted sum of an episode's rewards, averaged over `agent.rollouts`
    episodes.

    Args:
        agent: the environment, the policy and the inner loop's settings.
        params: the policy's initial parameters.
        tasks: the number of test tasks.
        rates: the learning rate of each inner step. The default is `agent.inner_lr` for
            `agent.inner_steps` steps, and then half of it up to the third step, as in MAML's paper.
            An optax rule takes those steps at its own rate.
        inner_steps: in place of `rates`, the number of steps with `agent.inner_lr`.
        draw: the seed of the task set. Use another value for validation tasks.

    Returns:
        `Scores` whose `values` are `(tasks, steps + 1)`. If the environment has an `info`, their
        `metrics` have such `Scores` for "return" and for each of its entries.

    Examples:
        One large step learns to choose the bandit's rewarded arm:

        >>> import jax, jax.numpy as jnp
        >>> from metajax import rl
        >>> bandit = rl.Environment(
        ...     sample_task=lambda key: 1,
        ...     reset=lambda key, arm: ((), jnp.zeros(1)),
        ...     step=lambda key, arm, state, action: (state, jnp.zeros(1), action == arm, True),
        ...     horizon=1,
        ... )
        >>> agent = rl.Agent(bandit, rl.categorical_policy(2, hidden=()))
        >>> params = agent.policy.init(jax.random.key(0), jnp.zeros(1))
        >>> before, after = rl.evaluate(agent, params, tasks=3, rates=[50.0]).curve
        >>> before < 0.8, round(after, 3)
        (True, 1.0)
    """
    rates = _resolve_rates(agent, rates, inner_steps)
    params = placement.leave_user_mesh(params)
    check_environment(agent.env, agent.policy, params)
    return make_evaluator(agent, tasks=tasks, rates=rates, draw=draw)(params)
