"""The outer step: one optax update from the mean gradient of a learner's objective."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from metajax import examples, network_inputs, optimizers, parallel, placement, tracing, trees
from metajax.train_state import StepFn, TrainState, compile_init, compile_step, compile_task_step
from metajax.types import (
    Batch,
    InputError,
    Key,
    Learner,
    Metrics,
    ModelState,
    ObjectiveResult,
    Params,
    PyTree,
    Sampler,
    Task,
)

LABEL_CHECK_TASK_COUNT = 64

type GradientResult = tuple[Params, ModelState, Metrics]
"""The gradient of an objective, the new model state, and the metrics with `"loss"`."""


class TaskBlock(NamedTuple):
    """The `(steps, meta_batch, ...)` tasks of consecutive steps, as an alternative to a sampler."""

    tasks: parallel.ShardedTasks
    first_step: jax.Array | np.int32


def replicate_sampler(sampler: Sampler) -> Sampler:
    """Returns `sampler` as a pytree argument for `jit`, with its arrays on every device."""
    if not callable(sampler) or inspect.isgeneratorfunction(sampler):
        actual = "generator function; call it" if callable(sampler) else type(sampler).__name__
        raise TypeError(
            f"Expected sampler to be a function of a key; got a {actual}. Only train, evaluate, "
            "make_evaluator and experiment take an iterable of tasks."
        )
    network_inputs.check_integer_range("the sampler", sampler)
    return placement.replicate_tree(Partial(sampler) if trees.is_function(sampler) else sampler)


def make_constant_sampler(task: Task) -> Sampler:
    """Returns a sampler that always gives `task`."""
    return Partial(lambda task, key: task, task)


def trace_example_task(sampler: Sampler) -> Task:
    """Returns the shapes and dtypes of a task, after checking `sampler`'s purity and result."""

    def sample_task(sampler: Sampler) -> Task:
        task = sampler(jax.random.key(0))
        network_inputs.check_integer_range("the sampler's task", task)
        return task

    sampler = replicate_sampler(sampler)
    tracing.check_pure("The sampler", sample_task, sampler)
    task = jax.eval_shape(sample_task, sampler)
    if not (isinstance(task, Task) and all(isinstance(batch, Batch) for batch in task)):
        raise TypeError(f"sampler must return Task(Batch(...), Batch(...)); got {task}.")
    for name, batch in task._asdict().items():
        examples.check_example_axis(f"the {name} batch", batch)
    return task


def check_global_labels(learner: Learner, sampler: Sampler) -> None:
    """Raises `InputError` if `learner` needs global labels, and all tasks have the same few."""
    if not learner.global_class_count:
        return
    keys = jax.random.split(jax.random.key(0), LABEL_CHECK_TASK_COUNT)

    def sample_labels(sampler: Sampler, key: Key) -> jax.Array:
        return examples.select_labels(sampler(key).support.targets)

    labels = jax.jit(jax.vmap(sample_labels, (None, 0)))(sampler, keys)
    if tracing.is_concrete(labels):  # Otherwise the caller is being traced itself.
        check_label_variety(learner, list(np.asarray(labels)))


def check_label_variety(learner: Learner, labels: Sequence[np.ndarray]) -> None:
    """Does the check of `check_global_labels`, on the support labels of several tasks."""
    distinct_labels = np.unique(np.concatenate(labels))
    largest_count = max(len(np.unique(task_labels)) for task_labels in labels)
    if largest_count == len(distinct_labels) < (learner.global_class_count or 0):
        raise InputError(
            f"Expected labels that index all {learner.global_class_count} training classes; every "
            f"task has the same {len(distinct_labels)}. Pass global_labels=True to `episodes`."
        )


