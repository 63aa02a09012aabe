"""A job: everything that the runner needs to train and test one model."""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import optax

from metajax.data.tasks.streams import TaskSource, TaskStream, make_episodes
from metajax.registry.run_options import RunOptions
from metajax.runs.fingerprint import compute_test_checksum
from metajax.train_state import StepFn, TrainState
from metajax.training.evaluation import evaluate, make_evaluator
from metajax.training.loop import FindFaultFn
from metajax.training.scores import HIGHER_IS_BETTER, Scores
from metajax.training.task_feeds import FeedOptions, make_feed
from metajax.types import JsonObject, Learner, Loss, ModelState, Params


class Model(NamedTuple):
    """Trained parameters, with their model state."""

    params: Params
    state: ModelState


class RunMetadata(NamedTuple):
    """The identity of a run. A run directory is resumed only by a job with equal metadata.

    Attributes:
        experiment: a data set's name, "rl" or "library".
        config: the flat settings, including `algo`, `seed` and `steps`.
        data: the properties and checksums of the tasks.
        stored_defaults: the value of each setting that an older stored run can lack.
        unused_names: settings without an effect on this run, which a stored run may differ in.
    """

    experiment: str
    config: JsonObject
    data: JsonObject
    stored_defaults: JsonObject
    unused_names: Collection[str] = ()

    def to_json(self) -> JsonObject:
        """Returns the contents of run.json, without the format version."""
        return {"experiment": self.experiment, "config": self.config, "data": self.data}


class Training(NamedTuple):
    """The functions that train a model.

    Attributes:
        init_state: returns the state before the first step.
        run_step: advances the state by one log line's steps.
        validate: `(params, state) -> Scores` on validation tasks, if there are any.
        find_fault: describes the invalid task behind dropped steps, if tasks can be drawn again.
        run_single_step: advances the state by one step, if `run_step` takes several.
        is_higher_better: the direction of a validation metric, by its name; `None` if unknown.
        close: releases the data loader, when training has ended.
    """

    init_state: Callable[[], TrainState]
    run_step: StepFn
    validate: Callable[[Params, ModelState], Scores] | None = None
    find_fault: FindFaultFn | None = None
    run_single_step: StepFn | None = None
    is_higher_better: Callable[[str], bool | None] = HIGHER_IS_BETTER.get
    close: Callable[[], None] = lambda: None


class Evaluation(NamedTuple):
    """The outcome of a job's final test.

    Attributes:
        scores: the model's scores.
        inductive_scores: the same episodes' inductive scores, if `scores` are transductive.
        baseline_scores: a pre-trained baseline's scores on the same episodes.
        has_custom_metric: the user supplied the metric, so its name implies no unit.
        test_checksum: equal for two tests only if they have the same episodes.
        protocol: further entries of result.json that describe the test.
        figures: for each file name, a function that writes the figure at a path.
    """

    scores: Scores
    inductive_scores: Scores | None = None
    baseline_scores: Scores | None = None
    has_custom_metric: bool = False
    test_checksum: str | None = None
    protocol: Mapping[str, object] = {}
    figures: Mapping[str, Callable[[Path], None]] = {}


class Pretraining(NamedTuple):
    """A job that runs first, in a subdirectory, and supplies another job's initial weights.

    Attributes:
        job: the job that runs first.
        make_training: returns the other job's training from the first one's model.
    """

    job: "Job"
    make_training: Callable[[Model], Training]


class Job(NamedTuple):
    """One model to obtain and test. `runner.run_job` takes it to a run directory.

    Attributes:
        metadata: what the run directory records.
        options: the number of steps, the validation frequency, and the model to keep.
        model_source: how to train the model, or a model that is trained already.
        evaluate: runs the final test.
        pretraining: a job to run first, whose model then determines `model_source`.
        warm_start_seconds: the wall time of the run that supplied the initial weights, if known.
    """

    metadata: RunMetadata
    options: RunOptions
    model_source: Training | Model
    evaluate: Callable[[Model], Evaluation]
    pretraining: Pretraining | None = None
    warm_start_seconds: float | None = None


def make_supervised_training(
    options: RunOptions,
    learner: Learner,
    optimizer: optax.GradientTransformation,
    train_sampler: TaskSource | TaskStream,
    val_sampler: TaskSource | None,
    *,
    transductive: bool = False,
    metric: Loss | None = None,
) -> Training:
    """Returns the training of a `Learner`. `transductive` and `metric` apply to validation."""
    chunk, validate = options.chunk or None, None
    if val_sampler is not None:
        if not callable(val_sampler):
            val_sampler = make_episodes(val_sampler, None, options.val_episodes)
        validate = make_evaluator(
            learner,
            val_sampler,
            episodes=options.val_episodes if callable(val_sampler) else None,
            transductive=transductive,
            curve=False,
            metric=metric,
            chunk=chunk,
        )
    feed_options = FeedOptions(options.steps, options.meta_batch, chunk, options.steps_per_call)
    feed = make_feed(learner, train_sampler, optimizer, feed_options)
    return Training(
        functools.cache(lambda: feed.init_state(options.seed)),
        feed.run_steps,
        validate,
        feed.find_fault,
        feed.run_single_step,
        close=feed.close,
    )


def make_evaluation(
    compute_scores: Callable[[bool], Scores],
    transductive: bool,
    metric: Loss | None,
    test_checksum: str | None,
) -> Evaluation:
    """Calls `compute_scores(transductive)`, and adds a transductive accuracy's inductive value."""
    scores = compute_scores(transductive)
    needs_inductive = transductive and not metric and scores.metric == "accuracy"
    return Evaluation(
        scores,
        compute_scores(False) if needs_inductive else None,
        has_custom_metric=metric is not None,
        test_checksum=test_checksum,
    )


def evaluate_supervised(
    options: RunOptions,
    learner: Learner,
    model: Model,
    sampler: TaskSource,
    *,
    transductive: bool = False,
    metric: Loss | None = None,
) -> Evaluation:
    """Runs the final test of a `Learner`."""
    if not callable(sampler):
        episodes = make_episodes(sampler, options.eval_episodes)
        sampler = episodes.store() if transductive else episodes  # It can be scored twice.

    def compute_scores(is_transductive: bool) -> Scores:
        return evaluate(
            learner,
            *model,
            sampler,
            episodes=options.eval_episodes,
            transductive=is_transductive,
            curve=is_transductive == transductive,
            metric=metric,
            chunk=options.chunk or None,
        )

    evaluation = make_evaluation(compute_scores, transductive, metric, None)
    if callable(sampler):
        return evaluation._replace(
            test_checksum=compute_test_checksum(sampler, options.eval_episodes)
        )
    return evaluation._replace(test_checksum=f"tasks-{episodes.checksum:08x}-{episodes.max_count}")
