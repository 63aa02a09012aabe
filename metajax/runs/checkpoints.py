"""Pytrees on disk, through Orbax, as flat and checksummed tables of named arrays."""

import asyncio
import contextlib
import gc
import logging
import os
import re
import shutil
import urllib.parse
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from metajax import trees
from metajax.runs.pretrained_digests import compute_digest
from metajax.runs.schema import summarize_error
from metajax.types import InputError, Leaf, PyTree

if TYPE_CHECKING:  # `import metajax` does not load Orbax.
    import orbax.checkpoint as ocp

_KEPT_CHECKPOINT_COUNT = 2
_ITEM_NAME = "default"  # The subdirectory in which `CheckpointManager` saves a single item.
_DIGEST_SUFFIX = ".sha256"

type Arrays = dict[str, np.ndarray]


def _get_process_options() -> "ocp.options.MultiprocessingOptions":
    """Every process holds the whole state, so one saves it without waiting for the others."""
    import orbax.checkpoint as ocp

    index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})


def _create_handler() -> "ocp.PyTreeCheckpointHandler":
    import orbax.checkpoint as ocp

    class DrainingHandler(ocp.type_handlers.NumpyHandler):
        """Awaits every read before it raises; each abandoned read would print a traceback."""

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
            read = super().deserialize
            reads = (read([info], args and [args[index]]) for index, info in enumerate(infos))
            results: list[Any] = await asyncio.gather(*reads, return_exceptions=True)
            if errors := [result for result in results if isinstance(result, BaseException)]:
                raise errors[0]
            return [array for (array,) in results]

    # Orbax warns if jax.Array has no handler.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, DrainingHandler()), (jax.Array, ocp.type_handlers.ArrayHandler())
    )
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=_get_process_options(), type_handler_registry=registry
    )


@contextlib.contextmanager
def _suppress_orbax_logs() -> Iterator[None]:
    """Orbax logs a traceback for each array that it fails to write, and then raises the error."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(reject_record)
            stack.callback(logger.removeFilter, reject_record)
        yield


def _write_and_rotate(directory: Path, step: int, arrays: Arrays) -> None:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
        max_to_keep=_KEPT_CHECKPOINT_COUNT,
        create=False,  # Orbax cannot create it on a subset of the processes.
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=_get_process_options(),
    )
    directory.mkdir(parents=True, exist_ok=True)
    with ocp.CheckpointManager(
        directory, options=options, item_handlers=_create_handler()
    ) as manager:
        manager.save(step, args=ocp.args.PyTreeSave(arrays), force=True)


def _format_name(path: jax.tree_util.KeyPath) -> str:
    """Joins the keys with dots. Percent-encoding a key's own dots keeps all names distinct."""
    named_keys = (key for key in path if not isinstance(key, trees.UnnamedKey))
    names = (jax.tree_util.keystr((key,), simple=True) for key in named_keys)
    return ".".join(re.sub(r"[%./\\]", lambda match: f"%{ord(match[0]):X}", name) for name in names)


def flatten_tree(tree: PyTree) -> Arrays:
    """Returns the arrays of `tree` by name, without those of size 0, which Orbax refuses.

    A pretrained parameter has only its digest, as `name.sha256`.
    """
    arrays = {}
    for path, node in jax.tree.leaves_with_path(trees.unwrap_keys(tree), trees.is_pretrained):
        if trees.is_pretrained(node):
            arrays[_format_name(path) + _DIGEST_SUFFIX] = compute_digest(node.value)
        elif np.size(node):
            arrays[_format_name(path)] = np.asarray(node)
    return arrays


def compute_checksum(arrays: Arrays) -> int:
    """Returns the CRC-32 of the names and contents of `arrays`."""
    checksums = [(name, zlib.crc32(array.tobytes())) for name, array in sorted(arrays.items())]
    return zlib.crc32(repr(checksums).encode())


def _list_checkpoints(directory: Path) -> list[Path]:
    """Returns the complete checkpoints, newest first. Orbax renames one when it is complete."""
    paths = (path for path in directory.absolute().glob("*") if path.name.isdecimal())
    return sorted(paths, key=lambda path: -int(path.name))


def save_checkpoint(directory: Path, step: int, tree: PyTree) -> None:
    """Adds a checkpoint, and only then removes all but the latest two."""
    arrays = flatten_tree(tree)
    arrays["crc32"] = np.array(compute_checksum(arrays), np.uint32)
    with _suppress_orbax_logs():
        try:
            # Training repeats a step only if its checkpoint and all later ones are damaged.
            for path in _list_checkpoints(directory):
                if int(path.name) >= step:
                    shutil.rmtree(path)
            _write_and_rotate(directory.absolute(), step, arrays)
            return
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            error_code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(error_code[1])) if error_code else summarize_error(error)
        gc.collect()  # asyncio logs a failed task on collection, so the error is not chained.
    path = directory.absolute() / str(step)
    raise OSError(f"Could not write {path}: {cause}. Earlier checkpoints are intact.")