def _require_pair(value: Any, function_name: str, expected_form: str) -> tuple[PyTree, PyTree]:
    """Returns the two items of a learner function's result, or raises `TypeError`."""
    is_sequence = isinstance(value, tuple | list)
    if not (is_sequence and len(value) == 2):
        actual = type(value).__name__ + (f" of length {len(value)}" if is_sequence else "")
        raise TypeError(
            f"learner.{function_name} must return {expected_form}; got a {actual} where the pair "
            "with state was expected. The state can be {}."
        )
    return value[0], value[1]


@placement.suspend_user_mesh
def init(
    learner: Learner,
    sampler: Sampler | Task,
    optimizer: optax.GradientTransformation,
    seed: int = 0,
) -> TrainState:
    """Initialises the parameters, model state and optimiser state, replicated on all devices.

    Args:
        learner: the method, whose `init` receives one task of `sampler`.
        sampler: `key -> Task`, or an example task.
        optimizer: the outer optax transformation.
        seed: determines the initial parameters, and the tasks of every later step.

    Returns:
        The `TrainState` at step 0. Parameters of fewer than 32 bits are cast to float32.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> import metajax
        >>> learner = metajax.maml(metajax.lift(lambda weight, x: weight * x, jnp.float32(3)))
        >>> batch = metajax.Batch(jnp.ones(2), jnp.ones(2))
        >>> sampler = lambda key: metajax.Task(batch, batch)
        >>> train_state = metajax.init(learner, sampler, optax.sgd(0.1), seed=7)
        >>> float(train_state.params["body"]), int(train_state.seed), int(train_state.step)
        (3.0, 7, 0)
    """

    def create_state(sampler: Sampler, seed: jax.Array) -> TrainState:
        task_key, init_key = jax.random.split(jax.random.key(seed))
        model = learner.init(init_key, sampler(task_key))
        params, state = _require_pair(model, "init", "(params, state)")
        arrays = jax.tree.map(jnp.asarray, trees.drop_frozen(params))
        params = trees.restore_frozen(trees.widen_floats(arrays), params)
        opt_state = optimizers.init_state(optimizer, trees.select_inexact(params))
        return TrainState.create(params, state, opt_state, seed)

    sampler = make_constant_sampler(sampler) if isinstance(sampler, Task) else sampler
    return compile_init(create_state, replicate_sampler(sampler), seed)


def compute_task_gradient(
    learner: Learner, train_state: TrainState, key: Key, task: Task
) -> GradientResult:
    """Returns one task's gradient (`None` at integer leaves), new model state and metrics."""

    def compute_objective(trainable: Params) -> ObjectiveResult:
        params = trees.replace_inexact(train_state.params, trainable)
        return learner.objective(params, train_state.state, key, task, train_state.step)

    compute_value_and_grad = jax.value_and_grad(compute_objective, has_aux=True)
    (loss, auxiliary), grads = compute_value_and_grad(trees.select_inexact(train_state.params))
    state, metrics = _require_pair(auxiliary, "objective", "(loss, (state, metrics))")
    return optimizers.conjugate_gradients(grads), state, {"loss": loss, **metrics}


def split_task_keys(train_state: TrainState, meta_batch: int) -> Key:
    """Returns this step's `(meta_batch, 2)` keys: the sampler's and the learner's for each task."""
    return jax.random.split(train_state.key, (meta_batch, 2))


def _compute_change(new: jax.Array, old: jax.Array) -> jax.Array:
    if trees.is_key(old):  # Keys have no mean, and each task receives its own key.
        return jnp.zeros(())
    if trees.is_inexact(old):
        return trees.subtract_trees(*trees.widen_floats((new, old)))
    return jnp.asarray(new, jnp.int32) - jnp.asarray(old, jnp.int32)


def _apply_change(old: jax.Array, change: jax.Array) -> jax.Array:
    if trees.is_key(old):
        return old
    increment = change if trees.is_inexact(old) else change.round().astype(int)
    return (old + increment).astype(old.dtype)


