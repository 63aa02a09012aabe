"""The devices that a program runs on, and the replication of arrays over them."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metajax import trees
from metajax.types import Leaf, PyTree

TASK_AXIS = "metajax_tasks"

_EMPTY_MESH = Mesh(np.empty((), object), ())
_CPU_BUFFER_ALIGNMENT = 64
_MIN_SHARED_ELEMENTS = 1024  # Smaller arrays are copied, which keeps a scalar's weak type.
# Not JAX's context mesh: under one, an eager operation inside `shard_map` fails.
_device_count = contextvars.ContextVar[int | None]("device_count", default=None)


@functools.cache
def _make_mesh(device_count: int) -> Mesh:
    return Mesh(np.array(jax.devices()[:device_count]), (TASK_AXIS,))


def get_mesh() -> Mesh:
    """Returns the mesh that `use_devices` selected; by default, that of all devices."""
    return _make_mesh(_device_count.get() or jax.device_count())


def is_tracing() -> bool:
    """Returns whether the caller runs under a JAX transformation."""
    try:
        with jax.set_mesh(_EMPTY_MESH):
            return False
    except ValueError:
        return True


def count_busy_devices(task_count: int) -> int:
    """Returns the fewest devices that compute `task_count` tasks in as few rounds as all would.

    Only one host's CPU devices share their memory, so elsewhere an idle device costs nothing.
    """
    if jax.default_backend() != "cpu" or jax.process_count() > 1 or task_count < 1:
        return jax.device_count()
    return math.ceil(task_count / math.ceil(task_count / jax.device_count()))


@contextlib.contextmanager
def use_devices(device_count: int | None = None) -> Iterator[None]:
    """Selects the first `device_count` devices, or all, and suspends a user's context mesh.

    Under a transformation the devices cannot change, so the context does nothing.
    """
    with contextlib.ExitStack() as stack:
        has_user_mesh = bool(jax.sharding.get_abstract_mesh().axis_names)
        if (has_user_mesh or device_count != _device_count.get()) and not is_tracing():
            stack.callback(_device_count.reset, _device_count.set(device_count))
            stack.enter_context(jax.set_mesh(_EMPTY_MESH))
        yield


def _get_axis_names(leaf: Leaf) -> set[str]:
    """Returns the axes of the mesh that a concrete array is on."""
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return set()
    return set(leaf.sharding.mesh.axis_names) if isinstance(leaf.sharding, NamedSharding) else set()


def leave_user_mesh(tree: PyTree) -> PyTree:
    """Copies the arrays that are on a user's mesh to the host, since their types name that mesh."""

    def fetch_array(leaf: Leaf) -> Leaf:
        is_on_user_mesh = _get_axis_names(leaf) - {TASK_AXIS}
        return jax.device_get(leaf) if is_on_user_mesh and leaf.is_fully_addressable else leaf

    return jax.tree.map(fetch_array, tree)


def _enter_user_mesh(tree: PyTree) -> PyTree:
    """Replicates the arrays that are on the mesh of tasks over the context mesh."""
    if not any(TASK_AXIS in _get_axis_names(leaf) for leaf in jax.tree.leaves(tree)):
        return tree
    result = jax.tree.map(
        lambda x: jax.device_put(x, PartitionSpec()) if TASK_AXIS in _get_axis_names(x) else x, tree
    )
    if isinstance(tree, tuple) and hasattr(tree, "__dict__"):  # Such as a state's history.
        vars(result).update(vars(tree))
    return result


def suspend_user_mesh[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function to run outside a user's `jax.set_mesh`, with results on that mesh."""

    @functools.wraps(function)
    def run_function(*args: P.args, **kwargs: P.kwargs) -> R:
        if not jax.sharding.get_abstract_mesh().axis_names or is_tracing():
            return function(*args, **kwargs)
        with use_devices():
            result = function(*args, **kwargs)
        return _enter_user_mesh(result)

    return run_function


def _is_shareable(leaf: Leaf) -> bool:
    """Returns whether several CPU devices can read one host buffer of `leaf`."""
    return (
        jax.default_backend() == "cpu"
        and jax.local_device_count() > 1
        and leaf.size >= _MIN_SHARED_ELEMENTS
        and not (isinstance(leaf, jax.core.Tracer) or trees.is_key(leaf))
        and getattr(leaf, "is_fully_addressable", True)
    )


def replicate_tree(tree: PyTree) -> PyTree:
    """Replicates `tree` on the devices of `get_mesh`. CPU devices share one copy."""
    sharding = NamedSharding(get_mesh(), PartitionSpec())

    def replicate_leaf(leaf: Leaf) -> jax.Array:
        if isinstance(leaf, jax.core.Tracer):
            return jax.device_put(leaf, sharding)
        leaf = leave_user_mesh(leaf)
        if isinstance(leaf, jax.Array) and (leaf.sharding == sharding or not _is_shareable(leaf)):
            return jax.device_put(leaf, sharding)
        array = np.asarray(leaf)
        is_aligned = array.flags.c_contiguous and array.ctypes.data % _CPU_BUFFER_ALIGNMENT == 0
        if not is_aligned and _is_shareable(array):
            with jax.core.eval_context():  # JAX's own buffers are aligned.
                array = np.asarray(jax.device_put(array, jax.local_devices()[0]))
        return jax.make_array_from_callback(array.shape, sharding, lambda _: array)

    return jax.tree.map(replicate_leaf, tree)


def place_arrays(tree: PyTree) -> PyTree:
    """Replicates the arrays of `tree` that are not on the mesh yet, and keeps its other leaves."""
    mesh = get_mesh()

    def is_misplaced(leaf: Leaf) -> bool:
        if isinstance(leaf, np.ndarray):
            return True
        sharding = getattr(leaf, "sharding", None)
        if sharding is None or getattr(sharding, "mesh", None) is mesh:  # Checked in every call.
            return False
        is_concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        return is_concrete and getattr(sharding, "mesh", None) != mesh

    if not any(map(is_misplaced, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: replicate_tree(leaf) if is_misplaced(leaf) else leaf, tree)
