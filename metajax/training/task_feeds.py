"""The two sources of the outer step's tasks: a sampler on the device, or an iterable."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax

from metajax import examples, outer_loop, parallel, placement
from metajax.data.tasks.host_tasks import HostTask, TaskSize, grow_size
from metajax.data.tasks.streams import TaskPosition, TaskSource, TaskStream
from metajax.outer_loop import TaskBlock
from metajax.train_state import TrainState, compile_task_step, run_repeatedly
from metajax.training import diagnostics
from metajax.training.padding_check import PaddingCheck
from metajax.types import InputError, Key, Learner, Metrics, Params, PyTree, Sampler, Task

MAX_BLOCK_BYTES = 2**25
"""The memory for the tasks of one compiled call, unless a single step needs more."""
_MIN_LABEL_CHECK_TASK_COUNT = 8


class FeedOptions(NamedTuple):
    """The sizes of a training run. `chunk` is as in `meta_step`."""

    steps: int
    meta_batch: int
    chunk: int | None
    steps_per_call: int


type _RunStepsFn = Callable[[Sampler | TaskBlock, int, TrainState], tuple[TrainState, Metrics]]
"""`(source, final_step, state) -> (state, metrics)`, for at most `steps_per_call` steps."""


def _compile_steps(
    learner: Learner, optimizer: optax.GradientTransformation, options: FeedOptions, task: Task
) -> _RunStepsFn:
    def run_steps(
        chunk_size: int, source: Sampler | TaskBlock, final_step: int, train_state: TrainState
    ) -> tuple[TrainState, Metrics]:
        step = outer_loop.make_step(learner, optimizer, options.meta_batch, chunk_size, source)
        return run_repeatedly(options.steps_per_call, step, final_step, train_state)

    return compile_task_step(run_steps, options.meta_batch, options.chunk, task)


class SamplerFeed:
    """Training on a sampler, which draws each task inside the compiled step."""

    start = None

    def __init__(
        self,
        learner: Learner,
        sampler: Sampler,
        optimizer: optax.GradientTransformation,
        options: FeedOptions,
    ) -> None:
        sampler = outer_loop.replicate_sampler(sampler)
        task = outer_loop.trace_example_task(sampler)
        outer_loop.check_global_labels(learner, sampler)
        run_steps = _compile_steps(learner, optimizer, options, task)
        with placement.use_devices(placement.count_busy_devices(options.meta_batch)):
            self._run_steps = functools.partial(run_steps, placement.place_arrays(sampler))
        self.init_state = functools.partial(outer_loop.init, learner, sampler, optimizer)
        self.run_steps = functools.partial(self._run_steps, options.steps)
        self.find_fault = functools.partial(
            diagnostics.find_training_fault, learner, sampler, options.meta_batch
        )

    def run_single_step(self, train_state: TrainState) -> tuple[TrainState, Metrics]:
        """Runs the program of `run_steps`, with an earlier final step."""
        return self._run_steps(int(train_state.step) + 1, train_state)

    def close(self) -> None:
        """Does nothing, because a sampler holds no resource."""


class _Call(NamedTuple):
    """The tasks of one compiled call, on the host and on the devices."""

    steps: range
    tasks: list[HostTask]
    size: TaskSize
    block: TaskBlock


class StreamFeed:
    """Training on an iterable. A state's `task_position` determines the tasks of its next step.

    JAX runs a compiled call asynchronously, so the next call's tasks are read meanwhile without a
    thread. No task is read beyond the final step.
    """

    def __init__(
        self,
        learner: Learner,
        stream: TaskStream,
        optimizer: optax.GradientTransformation,
        options: FeedOptions,
        start: TaskPosition,
        first_step: int,
    ) -> None:
        self._learner, self._optimizer, self._options = learner, optimizer, options
        self._stream, self.start = stream, start
        self._get_run_steps = functools.cache(
            lambda size: _compile_steps(learner, optimizer, options, stream.format.make_spec(size))
        )
        self._padding_check = PaddingCheck(functools.partial(_compute_objective, learner))
        self._next_call: _Call | None = None
        self._last_call: _Call | None = None
        self._last_dropped_call: _Call | None = None
        self._dropped_count = 0
        stream.seek(start)
        for task in stream.peek_tasks(start.task_count, 1):
            task_bytes = stream.format.count_bytes(grow_size(None, [task]))
            parallel.check_task_count(options.meta_batch, task_bytes)
        # Whole steps are read, so that the loader's state is known after each.
        first_tasks = stream.peek_tasks(start.task_count, options.meta_batch)
        first_task = (first_tasks or stream.peek_tasks(start.task_count, 1, is_required=True))[0]
        self._example_task = stream.format.build_task(first_task)
        if not start.task_count:
            self.start = dataclasses.replace(start, state=stream.initial_state)
        if learner.global_class_count:
            self._check_global_labels(options.steps - first_step)

    def _check_global_labels(self, step_count: int) -> None:
        meta_batch, tasks = self._options.meta_batch, []
        task_count = min(outer_loop.LABEL_CHECK_TASK_COUNT, step_count * meta_batch)
        for offset in range(0, task_count, meta_batch):
            tasks += self._stream.peek_tasks(self.start.task_count + offset, meta_batch)
        if len(tasks) >= _MIN_LABEL_CHECK_TASK_COUNT:
            supports = (self._stream.format.build_task(task).support for task in tasks)
            labels = [np.asarray(examples.select_labels(batch.targets)) for batch in supports]
            outer_loop.check_label_variety(self._learner, labels)

    def init_state(self, seed: int) -> TrainState:
        """Returns the state before the first step."""
        train_state = outer_loop.init(self._learner, self._example_task, self._optimizer, seed)
        return train_state._replace(task_position=self.start)

    def _prepare_call(self, position: TaskPosition, steps: range) -> _Call | None:
        """Reads and transfers the first steps of `steps` that share a size and fit a block."""
        stream, (_, meta_batch, _, steps_per_call) = self._stream, self._options
        tasks = stream.peek_tasks(position.task_count, meta_batch) if steps else []
        if len(tasks) < meta_batch:
            return None
        size = grow_size(position.size, tasks)
        max_step_count = max(1, MAX_BLOCK_BYTES // (stream.format.count_bytes(size) * meta_batch))
        # A divisor keeps the log lines that a sampler has.
        capacity = max(
            n for n in range(1, min(steps_per_call, max_step_count) + 1) if steps_per_call % n == 0
        )
        for _ in steps[1 : capacity - steps.start % capacity]:
            step_tasks = stream.peek_tasks(position.task_count + len(tasks), meta_batch)
            if len(step_tasks) < meta_batch or grow_size(size, step_tasks) != size:
                break
            tasks += step_tasks
        stacked = stream.format.stack_tasks(tasks, size, capacity * meta_batch)
        stacked = jax.tree.map(lambda x: x.reshape(capacity, meta_batch, *x.shape[1:]), stacked)
        with placement.use_devices(placement.count_busy_devices(meta_batch)):
            block = TaskBlock(parallel.shard_tasks(stacked), np.int32(steps.start))
        return _Call(steps[: len(tasks) // meta_batch], tasks, size, block)

    def _require_call(self, position: TaskPosition, steps: range) -> _Call:
        self._stream.seek(position)
        call, self._next_call = self._next_call, None
        if call and (call.steps[0], call.tasks[0].task_index) == (steps[0], position.task_count):
            return call
        self._stream.peek_tasks(position.task_count, self._options.meta_batch, is_required=True)
        call = self._prepare_call(position, steps)
        assert call is not None
        return call

    def _run_call(self, call: _Call, train_state: TrainState) -> tuple[TrainState, Metrics]:
        context = train_state.state, train_state.step
        if difference := self._padding_check.find_difference(
            train_state.params, context, self._stream.format, call.tasks, call.size
        ):
            raise InputError(
                f"{difference} Tasks of unequal sizes are padded. Exclude the rows where the mask "
                "is false from every sum, mean and softmax over examples, or yield equal sizes. "
                "A loss can read the mask if it is a metajax.network_loss."
            )
        return self._get_run_steps(call.size)(call.block, call.steps.stop, train_state)

    def run_steps(self, train_state: TrainState) -> tuple[TrainState, Metrics]:
        """Starts the steps of one log line, and prefetches the tasks of the next."""
        position, final_step = train_state.task_position, self._options.steps
        if position is None:
            raise InputError("Expected the checkpoint of a run on an iterable; got a sampler's.")
        if (dropped_count := int(train_state.dropped_steps)) > self._dropped_count:
            self._last_dropped_call, self._dropped_count = self._last_call, dropped_count
        call = self._last_call = self._require_call(
            position, range(int(train_state.step), final_step)
        )
        train_state, metrics = self._run_call(call, train_state)
        position = self._stream.get_position(position, call.tasks[-1], call.size)
        self._next_call = self._prepare_call(position, range(call.steps.stop, final_step))
        if call.steps.stop == final_step:
            jax.block_until_ready(metrics)  # Until then, an interrupt returns to these tasks.
            self._stream.seek(position)
        return train_state._replace(task_position=position), metrics

    def run_single_step(self, train_state: TrainState) -> tuple[TrainState, Metrics]:
        """Takes one step on the first tasks, and consumes none."""
        step = int(train_state.step)
        return self._run_call(self._require_call(self.start, range(step, step + 1)), train_state)

    def find_fault(self, train_state: TrainState, steps: range) -> str | None:
        """Describes the first invalid task of the call that ran `steps`."""

        def iterate_tasks(call: _Call) -> Iterator[tuple[str, Task]]:
            for offset, task in enumerate(call.tasks):
                row, column = divmod(offset, self._options.meta_batch)
                name = f"task {column} of step {call.steps[row]}"
                yield f"{name} (task {task.task_index} of the iterable)", build_task(task)

        build_task: Callable[[HostTask], Task] = self._stream.format.build_task
        for call in (self._last_call, self._last_dropped_call):
            if call and call.steps == steps:
                tasks = dict(iterate_tasks(call))
                return diagnostics.find_invalid_task(self._learner, train_state, tasks)
        return None

    def close(self) -> None:
        """Releases the loader's iterator and the tasks on the devices."""
        self._next_call = self._last_call = self._last_dropped_call = None
        self._stream.close()


