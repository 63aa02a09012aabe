"""Selecting, replacing and checking the leaves of a pytree."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from metajax.types import Leaf, PyTree


class UnnamedKey(str):
    """The path entry of a wrapper node, which adds nothing to the names in a checkpoint."""


class WrapperNode:
    """A pytree node whose type marks its only child, `value`. It adds nothing to a leaf's path."""

    def __init__(self, value: PyTree) -> None:
        self.value = value

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, lambda node: ([(UnnamedKey(), node.value)], None), lambda _, values: cls(*values)
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Frozen(WrapperNode):
    """A parameter that is never trained."""


class Pretrained(Frozen):
    """A frozen parameter whose value the user's code supplies, so that no run has to store it."""


def is_frozen(node: PyTree) -> bool:
    """Returns whether `node` is a `Frozen`."""
    return isinstance(node, Frozen)


def is_pretrained(node: PyTree) -> bool:
    """Returns whether `node` is a `Pretrained`."""
    return isinstance(node, Pretrained)


def map_frozen(function: Callable[..., PyTree], tree: PyTree, *others: PyTree) -> PyTree:
    """Applies `jax.tree.map` to the `Frozen` nodes, and keeps the other leaves of `tree`."""
    return jax.tree.map(
        lambda node, *rest: function(node, *rest) if is_frozen(node) else node,
        tree,
        *others,
        is_leaf=is_frozen,
    )


def unwrap_frozen(tree: PyTree) -> PyTree:
    """Replaces each `Frozen` by its array, as a constant."""
    return map_frozen(lambda node: jax.lax.stop_gradient(node.value), tree)


def drop_frozen(tree: PyTree) -> PyTree:
    """Empties each `Frozen`, so that a loop or a compiled program does not copy its array."""
    return map_frozen(lambda node: type(node)(None), tree)


def restore_frozen(tree: PyTree, source: PyTree) -> PyTree:
    """Undoes `drop_frozen`, with the arrays of `source`."""
    return map_frozen(lambda _, node: node, tree, source)


class _Placeholder(Frozen):
    """An empty node at the position of a `Pretrained`."""


def remove_pretrained(tree: PyTree) -> tuple[PyTree, list[Leaf]]:
    """Returns `tree` without its pretrained parameters, and their arrays."""
    arrays = []

    def remove_array(node: Frozen) -> Frozen:
        if not is_pretrained(node):
            return node
        arrays.append(node.value)
        return _Placeholder(None)

    return map_frozen(remove_array, tree), arrays


def insert_pretrained(tree: PyTree, arrays: Iterable[Leaf]) -> PyTree:
    """Undoes `remove_pretrained`."""
    nodes = map(Pretrained, arrays)
    return map_frozen(lambda x: next(nodes) if isinstance(x, _Placeholder) else x, tree)


def is_function(value: Any) -> bool:
    """Returns whether `value` is callable and not a pytree, as an Equinox module is."""
    return callable(value) and jax.tree_util.all_leaves([value])


def format_path(path: jax.tree_util.KeyPath) -> str:
    """Formats a leaf's path as `body/conv0/kernel`."""
    named_keys = tuple(key for key in path if not isinstance(key, UnnamedKey))
    return jax.tree_util.keystr(named_keys, simple=True, separator="/")


def flatten_metrics(metrics: dict[str, PyTree]) -> dict[str, Leaf]:
    """Returns the scalars of nested dicts and of vectors, in order, as `outer/inner/0`."""
    scalars: dict[str, Leaf] = {}
    for name, value in metrics.items():
        if isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0:
            value = dict(enumerate(value))
        if isinstance(value, dict):
            scalars |= flatten_metrics({f"{name}/{key}": child for key, child in value.items()})
        else:
            scalars[name] = value
    return scalars


def has_same_structure(first: PyTree, second: PyTree) -> bool:
    """Returns whether two pytrees have equal containers."""
    return len({jax.tree.structure(first), jax.tree.structure(second)}) == 1


def broadcast_prefix(prefix: PyTree, tree: PyTree) -> list[Leaf]:
    """Returns, for each leaf of `tree`, the leaf of `prefix` at its ancestor's position."""
    return jax.tree.leaves(jax.tree.broadcast(prefix, tree))


