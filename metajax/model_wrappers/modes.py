"""Framework-independent control of each layer's mode flags.

A model usually has one flag for both batch statistics and noise, while learners set the two
separately. An adapter therefore routes every layer's call through a `ModeController`, which can
switch a flag to evaluation mode, and never overrides one that the model set to evaluation mode.
"""

import collections
import contextlib
import dataclasses
import enum
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath

from metajax import examples, trees
from metajax.model_wrappers.dtypes import has_inexact_leaf
from metajax.types import InputError, Key, ModelState, Params, PyTree, Shape

type Module = Any
"""A linen, NNX or Equinox module. The frameworks have no common base class."""
type ModulePath = tuple[Hashable, ...]
type Momentum = float | jax.Array
type ParameterByName = dict[str, inspect.Parameter]
type ArgumentByName = dict[str, Any]
type FlagId = tuple[ModulePath, str, int | None]
"""A layer's path, a flag's name, and the index of the call (`None` for an attribute)."""
type ExampleAxisFinder = Callable[[ModulePath, Shape], int | None]


class Role(enum.Enum):
    """The behaviour that a mode flag controls."""

    STATISTICS = enum.auto()
    NOISE = enum.auto()
    BOTH = enum.auto()


class Flag(NamedTuple):
    """A Boolean argument or attribute that selects training or evaluation mode."""

    role: Role
    training_value: bool


MODE_FLAGS = {
    **dict.fromkeys(
        ("train", "training", "is_training", "is_train", "train_mode", "training_mode"),
        Flag(Role.BOTH, True),
    ),
    **dict.fromkeys(
        ("inference", "is_inference", "inference_mode", "eval_mode", "is_eval"),
        Flag(Role.BOTH, False),
    ),
    **dict.fromkeys(("deterministic", "is_deterministic"), Flag(Role.NOISE, False)),
    **dict.fromkeys(("use_running_average", "use_running_stats"), Flag(Role.STATISTICS, False)),
    "enable_dropout": Flag(Role.NOISE, True),
    "update_stats": Flag(Role.STATISTICS, True),
}
KEY_PARAMETERS = ("key", "rng", "rngs")
_EMPTY = inspect.Parameter.empty


class Mode(NamedTuple):
    """The arguments of one call to a lifted network, and what `padding` derives from them.

    Attributes:
        pass_mask: whether the root module's `mask` parameter receives `mask`.
        find_example_axis: `(layer path, input shape) ->` the axis that indexes examples, or `None`.
        freeze_batch_norm: stock batch norm uses its stored statistics even with `train`.
        initializing: missing flags are filled in, and given ones are left unchanged.
    """

    train: bool = False
    key: Key | None = None
    mask: jax.Array | None = None
    max_momentum: Momentum | None = None
    pass_mask: bool = False
    find_example_axis: ExampleAxisFinder = lambda path, shape: 0
    freeze_batch_norm: bool = False
    initializing: bool = False


class Layer(NamedTuple):
    """A module instance during one call.

    Attributes:
        role: what every flag of a stock layer controls; `None` for other modules.
        get_state: returns the layer's own state, given the call's arguments or its result.
        key_parameter: the name of the framework's optional random key parameter.
        wrap_key: converts a key to what a `rngs` parameter takes.
    """

    module: Module
    path: ModulePath
    role: Role | None
    get_state: Callable[[PyTree], PyTree]
    flag_names: Collection[str] = MODE_FLAGS.keys()
    key_parameter: str | None = None
    wrap_key: Callable[[Key], object] = lambda key: key


class Adapter(NamedTuple):
    """The framework-specific functions that `lift` builds a `Network` from.

    Attributes:
        run: `(params, state, inputs, controller) -> (outputs, state)`.
        can_mix_examples: `(params, state, inputs) ->` false if only stock batch norm makes
            one example's output depend on other examples.
    """

    init: Callable[[Key, PyTree], tuple[Params, ModelState]]
    run: Callable[[Params, ModelState, PyTree, "ModeController"], tuple[PyTree, ModelState]]
    find_normalization: Callable[[PyTree], PyTree] | None = None
    can_mix_examples: Callable[[Params, ModelState, PyTree], bool] = lambda *_: True


def get_input_signature(inputs: PyTree) -> Hashable:
    """Returns the structure, shapes and dtypes of `inputs`, without the number of examples."""
    specs, structure = jax.tree.flatten(examples.make_example_spec(inputs, 0))
    return structure, *((spec.shape, spec.dtype) for spec in specs)


