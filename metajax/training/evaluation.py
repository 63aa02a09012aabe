"""The evaluation of any learner on a fixed sequence of episodes."""

import logging
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from metajax import examples, placement, trees
from metajax.data.tasks.streams import DEFAULT_EPISODE_COUNT, TaskSource, make_episodes
from metajax.learners.inner_steps import replace_inner_steps
from metajax.network_losses import AnyLoss
from metajax.training import diagnostics, episode_scoring
from metajax.training.episode_sources import (
    MAX_DIAGNOSED_EPISODE_COUNT,
    SampledEpisodes,
    StreamedEpisodes,
    split_episode_keys,
)
from metajax.training.scores import Scores
from metajax.types import (
    InputError,
    Key,
    Learner,
    ModelState,
    Params,
    PyTree,
    Task,
)

_INDUCTIVE_CHECK_EPISODE_COUNT = 4


class Evaluator(Protocol):
    """A compiled test. A sweep passes `get_learner`, whose leaves are traced hyperparameters."""

    def __call__(self, params: Params, state: ModelState, get_learner: Partial = ...) -> Scores:
        """Returns the model's scores, under `get_learner()` if that is given."""


def make_evaluator(
    learner: Learner,
    sampler: TaskSource,
    *,
    episodes: int | None = None,
    transductive: bool = False,
    curve: bool = True,
    metric: AnyLoss | None = None,
    chunk: int | None = None,
    inner_steps: int | None = None,
) -> Evaluator:
    """Builds a version of `evaluate` that is compiled once, for repeated calls.

    The arguments are those of `evaluate`. As in `meta_step`, the values that the user's functions
    read at the first call become constants. An iterable is read at once, and every call scores the
    same tasks.

    Returns:
        `evaluator(params, state) -> Scores`.

    Examples:
        >>> import jax.numpy as jnp
        >>> import metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.float32(0))
        >>> learner = metajax.maml(network, inner_steps=0)
        >>> batch = metajax.Batch(jnp.ones(2), jnp.full(2, 2.0))
        >>> evaluator = metajax.make_evaluator(
        ...     learner, lambda key: metajax.Task(batch, batch), episodes=2
        ... )
        >>> for weight in (0.0, 1.0):
        ...     print(evaluator({"body": jnp.float32(weight), "head": {}}, {"body": {}}))
        mse 4.000 ± 0.000 (2 episodes, inductive)
        mse 1.000 ± 0.000 (2 episodes, inductive)
    """
    options = episodes, transductive, curve, metric, chunk, inner_steps
    return _build_evaluator(learner, sampler, *options, is_repeated=True)


