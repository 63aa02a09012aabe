"""Shared components of the methods that fit a linear classifier to fixed features."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypedDict, Unpack

import chex
import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, tracing, trees
from metajax.examples import zero_padding
from metajax.learners.class_labels import ClassLabels, encode_labels
from metajax.learners.gradient_based import MomentumOptions, apply_to_batch
from metajax.linalg import matmul, normalize_length
from metajax.losses import (
    ABSENT_LOGIT,
    check_queries,
    compute_loss_and_metrics,
    cross_entropy,
)
from metajax.network_inputs import concatenate_inputs, convert_support, require_array, wrap_network
from metajax.network_losses import NetworkLoss
from metajax.types import (
    Batch,
    InputError,
    Key,
    Learner,
    Loss,
    ModelState,
    Network,
    ObjectiveResult,
    Params,
    PyTree,
    Task,
)

type LinearClassifier = tuple[jax.Array, jax.Array]
"""A `(features, ways)` kernel and a `(ways,)` bias."""


class Head(NamedTuple):
    """A linear classifier that is fitted to each task's support set, for `head_learner`.

    Its logits are::

        kernel, bias = fit(params, support_features, one_hot)
        logits = query_features @ kernel + bias

    Attributes:
        params: the initial meta-parameters, such as a logit scale.
        fit: `(params, features, one_hot) -> (kernel, bias)`, from `(examples, features)` and
            `(examples, ways)` to `(features, ways)` and `(ways,)`. Padding rows are zero in both
            arguments. The learner assigns probability 0 to a class without examples.

    Examples:
        A head whose kernel holds each class's scaled feature sum:

        >>> import jax.numpy as jnp, metajax
        >>> def fit_class_sums(params, features, one_hot):
        ...     return params["scale"] * features.T @ one_hot, jnp.zeros(one_hot.shape[1])
        >>> head = metajax.Head({"scale": 2.0}, fit_class_sums)
        >>> kernel, bias = head.fit(head.params, jnp.array([[1.0], [3.0]]), jnp.eye(2))
        >>> kernel.tolist()
        [[2.0, 6.0]]
    """

    params: Params
    fit: Callable[[Params, jax.Array, jax.Array], LinearClassifier]


@dataclasses.dataclass(frozen=True)
class LabelFit:
    """A `Head.fit` that needs only `ClassLabels`, so `head_learner` forms no one-hot matrix."""

    fit_labels: Callable[[Params, jax.Array, ClassLabels], LinearClassifier]

    def __call__(self, params: Params, features: jax.Array, one_hot: jax.Array) -> LinearClassifier:
        labels = ClassLabels(one_hot.argmax(1), one_hot.sum(1, keepdims=True), one_hot.shape[1])
        return self.fit_labels(params, features, labels)


class HeadLearnerOptions(TypedDict, total=False):
    """The keyword arguments of `head_learner`."""

    train_ways: int | None
    loss: Loss


class FittedNetwork(NamedTuple):
    """A network with a classifier fitted to `support`, which transductive prediction reuses."""

    params: Params
    state: ModelState
    classifier: LinearClassifier
    support: Batch


def compute_log_scale(scale: float | jax.Array) -> float | jax.Array:
    """Returns the logarithm of a logit scale, which a sweep passes as a traced array."""
    return jnp.log(scale) if isinstance(scale, jax.Array) else math.log(scale)


def compute_relative_class_sizes(one_hot: jax.Array) -> jax.Array:
    """Returns each example's class size divided by the mean class size, and 1 for padding."""
    class_sizes = one_hot.sum(0)
    relative_sizes = (
        matmul(one_hot, class_sizes) * (class_sizes > 0).sum() / class_sizes.sum().clip(1)
    )
    return jnp.where(relative_sizes > 0, relative_sizes, 1)


