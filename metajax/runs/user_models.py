"""Matches stored arrays with the parameters of a learner whose code the user supplies."""

import numbers
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, outer_loop, trees
from metajax.runs import checkpoints
from metajax.runs.checkpoints import Arrays
from metajax.runs.job import Model
from metajax.runs.task_shapes import decode_task_shapes
from metajax.types import InputError, Leaf, Learner, PyTree, Sampler, Task

_COMMON_IMAGE_SIZES = (28, 32, 84, 64)


def _is_numeric(leaf: Leaf) -> bool:
    return isinstance(leaf, numbers.Number) or hasattr(leaf, "dtype")


def _select_numeric(model: Model) -> Model:
    """Replaces leaves that are code, such as an Equinox module's activation, by `None`."""
    return jax.tree.map(lambda leaf: leaf if _is_numeric(leaf) else None, model)


def flatten_model(model: Model) -> Arrays:
    """Returns the numeric leaves of `model` by name."""
    return checkpoints.flatten_tree(_select_numeric(model))


def trace_task(sampler: Sampler | Task) -> Task:
    """Returns the shapes of a sampler's tasks, or of an example task."""
    if isinstance(sampler, Task):
        return jax.eval_shape(lambda task: task, sampler)
    if not callable(sampler):
        raise InputError(
            f"Expected a function of a key, or one Task, as sampler; got a "
            f"{type(sampler).__name__}. For an iterable of tasks, pass one of them."
        )
    return outer_loop.trace_example_task(sampler)


def trace_template(init_model: Callable[..., PyTree], *args: PyTree) -> Model:
    """Returns the `(params, state)` of `init_model(key, *args)`, with shapes in place of arrays.

    Pretrained parameters keep their values.
    """
    templates = []

    def record_template(*args: PyTree) -> None:
        model = Model(*init_model(jax.random.key(0), *args))
        templates.append(jax.tree.map(convert_leaf, model, is_leaf=trees.is_pretrained))

    def convert_leaf(leaf: Leaf) -> Leaf:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf

    jax.eval_shape(record_template, *args)
    return templates[0]


def match_arrays(template: Model, arrays: Arrays) -> Model:
    """Returns the stored array of each numeric leaf, or raises `InputError` unless all match."""
    model = checkpoints.fill_template(_select_numeric(template), arrays)
    if unused_names := checkpoints.list_unused_names(model, arrays):
        raise InputError(f"The stored arrays {unused_names[:5]} have no parameter.")
    return model


def fill_model(template: Model, arrays: Arrays) -> Model:
    """Returns `template` with the arrays of `match_arrays`, on a device."""

    def restore_leaf(leaf: Leaf, values: Iterator[Leaf]) -> Leaf:
        if not _is_numeric(leaf):
            return leaf
        value = next(values)
        if not hasattr(leaf, "dtype") and value.dtype == np.asarray(leaf).dtype:
            return value.item()  # A Python scalar can be a setting that code branches on.
        return value if trees.is_key(value) else jnp.asarray(value)

    values = iter(jax.tree.leaves(match_arrays(template, arrays)))
    return jax.tree.map(lambda leaf: restore_leaf(leaf, values), template)


def trace_learner(learner: Learner, task: Task) -> Model:
    """Returns the template that `learner.init` gives for `task`, or raises `InputError`."""
    try:
        return trace_template(learner.init, task)
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise InputError(
            f"learner.init fails on inputs of shape {examples.format_shapes(task.support.inputs)}, "
            f"which `sampler` can override: {error}"
        ) from error


def restore_without_task(learner: Learner, arrays: Arrays) -> Model:
    """Tries common input shapes until `learner.init` gives exactly the stored names and shapes."""
    sizes = sorted({size for array in arrays.values() for size in array.shape})
    shapes = [
        *((size,) for size in sizes),
        (),
        *((size, size, channels) for size in _COMMON_IMAGE_SIZES for channels in (1, 3)),
    ]
    first_error = None
    for dtype_name in ("float32", "int32"):
        for shape in shapes:
            task = decode_task_shapes({"inputs": [shape, dtype_name], "targets": [[], "int32"]})
            try:
                return fill_model(trace_learner(learner, task), arrays)
            except Exception as error:  # A user's network can refuse a shape with any type.
                first_error = first_error or error
    raise InputError(
        "The run does not record its input shape, and no common shape fits; pass its training "
        f"sampler as `sampler`. With inputs of shape {shapes[0]}: {first_error}"
    )
