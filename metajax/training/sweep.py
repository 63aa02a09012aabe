"""Training and testing the members of a sweep that share one compiled program."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from metajax import outer_loop, parallel, placement, trees
from metajax.network_losses import AnyLoss
from metajax.task_program import TaskProgram
from metajax.train_state import TrainState, repeat_step
from metajax.training import loop
from metajax.training.diagnostics import find_training_fault
from metajax.training.evaluation import make_evaluator
from metajax.training.scores import Scores
from metajax.training.sweep_grid import GridPoint, GridValues, PointGroup
from metajax.training.sweep_pretrained import SharedArrays
from metajax.trees import insert_pretrained, remove_pretrained
from metajax.types import Leaf, Metrics, ModelState, Params, PyTree, Sampler


class SweepOptions(NamedTuple):
    """The arguments of `run_sweep` that all members share, with replicated samplers."""

    sampler: Sampler
    test: Sampler
    steps: int
    meta_batch: int
    episodes: int
    transductive: bool
    metric: AnyLoss | None
    higher_is_better: bool | None
    test_checksum: str | None


class Member(NamedTuple):
    """One run of a sweep. `position` is its index in the results."""

    position: int
    point: GridPoint
    seed: int


class MemberUpdate(NamedTuple):
    """A member's progress in one compiled call.

    Attributes:
        outcome: the log line, or the error with which `train` would stop.
        stacked_state: the states of the member's chunk, in which it has the index `row`.
        pretrained_arrays: the frozen parameters that `stacked_state` omits.
    """

    member: Member
    outcome: loop.StepRecord | loop.DivergedError
    stacked_state: TrainState
    row: int
    pretrained_arrays: list[jax.Array]

    def fetch_state(self) -> TrainState:
        """Returns a copy of the member's state in host memory, with shared pretrained arrays."""
        arrays = trees.unwrap_keys(self.stacked_state)
        arrays = jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[self.row]), arrays)
        train_state = trees.wrap_keys(arrays, self.stacked_state)
        return insert_pretrained(train_state, self.pretrained_arrays)


