"""Tests of implicit derivatives against closed forms and finite differences."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import metajax
from metajax import ImplicitOptions, InputError, adapt, tracing
from metajax.implicit import differentiate_solution
from tests.support import assert_trees_close, compute_finite_differences

pytestmark = pytest.mark.core

DEFAULT_OPTIONS = ImplicitOptions()


def make_ridge_problem():
    """Returns the penalty, the row weights, the inputs and the targets."""
    rng = np.random.default_rng(0)
    values = 0.7, rng.uniform(0.5, 1.5, 8), rng.normal(size=(8, 3)), rng.normal(size=8)
    return jax.tree.map(jnp.asarray, values)


def solve_ridge(penalty, row_weights, inputs, targets):
    weighted_inputs = inputs.T * row_weights[None]
    matrix = weighted_inputs @ inputs + penalty * jnp.eye(3)
    return jnp.linalg.solve(matrix, weighted_inputs @ targets)


def adapt_ridge(penalty, row_weights, inputs, targets, *, steps=300, implicit=True):
    def compute_loss(weights, batch):
        return row_weights @ (batch[0] @ weights - batch[1]) ** 2 + penalty * weights @ weights

    return adapt(
        compute_loss,
        jnp.zeros(3),
        (inputs, targets),
        optimizer=0.03,
        steps=steps,
        implicit=implicit,
    )


@functools.partial(jax.jit, static_argnames="options")
def pull_back_quadratic(hessian, minimum, weights, cotangent, start=None, options=DEFAULT_OPTIONS):
    """Returns the gradient in a linear term of the loss, which is `inv(hessian) @ cotangent`."""

    def compute_objective(linear_term):
        compute_loss = lambda w: (w - minimum) @ hessian @ (w - minimum) / 2 - linear_term @ w
        return cotangent @ differentiate_solution(compute_loss, weights, options, start)

    return jax.grad(compute_objective)(jnp.zeros_like(weights))


def pull_back_diagonal(diagonal, minimum, weights, cotangent=(1, 1), start=(0, 0), **options):
    arrays = (
        np.array(x, np.float32) for x in (np.diag(diagonal), minimum, weights, cotangent, start)
    )
    return pull_back_quadratic(*arrays, ImplicitOptions(**options))


@pytest.mark.parametrize("differentiate", [jax.jacrev, jax.jacfwd])
def test_derivatives_match_closed_form_of_weighted_ridge(float64, differentiate):
    actual, expected = (
        jax.jit(differentiate(solve, (0, 1, 2, 3)))(*make_ridge_problem())
        for solve in (adapt_ridge, solve_ridge)
    )
    assert_trees_close(actual, expected, 1e-9)


@pytest.mark.parametrize(
    ("diagonal", "minimum", "weights", "start"),
    [
        pytest.param((1, 2), (1, 1), (0.5, 0.5), (0, 0), id="halfway"),
        pytest.param((1e-15, 2e-15), (1, 1), (0.5, 0.5), (0, 0), id="small_loss"),
        pytest.param((1, 2), (1e-9, 1e-9), (5e-10, 5e-10), (0, 0), id="small_weights"),
        pytest.param((1, 1e-5), (1, 1), (1, 0), (0, 0), id="ill_conditioned"),
        pytest.param((1, 1e-9), (1, 1), (1, 0), (0, 0), id="gradient_below_rounding_error"),
        pytest.param((1, 2), (201, 201), (200.1, 200.1), (200, 200), id="far_from_origin"),
        pytest.param((1, 2), (1, 1), (np.nan, np.inf), (0, 0), id="diverged"),
        pytest.param((1, -2), (1, 1), (1, 1), (0, 0), id="saddle_point"),
        pytest.param((1, 0), (1, 1), (1, 1), (0, 0), id="singular"),
    ],
)
def test_unreliable_derivative_is_nan_in_compiled_code(diagonal, minimum, weights, start):
    assert np.isnan(pull_back_diagonal(diagonal, minimum, weights, start=start)).all()


@pytest.mark.parametrize(
    ("diagonal", "minimum", "weights", "start"),
    [
        pytest.param((1e15, 2e15), (1, 1), (1.0001, 1), (0, 0), id="large_loss"),
        pytest.param((1e-15, 2e-15), (1, 1), (1.0001, 1), (0, 0), id="small_loss"),
        pytest.param((1, 1e-6), (1, 1), (1, 1.0001), (0, 0), id="ill_conditioned"),
        pytest.param((1, 2), (1, 1), (1.00001, 1), (1.00001, 1), id="warm_start"),
        pytest.param((1, 2), (0, 0), (1e-7, 0), (1, 1), id="minimum_at_origin"),
        pytest.param((1, 2), (0, 0), (0, 0), (0, 0), id="start_at_origin"),
    ],
)
def test_solved_float32_problem_passes_checks(diagonal, minimum, weights, start):
    gradient = pull_back_diagonal(diagonal, minimum, weights, start=start)
    np.testing.assert_allclose(gradient, 1 / np.array(diagonal), rtol=1e-4)


@pytest.mark.parametrize("scale", [0.0, 1e-25, 1e25])
def test_gradient_is_linear_in_cotangent(scale):
    gradient = pull_back_diagonal((1, 2), (1, 1), (1, 1), cotangent=(scale, scale))
    np.testing.assert_allclose(gradient, [scale, scale / 2], rtol=1e-5)


def test_zero_cotangent_gives_zero_for_unsolved_problem():
    assert pull_back_diagonal((1, 2), (1, 1), (0, 0), cotangent=(0, 0)).tolist() == [0, 0]


def test_only_differentiation_adds_a_solve_and_no_host_callback_by_default():
    def list_primitives(function):
        program = tracing.trace_function(function, *make_ridge_problem())
        return " ".join(str(equation.primitive) for equation in tracing.list_equations(program))

    assert "while" not in list_primitives(adapt_ridge)
    primitives = list_primitives(jax.grad(lambda *values: adapt_ridge(*values).sum()))
    assert "while" in primitives
    assert "callback" not in primitives


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "newton"},
        {"on_failure": "warn"},
        {"solver_tolerance": 1.0},
        {"max_iterations": 0},
        {"max_iterations": 2.5},
        {"damping": -1.0},
        {"damping": "small"},
        {"solution_tolerance": math.nan},
    ],
    ids=str,
)
def test_invalid_option_raises_error_with_name_and_value(options):
    ((name, value),) = options.items()
    with pytest.raises(InputError, match=f"Expected {name} to be .*; got {value!r}"):
        ImplicitOptions(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("diagonal", "weights", "options", "expected"),
    [
        ((1, 2), (0, 0), {"on_failure": "ignore"}, (1, 0.5)),
        ((1, 2), (0, 0), {"solution_tolerance": math.inf}, (1, 0.5)),
        ((1, 2), (1, 1), {"max_iterations": 1}, (np.nan, np.nan)),
        ((1, 2), (1, 1), {"max_iterations": 1, "on_failure": "ignore"}, (2 / 3, 2 / 3)),
        ((1, 0), (1, 1), {"damping": 1.0}, (0.5, 1)),
        ((1, -2), (1, 1), {"solver": "gmres"}, (1, -0.5)),
    ],
    ids=str,
)
def test_options_change_solve_and_checks(diagonal, weights, options, expected):
    gradient = pull_back_diagonal(diagonal, (1, 1), weights, **options)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


@pytest.mark.slow
def test_eager_code_raises_unless_policy_is_nan():
    penalty, *values = make_ridge_problem()

    def compute_gradient(**options):
        return jax.grad(lambda x: adapt_ridge(x, *values, steps=2, **options).sum())(penalty)

    with pytest.raises(InputError, match=r"estimated distance of 0\.\d+\. Increase steps"):
        compute_gradient()
    assert np.isnan(compute_gradient(implicit=ImplicitOptions(on_failure="nan")))


@pytest.mark.slow
def test_raise_policy_names_cause_in_compiled_code():
    def compute_gradient(diagonal, weights):
        options = {"on_failure": "raise", "max_iterations": 1}
        return pull_back_diagonal(diagonal, (1, 1), weights, **options).tolist()

    for diagonal, weights, message in [
        ((2, 2), (0, 0), "estimated distance of 1.41"),
        ((1, 2), (1, 1), "max_iterations=1; got a relative residual of 0.333"),
        ((-1, -1), (1, 1), "negative curvature"),
        ((2, 2), (np.nan, 1), "Reduce the learning rate"),
    ]:
        with pytest.raises(Exception, match=message):  # The type depends on JAX's dispatch path.
            compute_gradient(diagonal, weights)
    assert compute_gradient((2, 2), (1, 1)) == pytest.approx([0.5, 0.5])


@pytest.mark.slow
def test_first_and_second_derivatives_match_finite_differences_on_logistic_loss(float64):
    penalty, row_weights, inputs, targets = make_ridge_problem()

    def compute_objective(values):
        def compute_loss(params, batch):
            margins = jnp.sign(targets) * (batch @ params["kernel"] + params["bias"])
            penalty_term = values[0] * jnp.cosh(params["kernel"]).sum()
            return values[1] @ jax.nn.softplus(-margins) + penalty_term

        params = {"kernel": jnp.zeros(3), "bias": 0.0}
        params = adapt(compute_loss, params, values[2], optimizer=0.2, steps=300, implicit=True)
        return jnp.sin(params["kernel"]).sum() * params["bias"]

    values = penalty, row_weights, inputs
    compute_gradient = jax.jit(jax.grad(compute_objective))
    expected = compute_finite_differences(compute_objective, values)
    assert_trees_close(compute_gradient(values), expected, 1e-7)
    compute_slope = lambda values: compute_gradient(values)[0]
    expected = compute_finite_differences(compute_slope, values)
    assert_trees_close(jax.jit(jax.grad(compute_slope))(values), expected, 1e-7)


@pytest.mark.slow
def test_tasks_stay_separate_under_vmap_and_shard_map():
    penalty, row_weights, inputs, targets = make_ridge_problem()
    task_targets = jnp.stack([targets, 2 * targets, targets[::-1]])

    def compute_gradient(solve, transform):
        def compute_losses(penalty, task_targets):
            solve_task = lambda targets: solve(penalty, row_weights, inputs, targets)
            return (jax.vmap(solve_task)(task_targets) ** 2).sum(1)

        compute_total = lambda *values: transform(compute_losses)(*values).sum()
        return jax.jit(jax.grad(compute_total, (0, 1)))(penalty, task_targets)

    shard = functools.partial(
        jax.shard_map,
        mesh=Mesh(jax.devices(), "tasks"),
        in_specs=(PartitionSpec(), PartitionSpec("tasks")),
        out_specs=PartitionSpec("tasks"),
    )
    expected = compute_gradient(solve_ridge, lambda function: function)
    assert_trees_close(compute_gradient(adapt_ridge, shard), expected, 1e-4)


@pytest.mark.slow
def test_custom_vjp_loss_has_reverse_derivative_under_vmap():
    @jax.custom_vjp
    def exponentiate(x):
        return jnp.exp(x)

    exponentiate.defvjp(lambda x: (exponentiate(x),) * 2, lambda y, cotangent: (y * cotangent,))

    def compute_logarithm(x):
        compute_loss = lambda weight: exponentiate(weight) - x * weight
        return differentiate_solution(compute_loss, jnp.log(x), DEFAULT_OPTIONS)

    compute_total = lambda x: jax.vmap(compute_logarithm)(x).sum()
    assert_trees_close(
        jax.jit(jax.grad(compute_total))(jnp.array([2.0, 4.0])), np.array([0.5, 0.25])
    )


@pytest.mark.slow
@pytest.mark.parametrize("differentiate", [jax.jacrev, jax.jacfwd])
def test_gmres_solves_asymmetric_system_of_surrogate_gradient(differentiate):
    identity = jax.custom_vjp(lambda x: x)
    matrix = np.array([[1.0, 0.5], [0.0, 1.0]], np.float32)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (matrix @ cotangent,))

    def compute_root(targets):
        compute_loss = lambda weights: ((identity(weights) - targets) ** 2).sum()
        return differentiate_solution(compute_loss, targets, ImplicitOptions(solver="gmres"))

    assert_trees_close(jax.jit(differentiate(compute_root))(jnp.ones(2)), np.eye(2))


@pytest.mark.slow
def test_softmax_null_space_and_unused_leaves_match_unrolled_gradient():
    rng = np.random.default_rng(0)
    inputs, labels = rng.normal(size=(2, 30, 2)).astype(np.float32), rng.integers(0, 3, (2, 30))

    def compute_losses(params, index):
        logits = inputs[index] @ params["kernel"] + params["bias"][None]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[index])

    def compute_objective(row_weights, **options):
        compute_loss = lambda params, _: (row_weights * compute_losses(params, 0)).mean()
        params = {"kernel": jnp.zeros((2, 3)), "bias": jnp.zeros(3), "unused": jnp.full(2, 1e6)}
        params = adapt(compute_loss, params, None, optimizer=1.0, **options)
        return compute_losses(params, 1).mean() + params["unused"].sum()

    def compute_gradient(**options):
        return jax.jit(jax.grad(functools.partial(compute_objective, **options)))(jnp.ones(30))

    assert_trees_close(
        compute_gradient(steps=500, implicit=True), compute_gradient(steps=500), 1e-6
    )
    assert np.isnan(compute_gradient(steps=2, implicit=True)).all()


@pytest.mark.slow
def test_rounding_error_in_null_space_of_small_cotangent_is_accepted():
    rng = np.random.default_rng(0)
    inputs, noise = rng.normal(size=(2, 100, 3)).astype(np.float32)
    labels = np.argmax(inputs + rng.gumbel(size=inputs.shape), 1)

    def compute_losses(kernel, inputs):
        return optax.softmax_cross_entropy_with_integer_labels(inputs @ kernel, labels)

    @jax.jit
    @jax.grad
    def compute_gradient(row_weights, validation_inputs):
        compute_loss = lambda kernel, x: (row_weights * compute_losses(kernel, x)).mean()
        start = jnp.zeros((3, 3))
        kernel = adapt(compute_loss, start, inputs, optimizer=1.0, steps=500, implicit=True)
        return compute_losses(kernel, validation_inputs).mean()

    # The training loss is stationary at the solution, so the gradient vanishes with the noise.
    for scale in (0.0, 0.003, 0.03):
        gradient = compute_gradient(jnp.ones(100), inputs + scale * noise)
        assert abs(gradient).max() < 1e-6 + 0.1 * scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.complex64, 1e-5), (jnp.bfloat16, 3e-2), (jnp.float16, 1e-2)]
)
def test_complex_and_16_bit_leaves_match_closed_form(dtype, tolerance):
    coefficients = jnp.array([1 + 2j, -0.5j] if dtype == jnp.complex64 else [1.5, -0.7], dtype)

    def solve_exactly(targets):
        return (targets * coefficients.conj() / (abs(coefficients) ** 2 + 1)).astype(dtype)

    def solve_implicitly(targets):
        compute_loss = lambda w: (abs(coefficients * w - targets) ** 2 + abs(w) ** 2).sum()
        return differentiate_solution(compute_loss, solve_exactly(targets), DEFAULT_OPTIONS)

    def compute_gradient(solve):
        return jax.jit(jax.grad(lambda x: abs(solve(x) - 3).sum()))(coefficients[::-1] + 2)

    actual, expected = compute_gradient(solve_implicitly), compute_gradient(solve_exactly)
    assert actual.dtype == dtype
    assert_trees_close(actual.astype(jnp.complex64), expected.astype(jnp.complex64), tolerance)


@pytest.mark.slow
def test_imaml_matches_closed_form_with_inner_loss_frozen_leaf_and_pytree_inputs():
    @metajax.network_loss
    def compute_doubled_error(model, batch):
        return 2 * (model(batch.inputs) - batch.targets) ** 2

    network = metajax.lift(
        lambda params, inputs: params["slope"] * inputs["x"] + params["scale"] * inputs["offset"],
        {"slope": jnp.float32(0), "scale": jnp.float32(2)},
    )
    learner = metajax.imaml(
        metajax.freeze(network, lambda path: path == "scale"),
        inner_loss=compute_doubled_error,
        strength=4.0,
        damping=0.5,
    )
    batch = metajax.Batch({"x": jnp.ones(1), "offset": jnp.ones(1)}, jnp.full(1, 8.0))
    key, task = jax.random.key(0), metajax.Task(batch, batch)
    params, state = learner.init(key, task)
    compute_objective = jax.jit(jax.value_and_grad(learner.objective, has_aux=True))
    (loss, _), gradient = compute_objective(params, state, key, task, 0)
    # `2 * (slope - 6) ** 2 + 2 * slope ** 2` is minimal at 3; its first term's Hessian is 4.
    assert loss == pytest.approx(9)
    assert gradient["body"]["slope"] == pytest.approx(-6 / (1 + 0.5 + 4 / 4))
    assert gradient["body"]["scale"].value == 0


def test_loop_that_diverged_until_its_loss_overflows_has_no_gradient():
    def fit_ridge(penalty):
        compute_loss = lambda w, _: jnp.sum((w - 1) ** 2 + penalty * w**2)
        options = {"optimizer": 0.75, "steps": 100, "implicit": True}
        return metajax.adapt(compute_loss, jnp.zeros(2), None, **options)[0]

    weight, gradient = jax.jit(jax.value_and_grad(fit_ridge))(1.0)
    assert np.isfinite(weight)
    assert np.isnan(gradient)
