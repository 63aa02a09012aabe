"""Shared components of the methods that adapt by gradient steps."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypedDict, Unpack

import jax
import jax.numpy as jnp
import optax
from jax.nn.initializers import Initializer

from metajax import optimizers, trees
from metajax.inner_loop import Inner, InnerOptimizer, LeafSelection, StatefulLossFn, unroll
from metajax.learners.inner_steps import attach_rebuild
from metajax.losses import (
    check_queries,
    compute_loss_and_metrics,
    compute_masked_mean,
    compute_mean_loss,
)
from metajax.model_wrappers.dtypes import has_inexact_leaf
from metajax.network_inputs import convert_support, require_array, wrap_network
from metajax.network_losses import AnyLoss, BoundModel, NetworkLoss, compute_network_loss
from metajax.types import (
    Batch,
    InputError,
    Key,
    Learner,
    ModelState,
    Network,
    ObjectiveResult,
    Params,
    PyTree,
    Shape,
    Task,
)

type Observer = Callable[[Inner], PyTree]
"""Computes an observation from the inner loop's state after a step."""


class InnerLoop(Protocol):
    """Runs `steps` inner steps on `support`, and returns the result of `unroll`.

    `key` is `None` at test time, which disables dropout.
    """

    def __call__(
        self,
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]: ...


class MomentumOptions(TypedDict, total=False):
    """The optional keyword argument of `Network.apply` that limits batch norm's momentum."""

    max_momentum: float | jax.Array


class ApplyOptions(MomentumOptions):
    """All keyword arguments of `Network.apply`."""

    mask: jax.Array | None
    key: Key | None
    train: bool


class AdaptedNetwork(NamedTuple):
    """A network's parameters and batch statistics after adaptation."""

    params: Params
    state: ModelState


def make_learning_rates(
    weights: Params, initial_rate: float, get_shape: Callable[[jax.Array], Shape]
) -> PyTree:
    """Returns trainable rates for each leaf of `weights`, real and at least float32."""

    def make_rates(weight: jax.Array) -> jax.Array:
        if trees.is_frozen(weight):
            return jnp.zeros((), jnp.int32)  # An integer has no gradient or optimiser state.
        dtype = jnp.result_type(weight, jnp.float32) if trees.is_inexact(weight) else jnp.float32
        return jnp.full(get_shape(weight), initial_rate, jnp.finfo(dtype).dtype)

    return jax.tree.map(make_rates, weights, is_leaf=trees.is_frozen)


def apply_linear_head(head_params: Params, features: jax.Array) -> jax.Array:
    """Applies a linear head to the last axis of `(examples, ..., features)`."""
    if features.shape[1:-1] == (1, 1):  # A globally pooled image has one prediction.
        features = features[:, 0, 0]
    if features.ndim == 1:
        features = features.reshape(len(features), -1)
    outputs = features @ head_params["kernel"]
    return outputs + jnp.expand_dims(head_params["bias"], range(features.ndim - 1))


