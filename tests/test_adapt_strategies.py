"""Each way of differentiating the inner loop agrees with plain autodiff, and bounds its memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

from metajax import Inner, adapt, tracing, unroll
from metajax.autodiff import strategy
from metajax.models import conv_general_dilated
from tests.support import assert_trees_close, compute_finite_differences

STEPS = 3


@pytest.fixture(autouse=True)
def segment_small_loops(monkeypatch):
    monkeypatch.setattr(strategy, "_MIN_SEGMENTED_BYTES", 0)


def draw_arrays(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape) / 2) for shape in shapes]


def compute_loss(w, x):
    return jnp.sin(jnp.tanh(x @ w) @ w).mean()


def adapt_with_plain_autodiff(loss_fn, w, batch, *, optimizer, steps):
    def run_step(w, _):
        return w - optimizer * jax.grad(loss_fn)(w, batch).conj(), None

    return jax.lax.scan(run_step, w, length=steps)[0]


def uses_forward_over_reverse(function, *args):
    program = jax.make_jaxpr(lambda *args: jax.jvp(function, args, args))(*args)
    return any("gradient_tangent" in x.primitive.name for x in tracing.list_equations(program))


def assert_matches_plain_autodiff(
    transform, loss_fn, w, x, *, steps=STEPS, is_forward_over_reverse=True
):
    def compute_outer_loss(adapt_fn, w, x):
        return jnp.abs(adapt_fn(loss_fn, w, x, optimizer=0.3, steps=steps) ** 3).sum()

    actual, expected = (
        functools.partial(compute_outer_loss, adapt_fn)
        for adapt_fn in (adapt, adapt_with_plain_autodiff)
    )
    assert uses_forward_over_reverse(actual, w, x) == is_forward_over_reverse
    assert_trees_close(jax.jit(transform(actual))(w, x), jax.jit(transform(expected))(w, x), 1e-10)


def differentiate(function):
    return jax.grad(function, (0, 1))


def sum_gradient(function):
    return lambda w, x: sum(jnp.sin(grad).sum() for grad in differentiate(function)(w, x))


def push_forward(function):
    return lambda w, x: jax.jvp(function, (w, x), (jnp.cos(w), x))[1]


def map_over_batches(function):
    return lambda w, x: jax.vmap(function, (None, 0))(w, jnp.stack([x, -2 * x])).prod()


def map_over_weights(function):
    return lambda w, x: jax.vmap(function, (2, None))(jnp.stack([w, w.T], 2), x).prod()


@pytest.mark.parametrize(
    "transforms",
    [
        [differentiate],
        [push_forward],
        [differentiate, map_over_batches],
        *(
            pytest.param(transforms, marks=pytest.mark.slow)
            for transforms in (
                [differentiate, map_over_batches, map_over_weights],
                [differentiate, map_over_weights, push_forward],
                [differentiate, push_forward],
                [jax.jacfwd],
                [jax.hessian],
                [differentiate, sum_gradient, sum_gradient],
                [push_forward, push_forward, push_forward],
            )
        ),
    ],
    ids=lambda transforms: "-".join(transform.__name__ for transform in transforms),
)
@pytest.mark.core
def test_derivatives_match_plain_autodiff(float64, transforms):
    def apply_transforms(function):
        return functools.reduce(lambda f, transform: transform(f), transforms[::-1], function)

    loss_fn = lambda w, x: jnp.sin(x @ w).prod(-1).mean()
    assert_matches_plain_autodiff(apply_transforms, loss_fn, *draw_arrays((2, 2), (3, 4, 2)))


def compute_residual_loss(w, x):
    return jnp.mean((jax.grad(compute_loss, 1)(w, x) - x) ** 2)


def compute_complex_loss(w, x):
    return jnp.mean(jnp.abs(jnp.sin(1j * x @ w) - 1j) ** 2)


def compute_convolution_loss(w, x):
    return jnp.sin(conv_general_dilated(x.T[None], w[..., None], (1,), "SAME")).mean()


def compute_stock_convolution_loss(w, x):
    hidden = jnp.sin(jax.lax.conv(x.reshape(1, 2, 4, 2), w[..., None, None], (2, 1), "SAME"))
    return jnp.sin(jax.lax.conv_transpose(hidden[0], w[None], (2,), "SAME")).mean()


def compute_recurrent_loss(w, x):
    run_cell = jax.checkpoint(lambda hidden, row: (jnp.tanh(hidden @ w + row), hidden))
    return jnp.sin(jax.lax.scan(run_cell, x[0], x)[1]).mean()


def compute_bootstrapped_loss(w, x):
    return jnp.mean((jax.nn.softplus(x @ w) - jax.lax.stop_gradient(x @ w @ w)) ** 2)


def compute_nested_loss(w, x):
    return compute_loss(adapt(compute_loss, w, x, optimizer=0.5, steps=2), -x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn",
    [
        compute_residual_loss,
        compute_complex_loss,
        compute_convolution_loss,
        compute_stock_convolution_loss,
        compute_recurrent_loss,
        compute_bootstrapped_loss,
        compute_nested_loss,
    ],
)
def test_meta_gradient_of_special_losses_matches_plain_autodiff(float64, loss_fn):
    w, x = draw_arrays((2, 2), (8, 2))
    w = w + 1j * w.T if loss_fn is compute_complex_loss else w
    assert_matches_plain_autodiff(differentiate, loss_fn, w, x)


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (reverse_gradient(x), None), lambda _, grad: (-grad,))


@jax.custom_jvp
def round_straight_through(x):
    return jnp.round(x)


round_straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@pytest.mark.core
@pytest.mark.parametrize("surrogate", [reverse_gradient, round_straight_through])
def test_surrogate_derivatives_use_plain_autodiff(float64, surrogate):
    loss_fn = jax.jit(lambda w, x: jnp.sin(surrogate(x @ w) @ w).mean())
    arrays = draw_arrays((2, 2), (8, 2))
    assert_matches_plain_autodiff(differentiate, loss_fn, *arrays, is_forward_over_reverse=False)


@pytest.mark.slow
def test_collective_in_loss_matches_plain_autodiff(float64):
    def adapt_replicas(adapt_fn, w, x):
        loss_fn = lambda w, x: jnp.sin(jax.lax.pmean(jnp.tanh(x @ w), "replica") * x).mean()
        adapt_replica = functools.partial(adapt_fn, loss_fn, w, optimizer=0.3, steps=STEPS)
        return jnp.sum(jax.vmap(adapt_replica, axis_name="replica")(x) ** 3)

    actual, expected = (
        jax.jit(jax.grad(functools.partial(adapt_replicas, fn)))(*draw_arrays((2, 2), (2, 8, 2)))
        for fn in (adapt, adapt_with_plain_autodiff)
    )
    assert_trees_close(actual, expected, 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "remat"), [(3, False), (3, True), (23, False)])
def test_stateful_loop_matches_finite_differences(float64, steps, remat):
    def compute_outer_loss(variables):
        w, batches, mean, scale, rate = variables

        def compute_stateful_loss(w, state, x, key):
            hidden = jnp.tanh(x @ w) * jax.random.bernoulli(key, 0.8, x.shape)
            state = {"mean": (state["mean"] + hidden.mean()) / 2, "count": state["count"] + 1}
            return jnp.sin(scale * hidden @ w - state["mean"]).mean(), state, hidden.var()

        inner, trajectory, losses, variances = unroll(
            compute_stateful_loss,
            Inner(w, {"mean": mean, "count": 0}),
            batches[np.arange(steps) % 2],
            optimizer=optax.adam(rate / 10, eps_root=1e-4),
            steps=steps,
            batch_per_step=True,
            key=jax.random.key(0),
            remat=remat,
            return_losses=True,
            has_aux=True,
            observe=lambda inner: inner.params[0, 0],
        )
        return inner.params.prod() + inner.state["mean"] + (trajectory + losses * variances).sum()

    variables = draw_arrays((2, 2), (2, 4, 2), (), (), ())
    assert uses_forward_over_reverse(compute_outer_loss, variables)
    expected = compute_finite_differences(jax.jit(compute_outer_loss), variables)
    assert_trees_close(jax.jit(jax.grad(compute_outer_loss))(variables), expected, 1e-6)


@pytest.mark.core
def test_padded_segments_run_each_step_once(float64):
    w, x = draw_arrays((2, 2), (4, 2))
    assert_matches_plain_autodiff(jax.value_and_grad, compute_loss, w, x, steps=23)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize(("check_vma", "steps"), [(True, 3), (False, 3), (True, 23)])
def test_meta_gradient_under_shard_map_matches_vmap(float64, check_vma, steps):
    def adapt_tasks(w, scale, tasks):
        loss_fn = lambda w, x: compute_loss(scale * w, x)
        return jax.vmap(lambda x: adapt(loss_fn, w, x, optimizer=0.3, steps=steps))(tasks)

    specs = PartitionSpec(), PartitionSpec(), PartitionSpec("x")
    mesh = Mesh(np.array(jax.devices()), ("x",))
    adapt_sharded = jax.shard_map(
        adapt_tasks, mesh=mesh, in_specs=specs, out_specs=specs[2], check_vma=check_vma
    )
    arrays = draw_arrays((2, 2), (), (3, 2, 2, 2))
    actual, expected = (
        jax.jit(jax.grad(lambda arrays, fn=fn: jnp.sum(fn(*arrays) ** 3)))(arrays)
        for fn in (adapt_sharded, adapt_tasks)
    )
    assert_trees_close(actual, expected, 1e-10)


@pytest.mark.slow
def test_meta_gradient_exports_with_symbolic_batch_size():
    w, x = draw_arrays((2, 2), (5, 8, 2))
    function = jax.jit(jax.grad(lambda w, x: adapt(compute_loss, w, x, steps=STEPS).prod()))
    specs = jax.export.symbolic_args_specs((w, x), ("...", "rows, ..."))
    assert_trees_close(jax.export.export(function)(*specs).call(w, x), function(w, x))


def test_callback_in_loss_runs_once_per_step():
    calls = []

    def compute_logged_loss(w, x):
        jax.debug.callback(calls.append, w)
        return compute_loss(w, x)

    w, x = draw_arrays((2, 2), (8, 2))
    jax.grad(lambda w: adapt(compute_logged_loss, w, x, steps=STEPS).sum())(w)
    jax.effects_barrier()
    assert len(calls) == STEPS


def test_callback_in_observe_runs_once_per_step_of_a_long_loop():
    calls = []
    compute_stateful_loss = lambda w, state, *_: (w**2, state)
    observe = lambda inner: jax.debug.callback(calls.append, inner.params)
    unroll(compute_stateful_loss, Inner(1.0), None, steps=101, observe=observe)
    jax.effects_barrier()
    assert len(calls) == 101


def test_stock_convolution_is_replaced_in_a_loop():
    function = functools.partial(adapt, compute_stock_convolution_loss, steps=STEPS)
    program = jax.make_jaxpr(function)(*draw_arrays((2, 2), (8, 2)))
    assert "metajax_conv" in [x.primitive.name for x in tracing.list_equations(program)]


def test_state_may_be_promoted_by_the_first_step():
    compute_stateful_loss = lambda w, total, *_: (w**2, total + w)
    inner, _ = unroll(compute_stateful_loss, Inner(1.0, 0), None, optimizer=0.25, steps=STEPS)
    assert inner.state == 1.75


def test_frozen_backbone_runs_once_and_is_not_differentiated():
    @jax.jit
    def compute_head_loss(w, state, batch, key):
        backbone, x = batch
        return compute_loss(w, jnp.cbrt(x @ backbone) * state), state

    def compute_outer_loss(w, backbone, x):
        inner, _ = unroll(compute_head_loss, Inner(w, 1.0), (backbone, x), steps=STEPS)
        return inner.params.prod()

    program = jax.make_jaxpr(jax.grad(compute_outer_loss))(*draw_arrays((2, 2), (7, 2), (8, 7)))
    backbone_equations = [
        equation
        for equation in tracing.list_equations(program)
        if any(7 in x.aval.shape for x in (*equation.invars, *equation.outvars))
    ]
    assert [equation.primitive.name for equation in backbone_equations] == ["dot_general"]
    assert backbone_equations[0] in program.eqns


def trace_meta_gradient(steps, row_count, loss_fn=compute_loss, **options):
    def compute_outer_loss(w, x):
        return adapt(loss_fn, w, x, steps=steps, **options).prod()

    return jax.jit(jax.grad(compute_outer_loss)).trace(*draw_arrays((32, 32), (row_count, 32)))


def measure_temporary_bytes(*args, **options):
    compiled = trace_meta_gradient(*args, **options).lower().compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn", [compute_loss, lambda w, x: compute_loss(reverse_gradient(w), x)]
)
def test_memory_grows_slowly_if_activations_outweigh_weights(loss_fn):
    short, medium, long = (measure_temporary_bytes(n, 128, loss_fn) for n in (3, 30, 300))
    assert medium < 1.5 * short
    assert long < 3 * short


@pytest.mark.slow
def test_memory_of_large_weights_is_bounded_by_segments_and_truncation():
    weight_bytes = 32 * 32 * 4
    assert measure_temporary_bytes(400, 2) < 80 * weight_bytes
    assert measure_temporary_bytes(400, 2, differentiated_steps=2) < 12 * weight_bytes


@pytest.mark.slow
def test_remat_stores_fewer_optimizer_intermediates():
    options = {"steps": 15, "row_count": 2, "optimizer": optax.adam(0.1, eps_root=1e-8)}
    assert measure_temporary_bytes(remat=True, **options) < 0.7 * measure_temporary_bytes(**options)


def test_program_size_does_not_grow_with_steps():
    short, long = (tracing.list_equations(trace_meta_gradient(n, 64).jaxpr) for n in (30, 3000))
    assert len(long) == len(short)
