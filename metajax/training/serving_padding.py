"""The sizes that a served model pads to, and the checks that padding changes no prediction."""

import contextlib
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from metajax import examples
from metajax.losses import ABSENT_LOGIT
from metajax.training.serving_inputs import Examples, ExampleType, synthesize_examples
from metajax.training.serving_programs import Adaptation, ProgramCache, SupportType
from metajax.types import PyTree

# Padding less than doubles the work, and 25, 50 and 100 are common support sizes.
_SUPPORT_BUCKETS = (3, 6, 12, 25, 50, 100)
# Where `predict` reads the support set, each bucket compiles two programs.
_COARSE_SUPPORT_BUCKETS = (6, 25, 100)
_QUERY_BUCKETS = (1, *_SUPPORT_BUCKETS)
_MAX_BLOCK_SIZE, _MAX_BLOCK_ELEMENTS = 3200, 2**19
_MAX_CACHED_SPLIT_COUNT = 256
_PROBE_SUPPORT_SIZE = 101  # A prime, so that an axis of this length can only hold the examples.
_MIN_PROBE_QUERY_COUNT = 8
_MIN_RELATIVE_TOLERANCE = 1e-4


def _find_bucket(row_count: int, buckets: tuple[int, ...]) -> int:
    """Returns the smallest bucket that holds `row_count` rows. Sizes double after the last."""
    for bucket in buckets:
        if row_count <= bucket:
            return bucket
    return buckets[-1] * 2 ** math.ceil(math.log2(row_count / buckets[-1]))


def _find_previous_bucket(row_count: int, buckets: tuple[int, ...]) -> int:
    """Returns the largest bucket below the bucket `row_count`, or 0."""
    if row_count > buckets[-1]:
        return row_count // 2
    return max((bucket for bucket in buckets if bucket < row_count), default=0)


@functools.lru_cache(maxsize=_MAX_CACHED_SPLIT_COUNT)
def split_queries(query_type: ExampleType, row_count: int) -> list[range]:
    """Returns the rows of each block, with padding. A block's size bounds the device memory."""
    row_size = query_type.row_size
    block_size = min(_find_bucket(row_count, _QUERY_BUCKETS), _MAX_BLOCK_SIZE)
    while block_size > 1 and block_size * row_size > _MAX_BLOCK_ELEMENTS:
        block_size = _find_previous_bucket(block_size, _QUERY_BUCKETS)
    return [
        range(start, start + min(_find_bucket(row_count - start, _QUERY_BUCKETS), block_size))
        for start in range(0, row_count, block_size)
    ]


def are_outputs_close(actual: PyTree, expected: PyTree) -> bool:
    """Returns whether two results of `predict` are equal up to rounding, and have no NaN."""

    def is_leaf_close(actual: np.ndarray, expected: np.ndarray) -> bool:
        eps = jnp.finfo(expected.dtype).eps if jnp.issubdtype(expected.dtype, jnp.inexact) else 0
        actual, expected = np.asarray(actual, complex), np.asarray(expected, complex)
        scale = abs(expected).max(initial=0, where=abs(expected) < -ABSENT_LOGIT / 2)
        tolerance = max(_MIN_RELATIVE_TOLERANCE, 4 * float(eps)) * scale
        return actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance)

    return all(jax.tree.leaves(jax.tree.map(is_leaf_close, actual, expected)))


class SupportCheck(NamedTuple):
    """A comparison of `small_size` examples with the same examples padded to `large_size`."""

    support_type: SupportType
    small_size: int
    large_size: int


class SupportPlan(NamedTuple):
    """How to adapt to a support set.

    Attributes:
        size: the number of rows, with padding.
        unmasked_count: the number of examples, or `None` to pass no mask.
        pending_check: the check that must pass before the result is used.
    """

    size: int
    unmasked_count: int | None = None
    pending_check: SupportCheck | None = None