def add_linear_head(
    network: Network, output_count: int | None, head_init: Initializer | None = None
) -> Network:
    """Appends a linear head to `network`, or no head if `output_count` is `None`.

    The parameters are `{"body": ..., "head": ...}`, and the state is `{"body": ...}`. `head_init`
    initialises the head's kernel, and defaults to zeros.
    """
    network = wrap_network(network)

    def init_params(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        body_key, head_key = jax.random.split(key)
        body_params, body_state = network.init(body_key, inputs)
        head_params = {}
        if output_count is not None:
            features, _ = network.apply(
                body_params, body_state, inputs, mask=None, key=None, train=False
            )
            require_array(features)
            kernel_shape = features.shape[-1] if features.ndim > 1 else 1, output_count
            dtype = jnp.result_type(features, jnp.float32)
            kernel = (head_init or jax.nn.initializers.zeros)(head_key, kernel_shape, dtype)
            head_params = {"kernel": kernel, "bias": jnp.zeros(output_count, dtype)}
        return {"body": body_params, "head": head_params}, {"body": body_state}

    def apply_network(
        params: Params, state: ModelState, inputs: PyTree, **options: Unpack[ApplyOptions]
    ) -> tuple[jax.Array, ModelState]:
        if "head" in state and "head" not in params:  # NNX would merge them in either order.
            raise InputError("Expected params, then state; got them in the opposite order.")
        features, body_state = network.apply(params["body"], state["body"], inputs, **options)
        outputs = features if output_count is None else apply_linear_head(params["head"], features)
        return outputs, {**state, "body": body_state}

    def find_normalization(inputs: PyTree) -> PyTree:
        find_in_body = network.find_normalization
        return {"body": find_in_body(inputs) if find_in_body else False, "head": False}

    return Network(init_params, apply_network, find_normalization)


def apply_to_batch(
    model: Network,
    params: Params,
    state: ModelState,
    batch: Batch,
    key: Key | None = None,
    **options: Unpack[MomentumOptions],
) -> tuple[jax.Array, ModelState]:
    """Applies `model` to `batch` in training mode, normalising with the batch's own statistics."""
    return model.apply(params, state, batch.inputs, mask=batch.mask, key=key, train=True, **options)


def make_batch_loss(model: Network, loss: AnyLoss) -> StatefulLossFn:
    """Returns the function that computes the mean `loss` of `model` on a batch."""

    def compute_batch_loss(
        params: Params, state: ModelState, batch: Batch, key: Key | None
    ) -> tuple[jax.Array, ModelState]:
        outputs, new_state = apply_to_batch(model, params, state, batch, key)
        if not isinstance(loss, NetworkLoss):
            return compute_mean_loss(loss, outputs, batch), new_state
        if has_inexact_leaf(state):
            # With stored statistics, a derivative in one input does not pass through the others.
            _, state = apply_to_batch(model, params, state, batch, key, max_momentum=0.0)
        bound_model = BoundModel(
            lambda x: model.apply(params, state, x, mask=None, key=key, train=False)[0], params
        )
        values = compute_network_loss(loss, bound_model, batch, outputs)
        return compute_masked_mean(values, batch.mask), new_state

    return compute_batch_loss


def compute_query_loss(
    model: Network, loss: AnyLoss, inner: Inner, query: Batch, key: Key
) -> ObjectiveResult:
    """Returns the mean `loss` of the adapted model, with its new state and the metrics."""
    if isinstance(loss, NetworkLoss):
        value, state = make_batch_loss(model, loss)(inner.params, inner.state, query, key)
        return value, (state, {})
    outputs, state = apply_to_batch(model, inner.params, inner.state, query, key)
    value, metrics = compute_loss_and_metrics(loss, outputs, query)
    return value, (state, metrics)


def chain_rates(
    transformation: optax.GradientTransformation | None, schedule: Callable[[jax.Array], PyTree]
) -> InnerOptimizer:
    """Returns the optimiser that applies `transformation`, then the rates of `schedule(step)`."""
    if transformation is None:
        return schedule
    if not optimizers.is_optimizer(transformation):
        raise InputError(
            "Expected inner_transform to be an optax transformation, such as "
            f"optax.clip_by_global_norm(1.0); got {transformation!r}."
        )

    def scale_updates(grads: Params, step: jax.Array, params: Params = None) -> PyTree:
        # `grads` has `None` at the leaves that are not adapted.
        updates = jax.tree.map(
            lambda grad, rate: None if grad is None else -rate * grad,
            grads,
            schedule(step),
            is_leaf=lambda node: node is None,
        )
        return updates, step + 1

    scale = optax.GradientTransformation(lambda _: jnp.zeros((), jnp.int32), scale_updates)
    return optax.chain(transformation, scale)


def make_step_decay_schedule(
    rates: PyTree, decay_step: int, factor: float
) -> Callable[[jax.Array], PyTree]:
    """Returns a schedule that multiplies `rates` by `factor` from step `decay_step` onward.

    Meta-training drives the trained steps to the limit of stability, so further steps at the same
    learning rate can diverge.
    """
    return lambda step: jax.tree.map(
        lambda rate: rate * jnp.where(step < decay_step, 1.0, factor), rates
    )


def make_gradient_descent(
    model: Network,
    loss: AnyLoss,
    *,
    optimizer: InnerOptimizer,
    first_order: bool,
    select: LeafSelection = True,
    remat: bool = False,
) -> InnerLoop:
    """Returns an inner loop of full-batch gradient steps. The keywords are those of `unroll`."""

    def run_inner_loop(
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        return unroll(
            make_batch_loss(model, loss),
            Inner(params, state),
            support,
            optimizer=optimizer,
            steps=steps,
            first_order=first_order,
            select=select,
            key=key,
            remat=remat,
            observe=observe,
        )

    return run_inner_loop


def make_gradient_learner(
    model: Network,
    loss: AnyLoss,
    run_inner_loop: InnerLoop,
    inner_steps: int,
    eval_inner_steps: int | None,
) -> Learner:
    """Builds a learner whose objective is the query loss of `model` after `run_inner_loop`."""
    test_steps = inner_steps if eval_inner_steps is None else eval_inner_steps

    def update_batch_statistics(inner: Inner, support: Batch) -> AdaptedNetwork:
        # The last step recorded its statistics before it updated the parameters.
        _, state = apply_to_batch(model, inner.params, inner.state, support, max_momentum=0.0)
        return AdaptedNetwork(inner.params, state)

    def init_params(key: Key, task: Task) -> tuple[Params, ModelState]:
        return model.init(key, task.support.inputs)

    def adapt_to_support(
        params: Params, state: ModelState, key: Key, support: Batch
    ) -> AdaptedNetwork:
        support = convert_support(support)
        inner, _ = run_inner_loop(params, state, None, support, test_steps)
        return update_batch_statistics(inner, support)

    def predict_outputs(adapted: AdaptedNetwork, inputs: PyTree) -> jax.Array:
        return model.apply(*adapted, inputs, mask=None, key=None, train=False)[0]

    def compute_objective(
        params: Params, state: ModelState, key: Key, task: Task, step: jax.Array
    ) -> ObjectiveResult:
        check_queries(task.query)
        support_key, query_key = jax.random.split(key)
        inner, _ = run_inner_loop(params, state, support_key, task.support, inner_steps)
        return compute_query_loss(model, loss, inner, task.query, query_key)

    def transduce_outputs(
        adapted: AdaptedNetwork, inputs: PyTree, mask: jax.Array | None
    ) -> jax.Array:
        return model.apply(*adapted, inputs, mask=mask, key=None, train=True)[0]

    def trace_adaptation(
        params: Params,
        state: ModelState,
        key: Key,
        support: Batch,
        observe: Callable[[AdaptedNetwork], PyTree],
    ) -> PyTree:
        def observe_step(inner: Inner) -> PyTree:
            return observe(update_batch_statistics(inner, support))

        start, _ = run_inner_loop(params, state, None, support, 0)
        initial_observation = jax.tree.map(lambda leaf: leaf[None], observe_step(start))
        if not test_steps:
            return initial_observation
        _, observations = run_inner_loop(params, state, None, support, test_steps, observe_step)
        return jax.tree.map(
            lambda *leaves: jnp.concatenate(leaves), initial_observation, observations
        )

    learner = Learner(
        init=init_params,
        adapt=adapt_to_support,
        predict=predict_outputs,
        objective=compute_objective,
        transduce=transduce_outputs,
        trace=trace_adaptation,
        loss=loss,
    )
    return attach_rebuild(
        learner,
        lambda steps: make_gradient_learner(model, loss, run_inner_loop, inner_steps, steps),
    )
