"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine 2019)."""

import functools

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer

from metajax import trees
from metajax.implicit import ImplicitOptions, differentiate_solution
from metajax.inner_loop import Inner, InnerOptimizer, unroll
from metajax.learners.gradient_based import (
    Observer,
    add_linear_head,
    make_batch_loss,
    make_gradient_learner,
)
from metajax.losses import compute_default_loss
from metajax.network_losses import AnyLoss
from metajax.types import (
    Batch,
    InputError,
    Key,
    Learner,
    ModelState,
    Network,
    Params,
    PyTree,
)


def _check_real_params(params: Params) -> None:
    """Raises `InputError` if `params` has a complex leaf."""
    for path, leaf in jax.tree.leaves_with_path(trees.select_inexact(params)):
        if jnp.iscomplexobj(leaf):
            raise InputError(
                f"imaml expects real parameters; got {jnp.result_type(leaf)} in "
                f"params{jax.tree_util.keystr(path)}. Use maml."
            )


def imaml(
    network: Network,
    outputs: int | None = None,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: InnerOptimizer = 0.1,
    inner_steps: int = 16,
    eval_inner_steps: int | None = None,
    head_init: Initializer | None = None,
    strength: float = 2.0,
    cg_steps: int = 5,
    damping: float = 0.0,
) -> Learner:
    """Builds iMAML, which differentiates the solution of a proximal inner problem implicitly.

    Memory is constant in `inner_steps`. With `H` the Hessian of the support loss at `w`::

        w = argmin support_loss(w) + strength / 2 * |w - params|^2
        grad(objective)(params) = inv((1 + damping) * I + H / strength) @ grad(query_loss)(w)

    Arguments that are not listed here are those of `maml`.

    Args:
        strength: the coefficient of the proximal term.
        cg_steps: the number of conjugate-gradient iterations for the meta-gradient.
        damping: added to the diagonal of the linear system, to offset negative curvature.

    Returns:
        A `Learner` with the shapes and parameters of `maml`.

    References:
        Rajeswaran, Finn, Kakade and Levine (2019), https://arxiv.org/abs/1909.04630

    Examples:
        `(w - 2) ** 2 + w ** 2` is minimal at 1, where the query gradient is -2 and `H` is 2:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.imaml(network, inner_lr=0.2, strength=2.0)
        >>> params, state = learner.init(key, task)
        >>> compute_gradient = jax.jit(jax.grad(learner.objective, has_aux=True))
        >>> round(float(compute_gradient(params, state, key, task, 0)[0]["body"]), 3)
        -1.0
    """
    model = add_linear_head(network, outputs, head_init)
    compute_batch_loss = make_batch_loss(model, inner_loss or loss)
    # The few inner steps and iterations are approximate by design, so nothing is checked.
    options = ImplicitOptions(
        solver_tolerance=1e-5,
        max_iterations=cg_steps,
        damping=damping * strength,
        on_failure="ignore",
    )

    def run_inner_loop(
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        _check_real_params(params)
        initial_params = trees.restore_frozen(jax.lax.stop_gradient(params), params)

        # All steps share `key`, and so one dropout mask, in order to minimise the same function.
        def compute_proximal_loss(
            centre: Params, weights: Params, state: ModelState, *_: PyTree
        ) -> tuple[jax.Array, ModelState]:
            support_loss, state = compute_batch_loss(weights, state, support, key)
            penalty = strength / 2 * trees.compute_squared_distance(weights, centre)
            return support_loss + penalty, state

        def compute_inner_objective(inexact_weights: Params) -> jax.Array:
            weights = trees.replace_inexact(initial_params, inexact_weights)
            return compute_proximal_loss(params, weights, state)[0]

        inner, observations = unroll(
            functools.partial(compute_proximal_loss, initial_params),
            Inner(initial_params, state),
            support,
            optimizer=inner_lr,
            steps=steps,
            observe=observe,
        )
        solution = differentiate_solution(
            compute_inner_objective, trees.select_inexact(inner.params), options
        )
        return inner._replace(params=trees.replace_inexact(initial_params, solution)), observations

    return make_gradient_learner(model, loss, run_inner_loop, inner_steps, eval_inner_steps)
