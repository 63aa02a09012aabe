"""Prototypical networks (Snell, Swersky and Zemel 2017)."""

from typing import Unpack

import jax
import jax.numpy as jnp

from metajax.learners.class_labels import ClassLabels
from metajax.learners.heads import (
    Head,
    HeadLearnerOptions,
    LabelFit,
    LinearClassifier,
    compute_log_scale,
    compute_mean_features,
    head_learner,
)
from metajax.linalg import matmul
from metajax.types import (
    Learner,
    Network,
    Params,
)


def make_prototype_head(scale: float | None = None) -> Head:
    """Builds a head whose logits are the scaled negative squared distances to the class means.

    The sampling variance of a mean inflates its expected squared distance, which would bias
    predictions towards large classes. Each class's excess over the largest class is subtracted.
    """

    def fit_classifier(
        params: Params, features: jax.Array, labels: ClassLabels
    ) -> LinearClassifier:
        class_sizes = labels.count_by_class()
        # Distances are translation-invariant, and centring avoids catastrophic cancellation.
        origin = compute_mean_features(features, labels.weights)
        features = features - labels.weights * origin
        prototypes = labels.sum_by_class(features).T / class_sizes.clip(1)[None]
        logit_scale = jnp.exp(params.get("log_scale", 0.0))
        # The query's squared norm is common to all classes, so the classifier is linear.
        squared_norms = (prototypes * prototypes).sum(0)
        within_class_scatter = (features * features).sum() - (class_sizes * squared_norms).sum()
        pooled_variance = within_class_scatter / (class_sizes - 1).clip(0).sum().clip(1)
        excess_variance = pooled_variance * (
            1 / class_sizes.clip(1) - 1 / class_sizes.max().clip(1)
        )
        kernel = 2 * logit_scale * prototypes
        bias = -logit_scale * (squared_norms - excess_variance + 2 * matmul(origin, prototypes)[0])
        return kernel, bias

    params = {} if scale is None else {"log_scale": compute_log_scale(scale)}
    return Head(params, LabelFit(fit_classifier))


def protonet(
    network: Network,
    ways: int,
    *,
    scale: float | None = None,
    **options: Unpack[HeadLearnerOptions],
) -> Learner:
    """Builds a prototypical network, which classifies a query by the nearest class mean.

    With `f` the network, and up to a term that is common to all classes::

        prototype[c] = mean(f(x) for the support inputs x of class c)
        logits[c] = -scale * |f(query) - prototype[c]|^2

    If class sizes differ, each distance is corrected for the sampling variance of its prototype.

    Args:
        network: the feature extractor, from `metajax.lift`. Its outputs are flattened to
            `(examples, features)`.
        ways: the number of classes in a test task.
        scale: the initial value of the learned logit scale. `None` fixes it at 1, as in the paper.
        **options: `train_ways` and `loss`, as in `head_learner`.

    Returns:
        A `Learner` that takes `(examples,)` integer labels and predicts `(examples, ways)` logits.

    References:
        Snell, Swersky and Zemel (2017), https://arxiv.org/abs/1703.05175

    Examples:
        The squared distances from 0.5 to the two prototypes are 2.25 and 0.25:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.ones(()))
        >>> support = metajax.Batch(jnp.array([[-1.0], [1.0]]), jnp.array([0, 1]))
        >>> key, task = jax.random.key(0), metajax.Task(support, support)
        >>> learner = metajax.protonet(network, ways=2)
        >>> adapted = jax.jit(learner.adapt)(*learner.init(key, task), key, support)
        >>> logits = learner.predict(adapted, jnp.array([[0.5]]))
        >>> round(float(logits[0, 1] - logits[0, 0]), 3)
        2.0
    """
    return head_learner(network, make_prototype_head(scale), ways, **options)
