"""The linear solve of an implicit derivative, its options, and the checks on its result."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import optax
from jax.scipy.sparse.linalg import cg, gmres

from metajax import tracing
from metajax.types import InputError, Leaf

type Solver = Literal["cg", "gmres"]
type FailurePolicy = Literal["auto", "nan", "raise", "ignore"]
type Vector = list[jax.Array]
"""Real arrays of at least 32 bits, one for each leaf of the solution."""
type LinearOperator = Callable[[Vector], Vector]
type Scalar = float | jax.Array

_GMRES_RESTART = 50  # GMRES stores this many vectors.
# Rounding explains a larger relative residual only if the system is numerically singular.
# A second attempt is slightly damped, which hides small eigenvalues, so its limit is lower.
_MAX_ROUNDING_RESIDUALS = (0.03, 0.001)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImplicitOptions:
    """The linear solver, tolerances and failure policy of `adapt(..., implicit=options)`.

    With `H` the Hessian of the loss in the weights, and `values` anything else that it reads::

        (H + damping * I) @ d(weights) = -d(grad(loss)) / d(values) @ d(values)

    A derivative fails if the weights are not at a minimum, or if this system is not solved.

    Attributes:
        solver: `"cg"`, conjugate gradients, for a minimum; or `"gmres"`, which also accepts a
            saddle point, and the asymmetric Jacobian of a surrogate gradient.
        solver_tolerance: the relative residual at which the linear solve stops. By default about
            1e-6 in float32, 1e-10 in float64 and 1e-2 in 16 bits.
        max_iterations: the iteration limit of a linear solve.
        damping: added to the Hessian's diagonal. It biases the derivative towards zero.
        solution_tolerance: the largest accepted length of the Newton step that remains, relative
            to the scale of the weights. `math.inf` omits this check and its linear solve.
        on_failure: `"nan"` makes a failed derivative NaN. `"raise"` raises an error with the cause,
            from a host callback, which prevents `jax.export` and persistent compilation caching.
            `"auto"` is `"raise"` in eager code or with `jax_debug_nans`, and otherwise `"nan"`.
            `"ignore"` checks nothing, and returns the solver's last iterate.

    Examples:
        >>> import metajax
        >>> metajax.ImplicitOptions(damping=1e-3, on_failure="raise").solver
        'cg'
    """

    solver: Solver = "cg"
    solver_tolerance: float | None = None
    max_iterations: int = 1000
    damping: Scalar = 0.0
    solution_tolerance: float = 0.01
    on_failure: FailurePolicy = "auto"

    def __post_init__(self) -> None:
        def require(name: str, is_valid: bool, expected: str) -> None:
            if not is_valid:
                raise InputError(f"Expected {name} to be {expected}; got {getattr(self, name)!r}.")

        def is_in_range(value: object, minimum: float, limit: float) -> bool:
            is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            return is_scalar and minimum <= float(value) < limit  # type: ignore[arg-type]

        for name, alias in (("solver", Solver), ("on_failure", FailurePolicy)):
            choices = get_args(alias.__value__)
            require(name, getattr(self, name) in choices, f"one of {choices}")
        tolerance, count = self.solver_tolerance, self.max_iterations
        is_valid = tolerance is None or is_in_range(tolerance, 0, 1)
        require("solver_tolerance", is_valid, "None or a number in [0, 1)")
        is_valid = is_in_range(count, 1, math.inf) and count == int(count)
        require("max_iterations", is_valid, "a positive integer")
        is_valid = not tracing.is_concrete(self.damping) or is_in_range(self.damping, 0, math.inf)
        require("damping", is_valid, "a finite, non-negative scalar")
        tolerance = self.solution_tolerance
        is_valid = is_in_range(tolerance, 0, math.inf) or tolerance == math.inf
        require("solution_tolerance", is_valid, "a non-negative number")


class Candidate(NamedTuple):
    """The weights whose optimality is checked, and the loss around them."""

    weights: Vector
    start: Vector
    loss: jax.Array
    gradient: Vector
    perturbed_gradient: Vector  # At other values of the variables that are differentiated.


class _LinearSolution(NamedTuple):
    """The result of a linear solve, and its relative residual."""

    value: Vector
    residual: jax.Array
    is_solved: jax.Array


def _divide(numerator: Scalar, denominator: jax.Array) -> jax.Array:
    return numerator / jnp.where(denominator == 0, 1, denominator)


@jax.jit
def _compute_norm(vector: Vector) -> jax.Array:
    """Returns the Euclidean norm, without underflow or overflow in the squares."""
    scale = functools.reduce(jnp.maximum, [jnp.abs(x).max(initial=0) for x in vector])
    return scale * optax.tree.norm([_divide(x, scale) for x in vector])


@jax.jit
def _compute_dot(first: Vector, second: Vector) -> jax.Array:
    return jnp.asarray(sum((a * b).sum() for a, b in zip(first, second, strict=True)))


def sample_like(vector: Vector) -> Vector:
    """Returns fixed pseudo-random arrays with the types of `vector`, from one random draw."""
    samples = jax.random.uniform(jax.random.key(0), (max(x.size for x in vector),), minval=-1)
    return [
        jnp.zeros_like(x) + jnp.roll(samples, index)[: x.size].reshape(x.shape).astype(x.dtype)
        for index, x in enumerate(vector)
    ]


def _get_tolerance(options: ImplicitOptions, epsilon: float) -> float:
    default_tolerance = min(max(8 * epsilon, 1e-10), 1e-2)
    return default_tolerance if options.solver_tolerance is None else options.solver_tolerance


def _run_solver(
    operator: LinearOperator,
    rhs: Vector,
    options: ImplicitOptions,
    damping: Scalar,
    tolerance: Scalar,
) -> Vector:
    """Solves `(operator + damping * I) x = rhs` up to the relative residual `tolerance`."""

    def apply_damped(vector: Vector) -> Vector:
        pairs = zip(operator(vector), vector, strict=True)
        return [(product + damping * x).astype(x.dtype) for product, x in pairs]

    iteration_count = int(options.max_iterations)
    # Under `shard_map`, JAX's solvers fail on the default `atol`, which does not vary over devices.
    tolerances = {"tol": tolerance, "atol": jnp.zeros_like(rhs[0], shape=())}
    if options.solver == "cg":
        return cg(apply_damped, rhs, **tolerances, maxiter=iteration_count)[0]
    restart = min(iteration_count, _GMRES_RESTART)
    cycle_count = math.ceil(iteration_count / restart)
    return gmres(
        apply_damped,
        rhs,
        **tolerances,
        restart=restart,
        maxiter=cycle_count,
        solve_method="incremental",
    )[0]


def _solve_and_measure(
    apply_hessian: LinearOperator,
    rhs: Vector,
    options: ImplicitOptions,
    epsilon: float,
    curvature: jax.Array,
    rhs_error: Scalar = 0.0,
) -> _LinearSolution:
    """Solves the system up to `rhs_error`, and tests the true residual, which JAX omits."""

    def apply_if_convex(vector: Vector) -> Vector:
        product = apply_hessian(vector)
        shift = options.damping + math.sqrt(epsilon) * curvature
        is_convex = _compute_dot(vector, product) >= -shift * _compute_dot(vector, vector)
        return [jnp.where(is_convex, x, jnp.nan) for x in product]

    operator = apply_if_convex if options.solver == "cg" else apply_hessian
    norm = _compute_norm(rhs)
    unit_rhs = [_divide(x, norm).astype(x.dtype) for x in rhs]
    tolerance = jnp.maximum(_get_tolerance(options, epsilon), _divide(rhs_error, norm))

    def run_attempt(carry: tuple[jax.Array, _LinearSolution]) -> tuple[jax.Array, _LinearSolution]:
        index, _ = carry
        # Rounding leaves a part of `rhs` in a null space, where an undamped solver can diverge.
        damping = options.damping + index * 10 * epsilon * curvature
        value = _run_solver(operator, unit_rhs, options, damping, tolerance)
        triples = zip(apply_hessian(value), value, unit_rhs, strict=True)
        residual = _compute_norm([h + options.damping * x - b for h, x, b in triples])
        rounding = 100 * epsilon * (1 + curvature * _compute_norm(value))
        limit = jnp.array(_MAX_ROUNDING_RESIDUALS)[index]
        is_solved = residual <= 2 * tolerance + jnp.minimum(rounding, limit)
        return index + 1, _LinearSolution(value, residual, is_solved)

    _, solution = jax.lax.while_loop(
        lambda carry: (carry[0] < len(_MAX_ROUNDING_RESIDUALS)) & ~carry[1].is_solved,
        run_attempt,
        (jnp.int32(0), _LinearSolution(unit_rhs, norm, jnp.zeros_like(norm, bool))),
    )
    return solution._replace(value=[(x * norm).astype(x.dtype) for x in solution.value])


def _raise_failure(
    options: ImplicitOptions,
    is_failed: Leaf,
    is_finite: Leaf,
    distance: Leaf,
    max_distance: Leaf,
    residual: Leaf,
) -> None:
    if not is_failed:
        return
    if not is_finite:
        raise InputError(
            "The implicit derivative needs a solved inner problem. Expected a finite inner loss "
            "and gradient; got NaN or infinity. Reduce the learning rate, or check the batch."
        )
    if distance > max_distance:
        raise InputError(
            "The implicit derivative needs a solved inner problem. Expected the weights within "
            f"{max_distance:.3g} of a minimum (solution_tolerance={options.solution_tolerance}); "
            f"got an estimated distance of {distance:.3g}. Increase steps, change the learning "
            "rate, or use optimizer=optax.lbfgs(). If the loss has no minimum, add a penalty."
        )
    raise InputError(
        f"The implicit derivative's linear solve failed. Expected solver={options.solver!r} to "
        f"converge in max_iterations={options.max_iterations}; got a relative residual of "
        f"{residual:.3g}. Either that limit is too low, or the Hessian is ill-conditioned, is "
        "singular or has negative curvature. Increase steps, add a penalty to the loss, or set "
        "max_iterations or damping in ImplicitOptions; for a saddle point, set solver='gmres'."
    )


def solve_system(
    apply_hessian: LinearOperator,
    rhs: Vector,
    *,
    candidate: Candidate,
    options: ImplicitOptions,
    epsilon: float,
    is_cotangent: bool = False,
) -> Vector:
    """Solves `(H + damping * I) x = rhs`, and applies `options.on_failure` if `x` is unreliable.

    Args:
        epsilon: the machine epsilon of the least precise weight.
    """
    apply_hessian = jax.jit(apply_hessian)  # Its many uses then share one trace.
    if options.on_failure == "ignore":
        tolerance = _get_tolerance(options, epsilon)
        return _run_solver(apply_hessian, rhs, options, options.damping, tolerance)
    probe = sample_like(candidate.weights)
    product = apply_hessian(probe)
    triples = zip(product, candidate.gradient, candidate.perturbed_gradient, strict=True)
    is_used = [(a != 0) | (b != 0) | (c != 0) for a, b, c in triples]

    def drop_unused(vector: Vector) -> Vector:
        # A weight that the loss ignores has a zero derivative, and must not set the scale.
        return [jnp.where(mask, x, 0) for mask, x in zip(is_used, vector, strict=True)]

    # The root mean square of the eigenvalues.
    curvature = _divide(_compute_norm(product), _compute_norm(drop_unused(probe)))
    rhs = drop_unused(rhs)
    result, residual, is_valid = _solve_and_measure(apply_hessian, rhs, options, epsilon, curvature)
    distance = max_distance = jnp.zeros(())
    if options.solution_tolerance < math.inf:
        weight_norm = _compute_norm(drop_unused(candidate.weights))
        displacement = _compute_norm(
            drop_unused(optax.tree.sub(candidate.weights, candidate.start))
        )
        doubling_distance = jnp.sqrt(_divide(2 * jnp.abs(candidate.loss), curvature))
        resolution = 2 * epsilon * (weight_norm + doubling_distance)

        def compute_limit(scale: jax.Array) -> jax.Array:
            # The displacement is the only scale of a solution at the origin.
            return options.solution_tolerance * jnp.maximum(scale, displacement / 1000) + resolution

        # An error that is small beside the weights can still change the loss's residuals entirely.
        scale = jnp.maximum(doubling_distance, displacement / 10)
        max_distance = compute_limit(jnp.clip(scale, weight_norm / 100, weight_norm))
        newton_step = _solve_and_measure(
            apply_hessian, candidate.gradient, options, epsilon, curvature, curvature * resolution
        )
        distance = _compute_norm(newton_step.value)
        if is_cotangent:
            # If the outer loss is the inner one, `rhs` is a multiple of the gradient. That is
            # rounding error, which has no solution if the Hessian is singular.
            norms = _compute_norm(rhs), _compute_norm(candidate.gradient)
            cosine = _compute_dot(rhs, candidate.gradient) / norms[0] / norms[1]
            is_noise = ~is_valid & (abs(cosine) > 0.99) & (norms[0] < 1000 * curvature * resolution)
            pairs = zip(newton_step.value, result, strict=True)
            result = [jnp.where(is_noise, cosine * norms[0] / norms[1] * a, b) for a, b in pairs]
            is_valid |= is_noise
        # That solve stops at the gradient's rounding error. The step's component along `rhs` is
        # known without that limit, because `rhs @ inv(H) @ gradient = result @ gradient`.
        component = jnp.abs(_divide(_compute_dot(result, candidate.gradient), _compute_norm(rhs)))
        is_distant = is_valid & (component > compute_limit(weight_norm))
        distance = jnp.where(is_distant, jnp.fmax(distance, component), distance)
        residual = jnp.where(newton_step.is_solved, residual, newton_step.residual)
        is_valid &= newton_step.is_solved & (distance <= max_distance)
    # After divergence, an overflow would make the limit on the distance infinite.
    is_finite = jnp.isfinite(_compute_norm(candidate.gradient) + candidate.loss + max_distance)
    is_valid &= is_finite
    if is_cotangent:  # The objective does not use this solution, as with a padded task.
        is_valid |= _compute_norm(rhs) == 0
    if options.on_failure == "raise":
        report = functools.partial(_raise_failure, dataclasses.replace(options, damping=0.0))
        jax.debug.callback(report, ~is_valid, is_finite, distance, max_distance, residual)
    return [jnp.where(is_valid, x, jnp.nan) for x in result]