def is_inexact(leaf: Leaf) -> bool:
    """Returns whether `leaf` is a real or complex floating-point array."""
    return hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_key(leaf: Leaf) -> bool:
    """Returns whether `leaf` is an array of typed random keys."""
    return hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_keys(tree: PyTree) -> PyTree:
    """Replaces typed random keys by their integer data, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, tree)


def wrap_keys(tree: PyTree, template: PyTree) -> PyTree:
    """Undoes `unwrap_keys` at the leaves where `template` has typed random keys."""

    def wrap_leaf(data: Leaf, template_leaf: Leaf) -> Leaf:
        if not is_key(template_leaf):
            return data
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(template_leaf))

    return jax.tree.map(wrap_leaf, tree, template)


def is_low_precision(leaf: Leaf) -> bool:
    """Returns whether `leaf` is a floating-point array of fewer than 32 bits."""
    return is_inexact(leaf) and leaf.dtype.itemsize < 4


def widen_floats(tree: PyTree) -> PyTree:
    """Casts floating-point leaves of fewer than 32 bits to float32, unless they are frozen."""
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if is_low_precision(x) else x, tree, is_leaf=is_frozen
    )


def select_inexact(tree: PyTree) -> PyTree:
    """Replaces the leaves that have no gradient, integer or frozen, by `None`."""
    return jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else None, tree, is_leaf=is_frozen)


def _replace_leaves(
    tree: PyTree, indices: list[int], values: list[Leaf], fill: bool = True
) -> PyTree:
    """Returns `tree` with `values` at the leaf `indices`; without `fill`, `None` elsewhere."""
    leaves, structure = jax.tree.flatten(tree, is_frozen)
    value_by_index = dict(zip(indices, values, strict=True))
    defaults = enumerate(leaf if fill else None for leaf in leaves)
    return jax.tree.unflatten(structure, [value_by_index.get(i, leaf) for i, leaf in defaults])


def replace_inexact(tree: PyTree, values: PyTree) -> PyTree:
    """Replaces the floating-point leaves by `values`, structured as `select_inexact(tree)`."""
    indices = [i for i, leaf in enumerate(jax.tree.leaves(tree, is_frozen)) if is_inexact(leaf)]
    return _replace_leaves(tree, indices, jax.tree.leaves(values))


def subtract_trees(tree: PyTree, reference: PyTree) -> PyTree:
    """Returns `tree - reference`, with 0 where `reference` is infinite, as a constant mask is."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.isinf(b), 0, a - b), tree, reference)


def compute_squared_distance(tree: PyTree, reference: PyTree) -> jax.Array:
    """Returns the squared Euclidean distance between the floating-point leaves of two trees."""
    differences = widen_floats(subtract_trees(select_inexact(tree), select_inexact(reference)))
    return jnp.asarray(sum((x * x.conj()).real.sum() for x in jax.tree.leaves(differences)))


def _mark_trainable(node: PyTree) -> PyTree:
    def is_trainable(leaf: Leaf) -> bool:
        if isinstance(leaf, float | complex):
            # Inside a module, a Python float is a setting such as a dropout rate.
            return not callable(node)
        return is_inexact(leaf)

    return jax.tree.map(is_trainable, node, is_leaf=is_frozen)


def match_leaves(tree: PyTree, select: PyTree) -> list[bool]:
    """Returns, for each leaf, whether a predicate on paths or a prefix of booleans selects it."""
    if is_function(select):
        return [select(format_path(path)) for path, _ in jax.tree.leaves_with_path(tree)]
    is_selected = broadcast_prefix(select, tree)
    if invalid_values := [x for x in is_selected if isinstance(x, str) or jnp.size(x) != 1]:
        raise TypeError(
            "Expected select to be a predicate on paths, or booleans, one for each leaf; got "
            f"{invalid_values[0]!r}."
        )
    return is_selected


def partition_leaves(
    tree: PyTree, select: PyTree = True
) -> tuple[Callable[[PyTree], list[Leaf]], Callable[..., PyTree]]:
    """Separates the floating-point leaves that `select` matches from the other leaves.

    Unlike `select_inexact`, it treats a Python float outside a module as a parameter.

    Returns:
        `select_leaves(prefix)`, which lists the selected leaves of `tree` or of a prefix of it,
        and `merge_leaves(values, fill=True)`, which inserts such a list among the other leaves
        of `tree`, or among `None`s without `fill`.
    """
    paths = [format_path(path) for path, _ in jax.tree.leaves_with_path(tree)]
    is_selected = match_leaves(tree, select)
    is_trainable = jax.tree.leaves(
        jax.tree.map(_mark_trainable, tree, is_leaf=lambda x: callable(x) or is_frozen(x))
    )
    indices = [i for i in range(len(paths)) if is_selected[i] and is_trainable[i]]
    if not indices:
        raise ValueError(
            f"select matches no floating-point leaf among {paths}; expected at least one that is "
            "not frozen."
        )

    def select_leaves(prefix: PyTree) -> list[Leaf]:
        leaves = broadcast_prefix(prefix, tree)
        return [leaves[index] for index in indices]

    return select_leaves, functools.partial(_replace_leaves, tree, indices)


def match_varying_axes(tree: PyTree, other: jax.Array) -> PyTree:
    """Marks `tree` as varying over the `shard_map` axes that `other` varies over.

    `where` does this on every JAX version, while the explicit cast has changed its name.
    """
    varying_true = jnp.ones_like(other, bool, shape=())
    return jax.tree.map(lambda leaf: jnp.where(varying_true, leaf, leaf), tree)


def is_in_shard_map() -> bool:
    """Returns whether the caller is being traced under `jax.shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def stays_finite(new: PyTree, old: PyTree) -> jax.Array:
    """Returns whether every entry that is finite in `old` is finite in `new` too."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    # A sum vectorises on CPUs, where a boolean reduction does not.
    sums = (jnp.where(jnp.isfinite(b), a * 0.0, 0).sum() for a, b in pairs if is_inexact(a))
    return jnp.isfinite(sum(sums))
