"""The CPU forms of a convolution, and their use for stock layers, against `lax.conv`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.extend.core import primitives

import metajax
from metajax import models, tracing
from metajax.autodiff import conv_cpu, cpu_rewrites, winograd
from metajax.models import first_block
from tests.support import assert_trees_close

pytestmark = pytest.mark.usefixtures("allow_rank_promotion")
KEY = jax.random.key(0)
CHANNELS_LAST = "NHWC", "HWIO", "NHWC"


def sample_normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def compute_all_roles(conv, inputs, kernel):
    outputs, transpose = jax.vjp(conv, inputs, kernel)
    return outputs, *transpose(jnp.sin(outputs))


def assert_roles_equal_lax(inputs, kernel, tolerance, **options):
    actual, expected = (
        jax.jit(functools.partial(compute_all_roles, functools.partial(conv, **options)))(
            inputs, kernel
        )
        for conv in (models.conv_general_dilated, lax.conv_general_dilated)
    )
    assert_trees_close(actual, expected, tolerance)


def count_stock_convolutions(function, *args):
    equations = tracing.list_equations(jax.make_jaxpr(function)(*args))
    return sum(equation.primitive is primitives.conv_general_dilated_p for equation in equations)


def sample_general_convolution(seed):
    """Returns a grouped, depthwise or ungrouped convolution, transposed for half of the seeds."""
    rng, rank = np.random.default_rng(seed), 1 + seed % 4 // 2
    group_count, channel_count, filter_count = [(3, 1, 1), (2, 2, 3), (1, 8, 2)][seed % 3]
    sample_sizes = lambda low, high: rng.integers(low, high, rank).tolist()
    options = {
        "window_strides": sample_sizes(1, 2 if seed % 2 and seed < 9 else 4),
        "padding": list(zip(sample_sizes(-1, 4), sample_sizes(0, 4), strict=True)),
        "lhs_dilation": sample_sizes(2, 4) if seed % 2 else None,
        "rhs_dilation": sample_sizes(1, 3),
        "feature_group_count": group_count,
    }
    inputs = rng.normal(size=(2, group_count * channel_count, *sample_sizes(6, 9)))
    kernel = rng.normal(size=(group_count * filter_count, channel_count, *sample_sizes(1, 4)))
    return inputs, kernel, options


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_grouped_and_transposed_convolutions_equal_lax(float64, seed):
    inputs, kernel, options = sample_general_convolution(seed)
    assert_roles_equal_lax(inputs, kernel, 1e-10, **options)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.slow
def test_vmap_over_stock_gradients_is_replaced_and_unchanged(float64, seed):
    cpu_rewrites.replace_stock_batching_rule()
    inputs, kernel, options = sample_general_convolution(seed)
    compute_roles = functools.partial(
        compute_all_roles, functools.partial(lax.conv_general_dilated, **options), inputs
    )
    kernels = np.stack([kernel, kernel**2])
    assert count_stock_convolutions(jax.vmap(compute_roles), kernels) == 0
    expected = jax.jit(lambda kernels: lax.map(compute_roles, kernels))(kernels)
    assert_trees_close(jax.jit(jax.vmap(compute_roles))(kernels), expected, 1e-10)


@pytest.mark.parametrize(
    ("input_shape", "filter_count", "tile_size"),
    [
        ((7, 9, 6, 8), 9, 5),  # Overlapping blocks of images.
        ((2, 7, 5, 8), 11, 4),  # Overlapping blocks of filters.
        ((3, 14, 3, 8), 8, 6),
    ],
)
@pytest.mark.core
def test_winograd_form_equals_lax(float64, monkeypatch, input_shape, filter_count, tile_size):
    monkeypatch.setattr(winograd, "is_faster", lambda *_: True)
    monkeypatch.setattr(winograd, "_choose_tiling", lambda x: winograd._Tiling(x, tile_size))
    monkeypatch.setattr(winograd, "_BLOCK_ELEMENTS", 0)
    monkeypatch.setattr(winograd, "_MIN_BLOCK_TILES", 16)
    monkeypatch.setattr(winograd, "_BLOCK_FILTERS", 4)
    inputs, kernel = (
        sample_normal(*input_shape),
        sample_normal(3, 3, 8, filter_count, seed=1),
    )
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": CHANNELS_LAST}
    assert_roles_equal_lax(inputs, kernel, 1e-9, **options)


def test_wide_layer_uses_winograd_form_with_float32_accuracy(float64):
    inputs, kernel = abs(sample_normal(8, 16, 16, 64)), sample_normal(3, 3, 64, 64, seed=1)
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": CHANNELS_LAST}
    convolve = jax.jit(functools.partial(models.conv_general_dilated, **options))
    operands = inputs.astype("float32"), kernel.astype("float32")
    assert "stablehlo.convolution" not in convolve.lower(*operands).as_text()
    with jax.default_matmul_precision("highest"):
        assert "stablehlo.convolution" in convolve.lower(*operands).as_text()
    expected = lax.conv_general_dilated(inputs, kernel, **options)
    assert np.linalg.norm(convolve(*operands) - expected) < 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("width", [(), (32,)])
def test_wide_causal_layer_ignores_nan_in_later_inputs(width):
    inputs = sample_normal(8, 64 if width else 1024, *width, 64).at[:, 31:].set(jnp.nan)
    kernel, spatial = sample_normal(3, *[3] * len(width), 64, 64), "TW"[: 1 + len(width)]
    options = {
        "window_strides": [1] * len(spatial),
        "padding": [(2, 0), (1, 1)][: len(spatial)],
        "dimension_numbers": (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
    }
    actual, expected = (
        conv(inputs, kernel, **options)[:, :31]
        for conv in (models.conv_general_dilated, lax.conv_general_dilated)
    )
    assert_trees_close(actual, expected, 1e-3)


@pytest.mark.parametrize("group_count", [1, 8])
def test_overlapping_blocks_of_images_equal_lax(float64, monkeypatch, group_count):
    monkeypatch.setattr(conv_cpu, "_BLOCK_PIXELS", 27)
    inputs, kernel = sample_normal(7, 8, 6, 6), sample_normal(8, 8 // group_count, 3, 3, seed=1)
    options = {"window_strides": (2, 2), "padding": "SAME", "feature_group_count": group_count}
    assert_roles_equal_lax(inputs, kernel, 1e-10, **options)


@pytest.mark.parametrize("group_count", [1, 2])
def test_long_kernel_equals_lax_in_a_program_that_does_not_grow_with_it(float64, group_count):
    inputs, kernel = sample_normal(2, 2, 240), sample_normal(2, 2 // group_count, 201, seed=1)
    options = {"window_strides": (1,), "padding": "SAME", "feature_group_count": group_count}
    assert_roles_equal_lax(inputs, kernel, 1e-10, **options)
    conv = functools.partial(models.conv_general_dilated, **options)
    program = jax.jit(functools.partial(compute_all_roles, conv)).lower(inputs, kernel)
    assert program.as_text().count("stablehlo.") < 201


@pytest.mark.slow
def test_nested_vmaps_that_share_a_kernel_equal_lax(float64, monkeypatch):
    inputs, kernels = sample_normal(3, 2, 4, 2, 5), sample_normal(4, 3, 2, 2, seed=1)

    def compute_roles(conv):
        compute = functools.partial(compute_all_roles, lambda *pair: conv(*pair, (2,), "SAME"))
        shared_outside = jax.vmap(jax.vmap(compute, (1, 0)), (0, None))
        shared_inside = jax.vmap(jax.vmap(compute, (0, None)), (2, 0))
        return jax.jit(lambda *pair: (shared_outside(*pair), shared_inside(*pair)))(inputs, kernels)

    actual = compute_roles(models.conv_general_dilated)
    monkeypatch.setattr(cpu_rewrites.conv, "can_replace", lambda _: False)  # The stock `vmap`.
    assert_trees_close(actual, compute_roles(lax.conv_general_dilated), 1e-10)


class NestedConvolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.remat(nn.ConvTranspose)(2, (2,), strides=(2,))(x)
        apply_step = lambda layer, carry, _: (jnp.tanh(layer(carry)), None)
        scan = nn.scan(
            apply_step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return scan(nn.Conv(2, (3,), feature_group_count=2), x, None)[0]


@pytest.mark.parametrize(
    "build_model",
    [
        NestedConvolutions,
        lambda: nnx.Conv(2, 3, (3,), rngs=nnx.Rngs(0)),
        lambda: eqx.nn.Conv1d(2, 3, 2, key=KEY),
    ],
)
@pytest.mark.core
def test_lift_replaces_stock_convolutions_with_equal_gradients(monkeypatch, build_model):
    network, inputs = metajax.lift(build_model()), sample_normal(4, 2, 2)
    params, state = jax.jit(network.init)(KEY, inputs)
    make_gradient_fn = lambda: jax.grad(lambda x: jnp.sin(network.apply(x, state, inputs)[0]).sum())
    assert count_stock_convolutions(make_gradient_fn(), params) == 0
    actual = jax.jit(make_gradient_fn())(params)
    monkeypatch.setattr(cpu_rewrites.conv, "can_replace", lambda _: False)
    assert count_stock_convolutions(make_gradient_fn(), params) > 0
    assert_trees_close(actual, jax.jit(make_gradient_fn())(params), 1e-5)


@pytest.mark.core
def test_maml_under_a_users_vmap_has_no_stock_convolution(float64):
    kernel, inputs = sample_normal(2, 2, 3), sample_normal(3, 4, 2, 5, seed=1)
    compute_loss = lambda kernel, x: jnp.sin(lax.conv(x, kernel, (2,), "SAME")).mean()

    def compute_meta_loss(kernel):
        compute_query_loss = lambda x: compute_loss(
            metajax.adapt(compute_loss, kernel, x, optimizer=0.5), -x
        )
        return jax.vmap(compute_query_loss)(inputs).sum()

    def compute_expected_loss(kernel):
        return sum(
            compute_loss(kernel - 0.5 * jax.grad(compute_loss)(kernel, x), -x) for x in inputs
        )

    assert count_stock_convolutions(jax.grad(compute_meta_loss), kernel) == 0
    actual, expected = (
        jax.jit(jax.grad(fn))(kernel) for fn in (compute_meta_loss, compute_expected_loss)
    )
    assert_trees_close(actual, expected, 1e-10)


def test_eager_adapt_on_a_kernel_can_branch_on_its_value():
    compute_loss = lambda kernel, _: kernel.sum() if kernel.sum() > 0 else -kernel.sum()
    assert metajax.adapt(compute_loss, jnp.ones((1, 1, 1)), None, optimizer=0.25).item() == 0.75


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "stride"), [(functools.partial(models.max_pool, round_up=True), 1), (None, 2)]
)
def test_fused_first_block_equals_plain_layers_to_second_order(float64, monkeypatch, pool, stride):
    monkeypatch.setattr(first_block, "_BLOCK_PIXELS", 80)
    mask = np.array([1, 1, 0, 1, 1, 1], bool)
    images = jnp.where(mask[:, None, None, None], 3 + sample_normal(6, 7, 6, 2), jnp.nan)
    kernel, scale = sample_normal(3, 3, 2, 4, seed=1), jnp.array([1.0, -2.0, 0.5, -0.1])
    layer = models.BatchNorm(0.0)
    statistics = {"mean": jnp.zeros(4), "var": jnp.ones(4)}

    def compute_loss(is_fused, operands):
        images, kernel, scale = operands
        variables = {"params": {"scale": scale, "offset": scale}, "batch_stats": statistics}
        images = jnp.where(mask[:, None, None, None], images, 7)
        if not is_fused:
            images = lax.conv_general_dilated(
                images, kernel, (stride, stride), "SAME", None, None, CHANNELS_LAST
            )
        outputs, state = layer.apply(
            variables, images, mask, True, pool, kernel if is_fused else None, stride, mutable=True
        )
        return jnp.sin(outputs[mask]).sum(), state["batch_stats"]

    def compute_derivatives(is_fused, operands):
        compute_gradient = jax.grad(functools.partial(compute_loss, is_fused), has_aux=True)
        gradient, transpose, state = jax.vjp(compute_gradient, operands, has_aux=True)
        return gradient, transpose(gradient), state

    actual, expected = (
        jax.jit(compute_derivatives, static_argnums=0)(is_fused, (images, kernel, scale))
        for is_fused in (True, False)
    )
    assert_trees_close(actual, expected, 1e-8)


def test_first_block_moments_are_accurate_on_uncentred_float32_images(float64):
    images, kernel = 200 + 20 * sample_normal(4, 12, 12, 3), sample_normal(3, 3, 3, 16, seed=1)
    outputs = lax.conv_general_dilated(images, kernel, (1, 1), "SAME", None, None, CHANNELS_LAST)
    mean, var = jax.jit(first_block.compute_output_moments)(
        images.astype("f"), kernel.astype("f"), None
    )
    np.testing.assert_allclose(var, outputs.var((0, 1, 2)), rtol=1e-4)
    np.testing.assert_allclose(mean, outputs.mean((0, 1, 2)), atol=1e-3)


@pytest.mark.parametrize("strided", [False, True])
def test_fused_and_plain_networks_have_equal_parameters_and_features(monkeypatch, strided):
    images = sample_normal(3, 8, 8, 1)
    initialize = lambda: jax.jit(
        lambda: models.Conv4(filters=4, strided=strided).init_with_output(KEY, images, train=True)
    )()
    actual = initialize()
    monkeypatch.setattr(first_block, "is_faster", lambda _: False)
    assert_trees_close(actual, initialize(), 1e-4)


def test_conv4_accepts_an_empty_batch():
    images = np.zeros((0, 16, 16, 1), np.float32)
    features, _ = jax.eval_shape(models.Conv4(filters=4).init_with_output, KEY, images)
    assert features.shape == (0, 4)
