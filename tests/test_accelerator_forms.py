"""The convolution's batching rule and accelerator forms, and the precision of CUDA programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from metajax import models
from metajax.autodiff import conv_accelerator, conv_forms, cpu_rewrites
from metajax.learners.metaoptnet import make_svm_head
from metajax.learners.protonet import make_prototype_head
from metajax.learners.r2d2 import make_ridge_head
from tests.support import assert_trees_close

pytestmark = pytest.mark.core


def test_convolution_of_unbatched_operands_inside_vmap_equals_lax():
    rng = np.random.default_rng(0)
    inputs, kernel = rng.normal(size=(2, 3, 5, 5)), rng.normal(size=(4, 3, 3, 3))

    def compute_scaled_outputs(conv):
        return jax.vmap(lambda scale: scale * conv(inputs, kernel, (1, 1), "SAME"))(jnp.arange(3.0))

    actual = compute_scaled_outputs(models.conv_general_dilated)
    assert_trees_close(actual, compute_scaled_outputs(lax.conv_general_dilated), 1e-4)


def test_convolution_keeps_the_default_precision_that_it_was_traced_under():
    @jax.jit
    def convolve(inputs, kernel):
        with jax.default_matmul_precision("highest"):
            return models.conv_general_dilated(inputs, kernel, (1, 1), "SAME")

    traced = convolve.trace(jnp.ones((2, 3, 5, 5)), jnp.ones((4, 3, 3, 3)))
    assert "HIGHEST" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("make_head", [make_prototype_head, make_ridge_head, make_svm_head])
def test_head_and_its_gradient_request_full_precision_on_cuda(make_head):
    head = make_head()

    def sum_classifier(features):
        kernel, bias = head.fit(head.params, features, jnp.eye(3).repeat(2, 0))
        return kernel.sum() + bias.sum()

    traced = jax.jit(jax.value_and_grad(sum_classifier)).trace(jnp.ones((6, 4)))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "HIGHEST" not in line] == []


def test_batched_kernels_lower_for_cuda_after_the_vmap_rule_is_replaced():
    cpu_rewrites.replace_stock_batching_rule()
    convolve = jax.jit(jax.vmap(lambda inputs, kernel: lax.conv(inputs, kernel, (1,), "SAME")))
    traced = convolve.trace(jnp.ones((7, 2, 3, 5)), jnp.ones((7, 4, 3, 3)))
    assert "feature_group_count = 7" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("seed", range(4))
def test_accelerator_form_equals_lax_and_its_transposes(float64, seed):
    rng, rank, task_shape = np.random.default_rng(seed), (2, 2, 1, 3)[seed], (2, 3)[: seed % 3]
    sample_sizes = lambda low, high: tuple(rng.integers(low, high, rank).tolist())
    strides, dilation = sample_sizes(1, 4), sample_sizes(1, 3)
    padding = tuple(zip(sample_sizes(-1, 3), sample_sizes(0, 3), strict=True))
    inputs = rng.normal(size=(*task_shape, 2, *sample_sizes(7, 10), 3))
    kernel = rng.normal(size=(*task_shape, *sample_sizes(1, 4), 3, 4))
    layout = tuple(spec.format("XYZ"[:rank]) for spec in ("N{}C", "{}IO", "N{}C"))

    def convolve(inputs, kernel):
        if inputs.ndim > rank + 2:
            return lax.map(lambda pair: convolve(*pair), (inputs, kernel))
        return lax.conv_general_dilated(inputs, kernel, strides, padding, None, dilation, layout)

    outputs, transpose = jax.vjp(convolve, inputs, kernel)
    operands = [inputs, kernel, rng.normal(size=outputs.shape)]
    shapes = tuple(operand.shape[len(task_shape) :] for operand in operands)
    geometry = conv_forms.Geometry(shapes, strides, padding, dilation, None)
    for role, expected in enumerate((*transpose(operands[2]), outputs)):
        compute_role = jax.jit(
            functools.partial(
                conv_accelerator.compute_on_accelerator, result_role=role, geometry=geometry
            )
        )
        assert_trees_close(compute_role(*operands[:role], *operands[role + 1 :]), expected, 1e-10)
