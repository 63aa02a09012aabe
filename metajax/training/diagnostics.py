"""Finding the task that made a loss or a score non-finite."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples, outer_loop, placement, trees
from metajax.train_state import TrainState
from metajax.types import InputError, Learner, Sampler, Task

_MAX_TRACE_COUNT = 8  # Checking a task's labels traces the learner once.
_MAX_STEP_COUNT = 10  # The tasks of all these steps are held in host memory.


def _list_nonfinite_rows(values: np.ndarray, mask: np.ndarray | None) -> list[int]:
    indices = np.argwhere(~np.isfinite(values))
    if mask is not None:
        indices = indices[mask.astype(bool)[*indices.T[: mask.ndim]]]
    return np.unique(indices[:, 0]).tolist()


def find_nonfinite_rows(tasks: dict[str, Task]) -> str | None:
    """Describes the first of these named NumPy tasks that has NaN or infinity outside padding."""
    for task_name, task in tasks.items():
        for batch_name, batch in task._asdict().items():
            for field in ("inputs", "targets"):
                tree = getattr(batch, field)
                for leaf in filter(trees.is_inexact, examples.list_example_arrays(tree)):
                    if rows := _list_nonfinite_rows(leaf, batch.mask)[:5]:
                        return (
                            f"In {task_name}, rows {rows} of the {batch_name} {field} are NaN or "
                            "infinite."
                        )
                per_task_values = examples.list_per_task_values(tree)
                if not all(np.isfinite(value).all() for value in per_task_values):
                    return f"In {task_name}, a per-task value of the {batch_name} is not finite."
    return None


def find_invalid_labels(tasks: dict[str, Task], run_task: Callable[[Task], object]) -> str | None:
    """Describes the first of these named NumPy tasks that has an invalid label or mask.

    Args:
        run_task: traced on concrete tasks, so that its checks on values can raise `InputError`.
    """
    name_by_label_range: dict[str, str] = {}
    for name, task in tasks.items():
        labels = [
            rows if batch.mask is None else rows[batch.mask.astype(bool)]
            for batch in task
            for rows in examples.list_example_arrays(batch.targets)
        ]
        label_range = [bound(x, initial=0) for x in labels for bound in (np.min, np.max)]
        name_by_label_range.setdefault(repr(label_range), name)
    for name in list(name_by_label_range.values())[:_MAX_TRACE_COUNT]:
        try:
            jax.eval_shape(lambda name=name: run_task(tasks[name]))
        except InputError as error:
            return f"In {name}: {error}"
    return None


def find_invalid_task(
    learner: Learner, train_state: TrainState, tasks: dict[str, Task]
) -> str | None:
    """Describes the first of these named NumPy tasks that makes the objective non-finite."""

    def run_task(task: Task) -> object:
        return learner.objective(
            train_state.params, train_state.state, train_state.key, task, train_state.step
        )

    return find_nonfinite_rows(tasks) or find_invalid_labels(tasks, run_task)


def find_training_fault(
    learner: Learner,
    sampler: Sampler,
    meta_batch: int,
    train_state: TrainState,
    steps: range,
) -> str | None:
    """Samples the tasks of `steps` again, and describes the first invalid one."""

    @jax.jit
    def sample_tasks(sampler: Sampler, train_state: TrainState) -> Task:
        return jax.vmap(sampler)(outer_loop.split_task_keys(train_state, meta_batch)[:, 0])

    tasks, (sampler, train_state) = {}, placement.place_arrays((sampler, train_state))
    for step in steps[-_MAX_STEP_COUNT:]:
        stacked_tasks = sample_tasks(sampler, train_state._replace(step=jnp.int32(step)))
        leaves, structure = jax.tree.flatten(jax.device_get(stacked_tasks))
        for index, task_leaves in enumerate(zip(*leaves, strict=True)):
            tasks[f"task {index} of step {step}"] = jax.tree.unflatten(structure, task_leaves)
    return find_invalid_task(learner, train_state, tasks)
