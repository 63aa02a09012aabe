"""The outer loop of meta-RL, which updates the policy's initial parameters."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from metajax import optimizers, parallel, placement, tracing, trees
from metajax.losses import compute_masked_mean
from metajax.rl import objectives
from metajax.rl.advantages import compute_discounted_sums
from metajax.rl.agent import Agent, explore_new_task, list_rates
from metajax.rl.environments import start_episode
from metajax.rl.info_metrics import average_info
from metajax.rl.methods import RL_METHODS
from metajax.rl.objectives import Experience, InnerLoopOptions, index_leading_axis
from metajax.rl.policies import Distribution
from metajax.rl.task_mapping import (
    choose_rollout_chunk_size,
    count_observed_values,
    map_rollouts,
    run_rollouts,
)
from metajax.rl.trpo import TRPO, compute_fisher_product
from metajax.rl.validation import check_independent_rows, check_trial_episodes
from metajax.train_state import StepFn, TrainState, compile_init, compile_task_step
from metajax.training import loop
from metajax.types import InputError, Metrics, Params, PyTree

type Optimizer = TRPO | optimizers.Optimizer


@placement.suspend_user_mesh
def init(agent: Agent, optimizer: Optimizer, seed: int = 0) -> TrainState:
    """Creates the initial training state, replicated on every device.

    Args:
        agent: the environment and the policy.
        optimizer: `TRPO()`, or any optax transformation.
        seed: determines the initial parameters and all samples in training.

    Returns:
        A `TrainState` whose `params` have the shapes that `agent.policy.init` gives for one
        observation, in at least float32.

    Examples:
        >>> from metajax import rl
        >>> agent = rl.Agent(rl.navigation(), rl.gaussian_policy(actions=2, hidden=()))
        >>> train_state = rl.init(agent, rl.TRPO(), seed=7)
        >>> train_state.params["log_std"].tolist(), int(train_state.seed), int(train_state.step)
        ([0.0, 0.0], 7, 0)
    """

    def create_state(seed: jax.Array) -> TrainState:
        key = jax.random.key(seed)
        _, observation = start_episode(agent.env, key, agent.env.sample_task(key))
        params = trees.widen_floats(agent.policy.init(key, observation))
        trainable = trees.select_inexact(params)
        opt_state = (
            () if isinstance(optimizer, TRPO) else optimizers.init_state(optimizer, trainable)
        )
        return TrainState.create(params, {}, opt_state, seed)

    train_state = compile_init(create_state, seed)
    check_independent_rows(agent.env, agent.policy, train_state.params)
    return train_state


def _collect_experience(
    agent: Agent, train_state: TrainState, task_count: int, max_chunk_size: int | None = None
) -> tuple[Experience, Metrics]:
    """Samples and adapts on `task_count` tasks.

    Returns:
        The experience, stacked over tasks, and the `(task_count, stages)` means of "return" and of
        the environment's metrics.
    """
    inner_steps = agent.inner_steps if RL_METHODS[agent.algo].adapts_in_training else 0
    rates = list_rates(agent, inner_steps)

    def collect_task_experience(
        train_state: TrainState, task_index: jax.Array
    ) -> tuple[Experience, jax.Array, Metrics]:
        key = jax.random.fold_in(train_state.key, task_index)
        stages = explore_new_task(agent, train_state.params, key, rates)
        inner_batches = index_leading_axis(stages.batch, slice(-1))
        adapted_params, outer_batch, advantage_scale = index_leading_axis(stages, -1)
        rollouts = outer_batch.rollouts
        distribution = agent.policy.apply(
            trees.replace_inexact(train_state.params, adapted_params), rollouts.observations
        )
        total_return = compute_discounted_sums(rollouts.rewards, agent.discount)[:, 0].sum()
        experience = Experience(
            inner_batches, outer_batch, distribution, advantage_scale, adapted_params
        )
        info = average_info(stages.batch.rollouts.info, axis=-1)
        return experience, total_return, {"return": stages.batch.rollouts.mean_return, **info}

    chunk_size = choose_rollout_chunk_size(agent.env, agent.rollouts)
    chunk_size = min(chunk_size, max_chunk_size or chunk_size)
    experience, total_returns, task_metrics = map_rollouts(
        agent.env, collect_task_experience, train_state, task_count, chunk_size
    )
    # A leave-one-out baseline is independent of the task's own actions, so it adds no bias.
    baselines = (total_returns.sum() - total_returns) / max(task_count - 1, 1)
    emaml_weight = experience.emaml_weight * (total_returns - baselines)
    return experience._replace(emaml_weight=emaml_weight), task_metrics


def _get_inner_loop_options(agent: Agent) -> InnerLoopOptions:
    return {"optimizer": agent.inner_lr, "first_order": RL_METHODS[agent.algo].is_first_order}


def _compute_adapted_fisher_product(
    agent: Agent, params_and_vector: tuple[Params, Params], experience: Experience
) -> Params:
    """Computes the adapted policy's Fisher-vector product in the initial parameters."""
    (params, vector), rollouts = params_and_vector, experience.outer_batch.rollouts

    def adapt_params(trainable: Params) -> Params:
        adapted_params = objectives.replay_adaptation(
            agent.policy,
            agent.estimator,
            trees.replace_inexact(params, trainable),
            experience.inner_batches,
            **_get_inner_loop_options(agent),
        )
        return trees.select_inexact(adapted_params)

    def compute_distribution(trainable: Params) -> Distribution:
        return agent.policy.apply(trees.replace_inexact(params, trainable), rollouts.observations)

    # The explicit chain rule reuses the stored adapted parameters, instead of recomputing them.
    trainable = trees.select_inexact(params)
    _, apply_jacobian = jax.linearize(adapt_params, trainable)
    product = compute_fisher_product(
        compute_distribution, rollouts.mask, experience.adapted_params, apply_jacobian(vector)
    )
    return jax.linear_transpose(apply_jacobian, trainable)(product)[0]


