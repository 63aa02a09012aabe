"""MAML and first-order MAML (Finn, Abbeel and Levine 2017)."""

import functools

from jax.nn.initializers import Initializer

from metajax.inner_loop import InnerOptimizer, LeafSelection
from metajax.learners.gradient_based import (
    add_linear_head,
    make_gradient_descent,
    make_gradient_learner,
)
from metajax.losses import (
    compute_default_loss,
)
from metajax.network_losses import AnyLoss
from metajax.types import Learner, Network


def maml(
    network: Network,
    outputs: int | None = None,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: InnerOptimizer = 0.01,
    inner_steps: int = 1,
    eval_inner_steps: int | None = None,
    head_init: Initializer | None = None,
    first_order: bool = False,
    select: LeafSelection = True,
    remat: bool = False,
) -> Learner:
    """Builds MAML, which learns initial parameters that minimise the loss after gradient steps.

    The objective is differentiated through all `K = inner_steps` steps::

        w[0] = params
        w[k + 1] = w[k] - inner_lr * grad(support_loss)(w[k])
        objective = query_loss(w[K])

    Args:
        network: the model, from `metajax.lift`.
        outputs: the width of a linear head to append; `None` if the network has its own head.
        loss: maps `(outputs, targets)` to a loss for each example; or a `network_loss`. The default
            is cross-entropy for integer targets with an output for each class, and squared error
            otherwise.
        inner_loss: the loss on the support set, in training and testing; defaults to `loss`.
        inner_lr: the learning rate for the mean loss, or any other `optimizer` of `metajax.adapt`.
        inner_steps: the number of inner steps in training.
        eval_inner_steps: the number of inner steps at test time; defaults to `inner_steps`.
        head_init: a JAX initialiser for the head's kernel; defaults to zeros.
        first_order: whether to treat the inner gradients as constants.
        select: the leaves to adapt, as in `metajax.adapt`; paths start with `body/` or `head/`.
        remat: whether to recompute each inner step in the backward pass, to save memory.

    Returns:
        A `Learner` that maps `(examples, ...)` inputs to `(examples, ..., outputs)` predictions,
        or to the network's own outputs. Its parameters have the keys "body" and "head".

    References:
        Finn, Abbeel and Levine (2017), https://arxiv.org/abs/1703.03400

    Examples:
        One step on `(w - 2) ** 2` moves `w` from 0 to 1. The query gradient there is -2, and the
        step's Jacobian is 0.5:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.maml(network, inner_lr=0.25)
        >>> params, state = learner.init(key, task)
        >>> adapted = learner.adapt(params, state, key, task.support)
        >>> learner.predict(adapted, jnp.array([3.0])).tolist()
        [3.0]
        >>> compute_gradient = jax.jit(jax.grad(learner.objective, has_aux=True))
        >>> float(compute_gradient(params, state, key, task, 0)[0]["body"])
        -1.0
    """
    model = add_linear_head(network, outputs, head_init)
    run_inner_loop = make_gradient_descent(
        model,
        inner_loss or loss,
        optimizer=inner_lr,
        first_order=first_order,
        select=select,
        remat=remat,
    )
    return make_gradient_learner(model, loss, run_inner_loop, inner_steps, eval_inner_steps)


fomaml = functools.partial(maml, first_order=True)
fomaml.__doc__ = """Builds first-order MAML, which is `maml` without second derivatives.

    The meta-gradient is the query gradient at the adapted parameters `w[K]`::

        grad(objective)(params) = grad(query_loss)(w[K])

    The arguments and the shapes are those of `maml`.

    References:
        Finn, Abbeel and Levine (2017), https://arxiv.org/abs/1703.03400

    Examples:
        One step on `(w - 2) ** 2` moves `w` from 0 to 1, where the query gradient is -2:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.fomaml(network, inner_lr=0.25)
        >>> params, state = learner.init(key, task)
        >>> compute_gradient = jax.jit(jax.grad(learner.objective, has_aux=True))
        >>> float(compute_gradient(params, state, key, task, 0)[0]["body"])
        -2.0
    """