class PaddingPolicy:
    """Selects padded sizes, and tests each on random examples before any prediction uses it.

    No declaration could cover a user's own network, loss or head. The tests reuse the programs
    that serve, so they add only one unmasked program for each type of support set.
    """

    def __init__(self, programs: ProgramCache) -> None:
        self._programs = programs
        self._buckets: dict[SupportType, tuple[int, ...]] = {}
        self._is_support_padding_exact: dict[SupportCheck, bool] = {}
        self._is_inductive: dict[tuple[ExampleType, int], bool] = {}
        self.plan_support = functools.cache(self._plan_support)

    def find_buckets(self, support_type: SupportType) -> tuple[int, ...]:
        """Returns the support sizes to pad to; none if the learner ignores or refuses a mask."""
        if (buckets := self._buckets.get(support_type)) is None:
            buckets = ()
            with contextlib.suppress(Exception):  # An error that the mask did not cause recurs.
                program = self._programs.get_program(support_type, _PROBE_SUPPORT_SIZE, True)
                keeps_support = any(_PROBE_SUPPORT_SIZE in x for x in program.result_shapes)
                if program.reads_mask:
                    buckets = _COARSE_SUPPORT_BUCKETS if keeps_support else _SUPPORT_BUCKETS
            self._buckets[support_type] = buckets
        return buckets

    def _plan_support(self, support_type: SupportType, row_count: int) -> SupportPlan:
        buckets = self.find_buckets(support_type)
        if not buckets:
            return SupportPlan(row_count)
        large_size = _find_bucket(max(row_count, buckets[1]), buckets)
        check = SupportCheck(support_type, _find_previous_bucket(large_size, buckets), large_size)
        verdict = self._is_support_padding_exact.get(check)
        if verdict is False:
            return SupportPlan(row_count)
        return SupportPlan(_find_bucket(row_count, buckets), row_count, None if verdict else check)

    def run_support_check(
        self, check: SupportCheck, inputs: Examples, targets: Examples, queries: Examples
    ) -> bool:
        """Returns whether `check` passes, on random examples like these. The result is cached."""
        verdicts = self._is_support_padding_exact
        if (verdict := verdicts.get(check)) is not None:
            return verdict
        support_type, small_size, large_size = check
        support = (
            synthesize_examples(inputs, large_size, seed=0),
            synthesize_examples(targets, large_size, seed=1),
        )
        # The size of the user's block needs no further compilation of `predict`.
        block_size = len(split_queries(queries.example_type, queries.row_count)[0])
        blocks = [range(x, x + block_size) for x in range(0, _MIN_PROBE_QUERY_COUNT, block_size)]
        queries = synthesize_examples(queries, blocks[-1].stop, seed=2)

        def predict_probe(size: int, unmasked_count: int | None) -> PyTree:
            adaptation = self._programs.adapt(*support, size, unmasked_count)
            return [self._programs.predict(adaptation, queries, rows) for rows in blocks]

        # Once a full mask is known to equal no mask, the smaller bucket is the reference.
        has_passed = any(ok for other, ok in verdicts.items() if other.support_type == support_type)
        try:
            expected = predict_probe(small_size, small_size if has_passed else None)
            verdict = are_outputs_close(predict_probe(large_size, small_size), expected)
            # Agreement proves nothing unless the same rows, unmasked, change the outputs.
            verdict &= not are_outputs_close(predict_probe(large_size, large_size), expected)
        except Exception:  # The learner can refuse one of these sizes with any exception type.
            verdict = False
        verdicts[check] = verdict
        self.plan_support.cache_clear()
        return verdict

    def is_inductive(self, adaptation: Adaptation, queries: Examples, block_size: int) -> bool:
        """Returns whether the outputs for half of a block are independent of the other half."""
        cache_key = (queries.example_type, block_size)
        if (verdict := self._is_inductive.get(cache_key)) is not None:
            return verdict
        size = max(block_size, _QUERY_BUCKETS[1])
        queries, kept_count = synthesize_examples(queries, 2 * size, seed=0), size // 2
        first, second = (
            self._programs.predict(adaptation, queries, rows)
            for rows in (range(size), [*range(kept_count), *range(size + kept_count, 2 * size)])
        )
        verdict = are_outputs_close(
            *examples.map_examples(lambda x: x[:kept_count], (first, second))
        )
        # Constant or NaN outputs say nothing about the next adaptation.
        if are_outputs_close(first, first) and not are_outputs_close(first, second):
            self._is_inductive[cache_key] = verdict
        return verdict
