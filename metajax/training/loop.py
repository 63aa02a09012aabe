"""The training loop that all methods share."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from metajax import placement, trees
from metajax.data.tasks.streams import TaskSource
from metajax.train_state import StepFn, TrainState, replicate_state, select_metrics
from metajax.training.task_feeds import FeedOptions, make_feed
from metajax.types import InputError, Learner

MAX_CONSECUTIVE_NONFINITE_STEPS = 20
MAX_DROPPED_FRACTION = 0.1
_MIN_DROPPED_LIMIT = 10  # Early in a run, the fraction alone would stop at the first dropped step.
STEPS_PER_CALL = 10

type FindFaultFn = Callable[[TrainState, range], str | None]
"""Returns a description of the first invalid task in a range of steps, or `None`."""
type StepRecord = dict[str, Any]
"""The integer `"step"`, `"seconds_per_step"` and the metrics, as Python numbers."""
type RecordCallback = Callable[[StepRecord], object]

# An exception skips the assignment in `state = train(...)`, so the state is kept here.
_last_stopped_state: TrainState | None = None


class DivergedError(RuntimeError):
    """Training dropped too many steps because their loss or update was not finite.

    Attributes:
        train_state: from `train`, the state that `recover_state` returns.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> import metajax
        >>> network = metajax.lift(lambda weight, x: jnp.log(weight) * x, jnp.float32(-1))
        >>> learner = metajax.maml(network, inner_steps=0)
        >>> batch = metajax.Batch(jnp.ones(2), jnp.ones(2))
        >>> sampler = lambda key: metajax.Task(batch, batch)
        >>> try:
        ...     metajax.train(learner, sampler, optax.sgd(0.1), steps=3, progress=False)
        ... except metajax.DivergedError as error:
        ...     print(str(error).split(":")[0])
        3 of 3 steps were dropped
    """

    train_state: TrainState | None = None


class InvalidTaskError(DivergedError, InputError):
    """The dropped steps had a task with non-finite rows or invalid labels."""


def _exceeds_drop_limit(
    step_count: int, failure_count: int, dropped_count: int, total_steps: int
) -> bool:
    failure_limit = min(MAX_CONSECUTIVE_NONFINITE_STEPS, total_steps)
    dropped_limit = max(MAX_DROPPED_FRACTION * step_count, min(_MIN_DROPPED_LIMIT, total_steps / 2))
    return failure_count >= failure_limit or dropped_count > dropped_limit


def iterate_steps(
    step: StepFn, train_state: TrainState, steps: int, find_fault: FindFaultFn | None = None
) -> Iterator[tuple[TrainState, StepRecord]]:
    """Calls `step` until the step counter reaches `steps`, and yields each state and record."""
    step_count, dropped_count = int(train_state.step), int(train_state.dropped_steps)
    last_dropped_range = range(0)
    while step_count < steps:
        first_step, previous_dropped_count = step_count, dropped_count
        start_time = time.perf_counter()
        train_state, metrics = step(train_state)
        counters = train_state.step, train_state.failures, train_state.dropped_steps
        counters, metrics = jax.device_get((counters, metrics))
        step_count, failure_count, dropped_count = map(int, counters)
        seconds_per_step = (time.perf_counter() - start_time) / (step_count - first_step)
        should_stop = False
        if dropped_count > previous_dropped_count:
            last_dropped_range = range(first_step, step_count)
            should_stop = _exceeds_drop_limit(step_count, failure_count, dropped_count, steps)
        if should_stop or (dropped_count and step_count == steps):
            summary = (
                f"{dropped_count} of {step_count} steps were dropped: their loss or update was "
                "not finite."
            )
            fault = find_fault(train_state, last_dropped_range) if find_fault else None
            if should_stop and fault:
                raise InvalidTaskError(f"{fault} {summary}")
            if should_stop:
                raise DivergedError(
                    f"{summary} Lower the inner or outer learning rate. Adam in the inner loop "
                    "needs eps_root > 0. With adapt(implicit=True), pass "
                    "ImplicitOptions(on_failure='raise') to see the cause."
                )
            logging.warning("%s %s", summary, fault or "")
        values = {name: float(value) for name, value in trees.flatten_metrics(metrics).items()}
        values |= {"dropped_steps": dropped_count} if dropped_count else {}
        yield train_state, {"step": step_count, **values, "seconds_per_step": seconds_per_step}


def recover_state() -> TrainState:
    """Returns the state of the latest `train` or `rl.train` call whose loop raised an exception.

    It is the last logged state; after a `DivergedError`, the last one logged without newly dropped
    steps. The exception has it too, as `train_state`. Pass it as `resume_from` to continue.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> import metajax
        >>> learner = metajax.maml(metajax.lift(lambda weight, x: weight * x, jnp.float32(0)))
        >>> batch = metajax.Batch(jnp.ones(2), jnp.ones(2))
        >>> sampler = lambda key: metajax.Task(batch, batch)
        >>> def interrupt(record):
        ...     raise KeyboardInterrupt
        >>> try:
        ...     metajax.train(learner, sampler, optax.sgd(0.1), steps=99, callback=interrupt)
        ... except KeyboardInterrupt:
        ...     train_state = metajax.recover_state()
        >>> int(train_state.step), train_state.stop_reason
        (10, 'interrupted')
    """
    if _last_stopped_state is None:
        raise InputError("Expected a train call that stopped early in this process; got none.")
    return _last_stopped_state


def _keep_stopped_state(error: BaseException, train_state: TrainState) -> None:
    global _last_stopped_state
    reasons = {KeyboardInterrupt: "interrupted", DivergedError: "diverged"}
    reason = next((name for kind, name in reasons.items() if isinstance(error, kind)), "failed")
    _last_stopped_state = vars(error)["train_state"] = train_state._replace(stop_reason=reason)
    logging.warning(
        "Training stopped (%s). metajax.recover_state() returns the state at step %s.",
        reason,
        train_state.step,
    )


def _list_leaf_shapes(train_state: TrainState) -> list[str]:
    leaves = jax.tree.leaves_with_path(train_state)
    return [f"{trees.format_path(path)} {np.shape(leaf)}" for path, leaf in leaves]


def resolve_initial_state(
    init_state: Callable[[int], TrainState],
    steps: int,
    seed: int | None,
    resume_from: TrainState | None,
) -> TrainState:
    """Returns `init_state(seed)`, or `resume_from` after checking that it can take its role."""
    if resume_from is None:
        return init_state(0 if seed is None else seed)
    if not isinstance(resume_from, TrainState):
        raise InputError(
            f"Expected resume_from to be a TrainState; got a {type(resume_from).__name__}."
        )
    if seed is not None and np.asarray(seed).astype(np.uint32) != resume_from.seed:
        raise InputError(f"Expected seed={resume_from.seed}, as in resume_from; got {seed=}.")
    if steps < resume_from.step:
        raise InputError(
            f"Expected steps >= {resume_from.step}, because it includes the steps of resume_from; "
            f"got {steps=}."
        )
    if steps == resume_from.step:
        logging.warning("resume_from has reached steps=%d already, so no step is taken.", steps)
    pretrained_arrays: list[jax.Array] = []

    def create_template() -> TrainState:
        train_state = init_state(0)
        pretrained_arrays.extend(trees.remove_pretrained(train_state)[1])
        return train_state

    template = jax.eval_shape(create_template)
    leaf_shapes = map(_list_leaf_shapes, (template, resume_from))
    for expected, actual in itertools.zip_longest(*leaf_shapes):
        if expected != actual:
            raise InputError(
                "Expected resume_from to come from the same kind of learner and optimizer. The "
                f"first array that differs is {actual}, where {expected} was expected."
            )
    leaves = placement.replicate_tree(jax.tree.leaves(resume_from))
    train_state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    for pair in zip(pretrained_arrays, trees.remove_pretrained(train_state)[1], strict=True):
        if not np.array_equal(*pair, equal_nan=True):
            raise InputError(
                "Expected resume_from to have the learner's frozen parameters; got other values in "
                f"one of shape {pair[0].shape}. Pass the same pretrained weights to metajax.lift."
            )
    return train_state._replace(history=resume_from.history)


def run_steps(
    step: StepFn,
    train_state: TrainState,
    steps: int,
    progress: bool,
    find_fault: FindFaultFn | None = None,
    callback: RecordCallback | None = None,
) -> TrainState:
    """Runs `iterate_steps`, and returns the final state with its history extended."""
    from tqdm import tqdm

    if not (callback is None or callable(callback)):
        raise InputError(f"Expected callback to be a function of a record; got {callback!r}.")
    history = list(train_state.history)
    # One assignment updates a state and its record count, so an interrupt cannot separate them.
    latest = latest_without_drops = train_state, len(history)
    first_step, dropped_count = int(train_state.step), int(train_state.dropped_steps)
    try:
        with tqdm(total=steps, initial=first_step, unit="step", disable=not progress) as bar:
            for next_state, record in iterate_steps(step, train_state, steps, find_fault):
                history.append(record)
                latest = next_state, len(history)
                if record.get("dropped_steps", 0) == dropped_count:
                    latest_without_drops = latest
                dropped_count = record.get("dropped_steps", 0)
                bar.set_postfix(select_metrics(record), refresh=False)
                bar.update(record["step"] - bar.n)
                if callback:
                    callback(dict(record))
    except BaseException as error:
        state, record_count = latest_without_drops if isinstance(error, DivergedError) else latest
        state = replicate_state(state)
        _keep_stopped_state(error, state._replace(history=tuple(history[:record_count])))
        raise
    return replicate_state(latest[0])._replace(history=tuple(history))


@placement.suspend_user_mesh
def train(
    learner: Learner,
    sampler: TaskSource,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    meta_batch: int = 16,
    seed: int | None = None,
    chunk: int | None = None,
    progress: bool = True,
    resume_from: TrainState | None = None,
    callback: RecordCallback | None = None,
) -> TrainState:
    """Meta-trains a learner, with the tasks sharded over all devices.

    It calls `init`, then repeats the step of `meta_step`. Use those two for a custom loop.

    Args:
        learner: the meta-learning method.
        sampler: `key -> Task`, which runs inside the compiled step; or an iterable of at least
            `steps * meta_batch` tasks with NumPy or JAX leaves, such as a data loader.
        optimizer: the outer optax transformation.
        steps: the total number of outer steps, including those of `resume_from`.
        meta_batch: tasks per step.
        seed: determines the initial parameters and the training tasks. The default is 0, or the
            seed of `resume_from`.
        chunk: as in `meta_step`.
        progress: show a progress bar.
        resume_from: a state to continue from. The result is bit-identical to that of one call.
            An iterable continues after the last task that the state consumed.
        callback: receives a record every 10 steps, and at the end: a dict of "step", "loss", the
            objective's metrics and "seconds_per_step". The values are means over those steps.
            Large tasks from an iterable give more frequent records.

    Returns:
        The final `TrainState`, with the records as `history`. Pass its `params` and `state` to
        `evaluate` or `learner.adapt`. After an exception or Ctrl-C, call `recover_state`.

    Raises:
        DivergedError: if over a tenth of the steps, or 20 consecutive ones, are dropped as not
            finite. Fewer are logged, and counted in `dropped_steps`.

    Examples:
        Each outer step halves the distance to the optimal weight, which is 2:

        >>> import jax.numpy as jnp, optax
        >>> import metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.float32(0))
        >>> learner = metajax.maml(network, inner_lr=0.25, inner_steps=1)
        >>> batch = metajax.Batch(jnp.ones(2), jnp.full(2, 2.0))
        >>> sampler = lambda key: metajax.Task(batch, batch)
        >>> trained = metajax.train(learner, sampler, optax.sgd(1.0), steps=3, progress=False)
        >>> round(float(trained.params["body"]), 3)
        1.75
    """
    options = FeedOptions(steps, meta_batch, chunk, STEPS_PER_CALL)
    with contextlib.closing(make_feed(learner, sampler, optimizer, options, resume_from)) as feed:
        initial_state = resolve_initial_state(feed.init_state, steps, seed, resume_from)
        initial_state = initial_state._replace(task_position=feed.start)
        return run_steps(feed.run_steps, initial_state, steps, progress, feed.find_fault, callback)
