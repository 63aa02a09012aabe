"""Validation and padding of the examples that a served model receives, all in NumPy."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from metajax import examples, trees
from metajax.network_inputs import check_integer_range
from metajax.types import InputError, Leaf, PyTree, Shape

_MAX_LISTED_ROW_COUNT = 5
_MAX_CACHED_STRUCTURE_COUNT = 64
_ARRAY_STRUCTURE = jax.tree.structure(0)
# `load` creates its own class for a named tuple, which equals the user's only as text.
_format_structure = functools.lru_cache(_MAX_CACHED_STRUCTURE_COUNT)(str)


class ExampleType(NamedTuple):
    """The hashable structure, shapes and dtypes of a batch of one example."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[Shape, ...]
    dtypes: tuple[np.dtype, ...]

    def _make_spec(self) -> PyTree:
        return self.structure.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    def make_batch_spec(self, row_count: int) -> PyTree:
        """Returns `ShapeDtypeStruct`s of `row_count` examples."""
        return examples.make_example_spec(self._make_spec(), row_count)

    @property
    def row_size(self) -> int:
        """The number of values in one example, without the per-task values."""
        return sum(row.size for row in examples.list_example_arrays(self._make_spec()))

    def _format_shapes(self) -> str:
        def remove_example_axis(row: Leaf) -> Leaf:
            return jax.ShapeDtypeStruct(row.shape[1:], row.dtype)

        return examples.format_shapes(examples.map_examples(remove_example_axis, self._make_spec()))

    def has_structure(self, structure: jax.tree_util.PyTreeDef) -> bool:
        """Returns whether the containers equal `structure`, with named tuples compared by name."""
        return self.structure == structure or (
            self.structure.num_nodes == structure.num_nodes
            and _format_structure(self.structure) == _format_structure(structure)
        )

    def check_shapes(self, name: str, expected: "ExampleType", source: str) -> None:
        """Raises `InputError` unless the shapes are `expected`, which are those of `source`."""
        if self.shapes != expected.shapes or not expected.has_structure(self.structure):
            raise InputError(
                f"Expected {name} with a leading axis of examples, each of shape "
                f"{expected._format_shapes()} as in {source}; got examples of shape "
                f"{self._format_shapes()}."
            )


class Examples(NamedTuple):
    """A pytree of NumPy arrays: the inputs or the targets of `row_count` examples."""

    tree: PyTree
    example_type: ExampleType
    row_count: int

    def take_rows(self, rows: Sequence[int]) -> PyTree:
        """Returns a copy of `rows`. Indices past the end repeat the last row."""
        indices = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        if isinstance(self.tree, np.ndarray):
            return self.tree.take(indices, 0, mode="clip")
        return examples.map_examples(lambda array: array.take(indices, 0, mode="clip"), self.tree)


def get_example_type(batch: PyTree) -> ExampleType:
    """Returns the type of one row of arrays or `ShapeDtypeStruct`s."""
    if isinstance(batch, np.ndarray):
        return ExampleType(_ARRAY_STRUCTURE, ((1, *batch.shape[1:]),), (batch.dtype,))
    row = examples.map_examples(lambda x: np.empty((1, *x.shape[1:]), x.dtype), batch)
    leaves, structure = jax.tree.flatten(row)
    return ExampleType(structure, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))


