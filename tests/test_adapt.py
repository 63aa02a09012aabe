from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

from metajax import Inner, adapt, unroll
from metajax.types import InputError
from tests.support import assert_trees_close, assert_trees_equal, compute_finite_differences

pytestmark = pytest.mark.core


def compute_quadratic_loss(w, target):
    return jnp.sum((w - target) ** 2) / 2


def compute_tanh_loss(params, batch):
    return jnp.sum((jnp.tanh(batch @ params["w"]) + params["b"] - 0.3) ** 2)


def make_tanh_problem():
    rng = np.random.default_rng(0)
    params = {"w": jnp.asarray(rng.normal(size=3)), "b": jnp.asarray(0.2)}
    return params, *jnp.asarray(rng.normal(size=(2, 4, 3)))


def assert_gradient_matches_finite_differences(function, tree):
    assert_trees_close(jax.grad(function)(tree), compute_finite_differences(function, tree), 1e-6)


@pytest.mark.parametrize("steps", [0, 1, 4])
@pytest.mark.parametrize("first_order", [False, True])
def test_adapt_matches_closed_form_on_quadratic_loss(float64, steps, first_order):
    rng = np.random.default_rng(steps)
    hessian_factor = rng.normal(size=(3, 3))
    initial_weights, target, query_target = rng.normal(size=(3, 3))
    hessian = hessian_factor @ hessian_factor.T
    contraction = np.linalg.matrix_power(np.eye(3) - 0.1 * hessian, steps)

    def adapt_weights(w):
        compute_loss = lambda w, target: (w - target) @ hessian @ (w - target) / 2
        return adapt(compute_loss, w, target, optimizer=0.1, steps=steps, first_order=first_order)

    expected = target + contraction @ (initial_weights - target)
    assert_trees_close(adapt_weights(initial_weights), expected, 1e-12)
    jacobian = np.eye(3) if first_order else contraction
    compute_outer_loss = lambda w: compute_quadratic_loss(adapt_weights(w), query_target)
    gradient = jax.grad(compute_outer_loss)(initial_weights)
    assert_trees_close(gradient, jacobian @ (expected - query_target), 1e-12)
    _, tangent = jax.jvp(adapt_weights, (initial_weights,), (query_target,))
    assert_trees_close(tangent, jacobian @ query_target, 1e-12)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize(
    "optimizer", [0.1, optax.sgd(0.1, momentum=0.9), optax.adam(0.1, eps_root=1e-8)]
)
def test_meta_gradient_matches_finite_differences(float64, optimizer, remat):
    params, support, query = make_tanh_problem()

    def compute_outer_loss(params):
        adapted = adapt(
            compute_tanh_loss, params, support, optimizer=optimizer, steps=3, remat=remat
        )
        return compute_tanh_loss(adapted, query)

    assert_gradient_matches_finite_differences(compute_outer_loss, params)


def test_per_leaf_and_per_step_rate_gradients_match_finite_differences(float64):
    params, support, query = make_tanh_problem()
    rates = {"w": jnp.full((2, 3), 0.1), "b": jnp.array([0.05, 0.02])}

    def compute_outer_loss(rates):
        def get_rates(step):
            return jax.tree.map(lambda rate: rate[step], rates)

        adapted = adapt(compute_tanh_loss, params, support, optimizer=get_rates, steps=2)
        return compute_tanh_loss(adapted, query)

    assert_gradient_matches_finite_differences(compute_outer_loss, rates)


@pytest.mark.parametrize("make_optimizer", [lambda rate: rate, optax.sgd])
def test_learning_rate_has_gradient_in_first_order_mode(make_optimizer):
    def compute_outer_loss(rate):
        optimizer = make_optimizer(rate)
        adapted = adapt(compute_quadratic_loss, 1.0, 3.0, optimizer=optimizer, first_order=True)
        return compute_quadratic_loss(adapted, 5.0)

    assert jax.grad(compute_outer_loss)(0.25) == pytest.approx((1.5 - 5) * 2)


def test_optax_optimizer_with_named_mask_matches_reference_loop():
    params, support, _ = make_tanh_problem()
    optimizer = optax.adamw(0.1, weight_decay=0.5, mask={"w": True, "b": False})
    expected, state = params, optimizer.init(params)
    for _ in range(3):
        grads = jax.grad(compute_tanh_loss)(expected, support)
        updates, state = optimizer.update(grads, state, expected)
        expected = optax.apply_updates(expected, updates)
    assert_trees_close(
        adapt(compute_tanh_loss, params, support, optimizer=optimizer, steps=3), expected
    )


def test_adam_requires_eps_root_at_zero_gradient():
    def differentiate_at_optimum(optimizer):
        return jax.grad(lambda w: adapt(compute_quadratic_loss, w, 1.0, optimizer=optimizer))(1.0)

    assert np.isnan(differentiate_at_optimum(optax.adam(0.1)))
    assert np.isfinite(differentiate_at_optimum(optax.adam(0.1, eps_root=1e-8)))
    assert differentiate_at_optimum(0.25) == 0.75  # SGD's derivative at an optimum is exact.


