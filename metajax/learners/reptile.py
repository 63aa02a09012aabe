"""Reptile (Nichol, Achiam and Schulman 2018)."""

import math

import jax
import jax.numpy as jnp
import optax
from jax.nn.initializers import Initializer

from metajax import examples, tracing, trees
from metajax.inner_loop import Inner, InnerOptimizer, unroll
from metajax.learners.gradient_based import (
    AdaptedNetwork,
    Observer,
    add_linear_head,
    make_batch_loss,
    make_gradient_learner,
)
from metajax.learners.heads import require_equal_per_task_values
from metajax.learners.inner_steps import attach_rebuild, get_trace, replace_inner_steps
from metajax.losses import (
    compute_default_loss,
)
from metajax.network_inputs import concatenate_inputs
from metajax.network_losses import AnyLoss
from metajax.types import (
    Batch,
    InputError,
    Key,
    Learner,
    ModelState,
    Network,
    ObjectiveResult,
    OptimizerState,
    Params,
    PyTree,
    Task,
)

# Running averages of gradients, which stay bounded over any number of tasks.
_PERSISTENT_STATE_TYPES = (optax.ScaleByAdamState, optax.ScaleByRmsState, optax.TraceState)


def _copy_running_averages(
    source_state: OptimizerState, target_state: OptimizerState
) -> OptimizerState:
    """Returns the optimiser state `target_state` with the running averages of `source_state`."""

    def is_persistent(node: object) -> bool:
        return isinstance(node, _PERSISTENT_STATE_TYPES)

    return jax.tree.map(
        lambda source, target: source if is_persistent(source) else target,
        source_state,
        target_state,
        is_leaf=is_persistent,
    )


def _sample_minibatches(
    key: Key, batch: Batch, batch_size: int, steps: int, *, is_test: bool
) -> jax.Array:
    """Returns `(steps, batch_size)` indices, from shuffled epochs of the unmasked examples.

    With `is_test`, they select the same examples as they would without any padding.
    """
    row_count, sample_count = examples.count_examples(batch), steps * batch_size
    mask = jnp.ones(row_count, bool) if batch.mask is None else jnp.asarray(batch.mask, bool)
    example_count = mask.sum()
    # With a mask, an epoch can be as short as one example.
    epoch_count = math.ceil(sample_count / row_count) if batch.mask is None else sample_count
    if is_test and batch.mask is not None:
        # A uniform draw depends on its flat index, and not on the array's shape.
        positions = jnp.arange(epoch_count)[:, None] * example_count + jnp.cumsum(mask)[None] - 1
        sort_keys = jax.random.uniform(key, (sample_count + row_count,)).take(
            positions, mode="clip"
        )
    else:
        sort_keys = jax.random.uniform(key, (epoch_count, row_count))
    permutations = jnp.argsort(jnp.where(mask[None], sort_keys, jnp.inf))
    indices = permutations[jnp.divmod(jnp.arange(sample_count), example_count)].reshape(steps, -1)
    if batch.mask is None:
        return indices
    # Examples that fit in one minibatch are all used in each step.
    return jnp.where(example_count > batch_size, indices, jnp.argsort(~mask)[None, :batch_size])


