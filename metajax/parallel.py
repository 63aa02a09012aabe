"""Mapping a function of one task over many tasks, in vmapped chunks on all devices."""

import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import NamedSharding, PartitionSpec

from metajax import placement, trees
from metajax.placement import TASK_AXIS
from metajax.types import InputError, Leaf, PyTree

type TaskFn = Callable[[PyTree, jax.Array], PyTree]

_SHARDED_TASKS_SPEC = PartitionSpec(None, TASK_AXIS)
_CPU_CHUNK_ELEMENTS = 4096
_ACCELERATOR_CHUNK_ELEMENTS = 2**23
_CPU_CHUNK_PARAMETERS = 2**20
_CPU_SMALL_ROWS_PER_CALL = 12
_ACCELERATOR_ROWS_PER_CALL = 32
_BUDGET_FRACTION = 1 / 3  # The data can take half of the memory, and the arguments the rest.
_CONTAINER_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
_BOOKKEEPING_BYTES_PER_TASK = 64  # Its keys and its index, with their temporary copies.


def get_cpu_count() -> int:
    """Returns the number of CPU cores in this process's affinity mask (SLURM, taskset)."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def choose_chunk_size(task: PyTree) -> int:
    """Returns how many tasks to `vmap` at most: those that fit a CPU's cache, or fill a GPU."""
    element_count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(task))
    is_cpu = jax.default_backend() == "cpu"
    return max(1, (_CPU_CHUNK_ELEMENTS if is_cpu else _ACCELERATOR_CHUNK_ELEMENTS) // element_count)


def choose_member_count(task: PyTree, params: PyTree, meta_batch: int) -> int:
    """Returns how many of a sweep's members to `vmap`: those whose tasks fill one chunk."""
    task_count = choose_chunk_size(task)
    parameter_count = max(1, sum(leaf.size for leaf in jax.tree.leaves(params)))
    if jax.default_backend() == "cpu":  # Each task has its own gradient, which must stay in cache.
        task_count = min(task_count, _CPU_CHUNK_PARAMETERS // parameter_count)
    return max(1, task_count // math.ceil(meta_batch / jax.device_count()))


def _count_device_tasks(task_count: int) -> int:
    return math.ceil(task_count / placement.get_mesh().size)


def count_chunk_tasks(task_count: int, chunk_size: int) -> int:
    """Returns the size, at most `chunk_size`, of the equal chunks that hold a device's tasks."""
    if task_count < 1 or chunk_size < 1:
        raise ValueError(
            "Expected a task count (meta_batch or episodes) >= 1 and chunk >= 1; got "
            f"{task_count=}, chunk={chunk_size}."
        )
    tasks_per_device = _count_device_tasks(task_count)
    return math.ceil(tasks_per_device / math.ceil(tasks_per_device / chunk_size))


def _make_task_layout(task_count: int, chunk_size: int) -> np.ndarray:
    """Returns `(devices, rounds, chunk)` task indices; those from `task_count` up are padding.

    A task's device does not depend on `chunk_size`, so tasks can be sent before that is chosen.
    """
    chunk_size = count_chunk_tasks(task_count, chunk_size)
    device_count, tasks_per_device = placement.get_mesh().size, _count_device_tasks(task_count)
    indices = np.arange(device_count * tasks_per_device, dtype=np.int32).reshape(device_count, -1)
    padding = (0, 0), (0, -tasks_per_device % chunk_size)
    padded = np.pad(indices, padding, constant_values=task_count)
    return padded.reshape(device_count, -1, chunk_size)


class ShardedTasks(trees.WrapperNode):
    """`(rows, tasks, ...)` arrays, of which each device holds only the tasks that it computes."""

    def get_task(self, row: jax.Array | int, index: jax.Array) -> PyTree:
        """Returns task `index`, inside a function that is mapped over the tasks."""
        return jax.tree.map(lambda x: x[row, index % x.shape[1]], self.value)


def shard_tasks(tasks: PyTree) -> ShardedTasks:
    """Sends `(rows, tasks, ...)` arrays to the devices that map over them."""
    sharding = NamedSharding(placement.get_mesh(), _SHARDED_TASKS_SPEC)

    def shard_leaf(leaf: Leaf) -> jax.Array:
        task_count = leaf.shape[1]
        indices = _make_task_layout(task_count, 1).ravel()
        if len(indices) > task_count:
            leaf = leaf.take(indices.clip(max=task_count - 1), 1)
        return jax.device_put(leaf, sharding)

    return ShardedTasks(jax.tree.map(shard_leaf, tasks))


def map_leading_axis(fn: Callable[[PyTree], PyTree], stacked: PyTree) -> PyTree:
    """Returns `vmap(fn)(stacked)`, computed without a batch axis if that has length 1."""
    if len(jax.tree.leaves(stacked)[0]) == 1:
        # A batch axis of one would still turn slices into gathers and matmuls into batched ones.
        result = fn(jax.tree.map(lambda x: x[0], stacked))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)
    return jax.vmap(fn)(stacked)


def _map_chunk(fn: TaskFn, shared: PyTree, indices: jax.Array) -> PyTree:
    return map_leading_axis(functools.partial(fn, shared), indices)


def _run_on_devices(fn: TaskFn, shared: PyTree, layout: np.ndarray) -> PyTree:
    def is_sharded(node: PyTree) -> bool:
        return isinstance(node, ShardedTasks)

    shared_specs = jax.tree.map(
        lambda node: _SHARDED_TASKS_SPEC if is_sharded(node) else PartitionSpec(),
        shared,
        is_leaf=is_sharded,
    )
    # With check_vma, a per-task gradient of shared parameters would be summed over devices.
    return jax.shard_map(
        lambda shared, indices: fn(shared, indices[0]),
        mesh=placement.get_mesh(),
        in_specs=(shared_specs, PartitionSpec(TASK_AXIS)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(shared, layout)


def average_over_tasks(fn: TaskFn, shared: PyTree, task_count: int, chunk_size: int) -> PyTree:
    """Returns the mean of `fn(shared, index)` over `task_count` tasks, in constant memory."""
    layout = _make_task_layout(task_count, chunk_size)

    @jax.jit  # Traced once for both its shape and the loop.
    def sum_chunk(shared: PyTree, indices: jax.Array) -> PyTree:
        def sum_tasks(values: jax.Array) -> jax.Array:
            if layout.size > task_count:
                is_task = jnp.expand_dims(indices < task_count, range(1, values.ndim))
                values = jnp.where(is_task, values, 0)
            return values.sum(0)

        return jax.tree.map(sum_tasks, _map_chunk(fn, shared, indices))

    def compute_mean(shared: PyTree, rounds: jax.Array) -> PyTree:
        if len(rounds) == 1 and layout[-1, 0, 0] < task_count:  # The loop skips an idle device.
            total = sum_chunk(shared, rounds[0])
        else:
            shapes = sum_chunk.eval_shape(shared, rounds[0])
            total = jax.lax.fori_loop(
                0,
                jnp.sum(rounds[:, 0] < task_count),
                lambda i, total: jax.tree.map(jnp.add, total, sum_chunk(shared, rounds[i])),
                jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
            )
        return jax.tree.map(lambda x: x / task_count, jax.lax.psum(total, TASK_AXIS))

    return _run_on_devices(compute_mean, shared, layout)


def map_over_tasks(fn: TaskFn, shared: PyTree, task_count: int, chunk_size: int) -> PyTree:
    """Returns `fn(shared, index)` for `task_count` tasks, stacked along a leading axis."""

    layout = _make_task_layout(task_count, chunk_size)
    tasks_per_device = _count_device_tasks(task_count)

    def map_rounds(shared: PyTree, rounds: jax.Array) -> PyTree:
        results = jax.lax.map(lambda indices: _map_chunk(fn, shared, indices), rounds)
        results = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:tasks_per_device], results)
        return jax.lax.all_gather(results, TASK_AXIS)

    results = _run_on_devices(map_rounds, shared, layout)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:task_count], results)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _map_block(
    fn: TaskFn, chunk_size: int, shared: PyTree, rows: jax.Array, row_count: int
) -> jax.Array:
    compiled_fn = jax.jit(fn)  # Traced once for both its shape and the mapping.

    def map_row(arguments: tuple[PyTree, jax.Array, int], index: jax.Array) -> jax.Array:
        shared, rows, row_count = arguments
        if chunk_size > 1:
            return compiled_fn(shared, rows[index])
        # A device that skips its padding never touches its temporary buffers.
        zeros = jnp.zeros_like(compiled_fn.eval_shape(shared, rows[index]))
        return jax.lax.cond(index < row_count, compiled_fn, lambda *_: zeros, shared, rows[index])

    return map_over_tasks(map_row, (shared, rows, row_count), len(rows), chunk_size)


