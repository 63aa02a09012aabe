"""Chooses how a loop of gradient steps is differentiated, from the program of its loss."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from metajax import trees
from metajax.autodiff import forward_over_reverse, hoisting, scans
from metajax.autodiff.cpu_rewrites import call_with_fast_convolutions
from metajax.types import ModelState, OptimizerState, PyTree

type StepLossFn = Callable[[list[jax.Array], ModelState, jax.Array], tuple[jax.Array, PyTree]]
"""`(weights, state, index) -> (scalar, (state, *aux))`."""
type ScanFn = Callable[[scans.StepFn, PyTree, range], tuple[PyTree, PyTree]]

# Segments cost one more gradient per step. They start at this many steps if activations outweigh
# the weights, where they keep the memory of a short loop, and otherwise at the second count.
_MIN_SEGMENTED_STEPS = 20
_MIN_SEGMENTED_STEPS_WITH_LARGE_WEIGHTS = 100
_MIN_SEGMENTED_BYTES = 2**16  # A smaller trajectory is not worth that gradient.


class Strategy(NamedTuple):
    """The functions from which a loop is built. All strategies compute the same derivatives.

    Attributes:
        loss_fn: the loss of a step.
        value_and_grad: `jax.value_and_grad(loss_fn, has_aux=True)`, or an equivalent.
        scan: `scans.scan_steps`, or an equivalent.
    """

    loss_fn: StepLossFn
    value_and_grad: Callable[..., PyTree]
    scan: ScanFn


def _count_bytes(arrays: PyTree) -> int:
    """Returns the size of `arrays`; an axis that `jax.export` leaves symbolic counts as 1."""
    return sum(
        math.prod(size for size in x.shape if isinstance(size, int)) * x.dtype.itemsize
        for x in jax.tree.leaves(arrays)
        if trees.is_inexact(x)
    )


def _count_activation_bytes(loss_fn: StepLossFn, weights: list[jax.Array], *args: PyTree) -> int:
    """Returns the size of what the forward pass of `loss_fn` computes for its backward pass."""
    jaxpr = jax.make_jaxpr(lambda x: jax.vjp(lambda x: loss_fn(x, *args)[0], x)[1])(weights).jaxpr
    residuals = {x for x in jaxpr.outvars if isinstance(x, Var)} - {*jaxpr.invars, *jaxpr.constvars}
    return _count_bytes([residual.aval for residual in residuals])


def _describe_types(tree: PyTree) -> PyTree:
    return jax.tree.flatten(jax.tree.map(lambda x: (jnp.shape(x), jnp.result_type(x)), tree))


def _make_strategy(
    loss_fn: StepLossFn, scan: ScanFn, *, remat: bool, uses_forward_mode: bool = False
) -> Strategy:
    def scan_with_remat(run_step: scans.StepFn, *args: Any) -> tuple[PyTree, PyTree]:
        return scan(jax.checkpoint(run_step, prevent_cse=False), *args)

    value_and_grad = (
        functools.partial(forward_over_reverse.compute_value_and_gradient, loss_fn)
        if uses_forward_mode
        else jax.value_and_grad(loss_fn, has_aux=True)
    )
    return Strategy(loss_fn, value_and_grad, scan_with_remat if remat else scan)


def choose_strategy(
    loss_fn: StepLossFn,
    weights: list[jax.Array],
    state: ModelState,
    opt_state: OptimizerState,
    steps: int,
    *,
    is_exact: bool,
    remat: bool,
) -> Strategy:
    """Returns a strategy that stores activations only if they are small, or for a single step.

    Args:
        is_exact: whether a derivative of the loop includes second derivatives of `loss_fn`.
        remat: whether the backward pass recomputes each step, whatever that costs.
    """
    if steps == 1 and not remat:  # No other step runs before the activations are needed.

        def compute_single_loss(
            weights: list[jax.Array], *args: PyTree
        ) -> tuple[jax.Array, PyTree]:
            return call_with_fast_convolutions(lambda: loss_fn(weights, *args), weights)

        return _make_strategy(compute_single_loss, scans.run_single_step, remat=False)
    arguments = weights, state, jnp.zeros((), int)
    program, shapes = jax.make_jaxpr(loss_fn, return_shape=True)(*arguments)
    # `scan` traces its body again if the state changes its dtype, so `program` would not apply.
    is_state_promoted = _describe_types(shapes[1][0]) != _describe_types(state)
    if is_state_promoted or scans.has_side_effects(program):
        return _make_strategy(loss_fn, scans.scan_steps, remat=remat)
    evaluate = hoisting.hoist_invariants(program)

    def compute_loss(*arguments: PyTree) -> tuple[jax.Array, PyTree]:
        return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(*jax.tree.leaves(arguments)))

    if not is_exact:
        return _make_strategy(compute_loss, scans.scan_steps, remat=remat)
    activation_bytes = _count_activation_bytes(compute_loss, *arguments)
    stored_bytes = steps * _count_bytes((weights, state, opt_state))
    if activation_bytes > _count_bytes(weights):
        # A step's backward pass holds about twice its activations; the rest stays under half that.
        is_segmented = steps >= _MIN_SEGMENTED_STEPS and stored_bytes > 0.75 * activation_bytes
        is_recomputed = True
    else:
        is_segmented, is_recomputed = steps >= _MIN_SEGMENTED_STEPS_WITH_LARGE_WEIGHTS, remat
    is_segmented &= stored_bytes > _MIN_SEGMENTED_BYTES
    uses_forward_mode = is_recomputed and forward_over_reverse.supports_program(program)
    return _make_strategy(
        compute_loss,
        scans.scan_in_segments if is_segmented else scans.scan_steps,
        remat=remat or (is_recomputed and not uses_forward_mode),
        uses_forward_mode=uses_forward_mode,
    )