def _read_arrays(path: Path) -> Arrays:
    import orbax.checkpoint as ocp

    # Format 1 has no item subdirectory.
    item_path = path / _ITEM_NAME if (path / _ITEM_NAME).exists() else path
    checkpointer = ocp.Checkpointer(
        _create_handler(), multiprocessing_options=_get_process_options()
    )
    arrays = {name: np.asarray(value) for name, value in checkpointer.restore(item_path).items()}
    if arrays.pop("crc32") != compute_checksum(arrays):
        raise ValueError("the arrays do not match their checksum")
    return arrays


def restore_latest(directory: Path) -> Arrays | None:
    """Returns the arrays of the newest intact checkpoint, or `None` if there is no checkpoint."""
    paths = _list_checkpoints(directory)
    for index, path in enumerate(paths):
        try:
            arrays = _read_arrays(path)
        except Exception as error:  # Damage surfaces as many types, from several libraries.
            logging.debug("Reading %s failed: %s", path, error)
            continue
        for damaged_path in paths[:index]:
            logging.warning("The checkpoint %s is damaged; using %s.", damaged_path, path)
        return arrays
    if paths:
        raise InputError(f"Every checkpoint is damaged: {', '.join(map(str, paths))}.")
    return None


def _get_key_implementation(key: jax.Array) -> Any:
    """`jax.random.key_impl` needs an array, which tracing makes of a `ShapeDtypeStruct` too."""
    implementations = []
    jax.eval_shape(lambda traced: implementations.append(jax.random.key_impl(traced)), key)
    return implementations[0]


def _find_array(name: str, leaf: Leaf, arrays: Arrays) -> np.ndarray | jax.Array:
    is_key = trees.is_key(leaf)
    expected_shape = jax.eval_shape(jax.random.key_data, leaf).shape if is_key else np.shape(leaf)
    if 0 in expected_shape:
        return np.zeros(expected_shape, leaf.dtype)
    array = arrays.get(name, arrays.get(urllib.parse.unquote(name)))  # Format 1 encodes nothing.
    if array is None and name + _DIGEST_SUFFIX in arrays:
        raise InputError(
            f"Expected {name} to be frozen at its pretrained value, because only its fingerprint "
            "is stored. Pass the weights to metajax.lift, and the network to metajax.freeze."
        )
    if array is None or array.shape != expected_shape:
        raise InputError(
            f"Expected an array {name} of shape {expected_shape} in the checkpoint; "
            f"got {'none' if array is None else array.shape}."
        )
    if is_key:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=_get_key_implementation(leaf))
    return array


def fill_template(template: PyTree, arrays: Arrays) -> PyTree:
    """Undoes `flatten_tree`. `template` has the structure, as arrays or `ShapeDtypeStruct`s.

    Its pretrained parameters must be arrays. They are checked, and returned without a copy.
    """

    def fill_node(path: jax.tree_util.KeyPath, node: PyTree) -> PyTree:
        name = _format_name(path)
        stored_digest = arrays.get(name + _DIGEST_SUFFIX)
        if stored_digest is None or not trees.is_pretrained(node):
            return jax.tree.map(lambda leaf: _find_array(name, leaf, arrays), node)
        if not np.array_equal(digest := compute_digest(node.value), stored_digest):
            raise InputError(
                f"Expected the frozen parameter {name} to have its value of training, with the "
                f"fingerprint {stored_digest.tobytes()[:6].hex()}; got {node.value.dtype} values "
                f"of shape {node.value.shape} with {digest.tobytes()[:6].hex()}. Pass the same "
                "pretrained weights to metajax.lift."
            )
        return node

    return jax.tree.map_with_path(fill_node, template, is_leaf=trees.is_pretrained)


def list_unused_names(template: PyTree, arrays: Arrays) -> list[str]:
    """Returns the names in `arrays` that `fill_template` does not read."""
    names = set()
    for path, node in jax.tree.leaves_with_path(template, trees.is_pretrained):
        name = _format_name(path)
        if trees.is_pretrained(node):
            names |= {name, name + _DIGEST_SUFFIX}
        elif 0 not in np.shape(node):
            names |= {name, urllib.parse.unquote(name)}
    return sorted(arrays.keys() - names)
