"""Conversion of a linen, NNX or Equinox module, or of a plain function, into a `Network`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from metajax import examples, placement, trees
from metajax.autodiff.cpu_rewrites import call_with_fast_convolutions
from metajax.linalg import normalize_length
from metajax.model_wrappers import dtypes
from metajax.model_wrappers.modes import Adapter, Mode, Module, Momentum, run_in_mode
from metajax.model_wrappers.padding import make_mask_resolver
from metajax.network_inputs import require_array, wrap_network
from metajax.types import Key, ModelState, Network, Params, PyTree

_ADAPTER_BY_PACKAGE = {"flax.linen": "linen", "flax.nnx": "nnx", "equinox": "equinox"}


def lift(model: Module | Callable[..., jax.Array], params: PyTree = None) -> Network:
    """Wraps a linen, NNX or Equinox module, or a plain function, as a `Network`.

    Batch norm uses the batch's statistics with `train=True` and stored ones otherwise, and noise is
    applied only with a `key`. A layer that the model fixes in evaluation mode stays in it. A
    module's `__call__` receives whichever of `mask`, `key` and the usual mode flags (`train`,
    `deterministic`, `inference` and so on) it declares. 16-bit parameters get float32 master
    copies.

    Args:
        model: a linen or NNX module that takes a batch; an Equinox module that takes one example;
            or a function `apply(params, inputs)`.
        params: for a function, its initial parameters or a function from a key to them. For a
            linen module, variables to start from instead of new ones. For an Equinox module,
            its `eqx.nn.State`, if it has one; its batch norm must use `axis_name="batch"`.

    Returns:
        A `Network` from the inputs of a `Batch` to features `(examples, ...)` of at least 32 bits.
        Its optional `mask` has shape `(examples,)`, and is false on padding.

    Examples:
        The padded third row does not enter the batch statistics.

        >>> import flax.linen as nn
        >>> import jax
        >>> import numpy as np
        >>> import metajax
        >>> network = metajax.lift(nn.BatchNorm())
        >>> inputs, mask = np.float32([[1], [5], [100]]), np.array([True, True, False])
        >>> params, state = network.init(jax.random.key(0), inputs)
        >>> apply = jax.jit(network.apply, static_argnames="train")
        >>> features, state = apply(params, state, inputs, mask=mask, train=True)
        >>> [round(row[0], 3) for row in features.tolist()[:2]]
        [-1.0, 1.0]
    """
    adapter = _make_adapter(model, params)
    resolve_mask = make_mask_resolver(model, adapter)

    def init(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        variables = adapter.init(key, inputs)
        with jax.ensure_compile_time_eval():  # `freeze` recognises given weights as concrete.
            params, state = trees.widen_floats(placement.leave_user_mesh(variables))
        if dtypes.has_inexact_leaf(state):
            # Raises before training if the model cannot use batch statistics without noise.
            jax.eval_shape(lambda: apply(params, state, inputs, train=True))
        return params, state

    def apply(
        params: Params,
        state: ModelState,
        inputs: PyTree,
        *,
        mask: jax.Array | None = None,
        key: Key | None = None,
        train: bool = False,
        max_momentum: Momentum | None = None,
    ) -> tuple[jax.Array, ModelState]:
        inputs = examples.fill_padding(inputs, mask)
        mode = resolve_mask(params, state, inputs, Mode(train, key, mask, max_momentum))
        outputs, new_state = call_with_fast_convolutions(
            lambda: run_in_mode(adapter.run, params, state, inputs, mode), params
        )
        outputs = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), outputs)
        return outputs, dtypes.cast_like(new_state, state)

    return wrap_network(Network(init, apply, adapter.find_normalization))


def normalized(network: Network, length: float = 1.0) -> Network:
    """Wraps `network` so that each example's feature vector has a fixed Euclidean norm.

    Computes `length * features / sqrt(sum(features ** 2) + 1e-12)` along the last axis, so a head
    compares only the directions of the features.

    Args:
        network: a `Network` whose features have shape `(examples, ..., features)`.
        length: the Euclidean norm of the result.

    Returns:
        A `Network` with the same parameters, state and output shape.

    Examples:
        >>> import jax.numpy as jnp
        >>> import metajax
        >>> linear = metajax.lift(lambda weights, inputs: inputs @ weights, jnp.eye(2))
        >>> network = metajax.normalized(linear, length=10.0)
        >>> features, _ = network.apply(jnp.eye(2), {}, jnp.array([[3.0, 4.0]]))
        >>> [round(value, 3) for value in features.tolist()[0]]
        [6.0, 8.0]
    """
    network = wrap_network(network)

    def apply(*args: Any, **mode: Any) -> tuple[jax.Array, ModelState]:
        features, state = network.apply(*args, **mode)
        return length * normalize_length(trees.widen_floats(require_array(features))), state

    return network._replace(apply=apply)


def _make_adapter(model: Module | Callable[..., jax.Array], params: PyTree) -> Adapter:
    # Matching module names imports no framework that the user has not imported already.
    base_modules = " ".join(base.__module__ for base in type(model).__mro__)
    for package, adapter_name in _ADAPTER_BY_PACKAGE.items():
        if package in base_modules:
            return importlib.import_module(f"{__name__}.{adapter_name}").make_adapter(model, params)
    return _make_function_adapter(model, params)


def _make_function_adapter(function: Callable[..., jax.Array], initial_params: PyTree) -> Adapter:
    if initial_params is None:
        raise ValueError(
            "Expected params in lift(apply, params) to be initial parameters, or a function "
            "from a key to them; got None."
        )
    is_initializer = trees.is_function(initial_params)

    @functools.cache
    def get_param_dtypes() -> dtypes.DtypeByPath:
        if not is_initializer:
            return dtypes.find_low_precision_dtypes(initial_params)
        return dtypes.find_low_precision_dtypes(jax.eval_shape(initial_params, jax.random.key(0)))

    def init(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        return initial_params(key) if is_initializer else initial_params, {}

    def run_model(
        params: Params, state: ModelState, inputs: PyTree, _: object
    ) -> tuple[PyTree, ModelState]:
        params = dtypes.cast_by_path(params, get_param_dtypes())
        return function(params, examples.unwrap_per_task(inputs)), state

    return Adapter(init, run_model)
