"""Per-example losses and metrics, and their masked means."""

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, network_inputs, tracing, trees
from metajax.examples import zero_padding
from metajax.targets import AlignedArguments, align_targets, has_label_layout, squeeze_shape
from metajax.types import Batch, InputError, Loss, Metrics, PyTree

ABSENT_LOGIT = -1e30
"""The logit of a class without support examples. -inf would give NaN in `0 * logit`."""


def is_label_in_range(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns whether each label is a valid index into the class axis of `logits`."""
    return (labels >= 0) & (labels < logits.shape[-1])


def cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float = 0.0) -> jax.Array:
    """Computes the softmax cross-entropy of integer labels, with optional label smoothing.

    With `log_p = log_softmax(logits)`, the loss of one example is::

        -(1 - smoothing) * log_p[label] - smoothing * mean(log_p[c] for c != label)

    In Szegedy et al., 2016 (https://arxiv.org/abs/1512.00567), the mean includes the label. Here it
    excludes the label, and the classes that a fitted head marks as absent from the support set.

    Args:
        logits: `(examples, ..., classes)`.
        labels: `(examples, ...)` integers. A label outside `range(classes)` has a loss of NaN.
        smoothing: the target probability that the incorrect classes share equally.

    Returns:
        `(examples, ...)` losses, in at least float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> import metajax
        >>> logits, labels = jnp.log(jnp.array([[0.5, 0.25, 0.25]])), jnp.array([0])
        >>> round(metajax.cross_entropy(logits, labels).item(), 3)  # log(2)
        0.693
        >>> round(metajax.cross_entropy(logits, labels, smoothing=0.1).item(), 3)  # 1.1 * log(2)
        0.762
    """
    logits, labels = trees.widen_floats(jnp.asarray(logits)), jnp.asarray(labels)
    expected_shape = logits.shape[:-1]
    if squeeze_shape(labels.shape) == squeeze_shape(expected_shape):
        logits = logits.reshape(*labels.shape, logits.shape[-1])
    elif labels.shape != expected_shape[len(expected_shape) - labels.ndim :]:
        raise InputError(
            f"Expected labels {expected_shape} for logits {logits.shape}; got {labels.shape}."
        )
    labels = jnp.broadcast_to(labels, logits.shape[:-1])
    indices = labels.astype(jnp.int32)
    is_label = jax.nn.one_hot(indices.clip(0, logits.shape[-1] - 1), logits.shape[-1], dtype=bool)
    # Clipping would hide an out-of-range label. A NaN factor marks both its loss and its gradient.
    validity = jnp.where(is_label_in_range(logits, indices) & (indices == labels), 1, jnp.nan)
    log_probabilities = jax.nn.log_softmax(logits)
    losses = -jnp.where(is_label, log_probabilities, 0).sum(-1)
    if not isinstance(smoothing, int | float) or smoothing:
        is_other = ~is_label & (logits > ABSENT_LOGIT)
        other_count = is_other.sum(-1, dtype=logits.dtype).clip(1)
        other_losses = -jnp.where(is_other, log_probabilities, 0).sum(-1) / other_count
        losses = (1 - smoothing) * losses + smoothing * other_losses
    return losses * validity


def compute_squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """Returns the elementwise squared error; never broadcasts `(n, 1)` against `(n,)`."""
    if squeeze_shape(outputs.shape) != squeeze_shape(targets.shape):
        raise InputError(
            f"Outputs {outputs.shape} do not match real targets {targets.shape}; expected equal "
            "shapes, apart from axes of length 1."
        )
    errors = outputs.reshape(targets.shape) - targets
    return (errors * errors.conj()).real if jnp.iscomplexobj(errors) else errors**2


def compute_default_loss(outputs: PyTree, targets: PyTree) -> jax.Array:
    """Returns cross-entropy for integer targets with a class axis, and otherwise squared error.

    Pytrees of equal structure are compared array by array, and every entry has the same weight.
    """
    if not hasattr(targets, "shape"):
        if not trees.has_same_structure(outputs, targets):
            raise InputError(
                f"The default loss expects targets in the outputs' structure, "
                f"{examples.format_shapes(outputs)}; got {examples.format_shapes(targets)}. "
                "Give a `loss` that reads them."
            )
        values = jax.tree.leaves(jax.tree.map(compute_default_loss, outputs, targets))
        return jnp.concatenate([x.reshape(x.shape[0], -1) for x in values], 1)
    are_labels = has_label_layout(network_inputs.require_array(outputs), targets)
    return (cross_entropy if are_labels else compute_squared_error)(outputs, targets)


def _is_built_in(loss: Loss) -> bool:
    """Returns whether `loss` is one of this module's, which are the cross-entropy on labels."""
    return getattr(loss, "func", loss) in (compute_default_loss, cross_entropy)


def compute_masked_mean(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Returns the mean of all entries in the rows where `mask` is true, in at least float32."""
    if isinstance(values, dict | tuple):
        raise InputError(
            f"Expected the loss to return one array; got {examples.format_shapes(values)}."
        )
    values = trees.widen_floats(values) if trees.is_inexact(values) else jnp.asarray(values, float)
    if mask is None:
        return values.mean()
    if values.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            "Expected a loss or metric for each example, with the mask's leading shape "
            f"{mask.shape}; got shape {values.shape}."
        )
    return zero_padding(values, mask).mean() * mask.size / mask.sum(dtype=values.dtype).clip(1)


def check_labels(batch: Batch, class_count: int, loss: Loss = cross_entropy) -> None:
    """Raises `InputError` for labels without an output, if their values are known.

    Such a label is accepted if `loss` is finite on it, as with an ignore index. The label
    `class_count` is always rejected: it indicates 1-based labels, or more ways than outputs.
    """
    if not tracing.is_concrete((batch.targets, batch.mask)):
        return
    labels = np.asarray(examples.select_labels(batch.targets))
    unmasked_labels = labels if batch.mask is None else labels[np.asarray(batch.mask, bool)]
    invalid_labels = np.setdiff1d(unmasked_labels, np.arange(class_count))
    if not invalid_labels.size:
        return
    if class_count not in invalid_labels:
        with jax.ensure_compile_time_eval():
            probe_labels = np.resize(invalid_labels, (2, *squeeze_shape(labels.shape)[1:]))
            probe_labels[1] = 0  # A loss that divides by its number of valid labels needs one.
            value = loss(jnp.zeros((*probe_labels.shape, class_count)), jnp.asarray(probe_labels))
        if not tracing.is_concrete(value) or np.isfinite(np.asarray(value)).all():
            return
    raise InputError(
        f"Expected labels from 0 to {class_count - 1}; got {invalid_labels[:5].tolist()}, which "
        "the learner has no output for. Number the classes from 0, build the learner with "
        "`outputs` or `ways` of at least the tasks' ways, and exclude examples by `Batch.mask`."
    )


def align_batch(loss: Loss, outputs: PyTree, batch: Batch) -> AlignedArguments:
    """Returns the arguments of `loss` for a batch, with padding zeroed and known labels checked."""
    network_inputs.check_integer_range("targets", batch.targets)
    if _is_built_in(loss) and hasattr(outputs, "shape"):
        arrays = examples.list_example_arrays(batch.targets)
        if len(arrays) == 1 or getattr(loss, "func", loss) is cross_entropy:
            batch = batch._replace(targets=examples.select_labels(batch.targets))
    if batch.mask is not None and tracing.is_concrete(batch.mask):
        invalid_values = np.setdiff1d(np.asarray(batch.mask), [0, 1])[:3].tolist()
        if invalid_values:
            raise InputError(
                f"Expected a Boolean mask; got {invalid_values}. Put weights in the loss."
            )
    # Zeroing the outputs too stops a loss that is NaN on padding from reaching the gradients.
    outputs, targets = zero_padding((outputs, batch.targets), batch.mask)
    aligned = align_targets(loss, outputs, targets, _is_built_in(loss))
    if aligned.are_labels:
        check_labels(batch, aligned.outputs.shape[-1], loss)
    return aligned


def compute_aligned_mean(
    loss: Loss, aligned: AlignedArguments, mask: jax.Array | None
) -> jax.Array:
    """Returns the masked mean of `loss` on the result of `align_batch`."""
    value = compute_masked_mean(loss(aligned.outputs, aligned.targets), mask)
    if mask is not None and trees.is_inexact(mask):
        value *= jnp.where(((mask == 0) | (mask == 1)).all(), 1, jnp.nan)
    if not aligned.are_labels:
        return value
    # The traced counterpart of `check_labels`, for a loss whose one-hot encoding drops the label.
    return value * jnp.where((aligned.targets == aligned.outputs.shape[-1]).any(), jnp.nan, 1)


def compute_mean_loss(loss: Loss, outputs: PyTree, batch: Batch) -> jax.Array:
    """Returns the mean of a loss or metric over the unmasked examples of `batch`."""
    return compute_aligned_mean(loss, align_batch(loss, outputs, batch), batch.mask)


def compute_accuracy(loss: Loss, aligned: AlignedArguments, mask: jax.Array | None) -> jax.Array:
    """Returns the accuracy on the labels that `loss` reads; NaN if any of their logits is NaN."""
    shape = (*aligned.targets.shape, aligned.outputs.shape[-1])
    logits = aligned.outputs.reshape(shape)
    is_scored = zero_padding(is_label_in_range(logits, aligned.targets), mask)
    if not _is_built_in(loss):
        # A label that the loss ignores, such as a padding token, gives its logits no gradient.
        uniform_outputs = jnp.full_like(aligned.outputs, 0.5)
        grads = jax.grad(lambda outputs: jnp.sum(loss(outputs, aligned.targets)))(uniform_outputs)
        is_scored &= (grads != 0).reshape(shape).any(-1)
    is_correct = (logits.argmax(-1) == aligned.targets).astype(logits.dtype)
    return compute_masked_mean(jnp.where(jnp.isnan(logits).any(-1), jnp.nan, is_correct), is_scored)


def check_queries(query: Batch) -> None:
    """Raises `InputError` if a task has no queries to compute a loss or a score on."""
    if not examples.count_examples(query):
        raise InputError("The tasks have no queries; expected queries >= 1, got 0.")


def compute_loss_and_metrics(
    loss: Loss, outputs: PyTree, query: Batch
) -> tuple[jax.Array, Metrics]:
    """Returns the mean loss and the metrics: accuracy, if `loss` reads the targets as labels."""
    aligned = align_batch(loss, outputs, query)
    metrics = (
        {"accuracy": compute_accuracy(loss, aligned, query.mask)} if aligned.are_labels else {}
    )
    return compute_aligned_mean(loss, aligned, query.mask), metrics
