"""The Crammer-Singer multi-class SVM, solved by a primal-dual interior-point method."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from metajax.learners.svm_systems import build_system

# The fraction of the distance to the feasible region's boundary that one step may cover.
_BOUNDARY_FRACTION = 0.99
# The derivative treats a constraint as half active if its slack is near the root of the mean
# duality gap. A gap of float32's epsilon makes that an error of several percent at 20 ways.
_MAX_FINAL_GAP = 1e-13


class _SolverState(NamedTuple):
    """An interior-point iterate. `kernel` is `(features, ways)`; the rest, `(examples, ways)`."""

    iteration: int | jax.Array
    alpha: jax.Array
    kernel: jax.Array
    slack: jax.Array
    dual: jax.Array


def solve_svm(
    features: jax.Array,
    ridges: jax.Array,
    one_hot: jax.Array,
    cost: float | jax.Array,
) -> jax.Array:
    """Minimises `tr(A.T @ (features @ features.T + diag(ridges)) @ A) / 2 - tr(one_hot.T @ A)`.

    The constraints are `A <= cost * one_hot`, and that each row of `A` sums to zero. First
    derivatives come from the optimality conditions, not the iterations.

    Args:
        features: `(examples, features)`.
        ridges: `(examples,)`, positive.
        one_hot: `(examples, ways)`. A class without examples is excluded from the problem.
        cost: a scalar, or `(examples, 1)`.

    Returns:
        The `(features, ways)` kernel, `features.T @ A`.
    """
    is_present = jnp.any(one_hot, 0)
    # About 15 iterations solve a small problem. Their number grows as the root of its size.
    max_iterations = 40 + 2 * math.isqrt(len(features))
    # Rescaling keeps the solution of order one for features of any magnitude.
    gram_diagonal = (features * features).sum(1) + ridges
    solution_scale = stop_gradient(jnp.minimum(cost, 1 / gram_diagonal.mean()).min())
    feature_scale = jnp.sqrt(solution_scale)
    system = build_system(feature_scale * features, solution_scale * ridges, len(is_present))
    constant_system = stop_gradient(system)
    final_gap = min(_MAX_FINAL_GAP, float(jnp.finfo(features.dtype).eps) / 4)

    def should_continue(state: _SolverState) -> jax.Array:
        return (state.iteration < max_iterations) & ((state.slack * state.dual).mean() > final_gap)

    def run_iteration(state: _SolverState) -> _SolverState:
        iteration, alpha, kernel, slack, dual = state
        solve_newton_system = constant_system.make_solver(dual / slack, is_present)
        product, kernel_residual = constant_system.evaluate_conditions(alpha, kernel)

        def compute_newton_step(target_gap: jax.Array) -> tuple[jax.Array, ...]:
            rhs = one_hot - product - target_gap / slack
            step, kernel_step = solve_newton_system(rhs, kernel_residual)
            dual_step = (target_gap + dual * step) / slack - dual
            max_relative_decrease = jnp.maximum(step / slack, -dual_step / dual).max()
            step_size = _BOUNDARY_FRACTION / jnp.maximum(max_relative_decrease, _BOUNDARY_FRACTION)
            return step, kernel_step, dual_step, step_size

        # Mehrotra's predictor-corrector: the affine-scaling step sets the target duality gap.
        step, _, dual_step, step_size = compute_newton_step(jnp.zeros_like(slack))
        duality_gap = (slack * dual).mean()
        affine_gap = ((slack - step_size * step) * (dual + step_size * dual_step)).mean()
        target_gap = jnp.maximum(duality_gap * (affine_gap / duality_gap) ** 3, final_gap / 2)
        target_gap += step_size * step * dual_step
        step, kernel_step, dual_step, step_size = compute_newton_step(target_gap)
        return _SolverState(
            iteration + 1,
            alpha + step_size * step,
            kernel + step_size * kernel_step,
            slack - step_size * step,
            dual + step_size * dual_step,
        )

    class_mask = is_present[None].astype(features.dtype)
    alpha = (one_hot - class_mask / class_mask.sum()) / 2
    slack = cost / solution_scale * one_hot - alpha + (1 - class_mask)
    # The residual of a zero kernel is the kernel that matches `alpha`.
    zero_kernel = jnp.zeros((features.shape[1], len(is_present)), features.dtype)
    _, kernel = constant_system.evaluate_conditions(alpha, zero_kernel)
    initial_state = _SolverState(0, alpha, kernel, slack, 0.1 / slack)
    _, alpha, kernel, slack, dual = jax.lax.while_loop(
        should_continue, run_iteration, initial_state
    )
    # The steps are zero, and their derivatives solve the linearised optimality conditions.
    solve_newton_system = constant_system.make_solver(dual / slack, is_present)
    product, kernel_residual = system.evaluate_conditions(alpha, kernel)
    step, kernel_step = solve_newton_system(
        stop_gradient(product) - product, kernel_residual - stop_gradient(kernel_residual)
    )
    return feature_scale * system.compute_kernel(alpha + step, kernel + kernel_step)