def _convert_leaf(name: str, leaf: Leaf, copy: bool) -> np.ndarray:
    try:
        array = np.array(leaf) if copy else np.asarray(leaf)
    except ValueError as error:
        raise InputError(f"Expected examples of equal shape in {name}: {error}") from error
    if array.dtype.kind in "OSUMm":
        hint = " Number the classes from 0: np.unique(labels, return_inverse=True)."
        raise InputError(
            f"Expected numbers as {name}; got {array.ravel()[:3].tolist()!r:.80}."
            + (hint if name == "targets" else "")
        )
    if array.itemsize >= 8 and (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
        check_integer_range(name, array)
        with np.errstate(over="ignore"):  # The resulting infinity is reported below.
            array = array.astype(dtype)
    if array.dtype.kind not in "biu" and not is_all_true(is_finite := np.isfinite(array)):
        actual = f"rows {list_false_rows(is_finite)} are NaN or infinite"
        raise InputError(
            f"Expected finite {array.dtype} values in {name}; "
            f"{actual if array.ndim else f'got the scalar {array}'}."
        )
    return array


def is_all_true(flags: np.ndarray) -> bool:
    """Returns `flags.all()`, at a fraction of its overhead on small arrays."""
    return np.count_nonzero(flags) == flags.size


def list_false_rows(flags: np.ndarray) -> list[int]:
    """Returns the first few rows of `flags` that have a false entry."""
    return np.unique(np.nonzero(~np.atleast_1d(flags))[0])[:_MAX_LISTED_ROW_COUNT].tolist()


def _is_list_of_rows(node: PyTree) -> bool:
    """Returns whether `node` is a list that is one array, and not a container of different ones."""
    if not isinstance(node, list):
        return False
    item_types = set(map(type, node))
    if any(issubclass(kind, dict | examples.PerTask | None) for kind in item_types):
        return False
    has_arrays = any(issubclass(kind, np.ndarray | jax.Array) for kind in item_types)
    return not has_arrays or len(set(map(np.shape, node))) == 1


def convert_examples(
    name: str, batch: PyTree, *, expected: ExampleType | None = None, copy: bool = False
) -> Examples:
    """Converts a user's arrays to JAX's dtypes, or raises `InputError`.

    A list is one array, unless its items differ in kind or shape, or `expected` has that list.
    Without an array of examples, as for `targets=None`, `row_count` is 0.
    """
    if isinstance(batch, np.ndarray):
        tree = _convert_leaf(name, batch, copy)
    else:
        is_expected = expected and expected.has_structure(jax.tree.structure(batch))
        tree = jax.tree.map(
            lambda leaf: _convert_leaf(name, leaf, copy),
            batch,
            is_leaf=None if is_expected else _is_list_of_rows,
        )
    if isinstance(tree, np.ndarray):
        if not tree.ndim:
            raise InputError(
                f"Expected {name} with a leading axis of examples; got the scalar {batch}."
            )
        return Examples(tree, get_example_type(tree), len(tree))
    if len(row_counts := set(map(len, examples.list_example_arrays(tree)))) > 1:
        raise InputError(
            f"Expected the arrays of {name} to have one leading axis of examples; got shapes "
            f"{examples.format_shapes(tree)}. Wrap an array without that axis in metajax.PerTask."
        )
    return Examples(tree, get_example_type(tree), max(row_counts, default=0))


def synthesize_examples(source: Examples, row_count: int, seed: int) -> Examples:
    """Returns random examples in the range of `source`, which vary even if those are constant."""
    rng = np.random.default_rng(seed)

    def synthesize_rows(rows: np.ndarray) -> np.ndarray:
        shape = (row_count, *rows.shape[1:])
        if trees.is_inexact(rows):
            scale = np.std(rows.real, 0, dtype=float, keepdims=True)
            noise = rng.random(shape) * np.where(scale > 0, scale, 1)
            return (rng.choice(rows, row_count) + noise).astype(rows.dtype)
        is_image = rows.dtype == np.uint8 and rows.ndim > 2
        max_value = 255 if is_image else int(rows.max(initial=1))
        return rng.integers(0, max_value, shape, endpoint=True).astype(rows.dtype)

    def replace_zeros(array: np.ndarray) -> np.ndarray:
        """A per-task coefficient of 0 would hide the term that it multiplies."""
        is_zero = trees.is_inexact(array) & (array == 0)
        return np.where(is_zero, np.array(0.5).astype(array.dtype), array)

    tree = jax.tree.map(replace_zeros, examples.map_examples(synthesize_rows, source.tree))
    return Examples(tree, source.example_type, row_count)
