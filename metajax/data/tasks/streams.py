"""Reading tasks from an iterable: in order from a resumable position, or the same ones again."""

import dataclasses
import json
import logging
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

import jax
import numpy as np

from metajax.data.tasks import iterator_state
from metajax.data.tasks.host_tasks import (
    SINGLE_TASK_HINT,
    BatchSize,
    HostTask,
    TaskFormat,
    TaskSize,
)
from metajax.data.tasks.iterator_state import IteratorState
from metajax.types import InputError, Sampler, Task

DEFAULT_EPISODE_COUNT = 600
_MAX_MEMORY_BYTES = 2**27  # Beyond this, the stored episodes move to a temporary file.
RESUME_CHOICES = (
    "Pass a new iterable that yields the same tasks from its start (seed it), or one with "
    "state_dict and load_state_dict, or get_state and set_state. To go on with other tasks in "
    "`train`, pass resume_from=state._replace(task_position=0)."
)

type TaskSource = Sampler | Iterable[Task]
"""A function `key -> Task` that runs on the device, or an iterable of tasks on the host."""


@dataclasses.dataclass(frozen=True)
class TaskPosition:
    """How far training has consumed an iterable.

    Attributes:
        task_count: the number of consumed tasks.
        checksum: their CRC-32, or `None` to skip them without verification.
        size: the size that they were last padded to.
        state: the loader's state after the last of them, if it exposes one.
        initial_state: its state before the first.
        stream: the reader of a one-shot iterator, which holds its prefetched tasks. A copy or a
            pickle omits it.
    """

    task_count: int = 0
    checksum: int | None = 0
    size: TaskSize | None = None
    state: IteratorState = dataclasses.field(default=None, repr=False)
    initial_state: IteratorState = dataclasses.field(default=None, repr=False)
    stream: "TaskStream | None" = dataclasses.field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stream": None}

    def encode(self) -> np.ndarray:
        """Returns the bytes of a JSON object. A state that JSON cannot hold is omitted."""
        fields = {"task_count": self.task_count, "checksum": self.checksum, "size": self.size}
        try:
            states = {"state": self.state, "initial_state": self.initial_state}
            fields |= {name: iterator_state.encode_state(x) for name, x in states.items()}
        except TypeError as error:
            logging.warning(
                "The loader's state is not saved, because %s. Resuming will read its tasks again.",
                error,
            )
        return np.frombuffer(json.dumps(fields).encode(), np.uint8)

    @classmethod
    def decode(cls, array: np.ndarray) -> Self:
        """Undoes `encode`."""
        fields = json.loads(array.tobytes())
        size = fields.pop("size")
        fields = {name: iterator_state.decode_state(value) for name, value in fields.items()}
        return cls(size=size and tuple(BatchSize(*pair) for pair in size), **fields)


def is_iterable(source: object) -> bool:
    """Returns whether `iter` accepts `source`. It is false for a named tuple, such as a `Task`."""
    has_items = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    return has_items and not hasattr(source, "_fields")


