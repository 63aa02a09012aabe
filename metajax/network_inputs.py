"""The conversion of stored inputs to a network's inputs, shared by training and serving."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, trees
from metajax.types import Batch, InputError, Key, Leaf, ModelState, Network, Params, PyTree


def check_integer_range(name: str, tree: PyTree) -> None:
    """Raises `InputError` for NumPy integers that would wrap around in JAX's 32 bits."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu" and leaf.size:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
            if limits.dtype != leaf.dtype and (leaf.min() < limits.min or leaf.max() > limits.max):
                raise InputError(
                    f"Expected the {leaf.dtype} values in {name} to fit JAX's {limits.dtype}; got "
                    f"{leaf.min()} to {leaf.max()}. Subtract an offset and rescale them to floats, "
                    "or enable jax_enable_x64."
                )


def convert_support(support: Batch) -> Batch:
    """Returns a user's support set as arrays with one leading axis, or raises `InputError`."""

    def convert_leaf(leaf: Leaf) -> Leaf:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if array.dtype.kind in "OSU":
            raise InputError(
                f"Expected numbers as support.targets; got {array.ravel()[:3].tolist()}. Number "
                "the classes from 0: names, targets = np.unique(labels, return_inverse=True)."
            )
        return array

    def is_list_of_rows(node: PyTree) -> bool:
        return isinstance(node, list) or (
            type(node) is tuple and not any(map(examples.has_example_axis, jax.tree.leaves(node)))
        )

    targets, mask = (jax.tree.map(convert_leaf, x, is_leaf=is_list_of_rows) for x in support[1:])
    support = Batch(support.inputs, targets, mask)
    examples.check_example_axis("support", support)
    return support


def require_array(features: PyTree) -> jax.Array:
    """Returns a network's result, or raises `InputError` if it is not one array."""
    if not hasattr(features, "dtype"):
        raise InputError(
            f"Expected the model to return one array; got {jax.tree.map(jnp.shape, features)} "
            f"(shapes in a {type(features).__name__}). Wrap it in a model that selects or "
            "concatenates the features, or give a `loss` that takes them all."
        )
    return features


def convert_inputs(inputs: PyTree) -> PyTree:
    """Scales uint8 images, `(examples, height, width, ...)`, to float32 in [0, 1].

    uint8 table rows, `(examples, columns)`, keep their values as int32. Other dtypes pass through.
    """

    def convert_leaf(leaf: Leaf) -> Leaf:
        if getattr(leaf, "dtype", None) != jnp.uint8:
            return leaf
        return jnp.asarray(leaf, jnp.float32) / 255 if leaf.ndim > 2 else leaf.astype(jnp.int32)

    return examples.map_examples(convert_leaf, inputs)


def concatenate_inputs(first: PyTree, second: PyTree) -> PyTree:
    """Concatenates two batches of inputs, of which only one may have been converted already."""

    def concatenate_leaves(*parts: jax.Array) -> jax.Array:
        return jnp.concatenate(parts if parts[0].dtype == parts[1].dtype else convert_inputs(parts))

    return examples.map_examples(concatenate_leaves, first, second)


class RawInputState(trees.WrapperNode):
    """The state of a network that is trained on uint8 inputs, and so converts them itself."""


def wrap_network(network: Network) -> Network:
    """Returns a network that converts inputs as in training, and accepts `max_momentum`.

    It also unwraps frozen parameters.

    The library's samplers apply `convert_inputs`, so the wrapper does too. If `init` receives
    uint8, a user's sampler leaves the conversion to the network, and the wrapper never converts.
    """
    if not isinstance(network, Network):
        # A linen module also has `init` and `apply`, but with other signatures.
        raise TypeError(
            f"Expected network to be a metajax.Network; got a {type(network).__name__}. Wrap it in "
            "metajax.lift first."
        )
    apply_parameters = inspect.signature(network.apply).parameters.values()
    takes_momentum = any(
        parameter.name == "max_momentum" or parameter.kind == parameter.VAR_KEYWORD
        for parameter in apply_parameters
    )

    def init(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        params, state = network.init(key, inputs)
        is_raw = any(leaf.dtype == jnp.uint8 for leaf in examples.list_example_arrays(inputs))
        return params, RawInputState(state) if is_raw else state

    def apply(
        params: Params,
        state: ModelState,
        inputs: PyTree,
        *,
        max_momentum: float | None = None,
        **mode: Any,
    ) -> tuple[jax.Array, ModelState]:
        check_integer_range("inputs", inputs)
        params = trees.unwrap_frozen(params)
        if takes_momentum and max_momentum is not None:
            mode["max_momentum"] = max_momentum
        if not isinstance(state, RawInputState):
            return network.apply(params, state, convert_inputs(inputs), **mode)
        features, state = network.apply(params, state.value, inputs, **mode)
        return features, RawInputState(state)

    return network._replace(init=init, apply=apply)
