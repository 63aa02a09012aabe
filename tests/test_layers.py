"""The layers and networks of `metajax.models`, against `jax.lax` and Flax."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import metajax
from metajax import models
from metajax.models.layers import apply_sliding_max_pool, average_pool, drop_block
from tests.support import (
    assert_trees_close,
    cast_to_float64,
    compute_finite_differences,
    has_different_leaves,
)

pytestmark = pytest.mark.core
KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def test_average_pool_matches_flax():
    images = sample_normal(2, 7, 9, 3)
    assert_trees_close(average_pool(images, 3), nn.avg_pool(images, (3, 3), (3, 3)))


def sample_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, channels = (2, 2, 2, 1, 3)[seed % 5], (9, 2, 8)[seed % 3]
    sample_sizes = lambda low, high: [int(size) for size in rng.integers(low, high, rank)]
    paddings = ["SAME", "VALID", list(zip(sample_sizes(-1, 4), sample_sizes(0, 4), strict=True))]
    spatial = "XYZ"[:rank]
    layouts = [None, (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")]
    x, kernel = (
        sample_normal(2, channels, *sample_sizes(8, 11)),
        sample_normal(3, channels, *sample_sizes(1, 5), seed=1),
    )
    if seed % 4:
        x, kernel = jnp.moveaxis(x, 1, -1), jnp.moveaxis(kernel, (0, 1), (-1, -2))
    options = {
        "window_strides": sample_sizes(1, 4) if seed % 2 else [1] * rank,
        "padding": paddings[rng.integers(3)],
        "rhs_dilation": sample_sizes(1, 3),
        "dimension_numbers": layouts[seed % 4 > 0],
    }
    return x / 8, kernel, options


@pytest.mark.parametrize("seed", range(12))
def test_convolution_equals_lax_to_second_order(float64, seed):
    x, kernel, options = sample_convolution(seed)

    def compute_derivatives(conv, *operands):
        compute_gradient = jax.grad(lambda pair: jnp.sin(conv(*pair, **options)).sum())
        second_derivative = jax.grad(
            lambda pair: sum((gradient**2).sum() for gradient in compute_gradient(pair))
        )(operands)
        return (
            conv(*operands, **options),
            jax.jvp(compute_gradient, (operands,), (operands,)),
            second_derivative,
        )

    actual, expected = (
        jax.jit(functools.partial(compute_derivatives, conv))(x, kernel)
        for conv in (models.conv_general_dilated, lax.conv_general_dilated)
    )
    assert_trees_close(actual, expected, 1e-8)


@pytest.mark.parametrize("shape", [(7, 20, 21), (2, 45, 50)])
def test_kernel_gradient_counts_each_image_once_across_tiles(shape):
    x, kernel = sample_normal(shape[0], 8, *shape[1:]), sample_normal(3, 8, 2, 3, seed=1) / 8

    def compute_kernel_gradient(conv):
        return jax.jit(jax.grad(lambda kernel: jnp.sin(conv(x, kernel, (1, 1), "SAME")).mean()))(
            kernel
        )

    assert_trees_close(
        compute_kernel_gradient(models.conv_general_dilated),
        compute_kernel_gradient(lax.conv_general_dilated),
        1e-5,
    )


def test_per_image_convolution_matches_lax_values_and_gradients(float64):
    x, kernel = sample_normal(3, 2, 130, 64), sample_normal(4, 2, 3, 3, seed=1)

    def compute_value_and_gradients(conv):
        compute_sine_loss = lambda x, kernel: jnp.sin(conv(x, kernel, (2, 1), "SAME")).sum()
        return jax.jit(jax.value_and_grad(compute_sine_loss, (0, 1)))(x, kernel)

    assert_trees_close(
        compute_value_and_gradients(models.conv_general_dilated),
        compute_value_and_gradients(lax.conv_general_dilated),
        1e-8,
    )


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
def test_convolution_matches_lax_under_vmap_and_shard_map(monkeypatch, axes):
    x, kernel = sample_normal(3, 2, 8, 5, 5), sample_normal(3, 4, 8, 3, 3) / 8
    x, kernel = (
        operand if axis == 0 else operand[0]
        for operand, axis in zip((x, kernel), axes, strict=True)
    )
    specs = tuple(PartitionSpec("x") if axis == 0 else PartitionSpec() for axis in axes)
    mesh = Mesh(np.array(jax.devices()), ("x",))

    def vectorize_convolution(conv):
        return jax.vmap(lambda x, kernel: conv(x, kernel, (1, 1), "SAME"), axes)

    def compute_gradients(function):
        return jax.jit(
            jax.value_and_grad(lambda *operands: jnp.sin(function(*operands)).sum(), (0, 1))
        )(x, kernel)

    convolve_actual, convolve_expected = (
        vectorize_convolution(models.conv_general_dilated),
        vectorize_convolution(lax.conv_general_dilated),
    )
    convolve_sharded = jax.shard_map(
        convolve_actual, mesh=mesh, in_specs=specs, out_specs=PartitionSpec("x")
    )
    actual = compute_gradients(convolve_actual), compute_gradients(convolve_sharded)
    monkeypatch.setattr("metajax.autodiff.conv.can_replace", lambda _: False)  # The stock `vmap`.
    assert_trees_close(actual, (compute_gradients(convolve_expected),) * 2, 1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"padding": "CIRCULAR", "strides": 2}, {"feature_group_count": 2}, {"padding": 1}],
)
def test_conv_matches_linen_conv(options):
    x = sample_normal(2, 6, 6, 4)
    expected, variables = nn.Conv(6, (3, 3), **options).init_with_output(KEY, x)
    assert_trees_close(models.Conv(6, (3, 3), **options).apply(variables, x), expected)


@pytest.mark.parametrize(("round_up", "padding"), [(False, "VALID"), (True, "SAME")])
def test_max_pool_matches_flax(round_up, padding):
    x = sample_normal(2, 7, 6, 3)
    pool_actual = functools.partial(models.max_pool, round_up=round_up)
    pool_expected = lambda x: nn.max_pool(x, (2, 2), (2, 2), padding)
    assert_trees_close(
        *(
            jax.value_and_grad(lambda x, pool=pool: (pool(x) ** 3).sum())(x)
            for pool in (pool_actual, pool_expected)
        )
    )
    assert_trees_close(apply_sliding_max_pool(x), nn.max_pool(x, (2, 2)))
    # Tied maxima count once.
    assert jax.grad(lambda x: pool_actual(x).sum())(jnp.ones((1, 2, 2, 1))).sum() == 1


@pytest.mark.parametrize("train", [True, False])
def test_batch_norm_with_pooling_matches_flax_for_signed_scales(train):
    x, scale, offset = sample_normal(3, 4, 4, 3) + 1, jnp.array([1.5, -2.0, -0.1]), sample_normal(3)
    state = {"batch_stats": {"mean": offset, "var": scale**2}}

    def compute_actual(x, scale):
        variables = {"params": {"scale": scale, "offset": offset}, **state}
        y, new_state = models.BatchNorm().apply(
            variables, x, None, train, models.max_pool, mutable=True
        )
        return jnp.sin(y).sum(), new_state["batch_stats"]

    def compute_expected(x, scale):
        variables = {"params": {"scale": scale, "bias": offset}, **state}
        y, new_state = nn.BatchNorm(not train, momentum=0.9).apply(variables, x, mutable=True)
        return jnp.sin(nn.max_pool(y, (2, 2), (2, 2))).sum(), new_state["batch_stats"]

    assert_trees_close(
        *(
            jax.value_and_grad(function, (0, 1), has_aux=True)(x, scale)
            for function in (compute_actual, compute_expected)
        ),
        1e-3,
    )


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(("dtype", "mean", "std"), [("float32", 2e4, 1), ("bfloat16", 5, 0.2)])
def test_batch_norm_is_accurate_on_uncentered_inputs(dtype, mean, std, padding):
    x, weights = (
        jnp.asarray(mean + std * sample_normal(40, 8, 8, 3), dtype),
        sample_normal(40, 8, 8, 3, seed=1),
    )
    layer, mask = models.BatchNorm(0.0), (jnp.arange(40 + padding) >= padding) if padding else None
    variables = layer.init(KEY, x, None, False)

    def compute_loss(x):
        padded = jnp.pad(x, [(padding, 0), (0, 0), (0, 0), (0, 0)], constant_values=-1e4)
        y, new_state = layer.apply(variables, padded, mask, True, mutable="batch_stats")
        return (y[padding:] * weights).sum(), (y[padding:], new_state["batch_stats"])

    gradient, (y, statistics) = jax.jit(jax.grad(compute_loss, has_aux=True))(x)
    inputs64, weights64, axes = (
        np.asarray(x, np.float64),
        np.asarray(weights, np.float64),
        (0, 1, 2),
    )
    expected = (inputs64 - inputs64.mean(axes)) / inputs64.std(axes)
    assert_trees_close(y, expected, 0.02)
    np.testing.assert_allclose(statistics["var"], inputs64.var(axes), rtol=1e-3)
    expected_gradient = (
        weights64 - weights64.mean(axes) - expected * (weights64 * expected).mean(axes)
    ) / inputs64.std(axes)
    assert_trees_close(gradient.astype("float32"), expected_gradient, 0.03)


def test_drop_block_zeroes_squares_and_preserves_mean():
    dropped = np.asarray(drop_block(KEY, jnp.ones((64, 10, 10, 16)), 0.1, 5))
    zero_counts = (dropped == 0).sum((1, 2))
    assert zero_counts[zero_counts > 0].min() == 25
    assert (dropped == 0).mean() == pytest.approx(0.1, abs=0.025)
    assert dropped.mean() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("module", "shape", "expected_feature_count"),
    [
        (models.Conv4(strided=True), (28, 28, 1), 256),
        (models.Conv4(strided=True, average=True), (28, 28, 1), 64),
        (models.Conv4(), (28, 28, 1), 64),
        (models.Conv4(), (84, 84, 3), 1600),
        (models.Conv4(filters=32), (84, 84, 3), 800),
        (models.Conv4(filters=32, round_up=True), (84, 84, 3), 1152),
        (models.PyramidConv4(downscale=2), (84, 85, 3), 256),
        (models.WideConv4(), (28, 28, 1), 3584),
        (models.WideConv4(), (32, 32, 3), 8064),
        (models.WideConv4(), (84, 84, 3), 72576),
        (models.ResNet12(), (32, 32, 3), 2560),
        (models.ResNet12(), (84, 84, 3), 16000),
    ],
)
def test_networks_have_the_papers_feature_counts(module, shape, expected_feature_count):
    output, _ = jax.eval_shape(module.init_with_output, KEY, jnp.ones((2, *shape)))
    assert output.shape == (2, expected_feature_count)


@pytest.mark.parametrize(
    "module",
    [
        models.WideConv4(widths=(4, 4, 4, 4), dropout=0.3),
        models.ResNet12(widths=(4, 4, 4), dropout=0.3, warmup=1, block_size=2),
    ],
)
@pytest.mark.slow
def test_networks_ignore_padding_and_apply_dropout_only_with_key(module):
    network, x = metajax.lift(module), sample_normal(4, 16, 16, 3)
    variables = jax.jit(network.init)(KEY, x)
    apply_network = jax.jit(functools.partial(network.apply, *variables, train=True))
    outputs, state = apply_network(x[:3])
    padded_outputs, padded_state = apply_network(x.at[3].set(jnp.nan), mask=jnp.arange(4) < 3)
    assert_trees_close((padded_outputs[:3], padded_state), (outputs, state), 1e-3)
    assert has_different_leaves(apply_network(x[:3], key=KEY)[0], outputs)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.slow
def test_maml_on_a_convolutional_network_matches_finite_differences(float64, strided):
    network = metajax.lift(models.Conv4(filters=2, strided=strided))
    learner = metajax.maml(network, 2, inner_lr=0.1, head_init=nn.initializers.normal(1.0))
    task = metajax.Task(
        *(metajax.Batch(x, jnp.arange(4) % 2) for x in sample_normal(2, 4, 16, 16, 1))
    )
    params, state = cast_to_float64(jax.jit(learner.init)(KEY, task))
    compute_outer_loss = lambda params: learner.objective(params, state, KEY, task, 0)[0]
    assert_trees_close(
        jax.jit(jax.grad(compute_outer_loss))(params),
        compute_finite_differences(compute_outer_loss, params, 1e-7),
        1e-5,
    )
