"""R2-D2 (Bertinetto, Henriques, Torr and Vedaldi 2019)."""

from typing import Unpack

import jax
import jax.numpy as jnp

from metajax.learners.heads import (
    Head,
    HeadLearnerOptions,
    LinearClassifier,
    compute_example_ridges,
    compute_log_scale,
    fit_with_bounded_offset,
    head_learner,
)
from metajax.linalg import inverse, matmul, serialize_vmap_on_cpu
from metajax.types import (
    Learner,
    Network,
    Params,
)


def _compute_principal_axes(features: jax.Array) -> jax.Array:
    """Returns the eigenvectors of `features.T @ features` as columns, without a gradient."""
    constant_features = jax.lax.stop_gradient(features)
    second_moment = matmul(constant_features.T, constant_features)
    return serialize_vmap_on_cpu(lambda matrix: jnp.linalg.eigh(matrix)[1])(second_moment)


def _solve_ridge(features: jax.Array, ridges: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns `features.T @ inv(features @ features.T + diag(ridges)) @ targets`.

    The matrix that it inverts has the smaller of the two dimensions of `features`.
    """
    example_count, feature_count = features.shape
    if example_count <= feature_count:
        gram = matmul(features, features.T) + jnp.diag(ridges)
        return matmul(features.T, matmul(inverse(gram), targets))
    # Padding and duplicate rows can make `features` rank-deficient. An axis-aligned null space
    # keeps the rounding error of large eigenvalues out of small ones. Every orthogonal basis gives
    # the same solution, so a constant one leaves the derivatives exact.
    basis = _compute_principal_axes(features)
    features = matmul(features, basis)
    weighted = features.T / ridges[None]
    hessian = matmul(weighted, features) + jnp.eye(feature_count, dtype=features.dtype)
    inverse_hessian = inverse(hessian)
    weights = matmul(inverse_hessian, matmul(weighted, targets))
    # One step of iterative refinement corrects the cancellation where the fit is nearly exact.
    residual = matmul(weighted, targets - matmul(features, weights)) - weights
    return matmul(basis, weights + matmul(inverse_hessian, residual))


def make_ridge_head(ridge: float = 50.0, scale: float = 10.0) -> Head:
    """Builds a head that solves ridge regression onto one-hot labels.

    The paper's learned logit offset is omitted, because the softmax is invariant to it.
    """

    def fit_classifier(params: Params, features: jax.Array, one_hot: jax.Array) -> LinearClassifier:
        bias_column = one_hot.sum(1, keepdims=True)  # Zero on padding.
        penalty = bias_column.sum().clip(1) * ridge

        def solve_classifier(features: jax.Array) -> LinearClassifier:
            design_matrix = jnp.hstack([features, bias_column])
            ridges = compute_example_ridges(design_matrix, one_hot, penalty)
            weights = jnp.exp(params["log_scale"]) * _solve_ridge(design_matrix, ridges, one_hot)
            return weights[:-1], weights[-1]

        return fit_with_bounded_offset(solve_classifier, features, one_hot, 1 + penalty)

    return Head({"log_scale": compute_log_scale(scale)}, fit_classifier)


def r2d2(
    network: Network,
    ways: int,
    *,
    ridge: float = 50.0,
    scale: float = 10.0,
    **options: Unpack[HeadLearnerOptions],
) -> Learner:
    """Builds R2-D2, which classifies a query by ridge regression on the support features.

    With `X` the features of the `n` support examples and a column of ones, and `Y` their one-hot
    labels::

        W = X.T @ inv(X @ X.T + n * ridge * I) @ Y
        logits = scale * [query_features, 1] @ W

    If class sizes differ, examples are weighted so that all classes have the same total weight.

    Args:
        network: the feature extractor, from `metajax.lift`. Its outputs are flattened to
            `(examples, features)`.
        ways: the number of classes in a test task.
        ridge: the L2 penalty per support example.
        scale: the initial value of the learned logit scale.
        **options: `train_ways` and `loss`, as in `head_learner`.

    Returns:
        A `Learner` that takes `(examples,)` integer labels and predicts `(examples, ways)` logits.

    References:
        Bertinetto, Henriques, Torr and Vedaldi (2019), https://arxiv.org/abs/1805.08136

    Examples:
        Here `X @ X.T + n * ridge * I` is `4 * I`, so the logits are `[1 - x, 1 + x] / 4`:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.ones(()))
        >>> support = metajax.Batch(jnp.array([[-1.0], [1.0]]), jnp.array([0, 1]))
        >>> key, task = jax.random.key(0), metajax.Task(support, support)
        >>> learner = metajax.r2d2(network, ways=2, ridge=1.0, scale=1.0)
        >>> adapted = jax.jit(learner.adapt)(*learner.init(key, task), key, support)
        >>> [round(float(logit), 3) for logit in learner.predict(adapted, jnp.array([[0.5]]))[0]]
        [0.125, 0.375]
    """
    return head_learner(network, make_ridge_head(ridge, scale), ways, **options)