@placement.suspend_user_mesh
def meta_step(
    agent: Agent, optimizer: Optimizer, *, meta_batch: int = 40, chunk: int | None = None
) -> StepFn:
    """Builds the compiled outer step, `step(train_state) -> (train_state, metrics)`.

    The step samples `meta_batch` tasks and adapts to each. It then minimises a surrogate loss on
    the adapted policies' rollouts, with standardised advantages `A`::

        ratio = prob(adapt(params), actions) / behavior_prob(actions)
        loss = -mean(ratio * A)

    Reptile uses `params - mean(adapted_params)` as the gradient instead.

    Args:
        agent: the environment, the policy and the method.
        optimizer: `TRPO()`, or any optax transformation.
        meta_batch: the number of tasks in a step.
        chunk: the number of tasks that one device differentiates at a time.

    Returns:
        The step function. Its scalar metrics are the mean returns "return_before" and "return",
        before and after adaptation, and with TRPO the step's divergence "kl". A metric in the
        environment's `info` is reported likewise, as "success_before" and "success".

    References:
        Finn, Abbeel and Levine (2017), https://arxiv.org/abs/1703.03400

    Examples:
        Adam's first step moves each logit's bias by the learning rate, towards the rewarded arm:

        >>> import jax.numpy as jnp, optax
        >>> from metajax import rl
        >>> bandit = rl.Environment(
        ...     sample_task=lambda key: 1,
        ...     reset=lambda key, arm: ((), jnp.zeros(1)),
        ...     step=lambda key, arm, state, action: (state, jnp.zeros(1), action == arm, True),
        ...     horizon=1,
        ... )
        >>> agent = rl.Agent(bandit, rl.categorical_policy(2, hidden=()), algo="pretrain")
        >>> optimizer = optax.adam(0.5)
        >>> step = rl.meta_step(agent, optimizer, meta_batch=3)
        >>> train_state, metrics = step(rl.init(agent, optimizer))
        >>> logits = agent.policy.apply(train_state.params, jnp.zeros(1)).logits
        >>> [round(logit, 3) for logit in logits.tolist()], sorted(metrics)
        ([-0.5, 0.5], ['return', 'return_before'])
    """
    return make_step(agent, optimizer, meta_batch, chunk, uses_all_devices=True)


