"""Builds and runs the job of a user's own learner or RL agent."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from metajax import outer_loop, placement
from metajax.data.tasks.streams import (
    DEFAULT_EPISODE_COUNT,
    Episodes,
    TaskSource,
    TaskStream,
    is_iterable,
)
from metajax.registry.options import Value
from metajax.registry.run_options import RunOptions
from metajax.runs import fingerprint, processes
from metajax.runs.job import (
    Evaluation,
    Job,
    Model,
    RunMetadata,
    Training,
    evaluate_supervised,
    make_supervised_training,
)
from metajax.runs.resumable_loop import Monitoring, read_task_position
from metajax.runs.run_directory import METADATA_FILE, PROGRAM_CHANGE, RESULT_FILE, RunDirectory
from metajax.runs.runner import run_job
from metajax.runs.schema import LIBRARY_EXPERIMENT
from metajax.training.episode_scoring import get_metric_name
from metajax.training.evaluation import evaluate
from metajax.types import InputError, JsonObject, Learner, Loss, ModelState, Params, Sampler, Task

_TRIAL_EPISODE_COUNT = 4
# The settings that runs of format 1 lack, with the values that they had there.
STORED_DEFAULTS: JsonObject = {
    "metric": None,
    "higher_is_better": None,
    "keep": "last",
    "validations": 10,
    "early_stopping_rounds": 0,
}


class _OutcomeFields(NamedTuple):
    params: Params
    state: ModelState
    result: JsonObject


class Outcome(_OutcomeFields):
    """The result of `experiment`, which unpacks as `(params, state, result)`.

    Attributes:
        params: the parameters of the tested model.
        state: their model state.
        result: the contents of the run's `result.json`.
        best: `(params, state)` with the best validation score, or `None` without one.

    Examples:
        >>> import metajax
        >>> metajax.Outcome({"w": 1.0}, {}, {"summary": "test mse 0.500"})
        Outcome(test mse 0.500)
    """

    best: Model | None = None

    def __repr__(self) -> str:
        return f"Outcome({self.result.get('summary', '')})"


class TaskArguments(NamedTuple):
    """The arguments of `experiment` that describe a learner's tasks and their scores."""

    train: Sampler | TaskStream | None
    test: Sampler | Episodes | None
    val: Sampler | Episodes | None
    transductive: bool
    metric: Loss | None


class ExperimentPlan(NamedTuple):
    """The parts of a job that depend on the kind of learner.

    Attributes:
        training: as in `Job`.
        evaluate: as in `Job`.
        data: the `data` of run.json.
        check_test: raises the errors of an invalid test, before any training.
    """

    training: Training
    evaluate: Callable[[Model], Evaluation]
    data: JsonObject
    check_test: Callable[[], object] = lambda: None


def _replicate_source(source: Any) -> Any:
    return outer_loop.replicate_sampler(source) if callable(source) else source


@functools.singledispatch
def plan_experiment(
    learner: Any, optimizer: Any, options: RunOptions, tasks: TaskArguments
) -> ExperimentPlan:
    """Returns the plan for a `Learner`. `metajax.rl` registers its `Agent`."""
    if tasks.train is None or tasks.test is None or optimizer is None:
        arguments = {"train": tasks.train, "optimizer": optimizer, "test": tasks.test}
        missing_names = ", ".join(name for name, value in arguments.items() if value is None)
        raise InputError(f"A learner requires train, optimizer and test; got no {missing_names}.")
    train, test, val = map(_replicate_source, tasks[:3])
    scoring: JsonObject = {"transductive": tasks.transductive, "metric": tasks.metric}
    training = make_supervised_training(options, learner, optimizer, train, val, **scoring)
    initial_state = training.init_state()
    samplers, checksums = [], {}
    for name, source in {"train": train, "test": test, "val": val}.items():
        if callable(source):
            samplers.append(source)
        elif source is not None:
            task, checksums[f"{name}_tasks_crc32"] = _identify_tasks(source, options.meta_batch)
            # The fingerprint covers the program, for which the shapes suffice.
            sampler = outer_loop.make_constant_sampler(jax.tree.map(np.zeros_like, task))
            samplers.append(outer_loop.replicate_sampler(sampler))
    # Tracing the fingerprint would report an invalid test less clearly.
    outer_loop.trace_example_task(samplers[1])
    data = fingerprint.compute_fingerprint(
        learner, optimizer, tasks.metric, initial_state, samplers, tasks.transductive
    )

    def check_test() -> None:
        trial = test if callable(test) else list(itertools.islice(test, _TRIAL_EPISODE_COUNT))
        episodes = _TRIAL_EPISODE_COUNT if callable(test) else None
        evaluate(learner, *initial_state[:2], trial, episodes=episodes, curve=False, **scoring)

    run_test = functools.partial(evaluate_supervised, options, learner, sampler=test, **scoring)
    return ExperimentPlan(training, run_test, data | checksums, check_test)