class MixedLeaves(NamedTuple):
    used: jax.Array
    frozen: jax.Array
    unused: jax.Array
    count: jax.Array
    name: str


@pytest.mark.parametrize("optimizer", [0.1, optax.adamw(0.1, weight_decay=0.0)])
@pytest.mark.parametrize(
    "select", [lambda path: path != "frozen", MixedLeaves(True, False, *[True] * 3)]
)
def test_unselected_unused_and_non_float_leaves_are_unchanged(optimizer, select):
    start = MixedLeaves(jnp.ones(2), jnp.array([0.1, -0.0]), jnp.ones(3), jnp.arange(2), "text")

    def compute_loss(params, _):
        return compute_quadratic_loss(params.used * params.frozen, 2.0)

    result = adapt(compute_loss, start, None, optimizer=optimizer, steps=2, select=select)
    assert result.used[0] > 1
    assert result.name == "text"
    for field in ("frozen", "unused", "count"):
        assert getattr(result, field).tobytes() == getattr(start, field).tobytes()


def test_frozen_leaves_receive_meta_gradients(float64):
    params, support, query = make_tanh_problem()

    def compute_outer_loss(params):
        adapted = adapt(compute_tanh_loss, params, support, select={"w": False, "b": True}, steps=2)
        return compute_tanh_loss(adapted, query)

    assert_gradient_matches_finite_differences(compute_outer_loss, params)


def test_shared_weight_accumulates_both_gradients():
    compute_loss = lambda params, _: params["w"] * 2 + params["w"] * 3
    assert adapt(compute_loss, {"w": 1.0}, None, optimizer=0.1)["w"] == 0.5


@pytest.mark.parametrize("steps", [1, 2])
def test_parameter_dtype_is_preserved(steps):
    weights = jnp.ones(2, jnp.bfloat16)
    adapted = adapt(compute_quadratic_loss, weights, 0.0, optimizer=jnp.float32(0.5), steps=steps)
    assert adapted.dtype == weights.dtype


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"select": lambda path: path == "typo"}, "matches no .* among .*'w'"),
        ({"steps": -1}, "negative"),
        ({"steps": 3, "batch_per_step": True}, "leading axis of 3"),
        ({"differentiated_steps": -1}, "differentiated_steps=-1"),
        ({"implicit": "cg"}, "bool or ImplicitOptions; got 'cg'"),
        ({"implicit": True, "first_order": True}, "first_order=True"),
        ({"implicit": True, "steps": 4, "batch_per_step": True}, "batch_per_step=True"),
        ({"implicit": True, "differentiated_steps": 1}, "differentiated_steps=1"),
    ],
)
def test_invalid_arguments_raise_value_error(options, message):
    params, support, _ = make_tanh_problem()
    with pytest.raises(ValueError, match=message):
        adapt(compute_tanh_loss, params, support, **options)


def test_batch_per_step_is_not_inferred_from_shape():
    targets, options = jnp.array([1.0, 5.0]), {"optimizer": 0.5, "steps": 2}
    assert adapt(compute_quadratic_loss, 0.0, targets, batch_per_step=True, **options) == 2.75
    assert adapt(compute_quadratic_loss, 0.0, targets, **options) == 3


def test_each_step_receives_distinct_key_and_previous_state():
    def compute_loss(w, state, _, key):
        return w * jax.random.normal(key), state + 1

    final, trajectory = unroll(
        compute_loss,
        Inner(0.0, 0),
        None,
        optimizer=1.0,
        steps=4,
        key=jax.random.key(0),
        observe=lambda inner: inner,
    )
    assert len(set(np.diff(trajectory.params, prepend=0).round(4))) == 4
    assert trajectory.state.tolist() == [1, 2, 3, 4]
    compute_noisy_loss = lambda w, _, key: compute_loss(w, 0, None, key)[0]
    assert_trees_equal(
        adapt(compute_noisy_loss, 0.0, None, optimizer=1.0, steps=4, key=jax.random.key(0)),
        final.params,
    )


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_losses_and_aux_are_those_before_each_step(steps):
    compute_loss = lambda w, target: (compute_quadratic_loss(w, target), {"weight": w})
    options = {"optimizer": 0.5, "steps": steps, "has_aux": True}
    adapted, losses, aux = adapt(compute_loss, 0.0, 8.0, return_losses=True, **options)
    assert adapted == 8 - 8 / 2**steps
    assert losses.tolist() == [32.0, 8.0, 2.0][:steps]
    assert aux["weight"].tolist() == [0.0, 4.0, 6.0][:steps]
    assert_trees_equal(adapt(compute_loss, 0.0, 8.0, **options), (adapted, aux))


@pytest.mark.parametrize("compute_loss", [lambda w, x: jnp.tanh(w * x), lambda w, x: (w, x)])
def test_loss_must_be_a_scalar(compute_loss):
    with pytest.raises(TypeError, match=r"scalar loss; got shapes .*\(8,\)"):
        adapt(compute_loss, 1.0, jnp.ones(8), steps=2)


