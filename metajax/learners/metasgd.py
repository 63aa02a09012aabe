"""Meta-SGD (Li, Zhou, Chen and Li 2017)."""

import jax.numpy as jnp
import optax
from jax.nn.initializers import Initializer

from metajax.inner_loop import Inner
from metajax.learners.gradient_based import (
    Observer,
    add_linear_head,
    chain_rates,
    make_gradient_descent,
    make_gradient_learner,
    make_learning_rates,
    make_step_decay_schedule,
)
from metajax.losses import compute_default_loss
from metajax.network_losses import AnyLoss
from metajax.types import (
    Batch,
    Key,
    Learner,
    ModelState,
    Network,
    Params,
    PyTree,
    Task,
)


def metasgd(
    network: Network,
    outputs: int | None = None,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: float = 0.01,
    inner_steps: int = 1,
    eval_inner_steps: int | None = None,
    head_init: Initializer | None = None,
    first_order: bool = False,
    later_rate: float = 1.0,
    inner_transform: optax.GradientTransformation | None = None,
) -> Learner:
    """Builds Meta-SGD, a variant of `maml` that also learns a learning rate for every weight.

    The product with `rates` is elementwise, and `K = inner_steps`::

        w[0] = weights
        w[k + 1] = w[k] - rates * grad(support_loss)(w[k])
        objective = query_loss(w[K])

    Arguments that are not listed here are those of `maml`.

    Args:
        inner_lr: the initial value of every learning rate.
        inner_transform: an optax transformation of the inner gradients before the learning rates
            apply, such as `optax.clip_by_global_norm(1.0)`.
        later_rate: multiplies the learning rates of the test steps after `inner_steps`.

    Returns:
        A `Learner` with the shapes of `maml`. Its parameters have the keys "weights", which holds
        those of `maml`, and "rates", which has the same shapes.

    References:
        Li, Zhou, Chen and Li (2017), https://arxiv.org/abs/1707.09835

    Examples:
        The objective is `(4 * rate - 2) ** 2`, whose derivative at 0.25 is -8:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.metasgd(network, inner_lr=0.25)
        >>> params, state = learner.init(key, task)
        >>> compute_gradient = jax.jit(jax.grad(learner.objective, has_aux=True))
        >>> float(compute_gradient(params, state, key, task, 0)[0]["rates"]["body"])
        -8.0
    """
    model = add_linear_head(network, outputs, head_init)

    def run_inner_loop(
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        schedule = make_step_decay_schedule(params["rates"], inner_steps, later_rate)
        run_gradient_descent = make_gradient_descent(
            model,
            inner_loss or loss,
            optimizer=chain_rates(inner_transform, schedule),
            first_order=first_order,
        )
        return run_gradient_descent(params["weights"], state, key, support, steps, observe)

    def init_params(key: Key, task: Task) -> tuple[Params, ModelState]:
        weights, state = model.init(key, task.support.inputs)
        rates = make_learning_rates(weights, inner_lr, jnp.shape)
        return {"weights": weights, "rates": rates}, state

    learner = make_gradient_learner(model, loss, run_inner_loop, inner_steps, eval_inner_steps)
    return learner._replace(init=init_params)