def compute_meta_gradient(
    learner: Learner,
    source: Sampler | TaskBlock,
    train_state: TrainState,
    *,
    meta_batch: int,
    chunk: int = 1,
) -> GradientResult:
    """Returns the gradient, model state and metrics, averaged over this step's tasks.

    Task `i` depends on the seed, the step and `i` alone, not on devices or chunks.
    """

    def run_task(shared: PyTree, index: jax.Array) -> PyTree:
        source, train_state, keys = shared
        task_key, learner_key = keys[index]
        if isinstance(source, TaskBlock):
            task = source.tasks.get_task(train_state.step - source.first_step, index)
        else:
            task = source(task_key)
        grads, state, metrics = compute_task_gradient(learner, train_state, learner_key, task)
        # Averaging changes, not values, leaves constant state exactly as it was.
        changes = jax.tree.map(_compute_change, state, train_state.state)
        has_queries = None if task.query.mask is None else jnp.any(task.query.mask).astype(float)
        return trees.widen_floats((grads, changes, metrics, has_queries))

    shared = source, train_state, split_task_keys(train_state, meta_batch)
    grads, changes, metrics, nonempty_fraction = parallel.average_over_tasks(
        run_task, shared, meta_batch, chunk
    )
    if nonempty_fraction is not None and "accuracy" in metrics:  # A task without queries reports 0.
        metrics["accuracy"] /= nonempty_fraction.clip(1 / meta_batch)
    return grads, jax.tree.map(_apply_change, train_state.state, changes), metrics


def update_state(
    optimizer: optax.GradientTransformation,
    train_state: TrainState,
    compute_gradient: Callable[[TrainState], GradientResult],
) -> tuple[TrainState, Metrics]:
    """Applies one update from `compute_gradient(train_state)`; returns the state and metrics."""

    def compute_gradient_at(trainable: Params) -> GradientResult:
        return compute_gradient(
            train_state._replace(params=trees.replace_inexact(train_state.params, trainable))
        )

    # A line search differentiates the loss, but the loop over tasks has no reverse-mode derivative.
    @jax.custom_jvp
    def compute_loss(trainable: Params) -> jax.Array:
        return compute_gradient_at(trainable)[2]["loss"]

    @compute_loss.defjvp
    def compute_loss_tangent(
        primals: tuple[Params], tangents: tuple[Params]
    ) -> tuple[jax.Array, jax.Array]:
        grads, _, metrics = compute_gradient_at(*primals)
        return metrics["loss"], optax.tree.vdot(grads, tangents[0]).real

    trainable = trees.select_inexact(train_state.params)
    grads, state, metrics = compute_gradient(train_state)
    updates, opt_state = optimizers.compute_updates(
        optimizer,
        grads,
        train_state.opt_state,
        trainable,
        value=metrics["loss"],
        value_fn=compute_loss,
    )
    params = trees.replace_inexact(train_state.params, optimizers.apply_updates(trainable, updates))
    return train_state.advance(params, state, opt_state, metrics["loss"]), metrics


def take_step(
    learner: Learner,
    optimizer: optax.GradientTransformation,
    meta_batch: int,
    chunk_size: int,
    source: Sampler | TaskBlock,
    train_state: TrainState,
) -> tuple[TrainState, Metrics]:
    """Returns the state after one outer step on the tasks of `source`, and the metrics."""
    compute_gradient = functools.partial(
        compute_meta_gradient, learner, source, meta_batch=meta_batch, chunk=chunk_size
    )
    return update_state(optimizer, train_state, compute_gradient)


def make_step(
    learner: Learner,
    optimizer: optax.GradientTransformation,
    meta_batch: int,
    chunk_size: int,
    source: Sampler | TaskBlock,
) -> StepFn:
    """Returns `take_step` as a function of the state, which a program traces only once."""
    run_step = functools.partial(take_step, learner, optimizer, meta_batch, chunk_size)
    return Partial(compile_step(run_step), source)