def compute_mean_features(features: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the `(1, features)` mean where `(examples, 1)` `mask` is 1, without a gradient."""
    return jax.lax.stop_gradient(matmul(mask.T, features) / mask.sum().clip(1))


def fit_with_bounded_offset(
    solve_classifier: Callable[[jax.Array], LinearClassifier],
    features: jax.Array,
    one_hot: jax.Array,
    ridge: float | jax.Array,
) -> LinearClassifier:
    """Calls `solve_classifier(features)` with the norm of the features' mean bounded.

    A mean whose square far exceeds the total variance plus `ridge` acts as an unpenalised bias at
    any norm, and causes catastrophic cancellation in the Gram matrix. The features are then scaled
    down along the mean's direction, and the classifier is mapped back to the original features.
    Features with a smaller mean are not scaled.
    """
    mask = one_hot.sum(1, keepdims=True)
    mean = compute_mean_features(features, mask)
    centered = features - mask * mean
    variance = jax.lax.stop_gradient((centered * centered).sum() / mask.sum().clip(1) + ridge)
    # The exponent balances the change in the bias's penalty against rounding: 120 in float32.
    max_squared_norm = variance * jnp.finfo(features.dtype).eps ** -0.3
    scale = jnp.sqrt(jnp.minimum(max_squared_norm / (mean * mean).sum().clip(1e-30), 1))
    mean_direction = normalize_length(mean)

    def scale_along_mean(rows: jax.Array) -> jax.Array:
        return rows - (1 - scale) * matmul(rows, mean_direction.T) * mean_direction

    kernel, bias = solve_classifier(scale_along_mean(centered) + scale * mask * mean)
    original_kernel = scale_along_mean(kernel.T).T
    return original_kernel, bias + matmul(mean, scale * kernel - original_kernel)[0]


def compute_max_momentum(step: jax.Array) -> jax.Array:
    """Returns a limit on batch norm's momentum, so that early running statistics do not lag."""
    return step / (step + jnp.float32(9))


def compute_example_ridges(
    features: jax.Array, one_hot: jax.Array, ridge: float | jax.Array
) -> jax.Array:
    """Returns the `(examples,)` terms to add to the diagonal of `features @ features.T`.

    Each example's `ridge` is scaled by its relative class size, which weights classes equally.
    A lower bound keeps the sum positive definite despite rounding.
    """
    min_ridge = 8 * jnp.finfo(features.dtype).eps * (features * features).sum()
    return jnp.maximum(ridge * compute_relative_class_sizes(one_hot), min_ridge)


def _fill_missing_mask(batch: Batch) -> Batch:
    """Returns `batch` with an all-true mask in place of `None`."""
    if batch.mask is not None:
        return batch
    return batch._replace(mask=jnp.ones(examples.count_examples(batch), bool))


def concatenate_support_and_query(task: Task) -> Batch:
    """Concatenates a task's support and query examples into one batch."""
    if task.support.mask is not None or task.query.mask is not None:
        task = Task(*map(_fill_missing_mask, task))
    if not trees.has_same_structure(*task):
        raise InputError(
            "This learner concatenates the support and query sets, and expects them in the same "
            f"structure; got {examples.format_shapes(task)}."
        )
    targets, mask = examples.concatenate_examples(*(batch[1:] for batch in task))
    return Batch(concatenate_inputs(task.support.inputs, task.query.inputs), targets, mask)


def require_equal_per_task_values(result: jax.Array, support: PyTree, query: PyTree) -> jax.Array:
    """Returns `result`, or NaN if traced per-task values differ; known ones raise `InputError`.

    A concatenated batch has only one set of them.
    """
    pairs = zip(*map(examples.list_per_task_values, (support, query)), strict=True)
    for first, second in pairs:
        if not tracing.is_concrete((first, second)):
            result *= jnp.where(jnp.array_equal(first, second, equal_nan=True), 1, jnp.nan)
        elif not np.array_equal(first, second, equal_nan=True):
            raise InputError(
                "This learner concatenates the support and query sets, and expects equal per-task "
                f"values in both; got {first} and {second}. Repeat the value for each example."
            )
    return result


def _flatten_features(features: jax.Array) -> jax.Array:
    """Returns `features` as an `(examples, features)` matrix of at least float32."""
    rows = require_array(features).reshape(len(features), math.prod(features.shape[1:]))
    return trees.widen_floats(rows) if trees.is_inexact(rows) else rows.astype(jnp.float32)


def _compute_logits(classifier: LinearClassifier, features: jax.Array) -> jax.Array:
    kernel, bias = classifier
    return matmul(features, kernel) + bias[None]


def head_learner(
    network: Network,
    head: Head,
    ways: int,
    *,
    train_ways: int | None = None,
    loss: Loss = cross_entropy,
) -> Learner:
    """Builds a learner that fits `head` to the support features and minimises the query loss.

    With `f` the network, the objective is differentiated through the fit::

        kernel, bias = head.fit(head_params, f(support.inputs), one_hot(support.targets))
        objective = mean(loss(f(query.inputs) @ kernel + bias, query.targets))

    Training normalises the support and query sets as one batch. `adapt` and `predict` use running
    statistics.

    Args:
        network: the feature extractor, from `metajax.lift`. Its outputs are flattened to
            `(examples, features)`.
        head: the classifier to fit.
        ways: the number of classes in a test task.
        train_ways: the number of classes in a training task; defaults to `ways`.
        loss: maps `(examples, ways)` logits and `(examples,)` labels to `(examples,)` losses.

    Returns:
        A `Learner` that takes `(examples,)` integer labels and predicts `(examples, ways)` logits.
        Its parameters have the keys "body" and "head".

    Examples:
        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.ones(()))
        >>> head = metajax.Head({}, lambda _, x, one_hot: (x.T @ one_hot, jnp.zeros(2)))
        >>> learner = metajax.head_learner(network, head, ways=2)
        >>> key = jax.random.key(0)
        >>> support = metajax.Batch(jnp.array([[-1.0], [1.0]]), jnp.array([0, 1]))
        >>> params, state = learner.init(key, metajax.Task(support, support))
        >>> adapted = jax.jit(learner.adapt)(params, state, key, support)
        >>> learner.predict(adapted, jnp.array([[3.0]])).tolist()
        [[-3.0, 3.0]]
    """
    if isinstance(loss, NetworkLoss):
        raise InputError(
            f"A fitted head expects a loss of (logits, targets); got network_loss({loss.__name__})."
        )
    network = wrap_network(network)

    def compute_features(params: Params, state: ModelState, inputs: PyTree) -> jax.Array:
        features, _ = network.apply(
            params["body"], state["body"], inputs, mask=None, key=None, train=False
        )
        return _flatten_features(features)

    def fit_classifier(
        params: Params, features: jax.Array, support: Batch, ways: int
    ) -> LinearClassifier:
        labels = encode_labels(support, ways, features.dtype)
        features = zero_padding(features, support.mask)
        if isinstance(head.fit, LabelFit):
            kernel, bias = head.fit.fit_labels(params["head"], features, labels)
        else:
            kernel, bias = head.fit(params["head"], features, labels.to_one_hot())
        chex.assert_shape(kernel, (features.shape[1], ways), custom_message="From head.fit.")
        is_absent = labels.count_by_class() == 0
        return jnp.where(is_absent[None], 0, kernel), jnp.where(is_absent, ABSENT_LOGIT, bias)

    def compute_transductive_logits(
        params: Params,
        state: ModelState,
        key: Key | None,
        task: Task,
        ways: int,
        **options: Unpack[MomentumOptions],
    ) -> tuple[jax.Array, ModelState]:
        batch = concatenate_support_and_query(task)
        features, body_state = apply_to_batch(
            network, params["body"], state["body"], batch, key, **options
        )
        support_features, query_features = jnp.split(
            _flatten_features(features), [examples.count_examples(task.support)]
        )
        classifier = fit_classifier(params, support_features, task.support, ways)
        logits = _compute_logits(classifier, query_features)
        logits = require_equal_per_task_values(logits, task.support.inputs, task.query.inputs)
        return logits, {"body": body_state}

    def init_params(key: Key, task: Task) -> tuple[Params, ModelState]:
        body_params, body_state = network.init(key, task.support.inputs)
        head_params = jax.tree.map(jnp.asarray, head.params)
        return {"body": body_params, "head": head_params}, {"body": body_state}

    def adapt_to_support(
        params: Params, state: ModelState, key: Key, support: Batch
    ) -> FittedNetwork:
        support = convert_support(support)
        features = compute_features(params, state, support.inputs)
        classifier = fit_classifier(params, features, support, ways)
        return FittedNetwork(params, state, classifier, support)

    def predict_outputs(adapted: FittedNetwork, inputs: PyTree) -> jax.Array:
        features = compute_features(adapted.params, adapted.state, inputs)
        return _compute_logits(adapted.classifier, features)

    def compute_objective(
        params: Params, state: ModelState, key: Key, task: Task, step: jax.Array
    ) -> ObjectiveResult:
        check_queries(task.query)
        logits, state = compute_transductive_logits(
            params, state, key, task, train_ways or ways, max_momentum=compute_max_momentum(step)
        )
        query_loss, metrics = compute_loss_and_metrics(loss, logits, task.query)
        return query_loss, (state, metrics)

    def transduce_outputs(
        adapted: FittedNetwork, inputs: PyTree, mask: jax.Array | None
    ) -> jax.Array:
        first_rows = jnp.zeros(examples.count_examples(inputs), int)
        placeholder_targets = examples.take_examples(adapted.support.targets, first_rows)
        task = Task(adapted.support, Batch(inputs, placeholder_targets, mask))
        return compute_transductive_logits(adapted.params, adapted.state, None, task, ways)[0]

    return Learner(
        init=init_params,
        adapt=adapt_to_support,
        predict=predict_outputs,
        objective=compute_objective,
        transduce=transduce_outputs,
        loss=loss,
    )
