"""Parameters that no loop trains, copies or stores."""

from typing import Any

import jax

from metajax import tracing, trees
from metajax.network_inputs import wrap_network
from metajax.types import InputError, Key, ModelState, Network, Params, PyTree


def _find_given_leaves(network: Network, key: Key, inputs: PyTree) -> list[bool]:
    """Returns, for each parameter, whether its value comes from outside `network.init`."""
    flags: list[bool] = []

    def record_flags(key: Key, inputs: PyTree) -> None:
        params, _ = network.init(key, inputs)
        flags.extend(map(tracing.is_concrete, jax.tree.leaves(params, trees.is_frozen)))

    jax.eval_shape(record_flags, key, inputs)
    return flags


def freeze(network: Network, select: PyTree = True) -> Network:
    """Excludes parameters of `network` from the inner and the outer loop.

    They stay in `params`, each in a wrapper with the attribute `value`, and so reach compiled code
    as arguments. They have no gradient, optimiser state or copy for each task. A checkpoint holds
    only the fingerprint of those that were given to `lift`; it stores randomly initialised ones.
    The statistics of batch norm are model state, and follow the layer's own mode.

    Args:
        network: the model, from `metajax.lift`.
        select: the leaves to freeze: a predicate on paths such as `"encoder/kernel"`, or a prefix
            of the network's parameters made of booleans. The default is all of them.

    Returns:
        A `Network` with the same inputs and outputs.

    Examples:
        >>> import jax, jax.numpy as jnp, metajax
        >>> weights = {"scale": jnp.float32(2), "offset": jnp.float32(0)}
        >>> network = metajax.lift(lambda w, x: w["scale"] * x + w["offset"], weights)
        >>> network = metajax.freeze(network, lambda path: path == "scale")
        >>> learner = metajax.maml(network, inner_lr=0.5)
        >>> key, batch = jax.random.key(0), metajax.Batch(jnp.ones(1), jnp.full(1, 5.0))
        >>> params, state = learner.init(key, metajax.Task(batch, batch))
        >>> body = learner.adapt(params, state, key, batch).params["body"]
        >>> float(body["scale"].value), float(body["offset"])
        (2.0, 3.0)
    """
    network = wrap_network(network)

    def init(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        params, state = network.init(key, inputs)
        is_selected = trees.match_leaves(params, select)
        if not any(is_selected):
            paths = [trees.format_path(path) for path, _ in jax.tree.leaves_with_path(params)]
            raise InputError(f"freeze expects select to match a parameter among {paths}; got none.")

        def freeze_node(node: Any, is_selected: bool, is_given: bool) -> Any:
            if not (is_selected and trees.is_inexact(node)):
                return node
            return trees.Pretrained(node) if is_given else trees.Frozen(node)

        nodes, structure = jax.tree.flatten(params, trees.is_frozen)
        is_given = _find_given_leaves(network, key, inputs)
        return jax.tree.unflatten(structure, map(freeze_node, nodes, is_selected, is_given)), state

    return network._replace(init=init)