def test_has_aux_requires_a_pair():
    with pytest.raises(InputError, match=r"return \(scalar, aux\)"):
        adapt(compute_quadratic_loss, 0.0, 1.0, has_aux=True)


def test_unroll_resumes_from_optimizer_state():
    def run_steps(start, steps):
        compute_loss = lambda w, state, target, _: (compute_quadratic_loss(w, target), state)
        return unroll(compute_loss, start, 3.0, optimizer=optax.adam(0.5), steps=steps)[0]

    assert_trees_close(run_steps(run_steps(Inner(0.0), 2), 3), run_steps(Inner(0.0), 5))


def shard_over_devices(fn, out_specs=PartitionSpec("x"), **options):  # noqa: B008
    in_specs = (PartitionSpec(), PartitionSpec("x"))
    mesh = Mesh(np.array(jax.devices()), ("x",))
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("optimizer", [0.1, optax.adam(0.1, eps_root=1e-8)])
def test_tasks_are_independent_under_user_shard_map(optimizer, steps, check_vma):
    def adapt_to_target(w, target):
        return adapt(compute_quadratic_loss, w, target, optimizer=optimizer, steps=steps)

    def compute_meta_gradient(adapt_fn):
        return jax.grad(lambda w: compute_quadratic_loss(adapt_fn(w, targets), 2.0))(0.5)

    targets, adapt_batched = jnp.array([1.0, 10.0, -4.0]), jax.vmap(adapt_to_target, (None, 0))
    adapt_sharded = shard_over_devices(adapt_batched, check_vma=check_vma)
    assert_trees_close(adapt_sharded(0.5, targets), adapt_batched(0.5, targets))
    assert_trees_close(compute_meta_gradient(adapt_sharded), compute_meta_gradient(adapt_batched))


def test_single_task_can_be_sharded_by_user_shard_map():
    def adapt_weights(w, targets):
        compute_loss = lambda w, target: jax.lax.psum(compute_quadratic_loss(w, target), "x")
        return adapt(compute_loss, w, targets, steps=2)

    targets = jnp.array([1.0, 10.0, -4.0])
    assert_trees_close(
        shard_over_devices(adapt_weights, PartitionSpec())(0.5, targets),
        adapt(compute_quadratic_loss, 0.5, targets, steps=2),
    )


def measure_temporary_bytes(steps, differentiate=True, **options):
    def compute_loss(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w).sum()

    def compute_outer_loss(w, x):
        return compute_loss(adapt(compute_loss, w, x, steps=steps, **options), x)

    function = jax.grad(compute_outer_loss) if differentiate else compute_outer_loss
    lowered = jax.jit(function).lower(jnp.ones((16, 16)), jnp.ones((512, 16)))
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_memory_is_bounded_without_second_order():
    for options in ({"differentiate": False}, {"first_order": True}):
        assert measure_temporary_bytes(40, **options) < 1.1 * measure_temporary_bytes(4, **options)


def test_loss_is_traced_once_for_many_steps():
    calls = []
    compute_loss = lambda w, target: calls.append(1) or compute_quadratic_loss(w, target)
    adapt(compute_loss, 0.0, 1.0, steps=50)
    assert len(calls) == 1


@pytest.mark.parametrize("differentiated_steps", [0, 1, 3, 9])
def test_truncated_derivative_is_identity_over_earlier_steps(float64, differentiated_steps):
    def adapt_weight(w, target, rate):
        options = {"optimizer": rate, "steps": 5, "differentiated_steps": differentiated_steps}
        return adapt(compute_quadratic_loss, w, target, return_losses=True, **options)

    (adapted, losses), grads = jax.value_and_grad(adapt_weight, (0, 1, 2), True)(0.0, 32.0, 0.5)
    count = min(differentiated_steps, 5)
    assert (adapted, losses.tolist()) == (31, [512, 128, 32, 8, 2])
    assert grads == (0.5**count, 1 - 0.5**count, 2 * count)


@pytest.mark.slow
def test_implicit_gradient_passes_line_search_and_uses_one_key(float64):
    key = jax.random.key(0)

    def compute_loss(params, target, key):
        residual = params["w"] - target * jax.random.uniform(key)
        return residual**2 + params["penalty"] * params["w"] ** 2, residual

    def solve(params, target):
        options = {"optimizer": optax.lbfgs(), "steps": 5, "select": lambda path: path == "w"}
        adapted, _ = adapt(
            compute_loss, params, target, key=key, has_aux=True, implicit=True, **options
        )
        return adapted["w"]

    grads = jax.jit(jax.grad(solve, (0, 1)))({"w": 1.0, "penalty": 3.0}, 8.0)
    noise = jax.random.uniform(key)
    assert_trees_close(grads, ({"w": 0.0, "penalty": -noise / 2}, noise / 4), 1e-9)
