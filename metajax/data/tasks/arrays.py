"""Task samplers built from a user's arrays."""

from typing import TypedDict, Unpack

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from metajax.data.tasks.episodes import Augment, Classes, episodes, sample_class_indices
from metajax.data.tasks.validation import convert_rows, convert_to_numbers
from metajax.examples import take_examples
from metajax.network_inputs import convert_inputs
from metajax.types import Batch, Key, PyTree, Sampler, Task


class _EpisodeOptions(TypedDict, total=False):
    min_shots: int | None
    symmetries: int
    augment: Augment | None
    global_labels: bool


def classification_tasks(
    inputs: PyTree,
    labels: ArrayLike,
    *,
    ways: int,
    shots: int,
    queries: int,
    **options: Unpack[_EpisodeOptions],
) -> Sampler:
    """Returns a sampler of N-way K-shot classification tasks from labelled arrays.

    Args:
        inputs: `(examples, ...)`, or a pytree of such arrays. uint8 images,
            `(examples, height, width, ...)`, are scaled to [0, 1], in training and when serving.
        labels: `(examples,)`, of any sortable type.
        ways: the number of classes in a task.
        shots: the number of support examples per class.
        queries: the number of query examples per class.
        **options: further keyword arguments of `episodes`.

    Returns:
        A function `key -> Task`, with `ways * shots` support and `ways * queries` query examples.

    Examples:
        >>> import jax
        >>> from metajax import classification_tasks
        >>> inputs, labels = [[-1.0], [-1.0], [1.0], [1.0]], ["low", "low", "high", "high"]
        >>> sampler = classification_tasks(inputs, labels, ways=2, shots=1, queries=1)
        >>> support, query = jax.jit(sampler)(jax.random.key(0))
        >>> sorted(support.inputs.tolist()), support.targets.tolist()
        ([[-1.0], [1.0]], [0, 1])
        >>> query.inputs.tolist() == support.inputs.tolist()
        True
    """
    classes = Classes.from_arrays(inputs, labels)
    return episodes(classes, ways=ways, shots=shots, queries=queries, **options)


def _sample_regression_task(
    sample_rows: Sampler, inputs: PyTree, targets: PyTree, key: Key
) -> Task:
    return Task(
        *(
            Batch(
                convert_inputs(take_examples(inputs, batch.inputs)),
                take_examples(targets, batch.inputs),
            )
            for batch in sample_rows(key)
        )
    )


def sample_group_index(sampler: Sampler, key: Key) -> jax.Array | None:
    """Returns the group index of `sampler(key)`, or `None` unless it is a `regression_tasks`."""
    if isinstance(sampler, Partial) and sampler.func is _sample_regression_task:
        return sample_class_indices(sampler.args[0], key)[0]
    return None


def regression_tasks(
    inputs: PyTree, targets: PyTree, groups: ArrayLike, *, shots: int, queries: int
) -> Sampler:
    """Returns a sampler of regression tasks, each of distinct rows from one random group.

    `evaluate` clusters this sampler's episodes by group, so its interval applies to new groups.

    Args:
        inputs: `(examples, ...)`, or a pytree of such arrays.
        targets: likewise. Integers are converted to floats, and are not labels.
        groups: `(examples,)` identifiers of any sortable type, such as patient IDs.
        shots: the number of support examples.
        queries: the number of query examples.

    Returns:
        A function `key -> Task`. Inputs and targets are `(shots, ...)` in the support set and
        `(queries, ...)` in the query set.

    Examples:
        >>> import jax
        >>> from metajax import regression_tasks
        >>> inputs, targets = [[1.0], [2.0], [3.0]] * 2, [1, 2, 3, -1, -2, -3]
        >>> sampler = regression_tasks(inputs, targets, list("aaabbb"), shots=2, queries=1)
        >>> support, query = jax.jit(sampler)(jax.random.key(0))
        >>> support.inputs.shape, query.targets.shape
        ((2, 1), (1,))
        >>> abs(sum(support.targets.tolist() + query.targets.tolist()))
        6.0
    """
    rows_by_group = Classes.from_arrays(np.arange(len(np.asarray(groups)), dtype=np.int32), groups)
    row_count = len(rows_by_group.examples)
    inputs = convert_rows("inputs", inputs, row_count)
    targets = jax.tree.map(
        lambda x: (
            x if x.dtype.kind in "fc" else convert_to_numbers("targets", x.astype(np.float64))
        ),
        convert_rows("targets", targets, row_count),
    )
    return Partial(
        _sample_regression_task,
        episodes(rows_by_group, ways=1, shots=shots, queries=queries),
        inputs,
        targets,
    )
