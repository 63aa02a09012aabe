"""Counting, gathering, concatenating and masking the examples of a pytree.

Every array has a leading axis of examples, except scalars and the contents of a `PerTask`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metajax import trees
from metajax.types import Batch, InputError, Leaf, PyTree


class PerTask(trees.WrapperNode):
    """Marks an array or a pytree in a batch's inputs or targets as having no axis of examples.

    Masks, minibatches and padding leave it whole. A scalar needs no marker. A lifted model and a
    loss receive the plain value; a custom `Network` or `Learner` reads it as `value`.

    Examples:
        >>> import jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda w, x: w * x["points"] @ x["embedding"], jnp.ones(()))
        >>> inputs = {"points": jnp.ones((3, 2)), "embedding": metajax.PerTask(jnp.ones(2))}
        >>> network.apply(jnp.ones(()), {}, inputs, mask=jnp.ones(3, bool))[0].tolist()
        [2.0, 2.0, 2.0]
    """


def is_per_task(node: PyTree) -> bool:
    """Returns whether `node` is a `PerTask`."""
    return isinstance(node, PerTask)


def has_example_axis(node: PyTree) -> bool:
    """Returns whether `node` is an array with a leading axis, and so not a per-task value."""
    return getattr(node, "ndim", 0) > 0


def map_examples(function: Callable[..., Leaf], tree: PyTree, *others: PyTree) -> PyTree:
    """Applies `jax.tree.map` to the arrays of examples, and keeps the per-task values of `tree`."""

    def map_node(node: PyTree, *other_nodes: PyTree) -> PyTree:
        return function(node, *other_nodes) if has_example_axis(node) else node

    return jax.tree.map(map_node, tree, *others, is_leaf=is_per_task)


def list_example_arrays(tree: PyTree) -> list[Leaf]:
    """Returns the leaves of `tree` that have an axis of examples."""
    return list(filter(has_example_axis, jax.tree.leaves(tree, is_per_task)))


def list_per_task_values(tree: PyTree) -> list[Leaf]:
    """Returns the leaves of `tree` that have no axis of examples."""
    return jax.tree.leaves(map_examples(lambda _: None, tree))


def replace_example_arrays(tree: PyTree, arrays: list[Leaf]) -> PyTree:
    """Returns `tree` with `arrays` in place of `list_example_arrays(tree)`."""
    iterator = iter(arrays)
    return map_examples(lambda _: next(iterator), tree)


def count_examples(tree: PyTree) -> int:
    """Returns the length of the axis of examples, padding included."""
    return list_example_arrays(tree)[0].shape[0]


def take_examples(tree: PyTree, indices: jax.Array | slice) -> PyTree:
    """Returns the examples at `indices`."""
    return map_examples(lambda rows: jnp.asarray(rows)[indices], tree)


def concatenate_examples(first: PyTree, second: PyTree) -> PyTree:
    """Returns the examples of both trees, with the per-task values of `first`."""
    return map_examples(lambda *parts: jnp.concatenate(parts), first, second)


def make_example_spec(tree: PyTree, example_count: int) -> PyTree:
    """Returns the `ShapeDtypeStruct`s of `tree` for `example_count` examples."""
    return map_examples(
        lambda rows: jax.ShapeDtypeStruct((example_count, *rows.shape[1:]), rows.dtype),
        jax.eval_shape(lambda arrays: arrays, tree),
    )


def unwrap_per_task(tree: PyTree) -> PyTree:
    """Replaces each `PerTask` by its value."""
    return jax.tree.map(lambda x: x.value if is_per_task(x) else x, tree, is_leaf=is_per_task)


def wrap_per_task(tree: PyTree, template: PyTree) -> PyTree:
    """Undoes `unwrap_per_task` at the positions where `template` has a `PerTask`."""

    def wrap_node(template_node: PyTree, node: PyTree) -> PyTree:
        return PerTask(unwrap_per_task(node)) if is_per_task(template_node) else node

    return jax.tree.map(wrap_node, template, tree, is_leaf=is_per_task)


def zero_padding(tree: PyTree, mask: jax.Array | None) -> PyTree:
    """Replaces the rows where `mask` is false by zeros, even if they are NaN."""
    if mask is None:
        return tree

    def zero_rows(rows: jax.Array) -> jax.Array:
        row_mask = jnp.expand_dims(mask, range(mask.ndim, rows.ndim))
        return jnp.where(row_mask, rows, jnp.zeros((), jnp.result_type(rows)))

    return map_examples(zero_rows, tree)


def fill_padding(tree: PyTree, mask: jax.Array | None) -> PyTree:
    """Replaces the rows where `mask` is false by the first row where it is true.

    A NaN in the padding would reach the gradients even with a weight of zero, and so would one
    that a network computes from a row of zeros, for example by dividing it by its norm.
    """
    tree = zero_padding(tree, mask)
    if mask is None or mask.ndim > 1 or not mask.size:
        return tree

    def fill_rows(rows: jax.Array) -> jax.Array:
        row_mask = jnp.expand_dims(mask, range(1, rows.ndim))
        return jnp.where(row_mask, rows, rows[jnp.argmax(mask)][None])

    return map_examples(fill_rows, tree)


def format_shapes(tree: PyTree) -> str:
    """Formats `tree` with shapes in place of its arrays."""
    return str(jax.tree.map(np.shape, tree))


def check_example_axis(name: str, batch: Batch) -> None:
    """Raises `InputError` unless `batch` has inputs, and one length for its axis of examples."""
    lengths = {rows.shape[0] for rows in list_example_arrays(batch)}
    if len(lengths) != 1 or not list_example_arrays(batch.inputs):
        raise InputError(
            f"Expected the arrays of {name} to have one leading axis of examples; got "
            f"{format_shapes(batch)}. Wrap an array without that axis in metajax.PerTask."
        )


def select_labels(targets: PyTree) -> jax.Array:
    """Returns the class labels in `targets`: its only array of examples, or only integer one."""
    arrays = list_example_arrays(targets)
    if len(arrays) > 1:
        arrays = [rows for rows in arrays if jnp.issubdtype(rows.dtype, jnp.integer)]
    if len(arrays) != 1:
        raise InputError(
            "Expected exactly one integer array in the targets, as the class labels; got "
            f"{len(arrays)} in {format_shapes(targets)}."
        )
    return arrays[0]
