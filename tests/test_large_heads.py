"""The heads with many examples or classes: their results, derivatives and memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

import metajax
from metajax import Batch, Task
from metajax.learners import svm, svm_systems
from metajax.learners.heads import compute_example_ridges
from metajax.learners.metaoptnet import make_svm_head
from metajax.learners.r2d2 import _solve_ridge, make_ridge_head
from tests.support import assert_trees_close

KEY = jax.random.key(0)
NETWORK = metajax.lift(lambda weight, x: weight * x, np.float32(1))


def make_padded_examples(example_count, scale):
    """Returns 64 rows of 8 features. Class sizes differ, and the fourth class is absent."""
    rng = np.random.default_rng(0)
    labels, mask = np.resize([0, 1, 2, 0, 0, 1], 64), np.arange(64)[:, None] < example_count
    features = scale * (rng.normal(size=(64, 8)) + rng.normal(size=(3, 8))[labels])
    return mask * features, mask * np.eye(4)[labels]


def fit_with_tangent(head, features, one_hot):
    """Returns the kernel, and its derivative along a random direction of the unmasked rows."""
    direction = np.random.default_rng(1).normal(size=features.shape) * one_hot.any(1)[:, None]
    fit_kernel = lambda features: head.fit(head.params, features, one_hot)[0]
    return jax.jit(lambda x, v: jax.jvp(fit_kernel, (x,), (v,)))(
        features, direction.astype(features.dtype)
    )


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("example_count", "offset"), [(60, 0), (6, 0), (60, 1000)])
def test_ridge_in_feature_dimension_matches_dual_closed_form(example_count, offset):
    features, one_hot = make_padded_examples(example_count, scale=3)
    mask, head = one_hot.any(1), make_ridge_head(ridge=0.1, scale=1.0)
    features = np.float32(features + offset * mask[:, None])
    kernel, bias = jax.jit(head.fit)(head.params, features, np.float32(one_hot))
    design_matrix = np.hstack([features[mask], np.ones((example_count, 1))])
    ridges = 0.1 * 3 * (one_hot @ one_hot.sum(0))[mask]
    gram = design_matrix @ design_matrix.T + np.diag(ridges)
    expected = design_matrix.T @ np.linalg.solve(gram, one_hot[mask])
    # Bounding a large offset changes the penalty of the bias slightly.
    tolerance = 1e-2 if offset else 1e-5
    actual = np.vstack([kernel, bias])[:, :3]
    assert compute_relative_error(actual[:-1], expected[:-1, :3]) < tolerance
    assert_trees_close(design_matrix @ actual, design_matrix @ expected[:, :3], tolerance)


def test_ridge_derivative_in_feature_dimension_matches_finite_differences(float64):
    features, one_hot = make_padded_examples(60, scale=3)
    head = make_ridge_head(ridge=0.1)
    fit_kernel = jax.jit(lambda x: head.fit(head.params, x, one_hot)[0])
    direction = np.random.default_rng(1).normal(size=features.shape) * one_hot.any(1)[:, None]
    first, second = (fit_kernel(features + step * direction) for step in (1e-5, -1e-5))
    assert_trees_close(fit_with_tangent(head, features, one_hot)[1], (first - second) / 2e-5, 1e-7)


def test_svm_in_feature_dimension_matches_example_dimension(float64, monkeypatch):
    features, one_hot = make_padded_examples(60, scale=3)
    head = make_svm_head()
    actual = fit_with_tangent(head, features, one_hot)
    monkeypatch.setattr(
        svm,
        "build_system",
        lambda x, ridges, _: svm_systems.ExampleSystem(x, x @ x.T + jnp.diag(ridges)),
    )
    assert_trees_close(actual, fit_with_tangent(head, features, one_hot), 1e-7)


def test_svm_ignores_padding_when_it_leaves_fewer_examples_than_features():
    features, one_hot = map(np.float32, make_padded_examples(6, scale=100))
    head = make_svm_head()
    padded, unpadded = (
        jax.jit(head.fit)(head.params, features[:count], one_hot[:count])[0] for count in (64, 6)
    )
    assert compute_relative_error(padded, unpadded) < 1e-2


def test_float32_svm_derivative_at_twenty_ways_matches_float64(float64):
    """Some of the 400 constraints are nearly active, which a loose duality gap blurs."""
    features, one_hot = np.random.default_rng(0).normal(size=(20, 64)).clip(0), np.eye(20)
    head = make_svm_head()
    actual, expected = (
        fit_with_tangent(head, dtype(features), dtype(one_hot))[1]
        for dtype in (np.float32, np.float64)
    )
    assert compute_relative_error(actual, expected) < 1e-3


def make_low_rank_tasks():
    """Returns stacked float32 `features` and `one_hot`, with 64 rows of 12 large features."""
    rng, labels, tasks = np.random.default_rng(0), np.arange(64) % 3, []
    # Padding below and just above the feature count, duplicate rows, and zero columns.
    cases = [(6, 6, 12), (10, 10, 12), (14, 14, 12), (64, 6, 12), (20, 20, 6)]
    for example_count, unique_row_count, nonzero_column_count in cases:
        rows = 300 * rng.normal(size=(unique_row_count, 12))
        rows[:, nonzero_column_count:] = 0
        mask = np.arange(64)[:, None] < example_count
        tasks.append((mask * np.resize(rows, (64, 12)), mask * np.eye(3)[labels]))
    return map(np.float32, zip(*tasks, strict=True))


def solve_padded_svm(features, ridges, one_hot):
    labels = one_hot.at[:, 0].add(1 - one_hot.sum(1))
    return svm.solve_svm(features, ridges, labels, 0.1)


@pytest.mark.parametrize(
    ("solve_head", "tolerance"), [(_solve_ridge, 1e-5), (solve_padded_svm, 1e-2)]
)
def test_float32_gradient_of_low_rank_features_matches_float64(float64, solve_head, tolerance):
    features, one_hot = make_low_rank_tasks()
    # The lower bound of the ridges depends on the dtype, so both precisions use that of float32.
    ridges = jax.jit(jax.vmap(compute_example_ridges, (0, 0, None)))(features, one_hot, 1.0)
    cotangent = np.random.default_rng(1).normal(size=(12, 3)).astype("f")

    def compute_loss(features, ridges, one_hot):
        kernel = solve_head(features * one_hot.sum(1, keepdims=True), ridges, one_hot)
        return (kernel * cotangent).sum()

    compute_gradients = jax.jit(jax.vmap(jax.grad(compute_loss)))
    actual = compute_gradients(features, ridges, one_hot)
    expected = compute_gradients(*map(np.float64, (features, ridges, one_hot)))
    assert actual.dtype == np.float32
    errors = np.array([*map(compute_relative_error, np.asarray(actual), np.asarray(expected))])
    assert errors.max() < tolerance, errors


def test_prototypes_of_many_classes_match_distances_and_flag_invalid_labels():
    rng, learner = np.random.default_rng(0), metajax.protonet(NETWORK, ways=301)
    features, queries = rng.normal(size=(3, 300, 4)).astype("f"), rng.normal(size=(5, 4))
    labels, mask = np.tile(np.arange(300), 3), np.arange(900) < 600

    @jax.jit
    def compute_logits(labels):
        support = Batch(features.reshape(-1, 4), labels, mask)
        adapted = learner.adapt(*learner.init(KEY, Task(support, support)), KEY, support)
        return learner.predict(adapted, queries.astype("f"))

    logits = np.asarray(compute_logits(np.where(mask, labels, -1)))
    expected = log_softmax(-cdist(queries, features[:2].mean(0), "sqeuclidean"), 1)
    assert_trees_close(log_softmax(logits, 1)[:, :300], expected, 1e-4)
    assert np.isnan(compute_logits(np.where(labels == 7, 301, labels))).all()


@pytest.mark.parametrize(
    ("build_learner", "ways"),
    [(metajax.r2d2, 5), (metajax.metaoptnet, 5), (metajax.protonet, 5000)],
)
def test_memory_is_proportional_to_the_features(build_learner, ways):
    learner, support = build_learner(NETWORK, ways), Batch(np.ones((5000, 16), "f"), np.ones(5000))
    model = learner.init(KEY, Task(support, support))
    program = jax.jit(learner.adapt).lower(*model, KEY, support).compile()
    # A matrix of examples by examples would be 312 times the features.
    assert program.memory_analysis().temp_size_in_bytes < 30 * support.inputs.nbytes
