"""Tests of the closed-form and convex heads against independent solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import metajax
from metajax.learners.metaoptnet import make_svm_head
from metajax.learners.protonet import make_prototype_head
from metajax.learners.r2d2 import make_ridge_head
from metajax.learners.svm import solve_svm
from tests.support import assert_trees_close, compute_finite_differences

pytestmark = pytest.mark.core


def make_examples(seed, example_count=9, ways=3, feature_count=5):
    """Returns random features and balanced one-hot labels."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(example_count, feature_count))
    return features, np.eye(ways)[np.arange(example_count) % ways]


def test_prototype_logits_are_negative_squared_distances(float64):
    features, one_hot = make_examples(0)
    queries = make_examples(1)[0]
    kernel, bias = make_prototype_head().fit({}, jnp.asarray(features), jnp.asarray(one_hot))
    prototypes = np.stack([features[column > 0].mean(0) for column in one_hot.T])
    squared_distances = ((queries[:, None] - prototypes) ** 2).sum(-1)
    assert_trees_close(
        jax.nn.log_softmax(queries @ kernel + bias[None]),
        jax.nn.log_softmax(-squared_distances),
        1e-10,
    )


@pytest.mark.parametrize(
    ("feature_count", "class_sizes"), [(4, [3, 3, 3]), (30, [3, 3, 3]), (5, [1, 2, 6])]
)
def test_ridge_head_matches_class_balanced_primal_solution(float64, feature_count, class_sizes):
    features = make_examples(0, feature_count=feature_count)[0]
    one_hot = np.eye(3).repeat(class_sizes, 0)
    head = make_ridge_head(ridge=0.5, scale=2.0)
    kernel, bias = head.fit(head.params, jnp.asarray(features), jnp.asarray(one_hot))
    design_matrix = np.hstack([features, np.ones((9, 1))])
    weighted_transpose = design_matrix.T * 3 / np.repeat(class_sizes, class_sizes)
    primal_weights = np.linalg.solve(
        weighted_transpose @ design_matrix + 9 * 0.5 * np.eye(feature_count + 1),
        weighted_transpose @ one_hot,
    )
    assert_trees_close(np.vstack([kernel, bias]), 2 * primal_weights, 1e-10)


def solve_reference_svm(gram, one_hot, cost):
    """Solves the dual problem with SciPy's SLSQP."""
    example_count, ways = one_hot.shape
    hessian = np.kron(gram, np.eye(ways))
    row_sum_matrix = np.kron(np.eye(example_count), np.ones(ways))
    solution = minimize(
        lambda alpha: (
            alpha @ hessian @ alpha / 2 - one_hot.ravel() @ alpha,
            hessian @ alpha - one_hot.ravel(),
        ),
        np.zeros(one_hot.size),
        jac=True,
        method="SLSQP",
        bounds=[(None, bound) for bound in cost * one_hot.ravel()],
        constraints={
            "type": "eq",
            "fun": lambda alpha: row_sum_matrix @ alpha,
            "jac": lambda alpha: row_sum_matrix,
        },
        options={"ftol": 1e-14, "maxiter": 500},
    )
    return solution.x.reshape(example_count, ways)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-5), (np.float32, 2e-3)])
@pytest.mark.parametrize(
    ("example_count", "ways", "feature_count"), [(5, 5, 64), (15, 5, 4), (8, 2, 3)]
)
def test_svm_solution_matches_slsqp(float64, example_count, ways, feature_count, dtype, tolerance):
    solve_compiled = jax.jit(solve_svm)
    for seed, (feature_scale, cost) in enumerate([(1, 0.1), (0.1, 0.1), (5, 0.1), (1, 10.0)]):
        features, one_hot = make_examples(seed, example_count, ways, feature_count)
        gram = feature_scale**2 * features @ features.T + np.eye(example_count)
        expected = feature_scale * features.T @ solve_reference_svm(gram, one_hot, cost)
        arrays = feature_scale * features, np.ones(example_count), one_hot
        kernel = solve_compiled(*(array.astype(dtype) for array in arrays), cost)
        assert np.abs(kernel - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("feature_scale", [0.1, 1, 5])
@pytest.mark.slow
def test_svm_class_balancing_equals_repeating_examples(float64, feature_scale):
    features, one_hot = feature_scale * make_examples(0)[0], np.eye(3).repeat([1, 2, 6], 0)
    head, repeat_counts = make_svm_head(), [6, 3, 3, 1, 1, 1, 1, 1, 1]
    kernel, _ = head.fit(head.params, jnp.asarray(features), jnp.asarray(one_hot))
    # Repetition doubles the example count, so the ridge doubles and the cost halves.
    repeated_features = features.repeat(repeat_counts, 0)
    repeated_labels = one_hot.repeat(repeat_counts, 0)
    gram = repeated_features @ repeated_features.T + 2 * np.eye(18)
    alpha = solve_reference_svm(gram, repeated_labels, 0.05)
    assert_trees_close(kernel, repeated_features.T @ alpha, 1e-5)


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2))])
def test_svm_gradient_matches_finite_differences(float64, seed):
    features, one_hot = make_examples(seed)

    def compute_loss(features):
        kernel, _ = make_svm_head().fit(
            {"log_scale": 0.0}, features, jnp.asarray(one_hot, features.dtype)
        )
        return jnp.sin(3 * kernel).sum()

    expected = compute_finite_differences(compute_loss, features)
    compute_gradient = jax.jit(jax.grad(compute_loss))
    assert_trees_close(compute_gradient(features), expected, 1e-5)
    assert_trees_close(compute_gradient(features.astype(np.float32)), expected, 5e-3)


@pytest.mark.parametrize("head", [make_prototype_head(), make_ridge_head(), make_svm_head()])
def test_heads_are_finite_on_duplicate_zero_and_large_features(head):
    features, one_hot = (array.astype(np.float32) for array in make_examples(0))

    @jax.jit
    @jax.value_and_grad
    def compute_loss_and_gradient(features):
        kernel, bias = head.fit(head.params, features, jnp.asarray(one_hot))
        return metajax.cross_entropy(features @ kernel + bias[None], jnp.arange(9) % 3).mean()

    duplicates = np.tile(features[:1], (9, 1))
    ill_scaled = features * np.float32(10.0) ** np.arange(-4, 5, dtype=np.float32)[:, None]
    for degenerate in (duplicates, 0 * features, 1e6 * features, 1e6 * duplicates, ill_scaled):
        assert all(np.isfinite(result).all() for result in compute_loss_and_gradient(degenerate))


def test_label_smoothing_distributes_weight_over_incorrect_classes():
    logits = jnp.log(jnp.array([[0.5, 0.3, 0.2]]))
    expected = -(0.9 * np.log(0.3) + 0.05 * np.log(0.5) + 0.05 * np.log(0.2))
    assert_trees_close(metajax.cross_entropy(logits, jnp.array([1]), smoothing=0.1)[0], expected)
    assert np.isnan(metajax.cross_entropy(logits, jnp.array([3])))
