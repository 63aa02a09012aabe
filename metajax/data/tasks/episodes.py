"""N-way K-shot episodes, sampled on the device from a random key."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from metajax.data.disk_arrays import DiskArray, RowReader
from metajax.data.tasks.augmentation import apply_symmetries
from metajax.data.tasks.sampling import sample_without_replacement
from metajax.data.tasks.validation import check_labels_present, convert_rows
from metajax.examples import list_example_arrays, take_examples
from metajax.network_inputs import convert_inputs
from metajax.trees import is_inexact
from metajax.types import Batch, InputError, Key, PyTree, Sampler, Task

type Augment = Callable[[Key, PyTree], PyTree]


def _take_rows(examples: PyTree, rows: np.ndarray | slice) -> PyTree:
    return jax.tree.map(lambda array: array[rows], examples)


@dataclasses.dataclass(frozen=True)
class Classes:
    """Examples grouped by class in one array, from which `episodes` samples tasks.

    Class `i` is `examples[starts[i] : starts[i] + sizes[i]]`. `classes[name]` returns the examples
    of one class, and `len(classes)` the number of classes.

    Attributes:
        names: the class names.
        examples: `(examples, ...)`, or a pytree of such arrays. Those of a large image
            directory stay on disk; `np.asarray` reads them, or a slice of them.
        starts: `(classes,)`, the index of each class's first example.
        sizes: `(classes,)`, the number of examples in each class.

    Examples:
        >>> from metajax import Classes
        >>> classes = Classes.from_arrays([10, 20, 30], ["dog", "cat", "dog"])
        >>> classes.names, classes.sizes.tolist(), classes["dog"].tolist()
        (('cat', 'dog'), [1, 2], [10, 30])
    """

    names: tuple[str, ...]
    examples: PyTree
    starts: np.ndarray
    sizes: np.ndarray

    @classmethod
    def from_sizes(
        cls, names: Sequence[str], examples: PyTree, sizes: Sequence[int] | np.ndarray
    ) -> "Classes":
        """Builds classes from `(examples, ...)` that are grouped in the order of `names`.

        Args:
            sizes: `(classes,)`, the number of examples in each class.

        Examples:
            >>> import numpy as np
            >>> from metajax import Classes
            >>> Classes.from_sizes(["a", "b"], np.arange(5), [2, 3])["b"].tolist()
            [2, 3, 4]
        """
        return cls(tuple(names), examples, np.cumsum(sizes) - sizes, np.asarray(sizes))

    @classmethod
    def from_arrays(cls, inputs: PyTree, labels: ArrayLike) -> "Classes":
        """Groups `(examples, ...)` inputs by their `(examples,)` labels, of any sortable type.

        Examples:
            >>> from metajax import Classes
            >>> Classes.from_arrays([[1], [2], [3]], [7, 5, 7])[7].tolist()
            [[1], [3]]
        """
        check_labels_present(labels)
        labels = np.asarray(labels)
        if labels.ndim != 1:
            raise InputError(f"Expected labels of shape (examples,); got {labels.shape}.")
        inputs = convert_rows("inputs", inputs, len(labels))
        names, sizes = np.unique(labels, return_counts=True)
        order = np.argsort(labels, kind="stable")
        return cls.from_sizes([str(name) for name in names], _take_rows(inputs, order), sizes)

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def _find_indices(self, names: Sequence[str]) -> list[int]:
        if missing_names := [name for name in names if name not in self._index_by_name]:
            raise InputError(
                f"Expected names of existing classes; got {len(missing_names)} unknown, including "
                f"{missing_names[0]!r}."
            )
        return [self._index_by_name[name] for name in names]

    def __getitem__(self, name: object) -> PyTree:
        (index,) = self._find_indices([str(name)])
        examples = _take_rows(
            self.examples, slice(self.starts[index], self.starts[index] + self.sizes[index])
        )
        return np.asarray(examples) if isinstance(examples, DiskArray) else examples

    def subset(self, names: Iterable[object]) -> "Classes":
        """Returns the classes with these names or labels, in that order, sharing `examples`.

        Examples:
            >>> from metajax import Classes
            >>> subset = Classes.from_arrays([1, 2, 3], ["a", "b", "c"]).subset(["c", "a"])
            >>> subset.names, subset["c"].tolist()
            (('c', 'a'), [3])
        """
        names = [str(name) for name in names]
        indices = self._find_indices(names)
        starts, sizes = self.starts[indices], self.sizes[indices]
        start_row, end_row = (starts.min(), (starts + sizes).max()) if indices else (0, 0)
        examples = _take_rows(self.examples, slice(start_row, end_row))
        return Classes(tuple(names), examples, starts - start_row, sizes)

    def packed(self) -> "Classes":
        """Returns a contiguous copy, without the examples that belong to no class in `names`.

        Examples:
            >>> from metajax import Classes
            >>> subset = Classes.from_arrays([1, 2, 3], ["a", "b", "c"]).subset(["c", "a"])
            >>> subset.examples.tolist(), subset.packed().examples.tolist()
            ([1, 2, 3], [3, 1])
        """
        row_offsets = self.starts - (np.cumsum(self.sizes) - self.sizes)
        rows = np.repeat(row_offsets, self.sizes) + np.arange(self.sizes.sum())
        return self.from_sizes(
            self.names, _align_arrays(_take_rows(self.examples, rows)), self.sizes
        )


@dataclasses.dataclass(frozen=True)
class _EpisodeSampler:
    ways: int
    shots: int
    queries: int
    min_shots: int
    symmetries: int
    global_labels: bool
    augment: Augment | None

    def __call__(self, examples: PyTree, starts: jax.Array, sizes: jax.Array, key: Key) -> Task:
        examples_per_class = self.shots + self.queries
        random_bits = jax.random.bits(key, (examples_per_class + 2, self.ways), jnp.uint32)
        class_indices = sample_without_replacement(random_bits[0], len(starts) * self.symmetries)
        symmetry_indices, base_class_indices = jnp.divmod(class_indices[None], len(starts))
        rows = jnp.asarray(starts)[base_class_indices] + sample_without_replacement(
            random_bits[2:], jnp.asarray(sizes)[base_class_indices]
        )
        if isinstance(examples, RowReader):
            inputs, is_read = examples.take_rows(rows.ravel())
        else:
            inputs, is_read = take_examples(examples, rows.ravel()), None
        if self.symmetries > 1:
            indices = jnp.tile(symmetry_indices[0], examples_per_class)
            inputs = jax.tree.map(lambda images: apply_symmetries(images, indices), inputs)
        inputs = convert_inputs(inputs)
        if self.augment:
            inputs = self.augment(jax.random.fold_in(key, 1), inputs)
        if is_read is not None:
            inputs = jax.tree.map(
                lambda x: jnp.where(is_read, x, jnp.nan) if is_inexact(x) else x, inputs
            )
        labels = jnp.tile(
            class_indices if self.global_labels else jnp.arange(self.ways), examples_per_class
        )
        support_end, query_start = self.ways * self.shots, self.ways * self.min_shots
        support = take_examples(Batch(inputs, labels), slice(support_end))
        query = take_examples(Batch(inputs, labels), slice(query_start, None))
        if self.min_shots == self.shots:
            return Task(support, query)
        # Masks assign examples to support or query, so shapes do not depend on the sampled shots.
        extra_shots = (random_bits[1, 0] % (self.shots - self.min_shots + 1)).astype(jnp.int32)
        is_support = (
            jnp.arange(len(labels), dtype=jnp.int32) < query_start + self.ways * extra_shots
        )
        return Task(
            support._replace(mask=is_support[:support_end]),
            query._replace(mask=~is_support[query_start:]),
        )


def sample_class_indices(sampler: Partial, key: Key) -> jax.Array:
    """Returns the `(ways,)` class indices of the task `sampler(key)`, for an `episodes` sampler."""
    assert isinstance(sampler.func, _EpisodeSampler)
    sample_task = dataclasses.replace(sampler.func, global_labels=True)
    examples, starts, sizes = sampler.args
    return sample_task(examples, starts, sizes, key).support.targets[: sample_task.ways]


def _align_array(array: np.ndarray) -> np.ndarray:
    """Returns `array` aligned to 64 bytes, so that CPU devices share it without copying."""
    if array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return array
    buffer = np.empty(array.nbytes + 64, np.uint8)
    aligned = (
        buffer[-buffer.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    )
    aligned[...] = array
    return aligned


def _align_arrays(tree: PyTree) -> PyTree:
    return tree if isinstance(tree, DiskArray) else jax.tree.map(_align_array, tree)


def episodes(
    classes: Classes,
    *,
    ways: int,
    shots: int,
    queries: int,
    min_shots: int | None = None,
    symmetries: int = 1,
    augment: Augment | None = None,
    global_labels: bool = False,
) -> Sampler:
    """Returns a sampler of N-way K-shot classification tasks.

    Classes and examples are sampled without replacement, and labels are assigned at random.

    Reference: Vinyals et al. (2016), https://arxiv.org/abs/1606.04080.

    Args:
        classes: the examples to sample from. If they are on disk, a task reads only its own.
        ways: the number of classes in a task.
        shots: the number of support examples per class.
        queries: the number of query examples per class.
        min_shots: samples each task's shots uniformly from `min_shots..shots`; its other examples
            are queries. Both batches then have masks, and the query batch has
            `ways * (queries + shots - min_shots)` rows.
        symmetries: for square images, 4 makes each 90-degree rotation a separate class, and 8 adds
            their reflections. Split `classes` first, so that no character is in two parts.
        augment: `(key, inputs) -> inputs`, applied after uint8 images are scaled to [0, 1].
        global_labels: labels by index in `classes` instead of `0..ways-1`, for pre-training.

    Returns:
        A function `key -> Task`. The support set has `(ways * shots, ...)` inputs and
        `(ways * shots,)` labels, and the query set has `ways * queries` of each.

    Examples:
        >>> import jax
        >>> from metajax import Classes, episodes
        >>> classes = Classes.from_arrays([0, 1, 2, 10, 11, 12], list("aaabbb"))
        >>> sampler = episodes(classes, ways=2, shots=1, queries=2)
        >>> support, query = jax.jit(sampler)(jax.random.key(0))
        >>> support.targets.tolist(), query.targets.tolist()
        ([0, 1], [0, 1, 0, 1])
        >>> sorted(support.inputs.tolist() + query.inputs.tolist())
        [0, 1, 2, 10, 11, 12]
    """
    min_shots = shots if min_shots is None else min_shots
    if ways < 1 or queries < 0 or not 1 <= min_shots <= shots:
        raise InputError(
            f"Expected ways >= 1, queries >= 0 and 1 <= min_shots <= shots; got {ways=}, "
            f"{queries=}, {min_shots=}, {shots=}."
        )
    shapes = [array.shape[1:] for array in list_example_arrays(classes.examples)]
    are_square = all(len(shape) > 1 and shape[0] == shape[1] for shape in shapes)
    if symmetries != 1 and not (symmetries in (4, 8) and are_square):
        raise InputError(
            f"Expected symmetries=1, or 4 or 8 for square images; got {symmetries=} for examples "
            f"of shape {', '.join(map(str, shapes))}."
        )
    if ways > (class_count := len(classes) * symmetries):
        raise InputError(f"Expected ways <= {class_count}, the number of classes; got {ways=}.")
    smallest_index = int(classes.sizes.argmin())
    if classes.sizes[smallest_index] < shots + queries:
        raise InputError(
            f"Expected at least {shots + queries} examples in each class for {shots=} and "
            f"{queries=}; got {classes.sizes[smallest_index]} in the class "
            f"{classes.names[smallest_index]!r}."
        )
    sampler = _EpisodeSampler(ways, shots, queries, min_shots, symmetries, global_labels, augment)
    class_ranges = map(
        functools.partial(np.asarray, dtype=np.int32), (classes.starts, classes.sizes)
    )
    examples = _align_arrays(classes.examples)
    if isinstance(examples, DiskArray):
        examples = RowReader.from_array(examples)
    return Partial(sampler, examples, *class_ranges)
