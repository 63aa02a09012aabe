"""Implicit differentiation of the solution of an inner problem."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.custom_derivatives import SymbolicZero

from metajax import tracing, trees
from metajax.implicit_solver import (
    Candidate,
    ImplicitOptions,
    LinearOperator,
    Scalar,
    Vector,
    sample_like,
    solve_system,
)
from metajax.types import Leaf, Params

__all__ = ["ImplicitOptions", "differentiate_solution"]


def _convert_to_vector(tree: Params) -> Vector:
    leaves = trees.widen_floats([jnp.asarray(x, jnp.result_type(x)) for x in jax.tree.leaves(tree)])
    return [jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x for x in leaves]


def _linearize(
    function: Callable[[Vector], tuple[Vector, jax.Array]], point: Vector
) -> tuple[LinearOperator, Vector, jax.Array]:
    """Returns the Jacobian of `function`'s first output at `point`, and both outputs.

    It transposes the pullback, because `jax.linearize` fails on a `custom_vjp` function.
    """
    output, pull_back, auxiliary = jax.vjp(function, point, has_aux=True)
    push_forward = jax.linear_transpose(pull_back, output)
    return lambda vector: push_forward((vector,))[0], output, auxiliary


def differentiate_solution(
    loss_fn: Callable[[Params], jax.Array],
    solution: Params,
    options: ImplicitOptions,
    start: Params | None = None,
) -> Params:
    """Returns `solution` with its implicit derivative in all that `loss_fn` closes over.

    Derivatives of any order follow from `grad(loss_fn)(solution) = 0`. Those that `solution` had
    are dropped. The linear solves and checks run only when the result is differentiated.

    Args:
        loss_fn: `weights -> scalar`, a deterministic function.
        solution: a pytree of real or complex floating-point leaves that minimises `loss_fn`.
        options: the solver, tolerances and failure policy.
        start: the weights before the inner steps, structured as `solution`. Their distance from
            `solution` is a scale for the check of optimality; they receive no derivative.
    """
    leaves, structure = jax.tree.flatten(solution)
    dtypes = [jnp.result_type(leaf) for leaf in leaves]
    epsilon = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    def convert_to_tree(vector: Vector) -> Params:
        return jax.tree.unflatten(
            structure,
            [
                (jax.lax.complex(*x) if jnp.issubdtype(dtype, jnp.complexfloating) else x).astype(
                    dtype
                )
                for x, dtype in zip(vector, dtypes, strict=True)
            ],
        )

    weights = jax.lax.stop_gradient(_convert_to_vector(solution))
    start = weights if start is None else jax.lax.stop_gradient(_convert_to_vector(start))
    damping = jax.lax.stop_gradient(options.damping)
    if trees.is_in_shard_map():
        # Gradients of replicated weights are summed over devices, which would mix the tasks.
        # `custom_linear_solve` needs all other operands to vary over the same axes.
        weights, start, damping = trees.match_varying_axes(
            (weights, start, damping), loss_fn(convert_to_tree(weights))
        )
    # The reduced precision of accelerators' default products would fail the checks.
    is_checked = options.on_failure != "ignore"
    with jax.default_matmul_precision("highest") if is_checked else contextlib.nullcontext():
        program = jax.make_jaxpr(lambda vector: loss_fn(convert_to_tree(vector)))(weights)
    jaxpr = program.jaxpr

    @jax.custom_jvp
    def attach_derivative(
        values: list[Leaf], weights: Vector, start: Vector, damping: Scalar
    ) -> Vector:
        return weights

    @functools.partial(attach_derivative.defjvp, symbolic_zeros=True)
    def compute_jvp(primals: tuple, tangents: tuple) -> tuple[Vector, Vector]:
        values, _, start, damping = primals
        weights = attach_derivative(*primals)  # Higher derivatives apply this rule again.
        tangent_by_index = {
            index: tangent
            for index, tangent in enumerate(tangents[0])
            if not isinstance(tangent, SymbolicZero) and jnp.result_type(tangent) != jax.float0
        }
        if not tangent_by_index:
            return weights, optax.tree.zeros_like(weights)
        variables = [jnp.asarray(values[index]) for index in tangent_by_index]

        def compute_gradient(weights: Vector, variables: list[Leaf]) -> tuple[Vector, jax.Array]:
            variable_by_index = dict(zip(tangent_by_index, variables, strict=True))
            constants = [variable_by_index.get(index, x) for index, x in enumerate(values)]
            loss, gradient = jax.value_and_grad(
                lambda vector: jax.core.eval_jaxpr(jaxpr, constants, *vector)[0]
            )(weights)
            return gradient, loss

        apply_hessian, gradient, loss = _linearize(
            lambda vector: compute_gradient(vector, variables), weights
        )
        apply_mixed, _, _ = _linearize(functools.partial(compute_gradient, weights), variables)
        variable_tangents = list(tangent_by_index.values())
        # JAX 0.7 transposes a solve only if every leaf of its right-hand side depends on a tangent.
        zero = jnp.ravel(variable_tangents[0])[:0].real.sum()
        rhs = [zero.astype(x.dtype) - x for x in apply_mixed(variable_tangents)]
        perturbed_gradient = gradient
        if is_checked:
            perturbed_variables = optax.tree.add(variables, sample_like(variables))
            perturbed_gradient, _ = compute_gradient(weights, perturbed_variables)
        policy = options.on_failure
        if policy == "auto":
            can_raise = tracing.is_concrete(primals) or jax.debug_nans.value
            policy = "raise" if can_raise else "nan"
        solve = functools.partial(
            solve_system,
            candidate=Candidate(weights, start, loss, gradient, perturbed_gradient),
            options=dataclasses.replace(options, damping=damping, on_failure=policy),
            epsilon=epsilon,
        )
        solve_transposed = functools.partial(solve, is_cotangent=True)
        return weights, jax.lax.custom_linear_solve(apply_hessian, rhs, solve, solve_transposed)

    return convert_to_tree(attach_derivative(list(program.consts), weights, start, damping))
