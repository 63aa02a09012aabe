"""The adapter for Equinox modules, which take one example and run under `vmap`."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from metajax import examples, trees
from metajax.model_wrappers import dtypes
from metajax.model_wrappers.modes import (
    KEY_PARAMETERS,
    MODE_FLAGS,
    Adapter,
    Layer,
    Mode,
    ModeController,
    Module,
    ModulePath,
    Momentum,
    get_call_parameters,
    get_layer_role,
    run_in_mode,
)
from metajax.model_wrappers.subclasses import (
    CONTEXT_ATTRIBUTE,
    get_context,
    intercept_module,
    make_intercepted_class,
)
from metajax.types import InputError, Key, ModelState, Params, PyTree

_NORMALIZATION_LAYERS = (eqx.nn.BatchNorm, eqx.nn.LayerNorm, eqx.nn.GroupNorm, eqx.nn.RMSNorm)
_NOISE_LAYERS = (eqx.nn.Dropout, eqx.nn.MultiheadAttention)

type _Statistics = tuple[jax.Array, jax.Array]
"""The mean and the variance, each of shape `(channels,)`."""


def make_adapter(module: eqx.Module, initial_state: eqx.nn.State | None) -> Adapter:
    """Returns the adapter of `module`; `initial_state` is from `eqx.nn.make_with_state`."""
    initial_params, static = eqx.partition(module, eqx.is_inexact_array)
    modules = [node for _, node in _iterate_modules(module)]
    batch_norms = [node for node in modules if isinstance(node, eqx.nn.BatchNorm)]
    if batch_norms and initial_state is None:
        raise InputError(
            f"{type(module).__name__} contains eqx.nn.BatchNorm, so lift(module, state) expects an "
            "eqx.nn.State; got None. Use lift(*eqx.nn.make_with_state(Model)(...))."
        )
    param_dtypes = dtypes.find_low_precision_dtypes(initial_params)
    state_dtypes = {}
    if initial_state is not None:
        # `_BatchNorm` takes its statistics in float32.
        statistics = trees.widen_floats(initial_state.substate(batch_norms))
        state_dtypes = dtypes.find_low_precision_dtypes(
            _copy_tree(initial_state).update(statistics)
        )

    def run_model(
        params: Params,
        state: ModelState,
        inputs: PyTree,
        controller: ModeController,
        axis_name: str | None = "batch",
    ) -> tuple[PyTree, ModelState]:
        mode = controller.mode
        model = _copy_tree(eqx.combine(dtypes.cast_by_path(params, param_dtypes), static))
        for path, node in list(_iterate_modules(model)):
            if not path or _needs_interception(node):
                base: type = type(node)
                intercept_module(node, _get_intercepted_class(base), controller, path)
                controller.set_attributes(_describe_layer(node))

        def run_example(
            arrays: list[jax.Array], mask: jax.Array | None, key: Key | None
        ) -> tuple[PyTree, ModelState]:
            x = examples.unwrap_per_task(examples.replace_example_arrays(inputs, arrays))
            controller.mode = mode._replace(mask=mask, key=key)
            if state is None:
                return model(x), None
            # `eqx.nn.State.set` invalidates the original object, so pass a copy of `state`.
            return model(x, _copy_tree(dtypes.cast_by_path(state, state_dtypes)))

        keys = (
            None
            if mode.key is None
            else jax.random.split(mode.key, examples.count_examples(inputs))
        )
        return jax.vmap(run_example, out_axes=(0, None), axis_name=axis_name)(
            examples.list_example_arrays(inputs), mode.mask, keys
        )

    def can_mix_examples(params: Params, state: ModelState, inputs: PyTree) -> bool:
        def run_without_axis_name(inputs: PyTree) -> tuple[PyTree, ModelState]:
            mode = Mode(
                True, None, jnp.ones(examples.count_examples(inputs), bool), freeze_batch_norm=True
            )
            run_without_axis = functools.partial(run_model, axis_name=None)
            return run_in_mode(
                run_without_axis, params, state, inputs, mode._replace(pass_mask=True)
            )

        try:
            jax.eval_shape(run_without_axis_name, inputs)
        except Exception as error:
            return isinstance(error, NameError)  # JAX's error for an unbound axis name.
        return False

    def find_normalization(_: PyTree) -> PyTree:
        param_modules = _iterate_modules(initial_params)
        paths = {path for path, node in param_modules if isinstance(node, _NORMALIZATION_LAYERS)}
        return jax.tree.map_with_path(lambda path, _: path[:-1] in paths, initial_params)

    return Adapter(
        lambda key, inputs: (initial_params, initial_state),
        run_model,
        find_normalization,
        can_mix_examples,
    )


def _copy_tree(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf, tree)


def _iterate_modules(
    module: eqx.Module, path: ModulePath = ()
) -> Iterator[tuple[ModulePath, Module]]:
    def is_submodule(node: object) -> bool:
        return isinstance(node, eqx.Module) and node is not module

    yield path, module
    for child_path, child in jax.tree.leaves_with_path(module, is_leaf=is_submodule):
        if is_submodule(child):
            yield from _iterate_modules(child, path + child_path)


def _needs_interception(module: eqx.Module) -> bool:
    parameters = get_call_parameters(module)
    key_parameters = (parameters[name] for name in KEY_PARAMETERS if name in parameters)
    has_flags = not MODE_FLAGS.keys().isdisjoint([*vars(module), *parameters])
    return has_flags or any(
        parameter.default is inspect.Parameter.empty for parameter in key_parameters
    )


def _describe_layer(module: eqx.Module) -> Layer:
    def get_state(values: PyTree) -> PyTree:
        indices = [x for x in vars(module).values() if isinstance(x, eqx.nn.StateIndex)]
        leaves = jax.tree.leaves(values, is_leaf=lambda x: isinstance(x, eqx.nn.State))
        return [x.get(index) for x in leaves if isinstance(x, eqx.nn.State) for index in indices]

    role = get_layer_role(module, (eqx.nn.BatchNorm,), _NOISE_LAYERS)
    # The stock layers' `deterministic` is a deprecated alias of `inference`.
    flag_names = MODE_FLAGS.keys() - {"deterministic"} if role else MODE_FLAGS.keys()
    return Layer(module, get_context(module).path, role, get_state, flag_names, "key")


@functools.cache
def _get_intercepted_class(base: type) -> type:
    namespace = {
        "__annotations__": {CONTEXT_ATTRIBUTE: Any},
        CONTEXT_ATTRIBUTE: eqx.field(static=True, default=None, kw_only=True),
    }
    replacements: dict[type, type] = {eqx.nn.BatchNorm: _BatchNorm}
    return make_intercepted_class(base, replacements, _describe_layer, namespace)


class _BatchNorm(eqx.nn.BatchNorm):
    """`eqx.nn.BatchNorm` with the example mask, `max_momentum` and float32 statistics.

    In training it normalises with the batch's statistics, also with `mode="ema"`.
    """

    def __call__(
        self,
        x: jax.Array,
        state: eqx.nn.State,
        *,
        key: Key | None = None,
        inference: bool | None = None,
    ) -> tuple[jax.Array, eqx.nn.State]:
        def normalize_inputs(inference: bool | None = None) -> tuple[jax.Array, eqx.nn.State]:
            dtype = jnp.result_type(x, *jax.tree.leaves((self.weight, self.bias)), float)
            values = x.astype(jnp.promote_types(dtype, jnp.float32)).reshape(len(x), -1)
            if self.inference if inference is None else inference:
                (mean, var), new_state = self._get_statistics(state), state
            else:
                mean, var, is_empty = self._compute_statistics(values)
                new_state = self._update_statistics(state, (mean, var), is_empty)
            y = (values - mean[:, None]) / jnp.sqrt(var + self.eps)[:, None]
            if self.weight is not None and self.bias is not None:
                y = y * self.weight[:, None] + self.bias[:, None]
            return y.reshape(x.shape).astype(dtype), new_state

        controller, layer = get_context(self).controller, _describe_layer(self)
        return controller.call_layer(layer, normalize_inputs, (inference,), {}, is_root=False)

    def _compute_statistics(self, values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        mask = get_context(self).controller.mode.mask
        is_example = jnp.asarray(True if mask is None else mask)
        example_count = jax.lax.psum(is_example.astype(jnp.int32), self.axis_name)

        def compute_mean(values: jax.Array) -> jax.Array:
            total = jax.lax.psum(jnp.where(is_example, values.mean(1), 0), self.axis_name)
            return total / jnp.maximum(example_count, 1)

        mean = compute_mean(values)
        centered = values - mean[:, None]
        return mean, compute_mean(centered * centered.conj()), example_count == 0

    def _get_debiasing_divisor(self, batch_count: jax.Array) -> jax.Array:
        return jnp.where(batch_count == 0, 1, 1 - self.momentum**batch_count)

    def _get_statistics(self, state: ModelState) -> _Statistics:
        if self.mode == "ema":
            return state.get(self.ema_state_index)
        divisor = self._get_debiasing_divisor(state.get(self.batch_counter))
        mean, var = state.get(self.batch_state_index)
        return mean / divisor, var / divisor

    def _update_statistics(
        self, state: ModelState, batch_statistics: _Statistics, is_empty: jax.Array
    ) -> eqx.nn.State:
        def interpolate_statistics(weight: Momentum, old_statistics: _Statistics) -> _Statistics:
            return jax.tree.map(
                lambda a, b: weight * a + (1 - weight) * b, old_statistics, batch_statistics
            )

        max_momentum = get_context(self).controller.mode.max_momentum
        momentum = (
            self.momentum if max_momentum is None else jnp.minimum(self.momentum, max_momentum)
        )
        stored_statistics = self._get_statistics(state)
        if self.mode == "ema":
            is_first_batch = state.get(self.ema_first_time_index)
            new_statistics = interpolate_statistics(
                jnp.where(is_empty, 1, jnp.where(is_first_batch, 0, momentum)), stored_statistics
            )
            state = state.set(self.ema_first_time_index, is_first_batch & is_empty)
            return state.set(
                self.ema_state_index, dtypes.cast_like(new_statistics, stored_statistics)
            )
        batch_count, biased_statistics = (
            state.get(self.batch_counter) + 1,
            state.get(self.batch_state_index),
        )
        # Inference debiases by `self.momentum`, so multiply limited statistics by that divisor.
        limited_statistics = interpolate_statistics(
            jnp.where(is_empty, 1, momentum), stored_statistics
        )
        is_limited = is_empty | (momentum < self.momentum)
        divisor = self._get_debiasing_divisor(batch_count)
        new_statistics = jax.tree.map(
            lambda a, b: jnp.where(is_limited, a * divisor, b),
            limited_statistics,
            interpolate_statistics(self.momentum, biased_statistics),
        )
        state = state.set(self.batch_counter, batch_count)
        return state.set(
            self.batch_state_index, dtypes.cast_like(new_statistics, biased_statistics)
        )
