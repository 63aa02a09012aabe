"""ANIL (Raghu, Raghu, Bengio and Vinyals 2020)."""

import jax
from jax.nn.initializers import Initializer

from metajax.inner_loop import Inner, InnerOptimizer, unroll
from metajax.learners.gradient_based import (
    Observer,
    add_linear_head,
    apply_linear_head,
    apply_to_batch,
    make_gradient_descent,
    make_gradient_learner,
)
from metajax.losses import compute_default_loss, compute_mean_loss
from metajax.network_inputs import wrap_network
from metajax.network_losses import AnyLoss, NetworkLoss
from metajax.types import (
    Batch,
    Key,
    Learner,
    ModelState,
    Network,
    Params,
    PyTree,
)


def anil(
    network: Network,
    outputs: int,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: InnerOptimizer = 0.01,
    inner_steps: int = 1,
    eval_inner_steps: int | None = None,
    head_init: Initializer | None = None,
) -> Learner:
    """Builds ANIL, a variant of `maml` whose inner loop adapts only the linear head.

    The support features are computed once for all `K = inner_steps` steps::

        head[k + 1] = head[k] - inner_lr * grad(support_loss, argnums=1)(body, head[k])
        objective = query_loss(body, head[K])

    The arguments are those of `maml`, except that `outputs` is required.

    Returns:
        A `Learner` that maps `(examples, ...)` inputs to `(examples, ..., outputs)` predictions.
        Its parameters have the keys "body" and "head".

    References:
        Raghu, Raghu, Bengio and Vinyals (2020), https://arxiv.org/abs/1909.09157

    Examples:
        Two steps change the head, and leave the body's weight at 1:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.ones(()))
        >>> batch = metajax.Batch(jnp.array([[1.0]]), jnp.array([[2.0]]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.anil(network, outputs=1, inner_lr=0.125, inner_steps=2)
        >>> params, state = learner.init(key, task)
        >>> adapted = jax.jit(learner.adapt)(params, state, key, task.support)
        >>> float(adapted.params["body"]), adapted.params["head"]["kernel"].tolist()
        (1.0, [[0.75]])
    """
    model = add_linear_head(network, outputs, head_init)
    support_loss, select = inner_loss or loss, {"body": False, "head": True}
    if isinstance(support_loss, NetworkLoss):  # It can need the features of any input.
        run_gradient_descent = make_gradient_descent(
            model, support_loss, optimizer=inner_lr, first_order=False, select=select
        )
        return make_gradient_learner(
            model, loss, run_gradient_descent, inner_steps, eval_inner_steps
        )

    def run_inner_loop(
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        features, body_state = apply_to_batch(
            wrap_network(network), params["body"], state["body"], support, key
        )

        def compute_head_loss(
            params: Params, state: ModelState, batch: Batch, key: Key | None
        ) -> tuple[jax.Array, ModelState]:
            predictions = apply_linear_head(params["head"], features)
            return compute_mean_loss(support_loss, predictions, batch), state

        return unroll(
            compute_head_loss,
            Inner(params, {"body": body_state}),
            support,
            optimizer=inner_lr,
            steps=steps,
            select=select,
            observe=observe,
        )

    return make_gradient_learner(model, loss, run_inner_loop, inner_steps, eval_inner_steps)
