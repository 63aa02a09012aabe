"""The stored shapes of a task, from which a user's learner is initialised again.

An array of examples is `[shape of one example, dtype]`, and any other node is `{kind: content}`.
"""

import collections
import contextlib
from typing import Any

import jax
import jax.numpy as jnp

from metajax import examples
from metajax.types import Batch, JsonObject, PyTree, Task

_EXAMPLE_COUNT = 2


class UnknownContainerError(Exception):
    """The task has a container, named by the message, that only the user's code can create."""


def _encode_node(node: PyTree, is_per_task: bool = False) -> Any:
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        if examples.has_example_axis(node) and not is_per_task:
            return [list(node.shape[1:]), node.dtype.name]
        return {"array": [list(node.shape), node.dtype.name]}
    if examples.is_per_task(node):
        return {"per_task": _encode_node(node.value, True)}
    if type(node) in (tuple, list):
        return {type(node).__name__: [_encode_node(child, is_per_task) for child in node]}
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        fields = [[name, _encode_node(x, is_per_task)] for name, x in node._asdict().items()]
        return {"namedtuple": [type(node).__name__, fields]}
    is_dict = type(node) in (dict, collections.OrderedDict)
    if is_dict and all(type(key) in (str, int) for key in node):
        return {type(node).__name__: [[k, _encode_node(x, is_per_task)] for k, x in node.items()]}
    return {"unknown": type(node).__name__}


def encode_task_shapes(task: Task) -> JsonObject:
    """Returns `task_shapes`: the support set's types, and those of `query` if they differ."""
    support, query = (
        {"inputs": _encode_node(batch.inputs), "targets": _encode_node(batch.targets)}
        for batch in jax.eval_shape(lambda arrays: arrays, task)
    )
    return support if query == support else support | {"query": query}


def _decode_node(node: Any, leading_shape: tuple[int, ...] = (_EXAMPLE_COUNT,)) -> PyTree:
    def decode_items(items: list[Any]) -> dict[Any, PyTree]:
        return {key: _decode_node(child) for key, child in items}

    with contextlib.suppress(TypeError):  # An invalid dtype or item.
        match node:
            case None:
                return None
            case [[*shape], str(dtype_name)] if all(type(x) is int and x >= 0 for x in shape):
                return jax.ShapeDtypeStruct((*leading_shape, *shape), jnp.dtype(dtype_name))
            case {"array": array}:
                return _decode_node(array, ())
            case {"per_task": value}:
                return examples.PerTask(_decode_node(value))
            case {"tuple": [*children]}:
                return tuple(map(_decode_node, children))
            case {"list": [*children]}:
                return list(map(_decode_node, children))
            case {"dict": [*items]}:
                return decode_items(items)
            case {"OrderedDict": [*items]}:
                return collections.OrderedDict(decode_items(items))
            case {"namedtuple": [str(type_name), [*items]]}:
                fields = decode_items(items)
                return collections.namedtuple(type_name, fields)(**fields)
            case {"unknown": str(type_name)}:
                raise UnknownContainerError(type_name)
    raise ValueError(f"expected a shape and a dtype in 'task_shapes'; got {node!r:.60}.")


def decode_task_shapes(task_shapes: JsonObject) -> Task:
    """Undoes `encode_task_shapes`, or raises `ValueError` or `UnknownContainerError`.

    A named tuple gets a new class, with the stored name and fields.
    """

    def decode_batch(shapes: Any) -> Batch:
        if not (isinstance(shapes, dict) and shapes.get("inputs")):
            raise ValueError(f"expected inputs in 'task_shapes'; got {shapes!r:.60}.")
        return Batch(_decode_node(shapes["inputs"]), _decode_node(shapes.get("targets")))

    support = decode_batch(task_shapes)
    return Task(support, decode_batch(task_shapes["query"]) if "query" in task_shapes else support)
