"""MetaOptNet-SVM (Lee, Maji, Ravichandran and Soatto 2019)."""

from typing import Unpack

import jax
import jax.numpy as jnp

from metajax.learners.heads import (
    Head,
    HeadLearnerOptions,
    LinearClassifier,
    compute_example_ridges,
    compute_log_scale,
    compute_relative_class_sizes,
    fit_with_bounded_offset,
    head_learner,
)
from metajax.learners.svm import solve_svm
from metajax.types import (
    Learner,
    Network,
    Params,
)


def make_svm_head(cost: float = 0.1, scale: float = 1.0) -> Head:
    """Builds a head that solves a multi-class linear SVM without a bias."""

    def fit_classifier(params: Params, features: jax.Array, one_hot: jax.Array) -> LinearClassifier:
        # A padding row needs a label for feasibility. Its zero features leave the kernel unchanged.
        padding_label = jax.nn.one_hot(
            one_hot.sum(0).argmax(), one_hot.shape[1], dtype=one_hot.dtype
        )
        labels = one_hot + (1 - one_hot.sum(1, keepdims=True)) * padding_label[None]
        class_balanced_costs = cost / compute_relative_class_sizes(one_hot)[:, None]

        def solve_classifier(features: jax.Array) -> LinearClassifier:
            # The reference implementation also adds the identity, for numerical stability.
            ridges = compute_example_ridges(features, one_hot, 1.0)
            kernel = solve_svm(features, ridges, labels, class_balanced_costs)
            return jnp.exp(params["log_scale"]) * kernel, jnp.zeros_like(kernel[0])

        return fit_with_bounded_offset(solve_classifier, features, one_hot, 1 + 1 / cost)

    return Head({"log_scale": compute_log_scale(scale)}, fit_classifier)


def metaoptnet(
    network: Network,
    ways: int,
    *,
    cost: float = 0.1,
    scale: float = 1.0,
    **options: Unpack[HeadLearnerOptions],
) -> Learner:
    """Builds MetaOptNet, which classifies a query by a multi-class SVM on the support features.

    With `X` the support features and `Y` their one-hot labels, it solves the Crammer-Singer dual::

        A = argmin trace(A.T @ (X @ X.T + I) @ A) / 2 - trace(Y.T @ A)
            subject to A <= cost * Y and A.sum(axis=1) == 0
        logits = scale * query_features @ X.T @ A

    If class sizes differ, examples are weighted so that all classes have the same total weight.

    Args:
        network: the feature extractor, from `metajax.lift`. Its outputs are flattened to
            `(examples, features)`.
        ways: the number of classes in a test task.
        cost: the SVM's regularisation parameter C.
        scale: the initial value of the learned logit scale.
        **options: `train_ways` and `loss`, as in `head_learner`. For label smoothing,
            pass `loss=functools.partial(metajax.cross_entropy, smoothing=0.1)`.

    Returns:
        A `Learner` that takes `(examples,)` integer labels and predicts `(examples, ways)` logits.

    References:
        Lee, Maji, Ravichandran and Soatto (2019), https://arxiv.org/abs/1904.03758

    Examples:
        Both dual variables reach the bound `cost`, so the logits are `[-2, 2] * cost * x`:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.ones(()))
        >>> support = metajax.Batch(jnp.array([[-1.0], [1.0]]), jnp.array([0, 1]))
        >>> key, task = jax.random.key(0), metajax.Task(support, support)
        >>> learner = metajax.metaoptnet(network, ways=2, cost=0.1)
        >>> adapted = jax.jit(learner.adapt)(*learner.init(key, task), key, support)
        >>> [round(float(logit), 3) for logit in learner.predict(adapted, jnp.array([[2.0]]))[0]]
        [-0.4, 0.4]
    """
    return head_learner(network, make_svm_head(cost, scale), ways, **options)