def make_step(
    agent: Agent,
    optimizer: Optimizer,
    meta_batch: int,
    chunk: int | None = None,
    *,
    uses_all_devices: bool = False,
) -> StepFn:
    """Builds the step of `meta_step`. By default, its state omits the devices without a task."""
    method = RL_METHODS[agent.algo]
    if not method.has_outer_loss and isinstance(optimizer, TRPO):
        raise InputError(
            f"algo={agent.algo!r} has no outer loss for a line search, so optimizer must be an "
            "optax transformation such as sgd or adam; got TRPO."
        )
    check_trial_episodes(agent.env, agent.policy)
    parallel.check_task_count(meta_batch, count_observed_values(agent.env, agent.rollouts))

    def compute_loss_and_kl(params: Params, experience: Experience) -> tuple[jax.Array, jax.Array]:
        loss, distribution = objectives.compute_outer_loss(
            agent.policy, agent.estimator, params, experience, **_get_inner_loop_options(agent)
        )
        divergences = experience.behavior_distribution.kl(distribution)
        return loss, compute_masked_mean(divergences, experience.outer_batch.rollouts.mask)

    def compute_gradient(params: Params, experience: Experience) -> PyTree:
        return jax.value_and_grad(
            lambda x: compute_loss_and_kl(trees.replace_inexact(params, x), experience),
            has_aux=True,
        )(trees.select_inexact(params))

    def update_state(
        max_chunk_size: int, experience: Experience, task_metrics: Metrics, train_state: TrainState
    ) -> tuple[TrainState, Metrics]:
        params, opt_state = train_state.params, train_state.opt_state
        trainable, returns = trees.select_inexact(params), task_metrics.pop("return")
        chunk_size = chunk or min(
            max_chunk_size, parallel.choose_chunk_size(index_leading_axis(experience, 0))
        )

        def compute_task_mean(
            task_fn: Callable[[PyTree, Experience], PyTree], argument: PyTree
        ) -> PyTree:
            def apply_to_task(operands: tuple[PyTree, Experience], task_index: jax.Array) -> PyTree:
                argument, experience = operands
                return task_fn(argument, index_leading_axis(experience, task_index))

            return parallel.average_over_tasks(
                apply_to_task, (argument, experience), meta_batch, chunk_size
            )

        def evaluate_candidate(candidate: Params) -> tuple[jax.Array, jax.Array]:
            return compute_task_mean(compute_loss_and_kl, trees.replace_inexact(params, candidate))

        metrics = {"return_before": returns[:, 0].mean(), "return": returns[:, -1].mean()}
        for name, means in average_info(task_metrics, axis=0).items():
            metrics |= {f"{name}_before": means[0], name: means[-1]}
        if method.has_outer_loss:
            (loss, _), grads = compute_task_mean(compute_gradient, params)
        else:
            grads = jax.tree.map(
                lambda initial, adapted: initial - adapted.mean(0),
                trainable,
                experience.adapted_params,
            )
            loss = -metrics["return"]
        if isinstance(optimizer, TRPO):
            compute_product = functools.partial(_compute_adapted_fisher_product, agent)
            trainable, metrics["kl"] = optimizer.step(
                trainable,
                loss,
                grads,
                fisher=lambda vector: compute_task_mean(compute_product, (params, vector)),
                loss_and_kl=evaluate_candidate,
            )
        else:
            updates, opt_state = optimizers.compute_updates(
                optimizer,
                grads,
                opt_state,
                trainable,
                # The surrogate loss is about 0 on-policy, so only a line search can use it.
                value=loss if optimizers.has_line_search(opt_state) else -metrics["return"],
                value_fn=lambda candidate: evaluate_candidate(candidate)[0],
            )
            trainable = optax.apply_updates(trainable, updates)
        # TRPO returns finite parameters for a non-finite gradient, so its norm is checked too.
        checked_value = jnp.sum(returns) + (
            optax.tree.norm(grads) if isinstance(optimizer, TRPO) else 0
        )
        new_params = trees.replace_inexact(params, trainable)
        return train_state.advance(new_params, train_state.state, opt_state, checked_value), metrics

    def run_step(max_chunk_size: int, train_state: TrainState) -> tuple[TrainState, Metrics]:
        # The user's `chunk` applies only to differentiation.
        samples = _collect_experience(
            agent, train_state, meta_batch, None if chunk else max_chunk_size
        )
        return update_state(max_chunk_size, *samples, train_state)

    compiled_step = compile_task_step(
        update_state if agent.env.host else run_step,
        meta_batch,
        chunk,
        uses_all_devices=uses_all_devices,
    )
    if not agent.env.host:
        return Partial(compiled_step)
    collect_locally = jax.jit(lambda state: _collect_experience(agent, state, meta_batch))

    @placement.suspend_user_mesh
    def run_host_step(train_state: TrainState) -> tuple[TrainState, Metrics]:
        samples = run_rollouts(agent.env, collect_locally, placement.leave_user_mesh(train_state))
        if tracing.is_concrete(samples):
            samples = jax.device_get(samples)
        return compiled_step(*samples, train_state)

    return Partial(run_host_step)