def _identify_tasks(source: TaskStream | Episodes, meta_batch: int) -> tuple[Task, int | None]:
    """Returns the first task, and the checksum of all episodes or of the first step's tasks."""
    if isinstance(source, Episodes):
        return next(iter(source)), source.checksum
    tasks = source.peek_tasks(0, meta_batch, is_required=True)
    return source.format.build_task(tasks[0]), tasks[-1].checksum


@contextlib.contextmanager
def _open_training_tasks(
    source: Any, run_directory: RunDirectory, meta_batch: int
) -> Iterator[Any]:
    """Yields the stream of an iterable; or a sampler, or an agent's optimiser, unchanged."""
    if callable(source) or not is_iterable(source):
        yield source
        return
    with contextlib.closing(TaskStream(source)) as stream:
        stored = run_directory.read_json(METADATA_FILE)
        checksum = stored and stored["data"].get("train_tasks_crc32")
        # A loader that starts at random, as an unseeded shuffle does, gets the stored run's start.
        if checksum is not None and checksum != _identify_tasks(stream, meta_batch)[1]:
            stream.restore_state(read_task_position(run_directory).initial_state)
        yield stream


def make_library_metadata(
    name: str,
    options: RunOptions,
    data: JsonObject,
    settings: Mapping[str, Value | None],
    *,
    transductive: bool = False,
    metric: Loss | None = None,
    higher_is_better: bool | None = None,
) -> RunMetadata:
    """Returns the metadata of a run on a user's own code, with their `settings` in its config."""
    if not isinstance(name, str):
        raise InputError(f"Expected a string as name; got {name!r}.")
    stored_names = ("seed", "steps", "meta_batch", "eval_episodes", "keep", "validations")
    config = {
        "algo": name,
        **{name: getattr(options, name) for name in (*stored_names, "early_stopping_rounds")},
        "transductive": transductive,
        "metric": metric and get_metric_name(metric),
        "higher_is_better": higher_is_better,
    }
    for key, value in settings.items():
        value = value.tolist() if isinstance(value, np.generic | np.ndarray | jax.Array) else value
        if not (isinstance(key, str) and isinstance(value, bool | int | float | str | None)):
            raise InputError(
                "Expected settings to map names to numbers, strings, booleans or None; "
                f"got {key!r}: {value!r}."
            )
        if config.setdefault(key, value) != value:
            raise InputError(
                f"settings[{key!r}] is {value!r}, but the run's own {key} is {config[key]!r}. "
                "Rename the setting."
            )
    return RunMetadata(LIBRARY_EXPERIMENT, config, data, STORED_DEFAULTS)


def identify_training(plan: ExperimentPlan, run_directory: RunDirectory) -> tuple[JsonObject, bool]:
    """Returns the run's `data` with its probe, and whether the stored digest is comparable."""
    stored = processes.is_primary() and run_directory.read_json(METADATA_FILE)
    stored_data = stored["data"] if stored else {}
    if processes.all_reduce_max(fingerprint.is_program_comparable(stored_data, plan.data)):
        return plan.data | {key: stored_data[key] for key in stored_data.keys() & {"probe"}}, True
    training, initial_state = plan.training, plan.training.init_state()
    records = run_directory.read_records() if stored and "probe" not in stored_data else []
    if processes.all_reduce_max(bool(records)):  # Format 1 has no probe, but a log to repeat.
        train_state, metrics = training.run_step(initial_state)
        is_same_range = records and records[0]["step"] == train_state.step
        if is_same_range and not fingerprint.is_same_record(records[0], metrics):
            run_directory.refuse_changes([PROGRAM_CHANGE])
    probe = fingerprint.compute_probe(training.run_single_step or training.run_step, initial_state)
    return plan.data | {"probe": probe}, False