def _compute_objective(
    learner: Learner, params: Params, context: PyTree, key: Key, task: Task
) -> dict[str, PyTree]:
    state, step = context
    loss, (state, metrics) = learner.objective(params, state, key, task, step)
    named_metrics = {f"the metric {name!r}": value for name, value in metrics.items()}
    return {"the loss": loss, "the model state": state, **named_metrics}


def _find_start(resume_from: object) -> TaskPosition:
    if not isinstance(resume_from, TrainState):
        return TaskPosition()
    position = resume_from.task_position
    if isinstance(position, TaskPosition):
        return position
    if position is None and resume_from.step == 0:
        return TaskPosition()
    if not (isinstance(position, int | np.integer) and position >= 0):
        raise InputError(
            f"Expected resume_from.task_position to say which tasks were consumed; got {position}. "
            "Only a state from `train` on an iterable has it. To skip the iterable's first N >= 0 "
            "tasks, pass resume_from=state._replace(task_position=N)."
        )
    return TaskPosition(int(position), checksum=None)


def make_feed(
    learner: Learner,
    source: TaskSource | TaskStream,
    optimizer: optax.GradientTransformation,
    options: FeedOptions,
    resume_from: TrainState | None = None,
) -> SamplerFeed | StreamFeed:
    """Returns the functions that train on `source`, after the tasks that `resume_from` consumed."""
    if callable(source):
        return SamplerFeed(learner, source, optimizer, options)
    if options.meta_batch < 1:
        raise ValueError(f"Expected meta_batch >= 1; got meta_batch={options.meta_batch}.")
    start = _find_start(resume_from)
    if start.stream and start.stream.source is source and start.state is None:
        stream = start.stream
    else:
        stream = source if isinstance(source, TaskStream) else TaskStream(source)
    is_one_shot = isinstance(stream.source, Iterator)
    start = dataclasses.replace(start, stream=stream if is_one_shot else None)
    first_step = int(resume_from.step) if isinstance(resume_from, TrainState) else 0
    try:
        return StreamFeed(learner, stream, optimizer, options, start, first_step)
    except BaseException:
        stream.close()
        raise
