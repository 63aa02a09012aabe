"""Converting, checking, padding and stacking the tasks of an iterable, all in NumPy."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, trees
from metajax.network_inputs import check_integer_range
from metajax.types import Batch, InputError, Leaf, PyTree, Shape, Task

_MIN_BUCKET_SIZE = 8
SINGLE_TASK_HINT = (
    "Each item must be one task, and metajax forms the meta-batch: give a PyTorch DataLoader "
    "batch_size=None, and do not call batch() on a Grain or tf.data dataset of tasks."
)


class HostTask(NamedTuple):
    """A task's own copy of its arrays, in JAX's dtypes.

    Attributes:
        task_index: its index in the iterable.
        arrays: the leaves.
        row_counts: the number of support and of query examples.
        checksum: the CRC-32 of this task and of all earlier ones.
    """

    task_index: int
    arrays: list[np.ndarray]
    row_counts: tuple[int, ...]
    checksum: int


class BatchSize(NamedTuple):
    """The number of rows of a batch in a compiled program, and whether a mask marks padding."""

    row_count: int
    is_padded: bool


type TaskSize = tuple[BatchSize, ...]
"""The sizes of the support and the query batch."""


def grow_size(size: TaskSize | None, tasks: Sequence[HostTask]) -> TaskSize:
    """Returns a size that holds `tasks` and all that `size` held: exact, or else a power of two."""

    def grow_batch(batch_index: int) -> BatchSize:
        row_counts = {task.row_counts[batch_index] for task in tasks}
        previous = size[batch_index] if size else BatchSize(max(row_counts), False)
        if row_counts == {previous.row_count}:
            return previous
        largest_count = max(*row_counts, previous.row_count, _MIN_BUCKET_SIZE)
        return BatchSize(2 ** math.ceil(math.log2(largest_count)), True)

    return grow_batch(0), grow_batch(1)


def _is_number_list(node: PyTree) -> bool:
    if type(node) is not list or not node:
        return False
    return all(isinstance(item, int | float) or _is_number_list(item) for item in node)


def _copy_leaf(leaf: Leaf) -> np.ndarray:
    if hasattr(leaf, "detach"):  # A PyTorch tensor.
        leaf = leaf.detach().cpu()
        is_bfloat16 = str(leaf.dtype) == "torch.bfloat16"  # PyTorch cannot export it to NumPy.
        leaf = leaf.float().numpy().astype(jnp.bfloat16) if is_bfloat16 else leaf.numpy()
    array = np.asarray(leaf)
    if array.dtype.kind in "OSUMmT":
        raise TypeError(f"got a {type(leaf).__name__} of dtype {array.dtype}")
    if array.itemsize < 8:
        return array.copy()
    check_integer_range("the array", array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")


def _flatten_task(item: object, task_index: int) -> tuple[list[np.ndarray], PyTree]:
    """Returns copies of the leaves of an iterable's item, and its structure."""
    if not (isinstance(item, Task) and all(isinstance(batch, Batch) for batch in item)):
        parts = [type(part).__name__ for part in item[:3]] if isinstance(item, tuple | list) else ""
        raise InputError(
            f"Expected task {task_index} of the iterable to be a Task(Batch(inputs, targets), "
            f"Batch(inputs, targets)); got a {type(item).__name__}{parts}. {SINGLE_TASK_HINT}"
        )
    if any(isinstance(x.inputs, Mapping) and not isinstance(x.inputs, dict) for x in item):
        # A tokenizer returns a mapping that is not a pytree.
        item = Task(*(batch._replace(inputs=dict(batch.inputs)) for batch in item))
    leaves, structure = jax.tree.flatten(item, _is_number_list)
    arrays: list[np.ndarray] = []
    try:
        for leaf in leaves:
            arrays.append(_copy_leaf(leaf))
    except (TypeError, ValueError) as error:
        path = jax.tree.leaves_with_path(item, _is_number_list)[len(arrays)][0]
        raise InputError(
            f"Expected an array of numbers as {trees.format_path(path)} in task {task_index} of "
            f"the iterable: {error}"
        ) from error
    return arrays, structure


def _check_not_stacked(task: Task) -> None:
    """Raises `InputError` if only the second axis tells the support set from the queries."""
    support_shapes, query_shapes = (
        {rows.shape[:2] for rows in examples.list_example_arrays(batch)} for batch in task
    )
    if task.support.targets is None or len(support_shapes) > 1 or len(query_shapes) > 1:
        return
    (support_shape,), (query_shape,) = support_shapes, query_shapes
    if support_shape[0] == query_shape[0] and support_shape != query_shape:
        raise InputError(
            f"Expected one task as an item of the iterable; got a stack of {support_shape[0]}, "
            f"with the shapes {examples.format_shapes(task)}. {SINGLE_TASK_HINT}"
        )


