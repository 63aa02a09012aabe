"""The grid of a sweep, and its partition into groups that can share a compiled program."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr

from metajax import optimizers, outer_loop, trees
from metajax.train_state import TrainState
from metajax.training.sweep_equivalence import Operation, are_equivalent, fold_constants
from metajax.types import InputError, Key, Learner, PyTree, Task

type GridValues = dict[str, Any]
type Method = tuple[Learner, optax.GradientTransformation]
type BuildFn = Callable[..., Method]

_logger = logging.getLogger(__name__)


class GridPoint(NamedTuple):
    """One combination of grid values.

    Attributes:
        indices: for each name, the index of its value. Equality would confuse 0, 0.0 and False.
        method: the result of `build_fn(**values)`.
    """

    values: GridValues
    indices: dict[str, int]
    method: Method


class PointGroup(NamedTuple):
    """Grid points that differ only in the floats `traced_names`."""

    build_fn: BuildFn
    points: list[GridPoint]
    traced_names: list[str]

    def select_traced(self, point: GridPoint) -> GridValues:
        """Returns the values of `point` that are arguments of the compiled program."""
        return {name: point.values[name] for name in self.traced_names}

    def build_method(self, traced_values: GridValues) -> Method:
        """Returns the learner and the optimiser of any point, from its traced values."""
        if not self.traced_names:
            return self.points[0].method
        with jax.ensure_compile_time_eval():  # Other arrays stay concrete, as in a separate run.
            return self.build_fn(**self.points[0].values | traced_values)


def list_values(name: str, values: Iterable[Any]) -> list[Any]:
    """Returns the distinct values of one axis of a sweep, with NumPy scalars as Python's."""
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise InputError(f"Expected a list of values as {name}; got {values!r}.")
    items = [x.item() if hasattr(x, "item") and not np.ndim(x) else x for x in values]
    scalars = [repr(x) for x in items if isinstance(x, int | float | str | None)]
    if not items or len(set(scalars)) < len(scalars):
        raise InputError(f"Expected one or more distinct values in {name}; got {items}.")
    return items


def expand_grid(build_fn: BuildFn, grid: Mapping[str, Iterable[Any]]) -> list[GridPoint]:
    """Returns every combination of the values in `grid`; the last name varies fastest."""
    axes = {name: list_values(f"grid[{name!r}]", values) for name, values in grid.items()}
    points = []
    for combination in itertools.product(*(range(len(axis)) for axis in axes.values())):
        indices = dict(zip(axes, combination, strict=True))
        values = {name: axes[name][index] for name, index in indices.items()}
        match method := build_fn(**values):
            case (learner, optimizer) if hasattr(learner, "objective") and optimizers.is_optimizer(
                optimizer
            ):
                points.append(GridPoint(values, indices, (learner, optimizer)))
            case _:
                is_plain = type(method) in (tuple, list)
                actual = [type(x).__name__ for x in method] if is_plain else type(method).__name__
                raise InputError(
                    f"Expected build_fn to return (learner, optimizer); got {actual} for {values}."
                )
    return points


def _call_method(method: Method, key: Key, seed: jax.Array, train: Task, test: Task) -> PyTree:
    """Calls every function of `method` that training and testing call, for a trace."""
    learner, optimizer = method
    params, state = learner.init(key, train)
    trainable = trees.select_inexact(params := trees.widen_floats(params))
    start = TrainState.create(params, state, optimizers.init_state(optimizer, trainable), seed)
    step = seed.astype(start.step.dtype)
    # Constant initial values, such as zeros, would hide the factors that multiply them.
    params, state, opt_state, step = jax.lax.optimization_barrier((*start[:3], step))

    def compute_outputs(adapted: PyTree) -> PyTree:
        inputs, _, mask = test.query
        transductive_outputs = learner.transduce and learner.transduce(adapted, inputs, mask)
        return learner.predict(adapted, inputs), transductive_outputs

    # Differentiation would reorder the operations that depend on a traced value.
    def compute_stub_gradient(point: TrainState) -> outer_loop.GradientResult:
        loss, (state, metrics) = learner.objective(point.params, point.state, key, train, step)
        return trees.select_inexact(point.params), state, {"loss": loss, **metrics}

    start = start._replace(params=params, state=state, opt_state=opt_state, step=step)
    update = outer_loop.update_state(optimizer, start, compute_stub_gradient)
    if learner.trace:
        return update, learner.trace(params, state, key, test.support, compute_outputs)
    return update, compute_outputs(learner.adapt(params, state, key, test.support))