def get_parameters(function: object) -> ParameterByName:
    """Returns the named parameters of `function`; none if it is not callable."""
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def get_call_parameters(module: Module) -> ParameterByName:
    """Returns the named parameters of `module.__call__`."""
    return get_parameters(type(module).__call__) if callable(module) else {}


def get_layer_role(
    module: Module, batch_norms: tuple[type, ...], noise_layers: tuple[type, ...]
) -> Role | None:
    """Returns what the flags of a stock layer control, or `None` for any other module."""
    if isinstance(module, batch_norms):
        return Role.STATISTICS
    return Role.NOISE if isinstance(module, noise_layers) else None


def mark_layer_params(params: Params, layer_paths: Collection[ModulePath]) -> PyTree:
    """Returns booleans in the structure of Flax `params`, true for the layers at `layer_paths`."""

    def is_layer_param(path: KeyPath, _: object) -> bool:
        names = tuple(entry.key for entry in path if isinstance(entry, DictKey))
        return names[:-1] in layer_paths

    return jax.tree.map_with_path(is_layer_param, params)


def _has_call_parameter(module: Module, name: str) -> bool:
    methods = (vars(base).get("__call__") for base in type(module).__mro__)
    return any(name in get_parameters(method) for method in methods)


def _is_bool(value: object) -> bool:
    return isinstance(value, bool | np.bool_)


@contextlib.contextmanager
def override_attributes(module: Module, **values: object) -> Iterator[None]:
    """Temporarily sets attributes of a module that the adapter owns, even of a frozen dataclass."""
    previous_values = {name: vars(module)[name] for name in values}
    module.__dict__.update(values)
    try:
        yield
    finally:
        module.__dict__.update(previous_values)