@placement.suspend_user_mesh
def _build_evaluator(
    learner: Learner,
    sampler: TaskSource,
    episodes: int | None,
    transductive: bool,
    curve: bool,
    metric: AnyLoss | None,
    chunk: int | None,
    inner_steps: int | None,
    *,
    is_repeated: bool,
) -> Evaluator:
    if inner_steps is not None:
        replace_inner_steps(learner, inner_steps)  # Refuses an unsupported learner early.
    if transductive and learner.transduce is None:
        raise ValueError(
            "transductive=True requires learner.transduce; got None. This learner can only be "
            "evaluated inductively."
        )
    if episodes is not None and episodes < 2:
        raise ValueError(f"Expected episodes >= 2 for a confidence interval; got {episodes=}.")

    def resolve_learner(get_learner: Partial) -> Learner:
        learner = get_learner()
        return learner if inner_steps is None else replace_inner_steps(learner, inner_steps)

    def score_task(model: PyTree, index: jax.Array | int, task: Task) -> PyTree:
        params, (state, get_learner) = model
        has_queries = jnp.array(True) if task.query.mask is None else jnp.any(task.query.mask)
        scores = episode_scoring.score_task(
            resolve_learner(get_learner),
            params,
            state,
            split_episode_keys(index)[1],
            task,
            metric=metric,
            transductive=transductive,
            curve=curve,
            should_check=jnp.asarray(index < _INDUCTIVE_CHECK_EPISODE_COUNT),
        )
        return *scores, has_queries

    def probe_padding(params: Params, context: PyTree, key: Key, task: Task) -> dict[str, PyTree]:
        (state, get_learner), (support, query) = context, task
        learner = resolve_learner(get_learner)
        adapted = learner.adapt(params, state, key, support)
        inputs = examples.zero_padding(query.inputs, query.mask)
        if transductive and learner.transduce:
            outputs = learner.transduce(adapted, inputs, query.mask)
        else:
            outputs = learner.predict(adapted, inputs)
        metrics = episode_scoring.compute_metrics(learner, metric, adapted, outputs, query)
        return {"the outputs": outputs, **{f"the score {x!r}": metrics[x] for x in metrics}}

    source: SampledEpisodes | StreamedEpisodes
    if callable(sampler):
        source = SampledEpisodes(sampler, episodes or DEFAULT_EPISODE_COUNT, chunk, score_task)
    else:
        tasks = make_episodes(sampler, episodes)
        tasks = tasks.store() if is_repeated else tasks
        source = StreamedEpisodes(tasks, chunk, score_task, probe_padding)
    get_fixed_learner = Partial(lambda: learner)

    @placement.suspend_user_mesh
    def evaluate_model(
        params: Params, state: ModelState, get_learner: Partial = get_fixed_learner
    ) -> Scores:
        for path, leaf in jax.tree.leaves_with_path(trees.drop_frozen(params)):
            if not trees.is_key(leaf) and np.isnan(leaf).any():
                raise InputError(
                    f"Expected params without NaN; got NaN in the leaf {trees.format_path(path)!r}."
                )
        model = placement.place_arrays((params, (state, get_learner)))
        (metrics, is_dependent, has_queries), groups, get_task = source.score_episodes(model)
        metrics = metrics if metric else episode_scoring.select_default_metric(metrics)
        name, values = next(iter(metrics.items()))
        if is_dependent.any():
            raise InputError(
                "transductive=False, but a query's output depends on the other queries, as it does "
                "when a network computes its own batch statistics. Use a batch-norm layer that "
                "`lift` supports, or pass transductive=True."
            )
        empty_count = int((~has_queries).sum())
        if len(values) - empty_count < 2:
            raise InputError(
                f"Expected at least 2 episodes to score, but {empty_count} of {len(values)} have "
                "no queries: all are masked."
            )
        is_nan = has_queries & np.isnan(values).any(1)
        nan_indices = np.flatnonzero(is_nan)[:MAX_DIAGNOSED_EPISODE_COUNT].tolist()
        tasks = {f"episode {i}": task for i in nan_indices if (task := get_task(i))}
        if fault := diagnostics.find_invalid_labels(tasks, lambda task: score_task(model, 0, task)):
            raise InputError(fault)
        if fault := diagnostics.find_nonfinite_rows(tasks):
            logging.warning("%s Such episodes count as diverged.", fault)
        groups = None if groups is None else groups[has_queries]
        scores_by_name = {
            name: Scores(values[has_queries], name, transductive, empty_count, groups)
            for name, values in metrics.items()
        }
        return scores_by_name[name]._replace(metrics=scores_by_name)

    return evaluate_model


def evaluate(
    learner: Learner,
    params: Params,
    state: ModelState,
    sampler: TaskSource,
    *,
    episodes: int | None = None,
    transductive: bool = False,
    curve: bool = True,
    metric: AnyLoss | None = None,
    chunk: int | None = None,
    inner_steps: int | None = None,
) -> Scores:
    """Adapts a learner to each episode's support set, and scores it on the episode's queries.

    Episode `i` depends only on `sampler` and `i`, so all learners and seeds get the same episodes.
    Each call compiles again, and so uses the current values of what the user's functions read.

    Args:
        learner: the meta-learning method.
        params: the meta-parameters, such as `TrainState.params`.
        state: the model state, such as `TrainState.state`.
        sampler: `key -> Task`, or an iterable of tasks with NumPy or JAX leaves.
        episodes: the number of tasks to score; at least 2. The default is all of a list, at most
            600 of any other iterable, and 600 of a sampler.
        transductive: normalise an episode's queries together, so that each output may depend on
            all of them. Otherwise such a dependence raises `InputError`.
        curve: also score before adapting and after each step, if the learner adapts in steps.
        metric: `(outputs, targets) ->` a score for each example. By default, accuracy for class
            labels, squared error where the outputs estimate the targets, and otherwise the
            learner's own loss, as for binary logits. It can be a `network_loss`. If it returns a
            dict, the first entry is the score, and `Scores.metrics` has them all.
        chunk: episodes that one device processes under one `vmap`.
        inner_steps: overrides the `eval_inner_steps` of a built-in gradient learner. Any other
            learner, or one whose `adapt` was replaced, raises `InputError`.

    Returns:
        `Scores` with `(episodes, inner steps + 1)` values for a curve, otherwise `(episodes, 1)`.

    Examples:
        Each inner step halves the error, and so divides the squared error by 4:

        >>> import jax, jax.numpy as jnp
        >>> import metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.float32(0))
        >>> learner = metajax.maml(network, inner_lr=0.25, inner_steps=2)
        >>> batch = metajax.Batch(jnp.ones(2), jnp.full(2, 2.0))
        >>> task = metajax.Task(batch, batch)
        >>> params, state = learner.init(jax.random.key(0), task)
        >>> scores = metajax.evaluate(learner, params, state, lambda key: task, episodes=2)
        >>> scores.metric, scores.curve
        ('mse', [4.0, 1.0, 0.25])
    """
    options = episodes, transductive, curve, metric, chunk, inner_steps
    return _build_evaluator(learner, sampler, *options, is_repeated=False)(params, state)