@placement.suspend_user_mesh
def map_rows(fn: TaskFn, shared: PyTree, rows: np.ndarray) -> np.ndarray:
    """Returns `fn(shared, row)` for all rows, with one compilation and constant device memory.

    Blocks have a fixed shape, so a row's result does not depend on how many rows there are.
    """
    is_cpu = jax.default_backend() == "cpu"
    # On a CPU, one call loops over several small rows, to amortise the dispatch overhead.
    is_small = rows[0].size <= _CPU_CHUNK_ELEMENTS
    round_count = _CPU_SMALL_ROWS_PER_CALL if is_cpu and is_small else 1
    chunk_size = 1 if is_cpu else _ACCELERATOR_ROWS_PER_CALL
    block_size = chunk_size * round_count * jax.device_count()
    shared, results = placement.place_arrays(shared), []
    for start in range(0, len(rows), block_size):
        block = rows.take(np.arange(start, start + block_size), 0, mode="clip")
        block = placement.replicate_tree(block)
        results.append(np.asarray(_map_block(fn, chunk_size, shared, block, len(rows) - start)))
    return np.concatenate(results)[: len(rows)]


def _get_address_limit() -> int:
    """Returns this process's `ulimit -v` in bytes."""
    limit = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if sys.platform == "linux" else 0
    return limit if limit > 0 else sys.maxsize


