"""Finds how a model uses the mask that excludes padding."""

from collections.abc import Callable, Hashable
from typing import TypedDict

import jax
import jax.numpy as jnp

from metajax import examples, trees
from metajax.model_wrappers.dtypes import has_inexact_leaf
from metajax.model_wrappers.modes import (
    Adapter,
    ExampleAxisFinder,
    Mode,
    Module,
    ModulePath,
    get_call_parameters,
    get_input_signature,
    run_in_mode,
)
from metajax.types import InputError, ModelState, Params, PyTree, Shape

# A prime, so that no other axis is likely to have a multiple of it as its size.
_PROBE_BATCH_SIZE = 509


class _MaskFields(TypedDict):
    """The fields of `Mode` that depend on how a model uses the example mask."""

    pass_mask: bool
    find_example_axis: ExampleAxisFinder


def make_mask_resolver(model: Module, adapter: Adapter) -> Callable[..., Mode]:
    """Returns `(params, state, inputs, mode) -> mode`, which completes a mode that has a mask."""
    has_mask_parameter = adapter.find_normalization is not None and "mask" in get_call_parameters(
        model
    )
    cache: dict[Hashable, _MaskFields] = {}

    def resolve_mask(params: Params, state: ModelState, inputs: PyTree, mode: Mode) -> Mode:
        updates_state = mode.train and has_inexact_leaf(state)
        if mode.mask is None or not (has_mask_parameter or updates_state):
            return mode
        cache_key = get_input_signature(inputs), mode.train
        if cache_key not in cache:
            pass_mask = has_mask_parameter and adapter.can_mix_examples(params, state, inputs)
            fields = _probe_shapes(adapter, params, state, inputs, mode.train, pass_mask)
            if updates_state and not fields["pass_mask"]:
                _check_no_custom_statistics(model, adapter, params, state, inputs)
            cache[cache_key] = fields
        return mode._replace(**cache[cache_key])

    return resolve_mask


def _probe_shapes(
    adapter: Adapter,
    params: Params,
    state: ModelState,
    inputs: PyTree,
    train: bool,
    pass_mask: bool,
) -> _MaskFields:
    """Returns the `Mode` fields `pass_mask` and `find_example_axis`.

    A `mask` parameter that takes an attention mask fails on a mask of `_PROBE_BATCH_SIZE` examples,
    whereas it could broadcast silently at the actual batch size.
    """
    example_axes: dict[tuple[ModulePath, int], int | None] = {}

    def record_axis(path: ModulePath, shape: Shape) -> int | None:
        matches = (axis for axis, size in enumerate(shape) if size % _PROBE_BATCH_SIZE == 0)
        return example_axes.setdefault((path, len(shape)), next(matches, None))

    def can_trace(pass_mask: bool) -> bool:
        def run_model(inputs: PyTree) -> PyTree:
            mask = jnp.ones(_PROBE_BATCH_SIZE, bool)
            mode = Mode(train, mask=mask, pass_mask=pass_mask, find_example_axis=record_axis)
            return run_in_mode(adapter.run, params, state, inputs, mode)

        try:
            jax.eval_shape(run_model, examples.make_example_spec(inputs, _PROBE_BATCH_SIZE))
        except Exception:  # The actual call raises any error that `mask` did not cause.
            return False
        return True

    if not can_trace(pass_mask) and pass_mask:
        pass_mask = not can_trace(False)
    return {
        "pass_mask": pass_mask,
        "find_example_axis": lambda path, shape: example_axes.get((path, len(shape)), 0),
    }


def _check_no_custom_statistics(
    model: Module, adapter: Adapter, params: Params, state: ModelState, inputs: PyTree
) -> None:
    """Raises `InputError` if state outside a stock batch norm depends on the inputs."""
    dependent_paths: list[str] = []

    @jax.custom_batching.custom_vmap
    def observe_state(leaves: list[jax.Array]) -> list[jax.Array]:
        return leaves

    # Under a `vmap` over the inputs, exactly the leaves that depend on them are batched.
    @observe_state.def_vmap
    def record_batched_paths(
        _: int, is_batched: list[list[bool]], leaves: list[jax.Array]
    ) -> tuple[list[jax.Array], list[bool]]:
        pairs = zip(jax.tree.leaves_with_path(state), is_batched[0], strict=True)
        dependent_paths.extend(trees.format_path(path) for (path, _), batched in pairs if batched)
        return leaves, is_batched[0]

    def compute_new_state(inputs: PyTree) -> PyTree:
        mode = Mode(train=True, freeze_batch_norm=True)
        _, new_state = run_in_mode(adapter.run, params, state, inputs, mode)
        return observe_state(jax.tree.leaves(new_state))

    stacked_inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *jnp.shape(x)), jnp.result_type(x)), inputs
    )
    jax.eval_shape(jax.vmap(compute_new_state), stacked_inputs)
    if dependent_paths:
        raise InputError(
            f"Expected {type(model).__name__}.__call__ to have a `mask` parameter of shape "
            f"(examples,), which excludes padding from the batch statistics in {dependent_paths}; "
            "got a model that takes no `mask`. Add the parameter, or sample tasks without padding."
        )
