"""The adapter for `flax.nnx` modules."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from metajax.examples import unwrap_per_task
from metajax.model_wrappers import dtypes
from metajax.model_wrappers.modes import (
    Adapter,
    Layer,
    ModeController,
    get_layer_role,
    mark_layer_params,
    override_attributes,
)
from metajax.model_wrappers.subclasses import get_context, intercept_module, make_intercepted_class
from metajax.types import Key, ModelState, Params, PyTree

# `InstanceNorm` is absent from Flax 0.11.
_NORMALIZATION_LAYERS = tuple(
    getattr(nnx, name)
    for name in ("BatchNorm", "LayerNorm", "GroupNorm", "RMSNorm", "InstanceNorm")
    if hasattr(nnx, name)
)
_NOISE_LAYERS = (nnx.Dropout, nnx.MultiHeadAttention)


def make_adapter(module: nnx.Module, _: None) -> Adapter:
    """Returns the adapter of `module`, which starts from its current variables."""
    graph, *partitions = nnx.split(module, nnx.Param, nnx.RngState, ...)
    initial_params, rngs, initial_state = partitions
    param_dtypes = dtypes.find_low_precision_dtypes(initial_params)
    state_dtypes = dtypes.find_low_precision_dtypes(
        nnx.filter_state(initial_state, nnx.Not(nnx.BatchStat))
    )
    normalization_paths = {
        path for path, node in nnx.iter_graph(module) if isinstance(node, _NORMALIZATION_LAYERS)
    }

    def run_model(
        params: Params, state: ModelState, inputs: PyTree, controller: ModeController
    ) -> tuple[PyTree, ModelState]:
        params = dtypes.cast_by_path(params, param_dtypes)
        model = nnx.merge(graph, params, rngs, dtypes.cast_by_path(state, state_dtypes), copy=True)
        _intercept_model(model, controller)
        outputs = model(unwrap_per_task(inputs))
        variables = nnx.state(model, nnx.Not((nnx.Intermediate, nnx.Perturbation)))
        leaf_by_path = dict(jax.tree.leaves_with_path(variables))
        return outputs, jax.tree.map_with_path(lambda path, old: leaf_by_path.get(path, old), state)

    return Adapter(
        lambda key, inputs: (initial_params, initial_state),
        run_model,
        lambda inputs: mark_layer_params(initial_params, normalization_paths),
    )


def _intercept_model(model: nnx.Module, controller: ModeController) -> None:
    nodes = list(nnx.iter_graph(model))
    if (key := controller.mode.key) is not None:
        # The stored streams would repeat one dropout mask in every call.
        key = (
            key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
        )
        for index, stream in enumerate(node for _, node in nodes if isinstance(node, nnx.RngKey)):
            stream_key, shape = jax.random.fold_in(key, index), stream[...].shape
            stream[...] = jax.random.split(stream_key, shape) if shape else stream_key
    for path, node in nodes:
        if isinstance(node, nnx.RngStream):
            intercept_module(node, _RecordingStream, controller, path)
        elif isinstance(node, nnx.Module) and not _is_container(node):
            intercept_module(node, _get_intercepted_class(type(node)), controller, path)
            controller.set_attributes(_describe_layer(node))
        if isinstance(node, _NORMALIZATION_LAYERS):
            # The default, E[x²] - E[x]², suffers catastrophic cancellation on uncentred inputs.
            vars(node)["use_fast_variance"] = False


def _is_container(module: nnx.Module) -> bool:
    """Returns whether `module` exposes its attributes, and thus the context, as items."""
    return isinstance(module, Mapping | Sequence) and not callable(module)


def _describe_layer(module: nnx.Module) -> Layer:
    def get_state(_: object) -> PyTree:
        return [value for value in vars(module).values() if isinstance(value, nnx.Variable)]

    role = get_layer_role(module, (nnx.BatchNorm,), _NOISE_LAYERS)
    path = get_context(module).path
    return Layer(module, path, role, get_state, key_parameter="rngs", wrap_key=nnx.Rngs)


@functools.cache
def _get_intercepted_class(base: type) -> type:
    # `sow` and `perturb` would add variables to the state in each call.
    namespace = {
        "sow": lambda *_, **__: False,
        "perturb": lambda self, name, value, *_, **__: value,
    }
    options = {} if getattr(base, "_pytree__is_pytree", True) else {"pytree": False}
    replacements: dict[type, type] = {nnx.BatchNorm: _BatchNorm}
    return make_intercepted_class(base, replacements, _describe_layer, namespace, **options)


class _RecordingStream(nnx.RngStream):
    """A random stream that reports each draw to the `ModeController`."""

    def __call__(self) -> Key:
        get_context(self).controller.record_random_draw()
        return super().__call__()

    def fork(self, **options: Any) -> nnx.RngStream:
        get_context(self).controller.record_random_draw()
        return nnx.RngStream(super().__call__(), tag=self.tag).fork(**options)


class _BatchNorm(nnx.BatchNorm):
    """Adds the example mask, `max_momentum` and float32 statistics to `nnx.BatchNorm`."""

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | None = None,
        *,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        controller, layer = get_context(self).controller, _describe_layer(self)

        def normalize_inputs(use_running_average: bool | None = None) -> jax.Array:
            # With a 16-bit `dtype`, the stock layer would round its stored statistics to it.
            dtype = None if self.dtype is None else jnp.promote_types(self.dtype, jnp.float32)
            overrides: dict[str, object] = {"dtype": dtype}
            combined_mask = mask
            if not (
                self.use_running_average if use_running_average is None else use_running_average
            ):
                overrides["momentum"] = controller.limit_momentum(self.momentum)
                combined_mask = controller.combine_masks(layer, x.shape, mask)
            with override_attributes(self, **overrides):
                y = nnx.BatchNorm.__call__(self, x, use_running_average, mask=combined_mask)
            return y if self.dtype is None else y.astype(self.dtype)

        return controller.call_layer(
            layer, normalize_inputs, (use_running_average,), {}, is_root=False
        )
