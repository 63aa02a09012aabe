"""The adapter for `flax.linen` modules, built on `nn.intercept_methods`."""

import functools
import inspect
import itertools
import zlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from metajax.examples import unwrap_per_task
from metajax.model_wrappers import dtypes
from metajax.model_wrappers.modes import (
    MODE_FLAGS,
    Adapter,
    ArgumentByName,
    Layer,
    Mode,
    ModeController,
    Module,
    ModulePath,
    get_call_parameters,
    get_input_signature,
    get_layer_role,
    mark_layer_params,
    override_attributes,
    run_in_mode,
)
from metajax.models.layers import DEFAULT_MOMENTUM, BatchNorm
from metajax.types import InputError, Key, ModelState, Params, PyTree

_BATCH_NORMS = (nn.BatchNorm, BatchNorm)
_NORMALIZATION_LAYERS = (*_BATCH_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.InstanceNorm)
_NOISE_LAYERS = (nn.Dropout, nn.MultiHeadDotProductAttention)
_call_ids = itertools.count()


def make_adapter(module: nn.Module, initial_variables: PyTree) -> Adapter:
    """Returns the adapter of `module`, which starts from `initial_variables` if given."""
    # The interceptor sets these, but a transform's `static_argnums` or `in_axes` may count them.
    parameters = list(get_call_parameters(module).values())[2:]
    unset_flags = [None for _ in itertools.takewhile(_is_positional_flag, parameters)]
    stream_names = {"dropout"}
    description_by_signature: dict[Hashable, tuple[PyTree, set[ModulePath]]] = {}

    def create_variables(key: Key, inputs: PyTree) -> PyTree:
        normalization_paths: set[ModulePath] = set()

        def run_init(_: None, __: None, inputs: PyTree, controller: ModeController) -> PyTree:
            interceptor = _Interceptor(controller, normalization_paths)
            with nn.intercept_methods(interceptor):
                return module.init(key, unwrap_per_task(inputs), *unset_flags)

        variables = run_in_mode(run_init, None, None, inputs, Mode(initializing=True))
        shapes = jax.eval_shape(lambda: variables)
        description_by_signature[get_input_signature(inputs)] = shapes, normalization_paths
        return variables

    def describe_variables(inputs: PyTree) -> tuple[PyTree, set[ModulePath]]:
        if (signature := get_input_signature(inputs)) not in description_by_signature:
            jax.eval_shape(lambda x: create_variables(jax.random.key(0), x), inputs)
        return description_by_signature[signature]

    def init(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        variables = dict(initial_variables or create_variables(key, inputs))
        if "params" not in variables and "params" in describe_variables(inputs)[0]:
            raise InputError(
                f"Expected linen variables with a 'params' collection; got {list(variables)}. "
                "Pass all variables: lift(module, {'params': params, ...})."
            )
        return variables.pop("params", {}), variables

    def run_model(
        params: Params, state: ModelState, inputs: PyTree, controller: ModeController
    ) -> tuple[PyTree, ModelState]:
        reference_variables = dict(initial_variables or describe_variables(inputs)[0])
        reference_variables.pop("batch_stats", None)
        variables = {"params": params, **state}
        variables = dtypes.cast_by_path(
            variables, dtypes.find_low_precision_dtypes(reference_variables)
        )
        key, interceptor = controller.mode.key, _Interceptor(controller, set())
        rngs = None if key is None else {name: _derive_key(key, name) for name in stream_names}
        # `nn.jit` caches traces by `mutable`, not by the interceptor's state.
        mutable = [*state, f"call_{next(_call_ids)}"]
        with nn.intercept_methods(interceptor):
            outputs, new_state = module.apply(
                variables, unwrap_per_task(inputs), *unset_flags, rngs=rngs, mutable=mutable
            )
        if interceptor.stream_names <= stream_names:
            return outputs, {name: new_state.get(name, state[name]) for name in state}
        # `nn.scan` and `nn.vmap` split streams by name, so each name must be passed to `apply`.
        stream_names.update(interceptor.stream_names)
        return run_model(params, state, inputs, controller.reset_counters())

    def find_normalization(inputs: PyTree) -> PyTree:
        shapes, paths = describe_variables(inputs)
        params = (initial_variables or shapes).get("params", {})
        return mark_layer_params(params, paths)

    return Adapter(init, run_model, find_normalization)


def _is_positional_flag(parameter: inspect.Parameter) -> bool:
    has_bool_value = parameter.default in (True, False, parameter.empty)
    return (
        parameter.name in MODE_FLAGS and has_bool_value and parameter.kind != parameter.KEYWORD_ONLY
    )


def _derive_key(key: Key, stream_name: str) -> Key:
    if stream_name == "dropout":
        return key
    return jax.random.fold_in(key, zlib.crc32(stream_name.encode()) >> 1)


def _get_own_state(module: nn.Module) -> PyTree:
    collections = (values for name, values in module.variables.items() if name != "params")
    return [
        value
        for values in collections
        for value in values.values()
        if not isinstance(value, Mapping)
    ]


class _Interceptor:
    """Routes the method calls of one `init` or `apply` through a `ModeController`."""

    def __init__(self, controller: ModeController, normalization_paths: set[ModulePath]) -> None:
        self.controller = controller
        self.normalization_paths = normalization_paths
        self.stream_names: set[str] = set()
        self._callers: list[nn.Module | None] = []

    def __call__(
        self,
        method: Callable[..., Any],
        args: tuple[object, ...],
        kwargs: ArgumentByName,
        context: InterceptorContext,
    ) -> Any:
        module = context.module
        is_external = module.scope is None or self._is_in_nested_apply(module)
        is_root = not self._callers and context.method_name == "__call__"
        self._callers.append(None if is_external and module.scope else module)
        try:
            if is_external:
                return method(*args, **kwargs)
            return self._call_method(module, method, args, kwargs, context.orig_method, is_root)
        finally:
            self._callers.pop()

    def _is_in_nested_apply(self, module: nn.Module) -> bool:
        """Returns whether the model calls `module.apply` with variables that it manages."""
        if not self._callers:
            return False
        root = self._callers[0]
        shares_scope = root is not None and module.scope is root.scope  # As by `nn.share_scope`.
        is_other_root = not (module.path or shares_scope) and type(module) is not type(root)
        return self._callers[-1] is None or is_other_root

    def _call_method(
        self,
        module: Module,
        method: Callable[..., Any],
        args: tuple[object, ...],
        kwargs: ArgumentByName,
        original_method: Any,
        is_root: bool,
    ) -> Any:
        role = get_layer_role(module, _BATCH_NORMS, _NOISE_LAYERS)
        layer = Layer(module, module.path, role, lambda _: _get_own_state(module))
        if isinstance(module, _NORMALIZATION_LAYERS):
            self.normalization_paths.add(module.path)
            # The default, E[x²] - E[x]², suffers catastrophic cancellation on uncentred inputs.
            vars(module).update(use_fast_variance=False, force_float32_reductions=True)
        if not self.controller.mode.initializing:
            self._replace_base_methods(module)
        self.controller.set_attributes(layer)
        # A subclass's own `__call__` reaches these through `super()`.
        function = inspect.unwrap(original_method.func)
        if function is inspect.unwrap(nn.BatchNorm.__call__):
            method = functools.partial(self._call_flax_batch_norm, layer, method)
        elif function is inspect.unwrap(BatchNorm.__call__):
            method = functools.partial(self._call_metajax_batch_norm, layer, method)
        return self.controller.call_layer(layer, method, args, kwargs, is_root)

    def _replace_base_methods(self, module: nn.Module) -> None:
        """Shadows the methods of `nn.Module` that `intercept_methods` does not reach."""
        has_key = self.controller.mode.key is not None

        def has_rng(name: str) -> bool:
            if has_key and name != "params":
                self.stream_names.add(name)
            return type(module).has_rng(module, name)

        def make_rng(name: str = "params") -> Key:
            if has_key:
                self.stream_names.add(name)
            self.controller.record_random_draw()
            if type(module).has_rng(module, name):
                return type(module).make_rng(module, name)
            return self.controller.create_key()

        vars(module).update(
            has_rng=has_rng,
            make_rng=make_rng,
            sow=lambda *_, **__: False,
            perturb=lambda name, value, *_, **__: value,
        )

    def _call_flax_batch_norm(
        self,
        layer: Layer,
        method: Callable[..., jax.Array],
        x: jax.Array,
        use_running_average: bool | None = None,
        mask: jax.Array | None = None,
    ) -> jax.Array:
        if use_running_average or layer.module.use_running_average:
            return method(x, use_running_average, mask=mask)
        momentum = self.controller.limit_momentum(layer.module.momentum)
        mask = self.controller.combine_masks(layer, x.shape, mask)
        with override_attributes(layer.module, momentum=momentum):
            return method(x, use_running_average, mask=mask)

    def _call_metajax_batch_norm(
        self,
        layer: Layer,
        method: Callable[..., jax.Array],
        x: jax.Array,
        mask: jax.Array | None = None,
        train: bool | None = None,
        *args: object,
        **kwargs: object,
    ) -> jax.Array:
        if not train:
            return method(x, mask, train, *args, **kwargs)
        is_default = layer.module.momentum is None
        momentum = DEFAULT_MOMENTUM if is_default else layer.module.momentum
        momentum = self.controller.limit_momentum(momentum, apply_maximum=is_default)
        mask = self.controller.get_example_mask(layer, x.shape) if mask is None else mask
        with override_attributes(layer.module, momentum=momentum):
            return method(x, mask, train, *args, **kwargs)