def _make_stacked_step(
    compile_for_task: Callable[[Task], Callable[..., tuple[TrainState, Metrics]]], meta_batch: int
) -> Callable[[TrainState, Task], tuple[TrainState, Metrics]]:
    @functools.cache
    def get_step(structure: Any, *specs: jax.ShapeDtypeStruct) -> Callable[..., Any]:
        return compile_for_task(jax.tree.unflatten(structure, specs))

    @placement.suspend_user_mesh
    def run_step(train_state: TrainState, tasks: Task) -> tuple[TrainState, Metrics]:
        # The step is asynchronous, and the caller may overwrite its NumPy arrays meanwhile.
        tasks = jax.tree.map(
            lambda x: x if isinstance(x, jax.Array) else np.asarray(x).copy(), tasks
        )
        if not isinstance(tasks, Task) or {x.shape[:1] for x in jax.tree.leaves(tasks)} != {
            (meta_batch,)
        }:
            raise InputError(
                f"Expected tasks to be one Task whose arrays have a leading axis of {meta_batch=}; "
                f"got {examples.format_shapes(tasks):.200}."
            )
        network_inputs.check_integer_range("tasks", tasks)
        leaves, structure = jax.tree.flatten(tasks)
        step = get_step(structure, *(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in leaves))
        tasks = jax.tree.map(
            lambda x: (placement.place_arrays(x) if isinstance(x, jax.Array) else x)[None], tasks
        )
        return step(TaskBlock(parallel.shard_tasks(tasks), train_state.step), train_state)

    return run_step


@placement.suspend_user_mesh
def meta_step(
    learner: Learner,
    sampler: Sampler | None,
    optimizer: optax.GradientTransformation,
    *,
    meta_batch: int,
    chunk: int | None = None,
) -> Callable[..., tuple[TrainState, Metrics]]:
    """Builds a compiled outer step, which applies `optimizer` to the mean gradient over tasks.

    With `optax.sgd(rate)`, the step samples `meta_batch` tasks and computes::

        params = params - rate * mean(grad(learner.objective)(params, task) for task in tasks)

    A step whose loss or update is not finite is dropped, and counted in `dropped_steps`.

    Args:
        learner: the meta-learning method.
        sampler: `key -> Task`; it runs inside the compiled step. With `None`, the step takes a
            second argument: a `Task` of `(meta_batch, ...)` arrays.
        optimizer: the outer optax transformation.
        meta_batch: tasks per step; any number, on any number of devices.
        chunk: tasks that one device processes under one `vmap`. The default depends on the
            platform and on the size of a task, and the first call reduces it if the compiled step
            requires over a third of the device's memory.

    Returns:
        `step(train_state) -> (train_state, metrics)`. `metrics` has `"loss"` and the objective's
        own metrics, averaged over the tasks.

    Examples:
        Without inner steps, the objective here is `(weight - 2) ** 2`:

        >>> import jax.numpy as jnp, optax
        >>> import metajax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.float32(0))
        >>> learner, optimizer = metajax.maml(network, inner_steps=0), optax.sgd(0.25)
        >>> batch = metajax.Batch(jnp.ones(2), jnp.full(2, 2.0))
        >>> sampler = lambda key: metajax.Task(batch, batch)
        >>> step = metajax.meta_step(learner, sampler, optimizer, meta_batch=2)
        >>> train_state, metrics = step(metajax.init(learner, sampler, optimizer))
        >>> float(metrics["loss"]), float(train_state.params["body"])
        (4.0, 1.0)
    """
    run_step = functools.partial(take_step, learner, optimizer, meta_batch)
    # The caller can combine a result with the state from `init`, which is on all devices.
    compile_for_task = functools.partial(
        compile_task_step, run_step, meta_batch, chunk, uses_all_devices=True
    )
    if sampler is None:
        return _make_stacked_step(compile_for_task, meta_batch)
    sampler = replicate_sampler(sampler)
    task = trace_example_task(sampler)
    check_global_labels(learner, sampler)
    return Partial(compile_for_task(task), sampler)