def _partition_points(points: list[GridPoint], names: Sequence[str]) -> list[list[GridPoint]]:
    parts: dict[tuple[int, ...], list[GridPoint]] = {}
    for point in points:
        parts.setdefault(tuple(point.indices[name] for name in names), []).append(point)
    return list(parts.values())


def group_points(
    build_fn: BuildFn, points: list[GridPoint], train_task: Task, test_task: Task
) -> list[PointGroup]:
    """Partitions `points` so that every point's program equals its group's traced program."""

    def trace_method(
        build: Callable[[], Method] | BuildFn, *floats: float
    ) -> tuple[ClosedJaxpr, Operation]:
        program, shapes = jax.make_jaxpr(
            lambda floats, *args: _call_method(build(*floats), *args), return_shape=True
        )(floats, jax.random.key(0), np.uint32(0), train_task, test_task)
        return program, Operation(jax.tree.structure(shapes[0][0][:2]))

    @functools.cache
    def list_expected_operations(indices: tuple[int, ...]) -> list[Operation]:
        program, structure = trace_method(lambda: point_by_indices[indices].method)
        return [structure, *fold_constants(program)]

    def can_trace(points: list[GridPoint], names: list[str]) -> bool:
        group = PointGroup(build_fn, points, names)

        def build_method(*floats: float) -> Method:
            return group.build_method(dict(zip(names, floats, strict=True)))

        def compute_gradient(floats: list[float], task: Task) -> PyTree:
            learner, key = build_method(*floats)[0], jax.random.key(0)
            start = TrainState.create(*learner.init(key, task), (), 0)
            return outer_loop.compute_task_gradient(learner, start, key, task)

        floats = [list(group.select_traced(point).values()) for point in points]
        try:
            program, structure = trace_method(build_method, *floats[0])
            jax.eval_shape(compute_gradient, floats[0], train_task)  # A custom VJP can refuse.
            return all(
                are_equivalent(
                    [structure, *fold_constants(program, point_floats)],
                    list_expected_operations(tuple(point.indices.values())),
                )
                for point, point_floats in zip(points, floats, strict=True)
            )
        except Exception as error:  # If Python floats cause it too, training raises it again.
            _logger.debug("Tracing the grid values %s failed: %r", names, error)
            return False

    def split_group(points: list[GridPoint]) -> list[PointGroup]:
        names = [name for name in points[0].values if len(_partition_points(points, [name])) > 1]
        static_names = (
            name for name in names if not all(type(point.values[name]) is float for point in points)
        )
        if name := next(static_names, None):
            # In [0, 0.1, 0.2], the floats stay together.
            floats = [point for point in points if type(point.values[name]) is float]
            others = [point for point in points if type(point.values[name]) is not float]
            parts = [*_partition_points(others, [name]), *([floats] if floats else [])]
        elif not names or can_trace(points, names):
            return [PointGroup(build_fn, points, names)]
        else:
            untraceable_names = (
                name
                for name in names[:-1]
                if not can_trace(_partition_points(points, [*{*names} - {name}])[0], [name])
            )
            name = next(untraceable_names, names[-1])
            _logger.info("Each value of %s is compiled separately: it is needed in Python.", name)
            parts = _partition_points(points, [name])
        return [group for part in parts for group in split_group(part)]

    point_by_indices = {tuple(point.indices.values()): point for point in points}
    return split_group(points)