@placement.suspend_user_mesh
def experiment(
    run_dir: str | Path,
    learner: Learner | Any,
    train: TaskSource | None = None,
    optimizer: optax.GradientTransformation | Any = None,
    *,
    name: str,
    test: TaskSource | None = None,
    val: TaskSource | None = None,
    steps: int,
    meta_batch: int = 16,
    seed: int = 0,
    episodes: int | None = None,
    transductive: bool = False,
    metric: Loss | None = None,
    higher_is_better: bool | None = None,
    settings: Mapping[str, Value | None] | None = None,
    validations: int = 10,
    early_stopping_rounds: int | None = None,
    keep: str | None = None,
    callback: Callable[[JsonObject], object] | None = None,
    progress: bool = True,
) -> Outcome:
    """Trains and tests a learner or an RL agent, in a run directory that `metajax compare` reads.

    Called again, it resumes a stopped run, returns a finished one's outcome, or continues it under
    a larger `steps`. It refuses a directory whose run had other code, data or settings.

    Args:
        run_dir: the directory; one for each method, setting and seed.
        learner: a `Learner`; or an `rl.Agent`, which takes no `train`, `test` or `val`.
        train: `key -> Task` or an iterable of tasks, as are `test` and `val`.
        optimizer: the outer optimiser.
        name: the method's name in `metajax compare` and in plots.
        val: tasks to score during training, for the learning curve and the best model.
        steps: the number of outer steps.
        meta_batch: tasks in an outer step.
        episodes: the number of test tasks; the default is as in `evaluate`.
        transductive: as in `evaluate`.
        metric: as in `evaluate`; the function's name labels the scores.
        higher_is_better: the direction of `metric`. Without it, there is no best model.
        settings: your own scalar settings by name, which label the run in `metajax compare`.
        validations: the number of validations in `steps` steps; at most one per log line.
        early_stopping_rounds: stop after this many validations without improvement.
        keep: the model to test and return: "last", or "best", the default with early stopping.
        callback: receives each log line as a dict: `step`, the mean metrics, and `val_*` after a
            validation. An exception from it stops the run, after a checkpoint is saved.
        progress: show a progress bar.

    Examples:
        >>> import jax.numpy as jnp, optax, metajax
        >>> batch = metajax.Batch(jnp.ones((1, 1)), jnp.full((1, 1), 2.0))
        >>> sample_task = lambda key: metajax.Task(batch, batch)
        >>> learner = metajax.maml(metajax.lift(lambda w, x: w * x, jnp.zeros(())), inner_lr=0.25)
        >>> params, state, result = metajax.experiment(
        ...     "run", learner, sample_task, optax.sgd(1.0), name="maml", test=sample_task, steps=1
        ... )
        >>> float(params["body"]), result["mse"]
        (1.0, [1.0, 0.25])
    """
    start_time, run_directory = time.time(), RunDirectory(run_dir)
    test_source = test if test is None or callable(test) else Episodes(test, episodes).store()
    if isinstance(test_source, Episodes):
        episodes = test_source.max_count
    options = RunOptions(
        seed=int(seed),
        steps=int(steps),
        meta_batch=int(meta_batch),
        eval_episodes=DEFAULT_EPISODE_COUNT if episodes is None else int(episodes),
        validations=int(validations),
        early_stopping_rounds=int(early_stopping_rounds or 0),
        keep=keep or ("best" if early_stopping_rounds else "last"),
    )
    val_source = (
        val if val is None or callable(val) else Episodes(val, None, options.val_episodes).store()
    )
    is_selecting = options.keep == "best" or options.early_stopping_rounds
    if is_selecting and metric and higher_is_better is None:
        raise InputError(
            "keep='best' and early stopping require higher_is_better=True or False for the metric "
            f"{get_metric_name(metric)}; got None."
        )
    with _open_training_tasks(train, run_directory, options.meta_batch) as train_source:
        tasks = TaskArguments(train_source, test_source, val_source, transductive, metric)
        plan = plan_experiment(learner, optimizer, options, tasks)
        training = plan.training
        if metric:
            training = training._replace(is_higher_better=lambda _: higher_is_better)
        if keep == "best" and not (training.validate and validations):
            raise InputError(
                f"keep='best' requires val and validations; got {val=}, {validations=}."
            )
        metadata = make_library_metadata(
            name,
            options,
            plan.data,
            settings or {},
            transductive=transductive,
            metric=metric,
            higher_is_better=higher_is_better,
        )
        if not processes.all_reduce_max((run_directory.path / RESULT_FILE).exists()):
            plan.check_test()
        data, is_program_comparable = identify_training(plan, run_directory)
        metadata = metadata._replace(data=data)
        if isinstance(train_source, TaskStream):
            # Verify the consumed tasks of a finished run too, and before its result is renamed.
            run_directory.is_finished(metadata)  # Refuses other settings without reading them.
            if (position := read_task_position(run_directory)).task_count:
                train_source.seek(position)
        model, best, result = run_job(
            Job(metadata, options, training, plan.evaluate),
            run_directory,
            Monitoring(on_record=callback, shows_progress=progress),
            needs_model=True,
            should_retest=not is_program_comparable,
            start_time=start_time,
        )
    assert model is not None
    outcome = Outcome(*model, result)
    outcome.best = Model(best.params, best.state) if best else None
    return outcome
