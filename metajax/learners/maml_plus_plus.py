"""MAML++ (Antoniou, Edwards and Storkey 2019)."""

import operator
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import optax
from jax.nn.initializers import Initializer

from metajax import trees
from metajax.inner_loop import Inner, unroll
from metajax.learners.gradient_based import (
    ApplyOptions,
    Observer,
    add_linear_head,
    chain_rates,
    compute_query_loss,
    make_batch_loss,
    make_gradient_learner,
    make_learning_rates,
    make_step_decay_schedule,
)
from metajax.losses import check_queries, compute_default_loss
from metajax.network_losses import AnyLoss
from metajax.types import (
    Batch,
    Key,
    Learner,
    ModelState,
    Network,
    ObjectiveResult,
    Params,
    PyTree,
    Task,
)

# The lower limit of an intermediate step's loss weight, relative to its initial weight.
_MIN_INTERMEDIATE_WEIGHT = 0.03


def _find_normalization(model: Network, inputs: PyTree) -> PyTree:
    """Returns a Boolean prefix of the parameters of `model`, true for normalisation layers."""
    return model.find_normalization(inputs) if model.find_normalization else False


def _add_per_step_normalization(model: Network, inner_steps: int) -> Network:
    """Stacks `inner_steps + 1` copies of the normalisation parameters and statistics of `model`.

    `state["step"]` is the index of the copy to apply.
    """

    def map_normalization_params(
        transform_leaf: Callable[[jax.Array], jax.Array], params: Params, inputs: PyTree
    ) -> Params:
        transformed = jax.tree.map(
            lambda is_norm, subtree: jax.tree.map(transform_leaf, subtree) if is_norm else subtree,
            _find_normalization(model, inputs),
            trees.drop_frozen(params),
        )
        return trees.restore_frozen(transformed, params)

    def stack_copies(leaf: jax.Array) -> jax.Array:
        return jnp.stack([leaf] * (inner_steps + 1))

    def init_params(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        params, state = model.init(key, inputs)
        step = jnp.zeros((), jnp.int32)
        params = map_normalization_params(stack_copies, params, inputs)
        return params, {"steps": jax.tree.map(stack_copies, state), "step": step}

    def apply_network(
        params: Params, state: ModelState, inputs: PyTree, **options: Unpack[ApplyOptions]
    ) -> tuple[jax.Array, ModelState]:
        index = jnp.minimum(state["step"], inner_steps)
        params, state = jax.tree.map(jnp.asarray, (params, state))
        step_state = jax.tree.map(lambda copies: copies[index], state["steps"])
        step_params = map_normalization_params(lambda copies: copies[index], params, inputs)
        outputs, step_state = model.apply(step_params, step_state, inputs, **options)
        stacked_states = jax.tree.map(
            lambda copies, leaf: copies.at[index].set(leaf), state["steps"], step_state
        )
        return outputs, {**state, "steps": stacked_states}

    return Network(init_params, apply_network, model.find_normalization)


def maml_plus_plus(
    network: Network,
    outputs: int | None = None,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: float = 0.01,
    inner_steps: int = 5,
    eval_inner_steps: int | None = None,
    head_init: Initializer | None = None,
    first_order: bool = False,
    anneal_steps: int = 7500,
    later_rate: float = 1.0,
    inner_transform: optax.GradientTransformation | None = None,
) -> Learner:
    """Builds MAML++, which is `maml` with per-step learning rates, batch norm and query losses.

    Each parameter array has a learned rate for each of the `K = inner_steps` steps. At outer step
    `t`::

        w[k + 1] = w[k] - rates[k] * grad(support_loss)(w[k])
        v = max(1 - t / anneal_steps, 0.03) / K
        objective = v * sum(query_loss(w[k]) for 0 < k < K) + (1 - v * (K - 1)) * query_loss(w[K])

    Normalisation layers, which `lift` recognises by their type, are not adapted. Test steps after
    `inner_steps` reuse the last learning rates and normalisation parameters. Arguments that are
    not listed here are those of `maml`.

    Args:
        inner_lr: the initial value of every learning rate.
        anneal_steps: the number of outer steps over which the intermediate losses' weight decays.
        inner_transform: an optax transformation of the inner gradients before the learning rates
            apply, such as `optax.clip_by_global_norm(1.0)`.
        later_rate: multiplies the learning rates of the test steps after `inner_steps`.

    Returns:
        A `Learner` with the shapes of `maml`. Its parameters have the keys "weights" and "rates".
        Each leaf of "rates" is `(inner_steps,)`, and normalisation parameters have a leading axis
        of length `inner_steps + 1`.

    References:
        Antoniou, Edwards and Storkey (2019), https://arxiv.org/abs/1810.09502

    Examples:
        The query losses after two steps are 1 and 0.25. Their weights are equal at first:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.maml_plus_plus(network, inner_lr=0.25, inner_steps=2)
        >>> params, state = learner.init(key, task)
        >>> compute_objective = jax.jit(learner.objective)
        >>> [round(float(compute_objective(params, state, key, task, t)[0]), 3) for t in (0, 7500)]
        [0.625, 0.261]
    """
    model = _add_per_step_normalization(add_linear_head(network, outputs, head_init), inner_steps)
    compute_batch_loss = make_batch_loss(model, inner_loss or loss)

    def compute_loss_and_increment_step(
        params: Params, state: ModelState, batch: Batch, key: Key | None
    ) -> tuple[jax.Array, ModelState]:
        support_loss, state = compute_batch_loss(params, state, batch, key)
        return support_loss, {**state, "step": state["step"] + 1}

    def run_inner_loop(
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        def get_learning_rates(step: jax.Array) -> PyTree:
            step_rates = jax.tree.map(
                lambda rates: jnp.take(rates, step, mode="clip"), params["rates"]
            )
            return make_step_decay_schedule(step_rates, inner_steps, later_rate)(step)

        return unroll(
            compute_loss_and_increment_step,
            Inner(params["weights"], state),
            support,
            optimizer=chain_rates(inner_transform, get_learning_rates),
            steps=steps,
            first_order=first_order,
            select=jax.tree.map(operator.not_, _find_normalization(model, support.inputs)),
            key=key,
            observe=observe,
        )

    def init_params(key: Key, task: Task) -> tuple[Params, ModelState]:
        weights, state = model.init(key, task.support.inputs)
        rates = make_learning_rates(weights, inner_lr, lambda _: (inner_steps,))
        return {"weights": weights, "rates": rates}, state

    def compute_objective(
        params: Params, state: ModelState, key: Key, task: Task, step: jax.Array
    ) -> ObjectiveResult:
        check_queries(task.query)
        support_key, query_key = jax.random.split(key)

        def evaluate_query(inner: Inner) -> ObjectiveResult:
            return compute_query_loss(model, loss, inner, task.query, query_key)

        _, (query_losses, auxiliaries) = run_inner_loop(
            params, state, support_key, task.support, inner_steps, evaluate_query
        )
        final_state, metrics = jax.tree.map(lambda leaf: leaf[-1], auxiliaries)
        decay = 1 - jnp.asarray(step, query_losses.dtype) / anneal_steps
        intermediate_weight = jnp.maximum(decay, _MIN_INTERMEDIATE_WEIGHT) / inner_steps
        intermediate_loss = intermediate_weight * query_losses[:-1].sum()
        final_loss = (1 - intermediate_weight * (inner_steps - 1)) * query_losses[-1]
        return intermediate_loss + final_loss, ({**final_state, "step": state["step"]}, metrics)

    learner = make_gradient_learner(model, loss, run_inner_loop, inner_steps, eval_inner_steps)
    return learner._replace(init=init_params, objective=compute_objective)