class GroupProgram:
    """The compiled initialisation, outer steps and test of one group's members.

    Only training is vmapped over members: a test fills a device with its episodes. Pretrained
    frozen parameters are not stacked, but passed once for all members.
    """

    def __init__(
        self,
        group: PointGroup,
        members: list[Member],
        options: SweepOptions,
        shared_arrays: SharedArrays,
    ) -> None:
        self.group, self.members, self.options = group, members, options
        self._has_valid_tasks, self._shared_arrays = False, shared_arrays
        self._pretrained_values: list[Leaf] = []
        self._evaluators = {
            transductive: make_evaluator(
                group.points[0].method[0],
                options.test,
                episodes=options.episodes,
                transductive=transductive,
                metric=options.metric,
            )
            for transductive in {options.transductive, False}
        }
        self._build_learner = lambda values: group.build_method(values)[0]

        @jax.jit
        def init_state(sampler: Sampler, values: GridValues, seed: int) -> TrainState:
            learner, optimizer = group.build_method(values)

            def init_model(*args: PyTree) -> PyTree:
                model, self._pretrained_values = remove_pretrained(learner.init(*args))
                return model

            return outer_loop.init(learner._replace(init=init_model), sampler, optimizer, seed)

        @functools.partial(jax.jit, static_argnums=0)  # Traced once for any number of members.
        def run_member(
            task_chunk_size: int,
            sampler: Sampler,
            pretrained_arrays: list[jax.Array],
            final_step: int,
            values: GridValues,
            train_state: TrainState,
        ) -> tuple[TrainState, Metrics]:
            learner, optimizer = group.build_method(values)
            step = outer_loop.make_step(
                learner, optimizer, options.meta_batch, task_chunk_size, sampler
            )
            train_state = insert_pretrained(train_state, pretrained_arrays)
            result = repeat_step(step, loop.STEPS_PER_CALL, final_step=final_step)(train_state)
            return remove_pretrained(result)[0]

        self._init_state, self._run_member = init_state, run_member

    def init_state(self, member: Member) -> TrainState:
        """Returns the state that `metajax.init` gives for the member's values and seed."""
        values = self.group.select_traced(member.point)
        train_state = self._init_state(self.options.sampler, values, member.seed)
        return insert_pretrained(train_state, self._pretrained_arrays)

    @property
    def _pretrained_arrays(self) -> list[jax.Array]:
        """The pretrained parameters on the devices. Tracing `_init_state` finds them."""
        return list(map(self._shared_arrays.replicate_array, self._pretrained_values))

    def fetch_state(self, train_state: TrainState) -> TrainState:
        """Returns `train_state` in host memory, with the pretrained arrays that members share."""
        host_state = jax.device_get(remove_pretrained(train_state)[0])
        return insert_pretrained(host_state, self._pretrained_arrays)

    def evaluate(
        self, member: Member, params: Params, state: ModelState, *, transductive: bool
    ) -> Scores:
        """Returns the scores that `metajax.evaluate` gives for the member's model."""
        get_learner = Partial(self._build_learner, self.group.select_traced(member.point))
        return self._evaluators[transductive](params, state, get_learner)

    def _stack_chunk(
        self, members: Sequence[Member], states: Sequence[TrainState], chunk_size: int
    ) -> tuple[GridValues, TrainState]:
        """Returns the stacked values and states, padded with copies of the last member."""
        rows = [min(row, len(members) - 1) for row in range(chunk_size)]
        # Unlike NumPy's, this stack keeps the weak type of Python floats.
        values = {
            name: jnp.stack([members[row].point.values[name] for row in rows])
            for name in self.group.traced_names
        }
        states, _ = remove_pretrained(states)
        arrays = [trees.unwrap_keys(states[row]) for row in rows]
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *arrays)
        return values, trees.wrap_keys(stacked, states[0])

    def _map_members(
        self,
        task_chunk_size: int,
        sampler: Sampler,
        pretrained_arrays: list[jax.Array],
        final_step: int,
        values: GridValues,
        stacked_state: TrainState,
    ) -> tuple[TrainState, Metrics]:
        def run_member(arguments: tuple[GridValues, TrainState]) -> PyTree:
            # A shared counter keeps the loop's condition unbatched.
            train_state = arguments[1]._replace(step=stacked_state.step[0])
            return self._run_member(
                task_chunk_size, sampler, pretrained_arrays, final_step, arguments[0], train_state
            )

        return parallel.map_leading_axis(run_member, (values, stacked_state))

    @functools.cached_property
    def _compiled_chunk(self) -> tuple[int, TaskProgram]:
        """The number of members in a chunk, and the program that trains one chunk."""
        sampler, member = self.options.sampler, self.members[0]
        train_state, pretrained_arrays = remove_pretrained(self.init_state(member))
        task = jax.eval_shape(lambda sampler: sampler(jax.random.key(0)), sampler)
        limit = parallel.choose_member_count(task, train_state.params, self.options.meta_batch)
        while True:
            chunk_size = math.ceil(len(self.members) / math.ceil(len(self.members) / limit))
            arguments = self._stack_chunk([member], [train_state], chunk_size)
            program = TaskProgram(self._map_members, self.options.meta_batch, None, task)
            if chunk_size == 1:  # The program itself reduces its chunk of tasks, if necessary.
                return chunk_size, program
            memory_fraction = program.compute_memory_fraction(
                sampler, pretrained_arrays, 0, *arguments
            )
            if memory_fraction <= 1:
                return chunk_size, program
            limit = max(1, int(chunk_size / memory_fraction))

    @property
    def chunk_size(self) -> int:
        """The number of members that train under one `vmap`."""
        return self._compiled_chunk[0]

    def run_single_step(
        self, member: Member, train_state: TrainState
    ) -> tuple[TrainState, Metrics]:
        """Returns one member's next state and its metrics."""
        chunk_size, program = self._compiled_chunk
        arguments = self._stack_chunk([member], [train_state], chunk_size)
        pretrained_arrays, final_step = self._pretrained_arrays, int(train_state.step) + 1
        result = program(self.options.sampler, pretrained_arrays, final_step, *arguments)
        result = placement.replicate_tree(jax.tree.map(lambda leaf: leaf[0], result))
        return insert_pretrained(result, pretrained_arrays)

    def train(
        self, members: Sequence[Member], states: Sequence[TrainState]
    ) -> Iterator[list[MemberUpdate]]:
        """Trains at most `chunk_size` members, and yields the updates of each compiled call."""
        # After a kill between two members' checkpoints, their steps differ.
        pairs = sorted(zip(members, states, strict=True), key=lambda pair: int(pair[1].step))
        for step, same_step_pairs in itertools.groupby(pairs, lambda pair: int(pair[1].step)):
            if step < self.options.steps:
                yield from self._train_together(*zip(*same_step_pairs, strict=True))

    def _train_together(
        self, members: Sequence[Member], states: Sequence[TrainState]
    ) -> Iterator[list[MemberUpdate]]:
        (chunk_size, program), options = self._compiled_chunk, self.options
        values, stacked_state = self._stack_chunk(members, states, chunk_size)

        # Each member's rows pass through the loop of `train`, which detects divergence.
        def read_step(row: int, _: TrainState) -> tuple[TrainState, Metrics]:
            return jax.tree.map(lambda leaf: leaf[row], (counters, metrics))

        def find_fault(row: int, _: TrainState, steps: range) -> str | None:
            if self._has_valid_tasks:  # A diagnosis compiles, and many members can diverge.
                return None
            learner, train_state = members[row].point.method[0], states[row]
            fault = find_training_fault(
                learner, options.sampler, options.meta_batch, train_state, steps
            )
            self._has_valid_tasks = fault is None
            return fault

        iterator_by_row = {
            row: loop.iterate_steps(
                functools.partial(read_step, row),
                train_state,
                options.steps,
                functools.partial(find_fault, row),
            )
            for row, train_state in enumerate(states)
        }
        step, pretrained_arrays = int(states[0].step), self._pretrained_arrays
        *constants, values = program.place_arguments((options.sampler, pretrained_arrays, values))
        while iterator_by_row and step < options.steps:
            start_time, first_step = time.perf_counter(), step
            stacked_state, metrics = program(*constants, options.steps, values, stacked_state)
            counters = stacked_state._replace(params=None, state=None, opt_state=None)
            counters, metrics = jax.device_get((counters, metrics))
            step = int(counters.step[0])
            seconds = (time.perf_counter() - start_time) / (step - first_step) / len(members)
            updates = []
            for row, iterator in list(iterator_by_row.items()):
                outcome: loop.StepRecord | loop.DivergedError
                try:
                    outcome = next(iterator)[1] | {"seconds_per_step": seconds}
                except loop.InvalidTaskError:
                    raise
                except loop.DivergedError as error:
                    outcome = error
                    del iterator_by_row[row]
                updates.append(
                    MemberUpdate(members[row], outcome, stacked_state, row, pretrained_arrays)
                )
            yield updates
