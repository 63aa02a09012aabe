"""Validation that a user's arrays are representable in JAX's dtypes."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from metajax.examples import has_example_axis
from metajax.network_inputs import check_integer_range
from metajax.types import InputError, Leaf, PyTree

_MAX_ROUNDING_FRACTION = 0.01  # Of a column's range; above this, float32 merges distinct values.


def _describe_rows(rows: np.ndarray, name: str, problem: str, expected: str) -> str:
    other_rows = f", as are {len(rows) - 1} more: {rows[1:6].tolist()}" if len(rows) > 1 else ""
    return (
        f"Row {rows[0]} of the {name} is {problem}{other_rows}; expected {expected}. Remove or "
        "impute such rows."
    )


def _check_float_range(name: str, array: np.ndarray) -> None:
    limits = jnp.finfo(jax.dtypes.canonicalize_dtype(array.dtype))
    if limits.dtype == array.dtype or array.dtype.kind != "f" or not array.size:
        return
    low, high = array.min(0).ravel(), array.max(0).ravel()
    magnitudes, ranges = np.maximum(-low, high), high - low
    # A range that is below float64's own rounding is that of a constant column.
    is_varying = ranges > 1e-12 * magnitudes
    loses_precision = is_varying & (
        magnitudes * float(limits.eps) > _MAX_ROUNDING_FRACTION * ranges
    )
    if (columns := np.flatnonzero(loses_precision | (magnitudes > float(limits.max)))).size:
        raise InputError(
            f"Expected column {columns[0]} of the {name} to be representable in JAX's "
            f"{limits.dtype}; got the range {low[columns[0]]} to {high[columns[0]]}. Subtract an "
            "offset and rescale it, or enable jax_enable_x64."
        )


def convert_to_numbers(name: str, values: ArrayLike) -> np.ndarray:
    """Returns `values` as an array. Raises `InputError` unless JAX can represent every value."""
    array = np.asarray(values)
    if array.dtype.kind in "mM" or not jnp.issubdtype(array.dtype, jnp.number):
        if array.dtype != bool:
            raise InputError(f"Expected numeric {name}; got the dtype {array.dtype}.")
    elif jnp.issubdtype(array.dtype, jnp.inexact):
        rows = np.flatnonzero(~np.isfinite(array).all(tuple(range(1, array.ndim))))
        if rows.size:
            raise InputError(_describe_rows(rows, name, "NaN or infinite", "finite values"))
        _check_float_range(name, array)
    check_integer_range(f"the {name}", array)
    return array


def convert_rows(name: str, values: PyTree, row_count: int) -> PyTree:
    """Applies `convert_to_numbers` to each array of a pytree, which must have `row_count` rows."""

    def is_array(node: PyTree) -> bool:
        # A list or tuple of the rows is one array; any other holds several arrays.
        return type(node) in (list, tuple) and (
            len(node) == row_count or not any(map(has_example_axis, jax.tree.leaves(node)))
        )

    def convert_array(path: jax.tree_util.KeyPath, leaf: Leaf) -> np.ndarray:
        leaf_name = f"{name}{jax.tree_util.keystr(path)}"
        array = convert_to_numbers(leaf_name, leaf)
        if array.shape[:1] != (row_count,):
            raise InputError(
                f"Expected {leaf_name} with {row_count} rows, one for each label or group; got the "
                f"shape {array.shape}."
            )
        return array

    # A tokenizer returns a mapping that is not a pytree.
    values = dict(values) if isinstance(values, Mapping) else values
    return jax.tree.map_with_path(convert_array, values, is_leaf=is_array)


def check_labels_present(labels: ArrayLike) -> None:
    """Raises `InputError` for a missing label, which would become a class named "nan" or "None"."""

    def is_missing(label: object) -> bool:
        # NaN and NaT differ from themselves; pandas.NA compares as itself.
        return (
            label is None
            or not isinstance(is_equal := label == label, bool | np.bool_)
            or not is_equal
        )

    # The object dtype prevents NumPy from converting a NaN among strings to "nan".
    array = np.asarray(labels, None if hasattr(labels, "dtype") else object).ravel()
    is_missing_row = (
        np.fromiter(map(is_missing, array), bool) if array.dtype == object else array != array
    )
    if (rows := np.flatnonzero(is_missing_row)).size:
        raise InputError(
            _describe_rows(rows, "labels or groups", "missing (NaN or None)", "a value")
        )