class _LeafFormat(NamedTuple):
    """`batch_index` is `None` for a per-task value; otherwise `shape` is that of one example."""

    name: str
    batch_index: int | None
    shape: Shape
    dtype: np.dtype


class TaskFormat:
    """The structure, dtypes and example shapes that all tasks of an iterable share."""

    def __init__(self, item: object, task_index: int) -> None:
        arrays, self._structure = _flatten_task(item, task_index)
        task = self._structure.unflatten(arrays)
        self._first_index = task_index
        self._leaves = []
        batch_indices: dict[int, int] = {}
        for batch_index, (name, batch) in enumerate(task._asdict().items()):
            examples.check_example_axis(f"the {name} batch of task {task_index}", batch)
            batch_indices |= dict.fromkeys(
                map(id, examples.list_example_arrays(batch)), batch_index
            )
        _check_not_stacked(task)
        for path, array in jax.tree.leaves_with_path(task):
            index = batch_indices.get(id(array))
            shape = array.shape if index is None else array.shape[1:]
            self._leaves.append(_LeafFormat(trees.format_path(path), index, shape, array.dtype))

    def convert_item(self, item: object, task_index: int, previous_checksum: int) -> HostTask:
        """Copies an item of the iterable, or raises `InputError` if it has another format."""
        arrays, structure = _flatten_task(item, task_index)
        if structure != self._structure:
            paths = jax.tree.leaves_with_path(structure.unflatten(arrays))
            names = {trees.format_path(path) for path, _ in paths}
            changed_names = sorted(names ^ {leaf.name for leaf in self._leaves})
            raise InputError(
                f"Expected task {task_index} of the iterable to have the structure of task "
                f"{self._first_index}; "
                + (f"only one has {changed_names}." if changed_names else f"got {structure}.")
            )
        row_counts: dict[int, int] = {}
        checksum = previous_checksum
        for array, (name, batch_index, shape, dtype) in zip(arrays, self._leaves, strict=True):
            if batch_index is not None:
                shape = (row_counts.setdefault(batch_index, (*array.shape, 0)[0]), *shape)
            if array.shape != shape or array.dtype != dtype:
                raise InputError(
                    f"Expected {name} in task {task_index} of the iterable to be {dtype} {shape}; "
                    f"got {array.dtype} {array.shape}. Only the number of examples can differ from "
                    f"task {self._first_index}, and it is equal within a batch. Pad any other "
                    "axis, such as a sequence's, to one length."
                )
            checksum = zlib.crc32(array, checksum)
        counts = row_counts[0], row_counts[1]
        return HostTask(task_index, arrays, counts, zlib.crc32(b"%d,%d" % counts, checksum))

    def build_task(self, task: HostTask) -> Task:
        """Returns `task` as a `Task`, without padding."""
        return self._structure.unflatten(task.arrays)

    def _list_shapes(self, size: TaskSize) -> list[Shape]:
        return [
            shape if batch_index is None else (size[batch_index].row_count, *shape)
            for _, batch_index, shape, _ in self._leaves
        ]

    def make_spec(self, size: TaskSize) -> Task:
        """Returns the `ShapeDtypeStruct`s of a task of `size`, without added masks."""
        dtypes = (leaf.dtype for leaf in self._leaves)
        return self._structure.unflatten(map(jax.ShapeDtypeStruct, self._list_shapes(size), dtypes))

    def count_bytes(self, size: TaskSize) -> int:
        """Returns the memory of a task of `size`."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.make_spec(size)))

    def stack_tasks(
        self, tasks: Sequence[HostTask], size: TaskSize, slot_count: int, fill_row: int = 0
    ) -> Task:
        """Returns `(slot_count, ...)` arrays of padded `tasks`, followed by tasks of zeros.

        Padding repeats the example `fill_row`, because a network can give NaN for a row of zeros.
        """
        stacks = []
        for leaf_index, shape in enumerate(self._list_shapes(size)):
            name, batch_index, _, dtype = self._leaves[leaf_index]
            stack = np.zeros((slot_count, *shape), dtype)
            arrays = [task.arrays[leaf_index] for task in tasks]
            if batch_index is None or not size[batch_index].is_padded:
                np.stack(arrays, out=stack[: len(tasks)])
            else:
                is_mask = name in ("support/mask", "query/mask")
                for slot, array in zip(stack, arrays, strict=False):
                    slot[: len(array)] = array
                    if len(array) and not is_mask:
                        slot[len(array) :] = array[fill_row]
            stacks.append(stack)
        batches = list(self._structure.unflatten(stacks))
        for batch_index, (row_count, is_padded) in enumerate(size):
            if is_padded and batches[batch_index].mask is None:
                counts = np.zeros((slot_count, 1), int)
                counts[: len(tasks), 0] = [task.row_counts[batch_index] for task in tasks]
                mask = np.arange(row_count) < counts
                batches[batch_index] = batches[batch_index]._replace(mask=mask)
        return Task(*batches)
