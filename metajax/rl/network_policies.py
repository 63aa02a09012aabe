"""The networks inside policies, as functions of observations with any leading axes."""

from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp

from metajax import examples, network_inputs, tracing, trees
from metajax.rl.observations import (
    Observation,
    ObservationSpec,
    concatenate_features,
    convert_to_rows,
    is_vector,
)
from metajax.types import InputError, Key, ModelState, Network, Params

type PolicyInitFn = Callable[[Key, Observation], Params]
"""`(key, observation) -> params`."""
type OutputFn = Callable[[Params, Observation], jax.Array]
"""`(params, observations) -> (..., outputs)`."""


def build_mlp(widths: Sequence[int]) -> tuple[PolicyInitFn, OutputFn]:
    """Returns the `init` and `apply` functions of a ReLU MLP with a linear last layer."""
    import flax.linen as nn

    kernel_init = nn.initializers.glorot_uniform()
    layers = [
        layer for width in widths for layer in (nn.Dense(width, kernel_init=kernel_init), nn.relu)
    ]
    module = nn.Sequential(layers[:-1])

    def init_mlp(key: Key, observation: Observation) -> Params:
        params = module.init(key, concatenate_features(convert_to_rows(observation, ())))["params"]
        if is_vector(observation):
            return params
        return {**params, "observation_spec": ObservationSpec.from_observation(observation)}

    def apply_mlp(params: Params, observations: Observation) -> jax.Array:
        params = dict(params)
        spec = params.pop("observation_spec", None)
        batch_shape = spec.get_batch_shape(observations) if spec else observations.shape[:-1]
        # On a CPU, one 2D matrix product is faster than a product batched over episodes.
        rows = concatenate_features(convert_to_rows(observations, batch_shape))
        return cast(jax.Array, module.apply({"params": params}, rows)).reshape(*batch_shape, -1)

    return init_mlp, apply_mlp


def _check_fixed_state(
    network: Network, params: Params, state: ModelState, rows: Observation
) -> None:
    """Raises `InputError` if training mode updates floating-point state, as batch norm does."""
    program = tracing.trace_function(
        lambda state: network.apply(params, state, rows, mask=None, key=None, train=True)[1], state
    ).jaxpr
    variables = zip(jax.tree.leaves_with_path(state), program.invars, program.outvars, strict=True)
    updated_paths = [
        trees.format_path(path)
        for (path, leaf), old, new in variables
        if trees.is_inexact(leaf) and new is not old
    ]
    if updated_paths:
        raise InputError(
            "Expected a policy network without batch norm or other running statistics, because an "
            "action's probability must depend on its own observation alone; got updates to "
            f"{updated_paths}. Use layer or group norm, or fix the layer in evaluation mode."
        )


def wrap_policy_network(network: Network, output_size: int) -> tuple[PolicyInitFn, OutputFn]:
    """Returns the `init` and `apply` functions of a user's network, in evaluation mode."""
    network = network_inputs.wrap_network(network)

    def init_network(key: Key, observation: Observation) -> Params:
        rows = convert_to_rows(observation, ())
        params, state = network.init(key, rows)
        _check_fixed_state(network, params, state, rows)
        spec = ObservationSpec.from_observation(observation)
        frozen_state = jax.tree.map(trees.Frozen, state)  # Weight decay would change it otherwise.
        return {"network": params, "state": frozen_state, "observation_spec": spec}

    def apply_network(params: Params, observations: Observation) -> jax.Array:
        batch_shape = params["observation_spec"].get_batch_shape(observations)
        rows = convert_to_rows(observations, batch_shape)
        state = trees.map_frozen(lambda node: node.value, params["state"])
        # Noise would make the probability in the loss differ from the one that sampled the action.
        outputs, _ = network.apply(params["network"], state, rows, mask=None, key=None, train=False)
        expected_shape = (examples.count_examples(rows), output_size)
        if getattr(outputs, "shape", None) != expected_shape:
            raise InputError(
                f"Expected the policy's network to return (examples, actions) = {expected_shape}; "
                f"got {jax.tree.map(jnp.shape, outputs)}."
            )
        return outputs.reshape(*batch_shape, output_size)

    return init_network, apply_network
