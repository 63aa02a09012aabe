"""The scores of a learner on one episode."""

import collections
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, losses, trees
from metajax.learners.inner_steps import get_trace
from metajax.network_losses import AnyLoss, BoundModel, NetworkLoss, compute_network_loss
from metajax.targets import AlignedArguments, squeeze_shape
from metajax.types import (
    AdaptedModel,
    Batch,
    InputError,
    Key,
    Learner,
    Loss,
    Metrics,
    ModelState,
    Params,
    PyTree,
    Task,
)

_DISTANCE_TOLERANCE = 2e-3  # Smoothed distances are not exactly 0 at equality.


def get_metric_name(metric: AnyLoss) -> str:
    """Returns the name of the function `metric`, or `"score"` if it is not an identifier."""
    name = getattr(metric, "__name__", "")
    return name if name.isidentifier() else "score"


def _is_distance(loss: Loss, aligned: AlignedArguments, mask: jax.Array | None) -> jax.Array:
    """Returns whether only outputs that equal these targets minimise `loss`.

    It is false where the loss transforms either side, compares directions, or skips some targets.
    """
    targets = aligned.targets
    exact_outputs = targets.reshape(aligned.outputs.shape)
    exact_loss = abs(loss(exact_outputs, targets))
    shifted_loss = loss(exact_outputs + 1 + abs(exact_outputs), targets)
    grows_with_shift = exact_loss < _DISTANCE_TOLERANCE * shifted_loss
    max_magnitude = abs(exact_outputs).max()
    scaled_loss = loss(exact_outputs + exact_outputs / max_magnitude.clip(1e-30, 1), targets)
    insensitive_fraction, mean_exact_loss, mean_scaled_loss = (
        losses.compute_masked_mean(values, mask)
        for values in (~grows_with_shift, exact_loss, scaled_loss)
    )
    return (insensitive_fraction == 0) & (
        (mean_exact_loss < _DISTANCE_TOLERANCE * mean_scaled_loss) | (max_magnitude == 0)
    )


def _compute_default_metric(learner: Learner, outputs: jax.Array, query: Batch) -> Metrics:
    """Returns accuracy for class labels, or else the candidates for `select_default_metric`."""
    if hasattr(outputs, "shape") and not trees.is_inexact(outputs):
        raise InputError(
            "With metric=None, expected learner.predict to return a score for each class or real "
            f"values; got {outputs.dtype} outputs {outputs.shape}. Return logits, or pass metric."
        )
    loss = learner.loss or losses.compute_default_loss
    aligned = losses.align_batch(loss, outputs, query)
    mean_loss = losses.compute_aligned_mean(loss, aligned, query.mask)
    if aligned.are_labels:
        # A label without an output is invalid unless the loss ignores it.
        is_nan = jnp.isnan(mean_loss)
        is_invalid = is_nan & ~losses.is_label_in_range(aligned.outputs, aligned.targets).all()
        accuracy = losses.compute_accuracy(loss, aligned, query.mask)
        return {"accuracy": jnp.where(is_invalid, jnp.nan, accuracy)}
    if loss in (losses.compute_default_loss, losses.compute_squared_error):
        has_labels = isinstance(aligned.targets, dict | tuple | list) and not all(
            map(trees.is_inexact, jax.tree.leaves(aligned.targets))
        )
        return {"loss" if has_labels else "mse": mean_loss}
    if not (
        hasattr(outputs, "shape")
        and examples.has_example_axis(aligned.targets)
        and squeeze_shape(outputs.shape) == squeeze_shape(aligned.targets.shape)
        and jnp.issubdtype(aligned.targets.dtype, jnp.floating)
    ):
        return {"loss": mean_loss}
    mse = losses.compute_mean_loss(losses.compute_squared_error, outputs, query)
    return {"loss": mean_loss, "mse": mse, "is_distance": _is_distance(loss, aligned, query.mask)}


