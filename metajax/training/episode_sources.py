"""Scoring all episodes of a sampler, or of an iterable, on all devices."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from metajax import losses, outer_loop, parallel, placement
from metajax.data.tasks.arrays import sample_group_index
from metajax.data.tasks.host_tasks import HostTask, TaskSize, grow_size
from metajax.data.tasks.streams import Episodes
from metajax.task_program import TaskProgram
from metajax.training.padding_check import PaddingCheck, ProbeFn
from metajax.training.task_feeds import MAX_BLOCK_BYTES
from metajax.types import Key, PyTree, Sampler, Task

MAX_DIAGNOSED_EPISODE_COUNT = 8
_MAX_EPISODES_PER_DEVICE = 32  # In one call. The last call computes up to this many in vain.

type ScoreFn = Callable[[PyTree, jax.Array, Task], PyTree]
"""`(model, index, task) -> (metrics, is_dependent, has_queries)`, for `(params, context)`."""


class EpisodeResults(NamedTuple):
    """The outcome of all episodes.

    Attributes:
        scores: the stacked results of a `ScoreFn`, in NumPy.
        groups: as in `Scores`.
        get_task: returns an episode by its index, at least for the first few with a NaN score.
    """

    scores: PyTree
    groups: np.ndarray | None
    get_task: Callable[[int], Task | None]


def split_episode_keys(index: jax.Array | int) -> Key:
    """Returns the sampler's and the learner's key for episode `index`."""
    return jax.random.split(jax.random.fold_in(jax.random.key(0), index))


def _compile_episodes(
    score_episode: parallel.TaskFn, count: int, chunk: int | None, task: Task
) -> TaskProgram:
    def score_episodes(chunk_size: int, shared: PyTree) -> PyTree:
        return parallel.map_over_tasks(score_episode, shared, count, chunk_size)

    return TaskProgram(score_episodes, count, chunk, task)


class SampledEpisodes:
    """Draws and scores all episodes in one compiled call."""

    def __init__(self, sampler: Sampler, count: int, chunk: int | None, score: ScoreFn) -> None:
        self._sampler = outer_loop.replicate_sampler(sampler)
        example_task = outer_loop.trace_example_task(self._sampler)
        losses.check_queries(example_task.query)

        def score_episode(shared: PyTree, index: jax.Array) -> PyTree:
            model, sampler = shared
            task_key = split_episode_keys(index)[0]
            return score(model, index, sampler(task_key)), sample_group_index(sampler, task_key)

        self._score = _compile_episodes(score_episode, count, chunk, example_task)
        self._sample_task = jax.jit(lambda sampler, index: sampler(split_episode_keys(index)[0]))

    def score_episodes(self, model: PyTree) -> EpisodeResults:
        """Returns the results of `model`."""
        scores, groups = jax.device_get(self._score((model, self._sampler)))
        return EpisodeResults(
            scores, groups, lambda index: jax.device_get(self._sample_task(self._sampler, index))
        )


class StreamedEpisodes:
    """Scores the episodes in blocks, and reads each block while the previous one runs."""

    def __init__(
        self, episodes: Episodes, chunk: int | None, score: ScoreFn, run_probe: ProbeFn
    ) -> None:
        self._episodes = episodes
        self._padding_check, self._can_pad = PaddingCheck(run_probe), True

        def score_episode(shared: PyTree, index: jax.Array) -> PyTree:
            model, first_index, tasks = shared
            return score(model, first_index + index, tasks.get_task(0, index))

        self._get_program = functools.cache(
            lambda size, count: _compile_episodes(
                score_episode, count, chunk, episodes.format.make_spec(size)
            )
        )

    def _choose_capacity(self, size: TaskSize) -> int:
        """Returns the number of episodes in a block, such that the last block is nearly full."""
        fitting_count = MAX_BLOCK_BYTES // self._episodes.format.count_bytes(size)
        device_count, count = jax.device_count(), self._episodes.max_count
        limit = device_count * np.clip(fitting_count // device_count, 1, _MAX_EPISODES_PER_DEVICE)
        return math.ceil(count / math.ceil(count / limit))

    def _iterate_blocks(self) -> Iterator[tuple[list[HostTask], TaskSize, int]]:
        """Yields consecutive tasks, their padded size, and the capacity of a block of that size."""
        tasks: list[HostTask] = []
        size, capacity = None, 0
        for task in self._episodes.iterate_tasks():
            new_size = grow_size(size, [task])
            new_capacity = capacity if new_size == size else self._choose_capacity(new_size)
            if size and tasks and len(tasks) >= new_capacity:
                yield tasks, size, capacity
                tasks = []
            size, capacity = new_size, new_capacity
            tasks.append(task)
        assert size is not None
        yield tasks, size, capacity if tasks[0].task_index else len(tasks)

    def _start_scoring(
        self, model: PyTree, tasks: list[HostTask], size: TaskSize, capacity: int
    ) -> PyTree:
        task_format = self._episodes.format
        losses.check_queries(task_format.make_spec(size).query)
        tasks = tasks + tasks[-1:] * (capacity - len(tasks))
        stacked = jax.tree.map(lambda x: x[None], task_format.stack_tasks(tasks, size, capacity))
        program = self._get_program(size, capacity)
        with placement.use_devices(program.device_count):
            return program((model, np.int32(tasks[0].task_index), parallel.shard_tasks(stacked)))

    def _iterate_calls(self, model: PyTree) -> Iterator[tuple[list[HostTask], PyTree]]:
        """Yields tasks and their results, which the devices may still be computing."""
        params, context = model
        for tasks, size, capacity in self._iterate_blocks():
            if self._can_pad and (
                difference := self._padding_check.find_difference(
                    params, context, self._episodes.format, tasks, size
                )
            ):
                logging.warning("%s Each size of task is therefore compiled anew.", difference)
                self._can_pad = False
            if self._can_pad:
                yield tasks, self._start_scoring(model, tasks, size, capacity)
                continue
            for task in tasks:
                yield [task], self._start_scoring(model, [task], grow_size(None, [task]), 1)

    def score_episodes(self, model: PyTree) -> EpisodeResults:
        """Returns the results of `model`."""
        blocks: list[PyTree] = []
        nan_tasks: dict[int, Task] = {}
        # Each call starts before the previous one's results are awaited.
        for call, _ in itertools.pairwise(itertools.chain(self._iterate_calls(model), [None])):
            assert call is not None
            tasks, results = call
            count = len(tasks)
            blocks.append(jax.tree.map(lambda x, n=count: x[:n], jax.device_get(results)))
            metrics, _, has_queries = blocks[-1]
            is_nan = np.any([np.isnan(values).any(1) for values in metrics.values()], 0)
            for task in itertools.compress(tasks, is_nan & has_queries):
                if len(nan_tasks) < MAX_DIAGNOSED_EPISODE_COUNT:
                    nan_tasks[task.task_index] = self._episodes.format.build_task(task)
        scores = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
        return EpisodeResults(scores, None, nan_tasks.get)