@placement.suspend_user_mesh
def train(
    agent: Agent,
    optimizer: Optimizer,
    *,
    steps: int,
    meta_batch: int = 40,
    seed: int | None = None,
    progress: bool = True,
    resume_from: TrainState | None = None,
    callback: loop.RecordCallback | None = None,
) -> TrainState:
    """Meta-trains a policy on all devices, by repeating `meta_step`.

    Args:
        agent: the environment, the policy and the method.
        optimizer: `TRPO()`, or any optax transformation.
        steps: the total number of outer steps, including those of `resume_from`.
        meta_batch: the number of tasks in a step.
        seed: determines the initial parameters and all samples. The default is 0, or the seed of
            `resume_from`.
        progress: whether to show a progress bar.
        resume_from: a state to continue from. The result is bit-identical to that of one call.
        callback: receives each step's record: a dict of "step", the metrics of `meta_step` and
            "seconds_per_step".

    Returns:
        The final `TrainState`, whose `params` are the policy's parameters before adaptation, and
        whose `history` has the records. After an exception or Ctrl-C, call `metajax.recover_state`.

    Examples:
        Training makes the bandit's rewarded arm the most probable:

        >>> import jax.numpy as jnp, optax
        >>> from metajax import rl
        >>> bandit = rl.Environment(
        ...     sample_task=lambda key: 1,
        ...     reset=lambda key, arm: ((), jnp.zeros(1)),
        ...     step=lambda key, arm, state, action: (state, jnp.zeros(1), action == arm, True),
        ...     horizon=1,
        ... )
        >>> agent = rl.Agent(bandit, rl.categorical_policy(2, hidden=()), algo="pretrain")
        >>> trained = rl.train(agent, optax.sgd(1.0), steps=5, meta_batch=3, progress=False)
        >>> logits = agent.policy.apply(trained.params, jnp.zeros(1)).logits.tolist()
        >>> int(trained.step), logits[1] - logits[0] > 2
        (5, True)
    """
    run_step = make_step(agent, optimizer, meta_batch)
    init_state = functools.partial(init, agent, optimizer)
    initial_state = loop.resolve_initial_state(init_state, steps, seed, resume_from)
    return loop.run_steps(run_step, initial_state, steps, progress, callback=callback)