def reptile(
    network: Network,
    outputs: int | None = None,
    *,
    loss: AnyLoss = compute_default_loss,
    inner_loss: AnyLoss | None = None,
    inner_lr: InnerOptimizer = 0.01,
    inner_steps: int = 5,
    eval_inner_steps: int | None = None,
    head_init: Initializer | None = None,
    inner_batch: int | None = None,
    eval_inner_batch: int | None = None,
) -> Learner:
    """Builds Reptile, which moves the initial parameters towards each task's adapted parameters.

    Training does not use the query set. With `w[K]` the parameters after `inner_steps` steps::

        objective = |params - stop_gradient(w[K])|^2 / 2
        grad(objective)(params) = params - w[K]

    The outer optimiser `optax.sgd(rate)` therefore gives the paper's interpolation. As in the
    paper, an optax `inner_lr` keeps its running averages (Adam's moments, momentum) across tasks.
    Schedules and all its other state are reset for each task. Arguments that are not listed here
    are those of `maml`.

    Args:
        inner_batch: the minibatch size in training; defaults to the whole support set.
        eval_inner_batch: the minibatch size at test time; defaults to the whole support set.

    Returns:
        A `Learner` with the shapes and parameters of `maml`.

    References:
        Nichol, Achiam and Schulman (2018), https://arxiv.org/abs/1803.02999

    Examples:
        Two steps on `(w - 2) ** 2` move `w` from 0 to 1.5:

        >>> import jax, jax.numpy as jnp, metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> learner = metajax.reptile(network, inner_lr=0.25, inner_steps=2)
        >>> params, state = learner.init(key, task)
        >>> compute_gradient = jax.jit(jax.grad(learner.objective, has_aux=True))
        >>> float(compute_gradient(params, state, key, task, 0)[0]["body"])
        -1.5
    """
    model = add_linear_head(network, outputs, head_init)
    compute_batch_loss = make_batch_loss(model, inner_loss or loss)

    def run_minibatch_steps(
        batch_size: int | None,
        shuffle_key: Key,
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        uses_minibatches = (
            batch_size is not None and batch_size < examples.count_examples(support) and steps > 0
        )
        start = Inner(params, {"body": state["body"]})
        if uses_minibatches and tracing.is_concrete(support):
            # Minibatches are traced values, so validate the labels while they are concrete.
            jax.eval_shape(lambda: compute_batch_loss(params, start.state, support, key))
        if state.get("optimizer") is not None:
            initialized, _ = unroll(compute_batch_loss, start, support, optimizer=inner_lr, steps=0)
            opt_state = _copy_running_averages(state["optimizer"], initialized.opt_state)
            start = start._replace(opt_state=opt_state)
        indices = None
        if uses_minibatches:
            indices = _sample_minibatches(
                shuffle_key, support, batch_size or 0, steps, is_test=key is None
            )

        def compute_step_loss(
            params: Params, state: ModelState, indices: jax.Array | None, key: Key | None
        ) -> tuple[jax.Array, ModelState]:
            batch = support if indices is None else examples.take_examples(support, indices)
            return compute_batch_loss(params, state, batch, key)

        return unroll(
            compute_step_loss,
            start,
            indices,
            optimizer=inner_lr,
            steps=steps,
            first_order=key is not None,  # Training never differentiates the steps.
            batch_per_step=uses_minibatches,
            key=key,
            observe=observe,
        )

    def run_inner_loop(
        params: Params,
        state: ModelState,
        key: Key | None,
        support: Batch,
        steps: int,
        observe: Observer | None = None,
    ) -> tuple[Inner, PyTree]:
        shuffle_key = jax.random.key(0)  # Test-time adaptation is deterministic.
        return run_minibatch_steps(
            eval_inner_batch, shuffle_key, params, state, key, support, steps, observe
        )

    def init_params(key: Key, task: Task) -> tuple[Params, ModelState]:
        params, state = model.init(key, task.support.inputs)
        start, _ = run_inner_loop(params, state, None, task.support, 0)
        return params, {**state, "optimizer": start.opt_state}

    def compute_objective(
        params: Params, state: ModelState, key: Key, task: Task, step: jax.Array
    ) -> ObjectiveResult:
        shuffle_key, dropout_key = jax.random.split(key)
        initial_params = jax.lax.stop_gradient(params)
        inner, _ = run_minibatch_steps(
            inner_batch, shuffle_key, initial_params, state, dropout_key, task.support, inner_steps
        )
        squared_distance = trees.compute_squared_distance(params, inner.params)
        opt_state = _copy_running_averages(inner.opt_state, state.get("optimizer"))
        return squared_distance / 2, ({**inner.state, "optimizer": opt_state}, {})

    learner = make_gradient_learner(model, loss, run_inner_loop, inner_steps, eval_inner_steps)
    return learner._replace(init=init_params, objective=compute_objective)


def join_support(learner: Learner) -> Learner:
    """Wraps `learner` so that `predict` normalises each input in one batch with the support set.

    This is the inductive protocol of Reptile's paper. The inputs must have the support set's
    per-task values.
    """
    transduce, trace = learner.transduce, get_trace(learner)
    if transduce is None or trace is None:
        missing_field = "trace" if trace is None else "transduce"
        raise InputError(
            "join_support expects a learner that adapts the network by gradient steps; "
            f"got one with {missing_field}=None."
        )

    def predict_outputs(adapted: tuple[AdaptedNetwork, Batch], inputs: PyTree) -> jax.Array:
        adapted_network, support = adapted
        mask = None if support.mask is None else jnp.append(support.mask, True)

        def predict_example(arrays: list[jax.Array]) -> jax.Array:
            example = examples.replace_example_arrays(inputs, [array[None] for array in arrays])
            joint_inputs = concatenate_inputs(support.inputs, example)
            return transduce(adapted_network, joint_inputs, mask)[-1]

        outputs = jax.lax.map(predict_example, examples.list_example_arrays(inputs))
        return require_equal_per_task_values(outputs, support.inputs, inputs)

    joined = learner._replace(
        adapt=lambda params, state, key, support: (
            learner.adapt(params, state, key, support),
            support,
        ),
        predict=predict_outputs,
        transduce=lambda adapted, inputs, mask: transduce(adapted[0], inputs, mask),
        trace=lambda params, state, key, support, observe: trace(
            params, state, key, support, lambda adapted: observe((adapted, support))
        ),
    )
    return attach_rebuild(joined, lambda steps: join_support(replace_inner_steps(learner, steps)))
