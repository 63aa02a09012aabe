"""Variants of `lax.scan` over step indices, which differ in what their derivative stores."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from metajax.types import PyTree

type StepFn[Carry] = Callable[[Carry, jax.Array], tuple[Carry, PyTree]]
"""`(carry, index) -> (carry, outputs)`."""


def has_side_effects(program: ClosedJaxpr) -> bool:
    """Returns whether `program` must not be repeated. JAX lists collectives as effects too."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in program.effects)


def scan_steps[Carry](
    run_step: StepFn[Carry], carry: Carry, indices: range
) -> tuple[Carry, PyTree]:
    """Returns the last carry, and each step's outputs along a leading axis."""
    return jax.lax.scan(run_step, carry, jnp.arange(indices.start, indices.stop))


def run_single_step[Carry](
    run_step: StepFn[Carry], carry: Carry, indices: range
) -> tuple[Carry, PyTree]:
    """Computes `scan_steps` for one index inline, so that XLA can fuse it with the caller."""
    carry, outputs = run_step(carry, jnp.full((), indices.start, int))
    return carry, jax.tree.map(lambda x: jnp.asarray(x)[None], outputs)


def scan_in_segments[Carry](
    run_step: StepFn[Carry], carry: Carry, indices: range
) -> tuple[Carry, PyTree]:
    """Computes `scan_steps` with a derivative that stores about `2 * sqrt(steps)` steps.

    The forward pass stores the carry at the start of each segment. The backward pass recomputes
    one segment at a time, so each step runs once more (Chen et al., 2016,
    https://arxiv.org/abs/1604.06174).
    """
    run_step = jax.jit(run_step)  # The loop then reuses the next line's trace.
    if has_side_effects(jax.make_jaxpr(run_step)(carry, jnp.zeros((), int))):
        return scan_steps(run_step, carry, indices)
    step_count, root = len(indices), math.isqrt(len(indices))
    length = min(range(root, root // 2, -1), key=lambda length: -step_count % length)
    padding = -step_count % length

    # A shorter last segment would be compiled separately. The first one is padded instead, with
    # discarded repetitions of the first step, which are finite whenever the loop is.
    def run_padded_step(carry: Carry, index: jax.Array) -> tuple[Carry, PyTree]:
        updated, outputs = run_step(carry, jnp.maximum(index, indices.start))
        is_padding = index < indices.start
        return jax.tree.map(lambda a, b: jnp.where(is_padding, a, b), carry, updated), outputs

    def run_segment(carry: Carry, segment: jax.Array) -> tuple[Carry, PyTree]:
        return jax.lax.scan(run_padded_step if padding else run_step, carry, segment)

    segments = jnp.arange(indices.start - padding, indices.stop).reshape(-1, length)
    carry, outputs = jax.lax.scan(jax.checkpoint(run_segment, prevent_cse=False), carry, segments)
    return carry, jax.tree.map(lambda x: x.reshape(segments.size, *x.shape[2:])[padding:], outputs)


def call_without_derivative[Result](function: Callable[[], Result]) -> Result:
    """Returns `function()` as a constant, even in the values that `function` closes over."""
    # Stopping only the result would still differentiate a loop, which can fail or store it.
    program, shapes = jax.make_jaxpr(function, return_shape=True)()
    leaves = jax.core.eval_jaxpr(program.jaxpr, jax.lax.stop_gradient(list(program.consts)))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
