"""The training and the final test of a meta-RL job."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from metajax import outer_loop, trees
from metajax.registry.run_options import RunOptions
from metajax.rl import training
from metajax.rl.agent import Agent, explore_new_task, list_rates, make_evaluator
from metajax.rl.trpo import TRPO
from metajax.runs import fingerprint
from metajax.runs.job import Evaluation, Model, Training
from metajax.runs.user_experiments import ExperimentPlan, TaskArguments, plan_experiment
from metajax.train_state import TrainState
from metajax.types import InputError, JsonObject, Key, PyTree

_DRAW_BY_SPLIT = {"test": 0, "val": 1}
_VALIDATION_TASK_COUNT = 40


def make_rl_training(
    options: RunOptions,
    agent: Agent,
    optimizer: training.Optimizer,
    val_agent: Agent,
    val_rates: Sequence[float] | None,
) -> Training:
    """Returns the training of `agent`. Validation adapts `val_agent` with `val_rates`."""
    chunk = options.chunk or None
    evaluator = make_evaluator(
        val_agent, tasks=options.val_episodes, rates=val_rates, draw=_DRAW_BY_SPLIT["val"]
    )
    return Training(
        functools.cache(lambda: training.init(agent, optimizer, options.seed)),
        training.make_step(agent, optimizer, options.meta_batch, chunk),
        lambda params, state: evaluator(params),
    )


def evaluate_agent(
    options: RunOptions, agent: Agent, model: Model, rates: Sequence[float] | None
) -> Evaluation:
    """Runs the final test, with an adaptation step for each of `rates`."""
    draw = _DRAW_BY_SPLIT[options.eval_on]

    def start_episode(key: Key) -> PyTree:
        task = agent.env.sample_task(jax.random.fold_in(key, draw))
        return task, agent.env.reset(key, task)

    evaluator = make_evaluator(agent, tasks=options.eval_episodes, rates=rates, draw=draw)
    return Evaluation(
        evaluator(model.params),
        test_checksum=fingerprint.compute_test_checksum(start_episode, options.eval_episodes),
    )


def _compute_fingerprint(
    agent: Agent, optimizer: training.Optimizer, initial_state: TrainState
) -> JsonObject:
    def explore_and_update(train_state: TrainState) -> PyTree:
        stages = explore_new_task(agent, train_state.params, train_state.key, list_rates(agent, 1))
        observation = jax.tree.map(lambda leaf: leaf[0, 0, 0], stages.batch.rollouts.observations)
        params = agent.policy.init(train_state.key, observation)
        if isinstance(optimizer, TRPO):
            return stages, params
        # Any gradient shows the optimiser's program.
        gradient: outer_loop.GradientResult = (
            trees.select_inexact(params),
            {},
            {"loss": stages.batch.rollouts.mean_return[0]},
        )
        return stages, outer_loop.update_state(optimizer, train_state, lambda _: gradient)

    digest = fingerprint.compute_program_digest(explore_and_update, initial_state)
    fields = {field.name: getattr(agent, field.name) for field in dataclasses.fields(agent)}
    if agent.has_inner_optimizer:
        fields["inner_lr"] = "optax"
    return {
        "is_rl": True,
        "agent": {name: value for name, value in fields.items() if name not in ("env", "policy")},
        "trpo": repr(optimizer) if isinstance(optimizer, TRPO) else None,
        **fingerprint.describe_program(digest, initial_state),
    }


@plan_experiment.register
def _plan_rl_experiment(
    agent: Agent, optimizer: training.Optimizer | None, options: RunOptions, tasks: TaskArguments
) -> ExperimentPlan:
    if optimizer is None:  # Without samplers, the optimiser is the next positional argument.
        optimizer, tasks = tasks.train, tasks._replace(train=None)
    if extra_names := [name for name, value in tasks._asdict().items() if value]:
        raise InputError(
            f"An agent's tasks come from its environment; got {', '.join(extra_names)}."
        )
    if optimizer is None:
        raise InputError("An agent requires an optimizer, such as rl.TRPO(); got None.")
    rl_training = make_rl_training(
        options.replace(val_episodes=_VALIDATION_TASK_COUNT),
        agent,
        optimizer,
        agent,
        list_rates(agent, agent.inner_steps),
    )
    return ExperimentPlan(
        rl_training,
        functools.partial(evaluate_agent, options, agent, rates=None),
        _compute_fingerprint(agent, optimizer, rl_training.init_state()),
    )