@dataclasses.dataclass(eq=False)
class ModeController:
    """Sets the flags, keys and masks of the layers during one pass through a model.

    Attributes:
        has_statistics: whether the model has floating-point state.
        use_constant_key: without `mode.key`, key parameters receive a constant instead of `None`.
        first_pass: a pass with the model's flags in training mode; see `run_in_mode`.
        training_requests: for each `FlagId`, whether the model requested training mode.
        statistics_paths: the layers with flags that updated their own floating-point state.
        noise_requested: whether anything but a stock layer applied noise without `mode.key`.
        passed_none_key: whether a key parameter received `None`.
    """

    mode: Mode
    has_statistics: bool
    use_constant_key: bool = False
    first_pass: "ModeController | None" = None
    training_requests: dict[FlagId, bool] = dataclasses.field(default_factory=dict)
    statistics_paths: set[ModulePath] = dataclasses.field(default_factory=set)
    noise_requested: bool = False
    passed_none_key: bool = False

    def __post_init__(self) -> None:
        self._flagged_callers: list[Layer] = []
        self._call_counts: collections.Counter[ModulePath] = collections.Counter()
        self._key_count = 0

    def reset_counters(self) -> "ModeController":
        """Resets the counters, in order to repeat the pass."""
        self._call_counts.clear()
        self._key_count = 0
        return self

    def set_attributes(self, layer: Layer) -> None:
        """Sets the flags that `layer` holds as attributes."""
        for name in vars(layer.module).keys() & layer.flag_names:
            value, flag = vars(layer.module)[name], MODE_FLAGS[name]
            if _is_bool(value) and not self.mode.initializing:
                requests_training = value == flag.training_value or self._is_default_flag(
                    layer, name, value
                )
            elif value is None and not _has_call_parameter(layer.module, name):
                requests_training = True
            else:
                continue
            layer.module.__dict__[name] = self._resolve_flag(layer, name, None, requests_training)

    def call_layer[Result](
        self,
        layer: Layer,
        method: Callable[..., Result],
        args: tuple[object, ...],
        kwargs: ArgumentByName,
        is_root: bool,
    ) -> Result:
        """Calls `method` with the flags, key and mask that the mode requires."""
        bound_arguments = inspect.signature(method).bind_partial(*args, **kwargs)
        parameters, arguments = get_parameters(method), bound_arguments.arguments
        flags = self._resolve_flag_arguments(layer, parameters, arguments)
        attributes = {
            name: value
            for name, value in vars(layer.module).items()
            if name in MODE_FLAGS and _is_bool(value)
        }
        training_modes = [
            value == MODE_FLAGS[name].training_value for name, value in (attributes | flags).items()
        ]
        updates = flags | self._resolve_keys(
            layer, parameters, arguments, is_root, any(training_modes)
        )
        takes_mask = is_root and "mask" in parameters and "mask" not in arguments
        if takes_mask and (self.mode.pass_mask or parameters["mask"].default is _EMPTY):
            updates["mask"] = self.mode.mask if self.mode.pass_mask else None
        if updates:
            arguments.update(updates)
            args, kwargs = bound_arguments.args, bound_arguments.kwargs
        if not training_modes:
            return method(*args, **kwargs)
        old_state = jax.tree.leaves(layer.get_state((args, kwargs)))
        self._flagged_callers.append(layer)
        try:
            result = method(*args, **kwargs)
        finally:
            self._flagged_callers.pop()
        pairs = zip(old_state, jax.tree.leaves(layer.get_state(result)), strict=False)
        if any(trees.is_inexact(old) and new is not old for old, new in pairs):
            self.statistics_paths.add(layer.path)
        return result

    def record_random_draw(self) -> None:
        """Records that the current layer drew from a random stream."""
        if self.mode.key is not None:
            return
        self.noise_requested = True
        if self.first_pass and self._flagged_callers:
            layer = self._flagged_callers[-1]
            if layer.path in self.first_pass.statistics_paths:
                raise InputError(
                    "Expected separate mode flags for statistics and noise, because testing needs "
                    f"batch statistics without noise; got {type(layer.module).__name__} at "
                    f"{layer.path}, which both updates statistics and draws random numbers. "
                    "Move the noise or the statistics into a submodule with its own mode flag."
                )

    def create_key(self) -> jax.Array:
        """Returns a new key, derived from a constant if `mode.key` is `None`."""
        self._key_count += 1
        key = jax.random.key(0) if self.mode.key is None else self.mode.key
        # Counting down avoids the indices of `split(key)`, which the model may use.
        return jax.random.fold_in(key, 2**31 - self._key_count)

    def limit_momentum(self, momentum: Momentum, apply_maximum: bool = True) -> Momentum:
        """Returns the weight of the old statistics: 1 for a batch that is all padding."""
        if apply_maximum and self.mode.max_momentum is not None:
            momentum = jnp.minimum(momentum, self.mode.max_momentum)
        return momentum if self.mode.mask is None else jnp.where(self.mode.mask.any(), momentum, 1)

    def get_example_mask(self, layer: Layer, shape: Shape) -> jax.Array | None:
        """Broadcasts `mode.mask` to `shape`, up to and including the axis of the examples."""
        if (mask := self.mode.mask) is None:
            return None
        if (axis := self.mode.find_example_axis(layer.path, shape)) is None:
            if getattr(layer.module, "axis_name", None) is None:
                return None
            raise InputError(
                f"Expected the input of the batch norm at {layer.path} to have an axis of "
                f"examples, in order to exclude padding; got shape {shape}. Apply the layer to "
                "the whole batch, outside `vmap`."
            )
        # The statistics of zero examples would be NaN; `limit_momentum` discards them.
        mask = jnp.repeat(mask | ~mask.any(), shape[axis] // len(mask))
        return jnp.broadcast_to(mask, shape[: axis + 1])

    def combine_masks(self, layer: Layer, shape: Shape, mask: jax.Array | None) -> jax.Array | None:
        """Excludes padding from `mask`, the elementwise mask of a Flax batch norm."""
        if (example_mask := self.get_example_mask(layer, shape)) is None:
            return mask
        example_mask = jnp.expand_dims(example_mask, range(example_mask.ndim, len(shape)))
        example_mask = jnp.broadcast_to(example_mask, shape)
        if mask is None:
            return example_mask
        combined_mask = example_mask & jnp.broadcast_to(mask, shape).astype(bool)
        return combined_mask | ~combined_mask.any()

    def _is_default_flag(self, layer: Layer, name: str, value: bool) -> bool:
        """Returns whether a flag attribute is in evaluation mode only by its default value."""
        parameter = get_parameters(type(layer.module).__init__).get(name)
        if parameter is None or parameter.default is not value or name == "enable_dropout":
            return False
        # An explicit `Backbone(train=False)` is indistinguishable, and must stay frozen.
        is_safe = MODE_FLAGS[name].role is Role.NOISE or not self.has_statistics
        return not layer.path or (is_safe and not self._flagged_callers)

    def _resolve_flag_arguments(
        self, layer: Layer, parameters: ParameterByName, arguments: ArgumentByName
    ) -> dict[str, bool]:
        """Returns the value to pass for each mode flag among `parameters`."""
        self._call_counts[layer.path] += 1
        flags = {}
        for name in parameters.keys() & layer.flag_names:
            value = arguments.get(name, parameters[name].default)
            if value is None and _is_bool(vars(layer.module).get(name)):
                continue
            if name not in arguments and not self._flagged_callers and _is_bool(value):
                # A caller with its own flag omits this one deliberately; others cannot pass it.
                value = None
            if value is None or value is _EMPTY:
                requests_training = True
            elif _is_bool(value) and not self.mode.initializing:
                requests_training = value == MODE_FLAGS[name].training_value
            else:
                continue
            requests_training &= self.training_requests.get((layer.path, name, None), True)
            flags[name] = self._resolve_flag(
                layer, name, self._call_counts[layer.path], requests_training
            )
        return flags

    def _resolve_keys(
        self,
        layer: Layer,
        parameters: ParameterByName,
        arguments: ArgumentByName,
        is_root: bool,
        is_training: bool,
    ) -> ArgumentByName:
        """Returns a value for each key parameter that the caller left without one."""
        keys: ArgumentByName = {}
        has_key = self.mode.key is not None
        for name in (name for name in KEY_PARAMETERS if name in parameters):
            is_missing = name not in arguments and (is_root or parameters[name].default is _EMPTY)
            has_no_source = arguments.get(name) is None and vars(layer.module).get(name) is None
            is_needed = has_key and is_training and name == layer.key_parameter and has_no_source
            if not (is_missing or is_needed):
                continue
            if has_key or self.use_constant_key:
                root_key = self.mode.key if is_root else None
                key = self.create_key() if root_key is None else root_key
                keys[name] = layer.wrap_key(key) if name == "rngs" else key
            else:
                keys[name], self.passed_none_key = None, True
        return keys

    def _resolve_flag(
        self, layer: Layer, name: str, call_index: int | None, requests_training: bool
    ) -> bool:
        """Returns the value of flag `name`: training mode if it is requested and allowed."""
        flag_id = (layer.path, name, call_index)
        if self.first_pass:
            requests_training = self.first_pass.training_requests.get(flag_id, requests_training)
        requests_training = self.training_requests.setdefault(flag_id, bool(requests_training))
        return (requests_training and self._allows_training(layer, name)) == MODE_FLAGS[
            name
        ].training_value

    def _allows_training(self, layer: Layer, name: str) -> bool:
        """Returns whether `mode` permits training mode for flag `name` of `layer`."""
        train, has_key = bool(self.mode.train), self.mode.key is not None
        role = layer.role or MODE_FLAGS[name].role
        if role is Role.STATISTICS:
            return train and not (layer.role and self.mode.freeze_batch_norm)
        if train == has_key or layer.role or (role is Role.NOISE and not self.has_statistics):
            return has_key
        if self.first_pass:
            return train if layer.path in self.first_pass.statistics_paths else has_key
        # Models also pass `deterministic` to batch norm, which would then appear frozen.
        self.noise_requested |= role is Role.NOISE
        return True


def run_in_mode[Result](
    run: Callable[[Params, ModelState, PyTree, ModeController], Result],
    params: Params,
    state: ModelState,
    inputs: PyTree,
    mode: Mode,
) -> Result:
    """Calls an adapter's `run`, twice if one pass cannot separate statistics from noise.

    The first pass has the model's own flags in training mode, which identifies frozen layers and
    those that update statistics. If it applied noise without a key, a second pass keeps only the
    latter in training mode. Under `jit`, the compiler removes the unused pass.
    """
    has_statistics = has_inexact_leaf(state)
    controller = ModeController(mode, has_statistics)
    try:
        result = run(params, state, inputs, controller)
    except Exception:
        # Many modules split their key even in evaluation mode, and each fails differently on None.
        if not controller.passed_none_key:
            raise
        controller = ModeController(mode, has_statistics, use_constant_key=True)
        result = run(params, state, inputs, controller)
    is_noisy = controller.noise_requested or controller.use_constant_key
    if mode.train != (mode.key is not None) and (is_noisy or not mode.train):
        second_pass = ModeController(mode, has_statistics, controller.use_constant_key, controller)
        return run(params, state, inputs, second_pass)
    return result