def select_default_metric(metrics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the only metric, or squared error if the outputs estimate all episodes' targets."""
    if len(metrics) == 1:
        return metrics
    name = "mse" if metrics["is_distance"].all() else "loss"
    return {name: metrics[name]}


def _predict_with_check(
    predict: Callable[[PyTree], PyTree], inputs: PyTree, should_check: jax.Array
) -> tuple[PyTree, jax.Array]:
    """Returns the outputs, and whether those of even rows change when the odd rows are replaced.

    Both passes run the same compiled code, so an inductive `predict` repeats its rounding too.
    """
    compiled_predict = jax.jit(predict)  # Traced once for both its shape and the loop.

    def run_pass(index: jax.Array, results: PyTree) -> PyTree:
        def replace_odd_rows(rows: jax.Array) -> jax.Array:
            is_replaced = (index == 1) & (np.arange(len(rows)) % 2 == 1)
            return jnp.where(jnp.expand_dims(is_replaced, range(1, rows.ndim)), rows[:1], rows)

        outputs = compiled_predict(examples.map_examples(replace_odd_rows, inputs))
        first = jax.tree.map(lambda new, old: jnp.where(index == 0, new, old), outputs, results[0])
        return first, outputs

    zeros = jax.tree.map(jnp.zeros_like, compiled_predict.eval_shape(inputs))
    first, last = jax.lax.fori_loop(0, 1 + should_check.astype(int), run_pass, (zeros, zeros))
    pairs = zip(*map(examples.list_example_arrays, trees.widen_floats((first, last))), strict=True)
    are_close = [jnp.allclose(a[::2], b[::2], 1e-3, 1e-5, equal_nan=True) for a, b in pairs]
    return first, ~jnp.stack(are_close).all()


def _average_metric(metric: AnyLoss, model: BoundModel, outputs: PyTree, query: Batch) -> Metrics:
    """Returns the masked mean of `metric`, or of each entry of its dict, in the user's order."""
    if isinstance(metric, NetworkLoss):
        values = compute_network_loss(metric, model, query, outputs)
    else:
        aligned = losses.align_batch(metric, outputs, query)
        values = metric(aligned.outputs, aligned.targets)
        if not isinstance(values, dict):
            return {
                get_metric_name(metric): losses.compute_aligned_mean(metric, aligned, query.mask)
            }
    if not isinstance(values, dict):
        return {get_metric_name(metric): losses.compute_masked_mean(values, query.mask)}
    if not values:
        raise InputError("Expected metric to return at least one entry; got an empty dict.")

    def average_entries(entries: dict[str, PyTree]) -> Metrics:
        means: Metrics = collections.OrderedDict()  # JAX sorts the keys of a plain dict.
        for name, entry in entries.items():
            if isinstance(entry, dict):
                means |= average_entries({f"{name}/{key}": x for key, x in entry.items()})
                continue
            means[str(name)] = losses.compute_masked_mean(entry, query.mask)
            if jnp.ndim(entry) == 2 and entry.shape[1] > 1:
                columns = jax.vmap(losses.compute_masked_mean, (1, None))(entry, query.mask)
                means |= trees.flatten_metrics({name: columns})
        return means

    return average_entries(values)


def compute_metrics(
    learner: Learner, metric: AnyLoss | None, adapted: AdaptedModel, outputs: PyTree, query: Batch
) -> Metrics:
    """Returns the means of `metric`, or the candidates for the learner's default metric."""
    predict = functools.partial(learner.predict, adapted)
    model = BoundModel(predict, getattr(adapted, "params", adapted))
    if metric:
        return _average_metric(metric, model, outputs, query)
    if isinstance(learner.loss, NetworkLoss):
        values = compute_network_loss(learner.loss, model, query, outputs)
        return {"loss": losses.compute_masked_mean(values, query.mask)}
    return _compute_default_metric(learner, outputs, query)


def score_task(
    learner: Learner,
    params: Params,
    state: ModelState,
    key: Key,
    task: Task,
    *,
    metric: AnyLoss | None,
    transductive: bool,
    curve: bool,
    should_check: jax.Array,
) -> tuple[Metrics, jax.Array]:
    """Returns `(points,)` metrics, and whether an output depends on the other queries.

    Args:
        should_check: run `predict` a second time, to test for that dependence.
    """
    support, query = task

    def score_adapted(adapted: AdaptedModel) -> tuple[Metrics, jax.Array]:
        inputs = examples.zero_padding(query.inputs, query.mask)
        predict = functools.partial(learner.predict, adapted)
        if transductive and learner.transduce:
            outputs, is_dependent = learner.transduce(adapted, inputs, query.mask), jnp.array(False)
        else:
            outputs, is_dependent = _predict_with_check(predict, inputs, should_check)
        return compute_metrics(learner, metric, adapted, outputs, query), is_dependent

    if curve and (trace := get_trace(learner)):
        return trace(params, state, key, support, score_adapted)
    adapted = learner.adapt(params, state, key, support)
    return jax.tree.map(lambda x: x[None], score_adapted(adapted))