class TaskStream:
    """Reads an iterable on the caller's thread, and buffers the tasks that are not yet consumed.

    Attributes:
        source: the iterable.
        format: that of its tasks, once one is read.
        initial_state: the loader's state when its iterator was created, if it exposes one.
    """

    format: TaskFormat

    def __init__(self, source: Any) -> None:
        if not is_iterable(source):
            raise TypeError(
                "Expected sampler to be a function of a key, or an iterable of Tasks; got a "
                f"{type(source).__name__}."
            )
        if jax.process_count() > 1:
            raise InputError(
                "An iterable of tasks requires a single process; got jax.process_count() = "
                f"{jax.process_count()}. Use a sampler, `key -> Task`."
            )
        if getattr(getattr(source, "collate_fn", None), "__name__", "") == "default_collate":
            raise InputError(f"The DataLoader stacks its items. {SINGLE_TASK_HINT}")
        self.source = source
        self._iterator: Iterator[object] | None = None
        self.initial_state: IteratorState = None
        self._reset_buffer(0, 0)

    def _reset_buffer(self, task_count: int, checksum: int) -> None:
        self._start_index, self._start_checksum = task_count, checksum
        self._buffer: list[HostTask] = []
        self._states: dict[int, IteratorState] = {}
        # An invalid item stays here, so that no later read skips it.
        self._unconverted_items: list[object] = []
        self._error: Exception | None = None
        self._was_interrupted = False

    def _get_iterator(self) -> Iterator[object]:
        if self._iterator is None:
            self._iterator = iter(self.source)
            self.initial_state = self._get_state()
        return self._iterator

    def _get_state(self) -> IteratorState:
        has_own_state = iterator_state.has_state(self.source)
        return iterator_state.get_state(self.source if has_own_state else self._iterator)

    def restore_state(self, state: IteratorState, task_count: int = 0, checksum: int = 0) -> bool:
        """Sets the loader's state as of `task_count` tasks; returns whether it exposes one."""
        if state is None:
            return False
        if iterator_state.has_state(self.source):
            self._iterator = None  # A loader applies the state to its next iterator.
            iterator_state.set_state(self.source, state)
        elif iterator_state.has_state(self._get_iterator()):
            iterator_state.set_state(self._iterator, state)
            self.initial_state = state
        else:
            return False
        self._reset_buffer(task_count, checksum)
        return True

    def _read_task(self) -> None:
        task_index = self._start_index + len(self._buffer)
        if self._was_interrupted:
            raise InputError(
                f"The iterator was interrupted while it produced task {task_index}, which it may "
                f"now skip. {RESUME_CHOICES}"
            )
        if not self._unconverted_items:
            try:
                self._unconverted_items.append(next(self._get_iterator()))
            except KeyboardInterrupt:
                self._was_interrupted = True
                raise
        item = self._unconverted_items[0]
        if not hasattr(self, "format"):
            self.format = TaskFormat(item, task_index)
        checksum = self._buffer[-1].checksum if self._buffer else self._start_checksum
        task = self.format.convert_item(item, task_index, checksum)
        self._buffer.append(task)
        self._unconverted_items.clear()

    def peek_tasks(self, start: int, count: int, *, is_required: bool = False) -> list[HostTask]:
        """Returns `count` tasks from index `start`, or those before the iterable's end or error.

        Args:
            is_required: raise that error. Otherwise it waits until the earlier tasks are used.
        """
        offset = start - self._start_index
        if len(self._buffer) < offset + count and self._error is None:
            try:
                for _ in range(offset + count - len(self._buffer)):
                    self._read_task()
                self._states[start + count] = self._get_state()
            except Exception as error:
                self._error = error
        tasks = self._buffer[offset : offset + count]
        if is_required and len(tasks) < count:
            self.raise_error()
            self._raise_end(start + count)
        return tasks

    def raise_error(self) -> None:
        """Raises the error that stopped the reading, unless that was the iterable's end."""
        error, self._error = self._error, None
        if error is not None and not isinstance(error, StopIteration):
            raise error

    def _raise_end(self, expected_count: int) -> NoReturn:
        raise InputError(
            f"The iterable ended after {self._start_index + len(self._buffer)} tasks; expected at "
            f"least {expected_count}. Training takes steps * meta_batch tasks, in one pass. Lower "
            "`steps`, or repeat the tasks: itertools.cycle(tasks) for a list, and "
            "itertools.chain.from_iterable(itertools.repeat(loader)) for a loader's epochs."
        )

    def discard_tasks(self, end: int) -> None:
        """Releases the buffered tasks before index `end`."""
        if (count := end - self._start_index) > 0:
            self._start_index, self._start_checksum = end, self._buffer[count - 1].checksum
            del self._buffer[:count]
            self._states = {index: x for index, x in self._states.items() if index >= end}

    def get_position(self, previous: TaskPosition, task: HostTask, size: TaskSize) -> TaskPosition:
        """Returns the position after the buffered `task`, which follows `previous`."""
        task_count = task.task_index + 1
        return TaskPosition(
            task_count,
            task.checksum,
            size,
            self._states.get(task_count),
            previous.initial_state if previous.task_count else self.initial_state,
            previous.stream,
        )

    def seek(self, position: TaskPosition) -> None:
        """Makes the task after `position` the first in the buffer, or raises `InputError`."""
        task_count, checksum = position.task_count, position.checksum
        offset = task_count - self._start_index
        is_buffered = self._iterator is not None and 0 <= offset <= len(self._buffer)
        if not is_buffered and self.restore_state(position.state, task_count, checksum or 0):
            return
        problem = f"has advanced to task {self._start_index}"
        while self._start_index < task_count and self.peek_tasks(self._start_index, 1):
            self.discard_tasks(min(task_count, self._start_index + len(self._buffer)))
        if self._start_index < task_count:
            self.raise_error()
            problem = f"ended after {self._start_index} tasks"
        elif self._start_index == task_count:
            if checksum in (None, self._start_checksum):
                return
            if self.restore_state(position.state, task_count, checksum or 0):
                return
            problem = f"has other tasks as its first {task_count}"
        raise InputError(
            f"Training cannot resume at task {task_count} without repeating or skipping tasks: "
            f"the iterable {problem}. {RESUME_CHOICES}"
        )

    def close(self) -> None:
        """Releases the iterator of a re-iterable, and with it the loader's workers."""
        if self._iterator is not self.source:
            self._iterator = None
            self._reset_buffer(0, 0)


