"""The test that padding a task changes no result, because user code can ignore the mask."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from metajax import examples, trees
from metajax.data.tasks.host_tasks import BatchSize, HostTask, TaskFormat, TaskSize
from metajax.losses import ABSENT_LOGIT
from metajax.types import Batch, Key, Params, PyTree, Task

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2e-4, 1e-9
_SAMPLE_COUNT = 32
_VARIANT_COUNT = 6
_MAX_STANDARD_ERRORS = 5
_ZERO_REPLACEMENT_SCALE = 0.3
_RELATIVE_JITTER = 0.01  # Enough to change the rounding of 16-bit floats.

type ProbeFn = Callable[[Params, PyTree, Key, Task], dict[str, PyTree]]
"""`(params, context, key, task) ->` named results."""


def _perturb_params(params: Params, variant: int, sample_index: int) -> Params:
    """Jitters the parameters, and replaces zeros, which can hide a dependence on the padding."""
    fixed_rng, rng = map(np.random.default_rng, ([0, variant], [1, sample_index]))

    def perturb_leaf(leaf: jax.Array) -> np.ndarray:
        array = np.asarray(leaf)
        if not array.any():
            scale = _ZERO_REPLACEMENT_SCALE / np.sqrt(np.prod(array.shape[:-1]).clip(1))
            array = scale * fixed_rng.standard_normal(array.shape)
        jitter = 1 + _RELATIVE_JITTER * rng.standard_normal(array.shape, np.float32)
        return np.asarray(array * jitter).astype(leaf.dtype)

    return trees.replace_inexact(params, jax.tree.map(perturb_leaf, trees.select_inexact(params)))


def _rotate_rows(task_format: TaskFormat, task: HostTask, shift: int) -> HostTask:
    """Returns a task of the same size, with other first rows and other targets for its inputs."""

    def rotate_batch(batch: Batch) -> Batch:
        # A user's own mask must stay on its rows, whose inputs and targets can be invalid.
        shifts = shift, shift if batch.mask is not None else 2 * shift, shift
        return Batch(
            *(
                examples.map_examples(functools.partial(np.roll, shift=count, axis=0), field)
                for field, count in zip(batch, shifts, strict=True)
            )
        )

    return task._replace(arrays=jax.tree.leaves([*map(rotate_batch, task_format.build_task(task))]))


def _flatten_result(result: PyTree, template: PyTree) -> np.ndarray:
    """Returns the entries of `result` that `template` has too, which omits padded queries."""

    def flatten_leaf(leaf: np.ndarray, template_leaf: np.ndarray) -> np.ndarray:
        values = np.asarray(leaf, complex)[tuple(map(slice, template_leaf.shape))].ravel()
        is_absent = np.isinf(values) | (abs(values) > -ABSENT_LOGIT / 2)
        return np.where(is_absent, 0, values)

    return np.concatenate([[], *jax.tree.leaves(jax.tree.map(flatten_leaf, result, template))])


class PaddingCheck:
    """Compares a task with its padded form, once for each padded size of each batch.

    One comparison can agree by chance, so several variants of the task share its compilations.
    Random draws and rounding can depend on an array's shape. So results that differ are compared
    again over many keys and jittered parameters, and only a systematic difference counts.
    """

    def __init__(self, run_probe: ProbeFn) -> None:
        self._run_probe = jax.jit(lambda *args: trees.unwrap_keys(run_probe(*args)))
        self._verified_sizes: set[tuple[int, BatchSize]] = set()

    def find_difference(
        self,
        params: Params,
        context: PyTree,
        task_format: TaskFormat,
        tasks: Sequence[HostTask],
        size: TaskSize,
    ) -> str | None:
        """Describes a result that changes if one of `tasks` is padded to `size`."""

        def list_unverified(task: HostTask) -> list[tuple[int, BatchSize]]:
            pairs = (pair for pair in enumerate(size) if pair not in self._verified_sizes)
            return [(i, x) for i, x in pairs if task.row_counts[i] < x.row_count]

        def rank_task(task: HostTask) -> tuple[int, ...]:
            # Copies of a single example would leave a mean over the rows unchanged.
            return min(*task.row_counts, 2), len(list_unverified(task)), -sum(task.row_counts)

        if all(not x.is_padded or (i, x) in self._verified_sizes for i, x in enumerate(size)):
            return None
        for _ in size:
            if not (candidates := list(filter(list_unverified, tasks))):
                break
            task = max(candidates, key=rank_task)
            is_conclusive = False
            for variant in range(_VARIANT_COUNT):
                with jax.default_matmul_precision("highest"):
                    changed_name, is_finite = self._compare(
                        params, context, task_format, task, size, variant
                    )
                if changed_name:
                    return (
                        f"Padding task {task.task_index} of the iterable, which has "
                        f"{task.row_counts[0]} support and {task.row_counts[1]} query examples, "
                        f"changes {changed_name}: the learner, network or loss ignores Batch.mask."
                    )
                is_conclusive |= is_finite
            if is_conclusive:
                self._verified_sizes.update(list_unverified(task))
            tasks = [other for other in tasks if other is not task]
        return None

    def _compare(
        self,
        params: Params,
        context: PyTree,
        task_format: TaskFormat,
        task: HostTask,
        size: TaskSize,
        variant: int,
    ) -> tuple[str | None, bool]:
        """Returns the name of a changed result, and whether the task could have shown one."""
        task = _rotate_rows(task_format, task, variant)
        # At least half of the rows are padding, so that its effect is large.
        size = tuple(
            x._replace(row_count=2 * x.row_count) if x.is_padded and 2 * n > x.row_count else x
            for x, n in zip(size, task.row_counts, strict=True)
        )
        padded, refilled = (
            jax.tree.map(lambda x: x[0], task_format.stack_tasks([task], size, 1, fill_row))
            for fill_row in (0, -1)
        )

        def compute_results(sample_index: int, *tasks: Task) -> dict[str, np.ndarray]:
            perturbed_params = _perturb_params(params, variant, sample_index)
            arguments = perturbed_params, context, jax.random.key(sample_index)
            results = jax.device_get([self._run_probe(*arguments, task) for task in tasks])
            return {
                name: np.stack([_flatten_result(result[name], template) for result in results])
                for name, template in results[0].items()
            }

        def is_close(expected: np.ndarray, difference: np.ndarray, noise: float = 0) -> bool:
            tolerance = _RELATIVE_TOLERANCE * np.linalg.norm(expected) + _ABSOLUTE_TOLERANCE
            return bool(np.linalg.norm(difference) <= tolerance + noise)

        unpadded = task_format.build_task(task)
        try:
            results = compute_results(0, unpadded, padded, refilled)
        except ValueError as error:
            compute_results(0, unpadded)  # Raises an error that the padding does not cause.
            return f"the result to an error ({error})", True
        finite_results = {name: x for name, x in results.items() if not np.isnan(x[0]).any()}
        for name, (expected, actual, refilled_actual) in finite_results.items():
            if not is_close(expected, refilled_actual - actual):
                return name, True
        if names := [name for name, x in finite_results.items() if not is_close(x[0], x[1] - x[0])]:
            sums = dict.fromkeys(names, np.zeros((2, 1)))
            for sample_index in range(_SAMPLE_COUNT):
                sample = compute_results(sample_index, unpadded, padded)
                for name in names:
                    difference = np.nan_to_num(sample[name][1]) - sample[name][0]
                    sums[name] = sums[name] + np.nan_to_num([difference, abs(difference) ** 2])
            for name in names:
                mean, mean_square = sums[name] / _SAMPLE_COUNT
                variance = (mean_square.real - abs(mean) ** 2).clip(0).sum() / (_SAMPLE_COUNT - 1)
                if not is_close(results[name][0], mean, _MAX_STANDARD_ERRORS * np.sqrt(variance)):
                    return name, True
        return None, len(finite_results) == len(results) and min(task.row_counts) > 0
