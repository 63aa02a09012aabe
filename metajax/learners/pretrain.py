"""The pre-training baseline (Chen, Liu, Kira, Wang and Huang 2019)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from metajax.inner_loop import InnerOptimizer, adapt
from metajax.learners.gradient_based import (
    add_linear_head,
    apply_linear_head,
    apply_to_batch,
    make_batch_loss,
)
from metajax.learners.heads import (
    Head,
    LinearClassifier,
    compute_max_momentum,
    concatenate_support_and_query,
    head_learner,
    require_equal_per_task_values,
)
from metajax.learners.inner_steps import attach_rebuild
from metajax.learners.maml import maml
from metajax.learners.protonet import make_prototype_head
from metajax.linalg import matmul, normalize_length
from metajax.losses import (
    ABSENT_LOGIT,
    check_labels,
    compute_default_loss,
    compute_loss_and_metrics,
    compute_masked_mean,
    cross_entropy,
)
from metajax.model_wrappers import normalized
from metajax.network_inputs import wrap_network
from metajax.network_losses import AnyLoss, NetworkLoss
from metajax.types import (
    InputError,
    Key,
    Learner,
    ModelState,
    Network,
    ObjectiveResult,
    Params,
    PyTree,
    Task,
)

PRETRAIN_HEADS = ("finetune", "linear", "cosine", "centroid")


def _normalize_cosine_head(head_params: Params, scale: float) -> Params:
    """Returns the linear head that computes scaled cosine similarities of unit-norm features."""
    kernel = scale * normalize_length(head_params["kernel"], 0)
    return {"kernel": kernel, "bias": 0 * head_params["bias"]}


def _make_probe_head(
    is_cosine: bool, cosine_scale: float, optimizer: InnerOptimizer, steps: int
) -> Head:
    """Builds a linear or cosine head that is trained by gradient steps on frozen features."""

    def to_linear_head(head_params: Params) -> Params:
        return _normalize_cosine_head(head_params, cosine_scale) if is_cosine else head_params

    def fit_classifier(params: Params, features: jax.Array, one_hot: jax.Array) -> LinearClassifier:
        def compute_head_loss(head_params: Params, labels: jax.Array) -> jax.Array:
            is_present = one_hot.any(0)[None]
            logits = apply_linear_head(to_linear_head(head_params), features)
            losses = cross_entropy(jnp.where(is_present, logits, ABSENT_LOGIT), labels)
            return compute_masked_mean(losses, one_hot.any(1))

        # The cosine is undefined for a zero kernel, so that head starts from the class means.
        class_directions = normalize_length(matmul(features.T, one_hot), 0)
        initial_params = {
            "kernel": class_directions if is_cosine else 0 * class_directions,
            "bias": 0 * class_directions[0],
        }
        adapted_params = adapt(
            compute_head_loss, initial_params, one_hot.argmax(1), optimizer=optimizer, steps=steps
        )
        head_params = to_linear_head(adapted_params)
        return head_params["kernel"], head_params["bias"]

    return Head({}, fit_classifier)


def pretrain(
    network: Network,
    outputs: int | None = None,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: InnerOptimizer = 0.01,
    eval_inner_steps: int = 10,
    classes: int | None = None,
    head: str = "finetune",
    cosine_scale: float = 10.0,
) -> Learner:
    """Builds the baseline that trains one model on all tasks' examples and adapts only in testing.

    Training has no inner loop. With `f` the model, and `batch` the support and query sets
    concatenated::

        objective = mean(loss(f(batch.inputs), batch.targets))

    Arguments that are not listed here are those of `maml`.

    Args:
        classes: the number of training classes, or `None` for regression. Training tasks must have
            global class labels, from `episodes(..., global_labels=True)`.
        head: the adaptation method. "finetune" trains the whole network, with a new head if
            `classes` is given. "linear" and "cosine" train a new head on frozen features, and
            "centroid" classifies by the nearest class mean.
        cosine_scale: with the "cosine" head, a logit is this times the cosine between the features
            and a class's weights, in training too.

    Returns:
        A `Learner` with the shapes of `maml`. With `classes`, the training head has that width, and
        adaptation replaces it by one of width `outputs`.

    References:
        Chen, Liu, Kira, Wang and Huang (2019), https://arxiv.org/abs/1904.04232

    Examples:
        The objective is the loss at `w = 0`, and two test steps move `w` to 1.5:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.pretrain(network, inner_lr=0.25, eval_inner_steps=2)
        >>> params, state = learner.init(key, task)
        >>> float(jax.jit(learner.objective)(params, state, key, task, 0)[0])
        4.0
        >>> adapted = jax.jit(learner.adapt)(params, state, key, task.support)
        >>> learner.predict(adapted, jnp.array([1.0])).tolist()
        [1.5]
    """
    if head not in PRETRAIN_HEADS:
        raise ValueError(f"head must be one of {PRETRAIN_HEADS}; got {head!r}.")
    if classes is not None and outputs is None:
        raise ValueError(
            f"{classes=} requires `outputs`, the number of classes in a test task; got {outputs=}."
        )
    is_cosine = head == "cosine"
    if head == "finetune":
        test_learner = maml(
            network,
            outputs,
            loss=loss,
            inner_loss=inner_loss,
            inner_lr=inner_lr,
            inner_steps=eval_inner_steps,
        )
    elif classes is None or outputs is None:
        raise ValueError(
            f"{head=} is for classification, and requires integer `outputs` and `classes`; "
            f"got {outputs=}, {classes=}."
        )
    elif inner_loss or isinstance(loss, NetworkLoss):
        raise InputError(f"inner_loss and network_loss require head='finetune'; got {head=}.")
    elif head == "centroid":
        test_learner = head_learner(normalized(network), make_prototype_head(), outputs)
    else:
        probe = _make_probe_head(is_cosine, cosine_scale, inner_lr, eval_inner_steps)
        test_learner = head_learner(normalized(network) if is_cosine else network, probe, outputs)

    model = add_linear_head(network, classes or outputs, jax.nn.initializers.lecun_normal())
    body_network = wrap_network(network)

    def init_params(key: Key, task: Task) -> tuple[Params, ModelState]:
        return model.init(key, task.support.inputs)

    def compute_objective(
        params: Params, state: ModelState, key: Key, task: Task, step: jax.Array
    ) -> ObjectiveResult:
        batch = concatenate_support_and_query(task)
        if isinstance(loss, NetworkLoss):
            mean_loss, state = make_batch_loss(model, loss)(params, state, batch, key)
            return require_equal_per_task_values(mean_loss, *task), (state, {})
        max_momentum = compute_max_momentum(step)
        features, body_state = apply_to_batch(
            body_network, params["body"], state["body"], batch, key, max_momentum=max_momentum
        )
        if is_cosine:
            head_params = _normalize_cosine_head(params["head"], cosine_scale)
            predictions = apply_linear_head(head_params, normalize_length(features, 1))
        elif params["head"]:
            predictions = apply_linear_head(params["head"], features)
        else:
            predictions = features
        mean_loss, metrics = compute_loss_and_metrics(loss, predictions, batch)
        if "accuracy" in metrics:
            if classes is None:
                raise InputError(
                    "pretrain on class labels requires `classes`, the number of training classes, "
                    f"and tasks with global labels; got {classes=}."
                )
            # The concatenated labels are traced, so `compute_loss_and_metrics` cannot check them.
            for task_batch in task:
                check_labels(task_batch, classes, loss)
        return require_equal_per_task_values(mean_loss, *task), ({"body": body_state}, metrics)

    def reset_head(params: Params) -> Params:
        if not classes:
            return params
        head_params = jax.tree.map(
            lambda leaf: jnp.zeros((*leaf.shape[:-1], outputs), leaf.dtype), params["head"]
        )
        return {**params, "head": head_params}

    def wrap_with_head_reset(adapt_fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda params, *args, **kwargs: adapt_fn(reset_head(params), *args, **kwargs)

    learner = test_learner._replace(
        init=init_params,
        objective=compute_objective,
        global_class_count=classes,
        adapt=wrap_with_head_reset(test_learner.adapt),
        trace=wrap_with_head_reset(test_learner.trace) if test_learner.trace else None,
    )

    def rebuild_learner(steps: int) -> Learner:
        return pretrain(
            network,
            outputs,
            loss=loss,
            inner_loss=inner_loss,
            inner_lr=inner_lr,
            eval_inner_steps=steps,
            classes=classes,
            head=head,
            cosine_scale=cosine_scale,
        )

    return learner if head == "centroid" else attach_rebuild(learner, rebuild_learner)