class Episodes:
    """The first tasks of an iterable, for evaluation.

    Attributes:
        max_count: the number of tasks, or an upper bound before the first pass.
        format: that of the tasks, once one is read.
        checksum: their CRC-32, after the first pass.
    """

    format: TaskFormat

    def __init__(
        self, source: Any, count: int | None, default_count: int = DEFAULT_EPISODE_COUNT
    ) -> None:
        """Takes exactly `count` tasks; or else a whole sequence, or at most `default_count`."""
        self._source, self._expected_count = source, count
        if count is None:
            count = len(source) if isinstance(source, Sequence) else default_count
        self.max_count = int(count)
        self.checksum: int | None = None
        self._stored_tasks: list[HostTask] = []

    def _read_source(self) -> Iterator[HostTask]:
        stream, count, checksum = TaskStream(self._source), 0, 0
        try:
            while count < self.max_count and (tasks := stream.peek_tasks(count, 1)):
                self.format, count, checksum = stream.format, count + 1, tasks[0].checksum
                stream.discard_tasks(count)
                yield tasks[0]
            stream.raise_error()
        finally:
            stream.close()
        if count < (self._expected_count or 2):
            raise InputError(
                f"The iterable ended after {count} tasks; expected "
                + (f"episodes={self.max_count}." if self._expected_count else "at least 2.")
            )
        if self.checksum not in (None, checksum):
            raise InputError("Expected the sequence to hold the same tasks at each evaluation.")
        self.max_count, self.checksum = count, checksum

    def store(self) -> Self:
        """Reads the tasks now, so that every pass yields the same. A sequence is read again."""
        if self.checksum is not None:
            return self
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for task in self._read_source():
            if not isinstance(self._source, Sequence):
                for array in task.arrays:
                    self._file.write(array.tobytes())
                specs = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in task.arrays]
                self._stored_tasks.append(task._replace(arrays=specs))
        return self

    def _read_stored(self) -> Iterator[HostTask]:
        offset = 0
        for task in self._stored_tasks:
            self._file.seek(offset)
            arrays = [np.ndarray(x.shape, x.dtype, self._file.read(x.nbytes)) for x in task.arrays]
            offset = self._file.tell()
            yield task._replace(arrays=arrays)

    def iterate_tasks(self) -> Iterator[HostTask]:
        """Yields the tasks in order."""
        return self._read_stored() if self._stored_tasks else self._read_source()

    def __iter__(self) -> Iterator[Task]:
        return (self.format.build_task(task) for task in self.iterate_tasks())


def make_episodes(
    source: Any, count: int | None, default_count: int = DEFAULT_EPISODE_COUNT
) -> Episodes:
    """Returns `Episodes(source, ...)`, or `source` if it is that already."""
    if isinstance(source, Episodes) and count in (None, source.max_count):
        return source
    return Episodes(source, count, default_count)