def get_free_address_space() -> int:
    """Returns what `ulimit -v` leaves beside the process's libraries, threads and arrays."""
    return max(0, _get_address_limit() - psutil.Process().memory_info().vms)


def _get_container_limit() -> int:
    """Returns the container's memory limit in bytes, from cgroup v2."""
    try:
        return int(_CONTAINER_LIMIT_PATH.read_text())
    except (OSError, ValueError):  # There is no container, or the limit is "max".
        return sys.maxsize


def _get_host_memory() -> int:
    """Returns the host's memory in bytes, or the container's limit or `ulimit -v` if lower."""
    return min(psutil.virtual_memory().total, _get_container_limit(), _get_address_limit())


def get_device_memory() -> int:
    """Returns a device's memory in bytes. All CPU devices share the host's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or _get_host_memory()


def count_sharing_devices() -> int:
    """Returns how many devices of the mesh allocate from the memory of `get_device_memory`."""
    return len(placement.get_mesh().local_devices) if jax.default_backend() == "cpu" else 1


def count_allocated_bytes(program: jax.stages.Compiled) -> int:
    """Returns how much of `get_device_memory` a call of `program` allocates."""
    analysis = program.memory_analysis()
    byte_count = analysis.temp_size_in_bytes + analysis.output_size_in_bytes if analysis else 0
    return byte_count * count_sharing_devices()


def compute_memory_fraction(program: jax.stages.Compiled) -> float:
    """Returns the memory that `program` allocates, relative to a budget of a third of the total."""
    return count_allocated_bytes(program) / (_BUDGET_FRACTION * get_device_memory())


def check_task_count(task_count: int, task_bytes: int = 0) -> None:
    """Raises `InputError` if one call cannot hold `task_count` tasks of `task_bytes` each."""
    count_chunk_tasks(task_count, 1)
    bytes_per_task = _BOOKKEEPING_BYTES_PER_TASK * count_sharing_devices() + 2 * task_bytes
    # Tasks are held twice, as a list and stacked. The compiled program checks the device's share.
    memory_bytes = _get_host_memory() if task_bytes else get_device_memory()
    if task_count > (max_count := memory_bytes // bytes_per_task):
        raise InputError(
            f"Expected at most {max_count:,} tasks (meta_batch or episodes) for "
            f"{memory_bytes / 2**30:.1f} GiB of memory; got {task_count:,}."
        )


def check_device_memory(byte_count: int) -> None:
    """Raises `InputError` if `byte_count` exceeds half of a device's memory."""
    memory_bytes = get_device_memory()
    if byte_count > memory_bytes / 2:
        raise InputError(
            f"Expected at most {memory_bytes / 2**31:.1f} GiB of data, half of a device's memory; "
            f"got {byte_count / 2**30:.1f} GiB. Use fewer or smaller images."
        )
