"""The compiled `adapt` and `predict` of one model, for any sizes that are requested."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from metajax import examples, placement, trees
from metajax.training.serving_inputs import Examples, ExampleType
from metajax.types import AdaptedModel, Batch, InputError, Leaf, Learner, ModelState, Params, PyTree

type ArrayList = list[jax.Array]
type CompiledPredictFn = Callable[[ArrayList, ArrayList, jax.Array, PyTree], PyTree]


class SupportType(NamedTuple):
    """The types of one example's input and target."""

    inputs: ExampleType
    targets: ExampleType


class _ArrayIndex(NamedTuple):
    """A position in the model's weights, followed by the results of the adaptation."""

    value: int


class _Layout(NamedTuple):
    """The structure of an adapted model, and each leaf's `_ArrayIndex` or static value."""

    structure: jax.tree_util.PyTreeDef
    sources: tuple[Leaf, ...]

    def assemble(self, arrays: ArrayList) -> PyTree:
        leaves = (arrays[x.value] if isinstance(x, _ArrayIndex) else x for x in self.sources)
        return jax.tree.unflatten(self.structure, leaves)


class Program(NamedTuple):
    """The compiled functions for one support size.

    Attributes:
        adapt: `(weights, inputs, targets, mask) -> (results, has_diverged)`.
        predict: `(weights, results, has_diverged, queries) -> outputs`.
            Programs with equal layouts share it.
        result_shapes: the shapes of `results`.
        output_spec: the outputs for one query.
        reads_mask: the results depend on the mask.
    """

    adapt: Callable[..., tuple[ArrayList, jax.Array]]
    predict: CompiledPredictFn
    result_shapes: list[tuple[int, ...]]
    output_spec: PyTree
    reads_mask: bool


class Adaptation(NamedTuple):
    """The results of one call of `program.adapt`."""

    program: Program
    results: ArrayList
    has_diverged: jax.Array


def _is_array(leaf: Leaf) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _find_read_arguments(program: ClosedJaxpr) -> list[bool]:
    operands = [operand for equation in program.eqns for operand in equation.invars]
    operand_ids = set(map(id, (*operands, *program.jaxpr.outvars)))
    return [id(variable) in operand_ids for variable in program.jaxpr.invars]


def _has_diverged(results: ArrayList) -> jax.Array:
    """Returns whether a result is NaN or +inf. A learner can use -inf to exclude a class."""
    floats = (abs(x) if jnp.iscomplexobj(x) else x for x in results if trees.is_inexact(x))
    return ~jnp.array([(x < jnp.inf).all() for x in floats], bool).all()


class ProgramCache:
    """Holds a model on one device, and compiles its functions on first use."""

    def __init__(self, learner: Learner, params: Params, state: ModelState) -> None:
        self.learner, self._device = learner, jax.local_devices()[0]
        leaves, structure = jax.tree.flatten(placement.leave_user_mesh((params, state)))
        indices = iter(range(len(leaves)))
        sources = (_ArrayIndex(next(indices)) if _is_array(x) else x for x in leaves)
        self._model_layout = _Layout(structure, tuple(sources))
        # Training replicates the weights, and every device would repeat the computation.
        self.weights = jax.device_put(list(filter(_is_array, leaves)), self._device)
        self.get_program = functools.cache(self._build_program)
        self._get_predict = functools.cache(self._build_predict)
        self._get_mask = functools.cache(self._build_mask)

    def adapt_model(self, weights: ArrayList, support: Batch) -> AdaptedModel:
        """Calls `learner.adapt` with a constant key."""
        params, state = self._model_layout.assemble(weights)
        return self.learner.adapt(params, state, jax.random.key(0), support)

    def _build_mask(self, row_count: int, size: int) -> jax.Array:
        return jax.device_put(np.arange(size) < row_count, self._device)

    def _build_predict(self, layout: _Layout) -> CompiledPredictFn:
        @jax.jit
        def predict_queries(
            weights: ArrayList, results: ArrayList, has_diverged: jax.Array, queries: PyTree
        ) -> PyTree:
            outputs = self.learner.predict(layout.assemble(weights + results), queries)
            # NaN outputs carry the flag, which saves a transfer in a sound call.
            return jax.tree.map(
                lambda x: jnp.where(has_diverged, jnp.nan, x) if trees.is_inexact(x) else x, outputs
            )

        return predict_queries

    def _remove_unread_leaves(self, adapted: AdaptedModel, query: PyTree) -> tuple[PyTree, PyTree]:
        """Returns `adapted` without the arrays that `predict` ignores, and its output's spec.

        A fitted head keeps its support set, whose size would otherwise recompile `predict`.
        """
        leaves, structure = jax.tree.flatten(adapted)
        indices = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]

        def trace_predict(removed_indices: set[int]) -> tuple[ClosedJaxpr, PyTree]:
            def predict(arrays: ArrayList, query: PyTree) -> PyTree:
                values = dict(zip(indices, arrays, strict=True)) | dict.fromkeys(removed_indices)
                return self.learner.predict(replace_leaves(values), query)

            return jax.make_jaxpr(predict, return_shape=True)([leaves[i] for i in indices], query)

        def replace_leaves(values: dict[int, Leaf]) -> PyTree:
            return jax.tree.unflatten(structure, (values.get(*pair) for pair in enumerate(leaves)))

        program, output_spec = trace_predict(set())
        is_read = _find_read_arguments(program)
        unread_indices = {i for i, read in zip(indices, is_read, strict=False) if not read}
        # `predict` can still read such a leaf's shape, or test it for `None`.
        with contextlib.suppress(Exception):
            if str(trace_predict(unread_indices)[0]) == str(program):
                adapted = replace_leaves(dict.fromkeys(unread_indices))
        return adapted, output_spec

    def _build_program(self, support_type: SupportType, size: int, has_mask: bool) -> Program:
        traces: list[tuple[_Layout, PyTree]] = []

        @jax.jit
        def adapt_to_support(
            weights: ArrayList, inputs: PyTree, targets: PyTree, mask: jax.Array | None
        ) -> tuple[ArrayList, jax.Array]:
            adapted, output_spec = self._remove_unread_leaves(
                self.adapt_model(weights, Batch(inputs, targets, mask)),
                support_type.inputs.make_batch_spec(1),
            )
            leaves, structure = jax.tree.flatten(adapted)
            # Unchanged weights are not results, so that a frozen network is never copied.
            arrays = {id(leaf): leaf for leaf in (*weights, *leaves) if _is_array(leaf)}
            index_by_id = {key: _ArrayIndex(index) for index, key in enumerate(arrays)}
            sources = tuple(index_by_id.get(id(leaf), leaf) for leaf in leaves)
            traces.append((_Layout(structure, sources), output_spec))
            results = list(arrays.values())[len(weights) :]
            return results, _has_diverged(results)

        specs = [each.make_batch_spec(size) for each in support_type]
        mask = self._get_mask(size, size) if has_mask else None
        program = adapt_to_support.trace(self.weights, *specs, mask).jaxpr
        layout, output_spec = traces[0]
        return Program(
            adapt_to_support,
            self._get_predict(layout),
            [result.shape for result in program.out_avals[:-1]],
            output_spec,
            has_mask and _find_read_arguments(program)[-1],
        )

    def adapt(
        self, inputs: Examples, targets: Examples, size: int, unmasked_count: int | None
    ) -> Adaptation:
        """Adapts to `size` rows, with all but the first `unmasked_count` masked, or no mask."""
        support_type = SupportType(inputs.example_type, targets.example_type)
        program = self.get_program(support_type, size, unmasked_count is not None)
        mask = None if unmasked_count is None else self._get_mask(unmasked_count, size)
        support = inputs.take_rows(range(size)), targets.take_rows(range(size)), mask
        return Adaptation(program, *program.adapt(self.weights, *support))

    def predict(self, adaptation: Adaptation, queries: Examples, rows: Sequence[int]) -> PyTree:
        """Returns the outputs for `rows` of the queries, as NumPy arrays."""
        program, results, has_diverged = adaptation
        outputs = program.predict(self.weights, results, has_diverged, queries.take_rows(rows))
        if hasattr(outputs, "dtype"):
            return np.asarray(outputs)
        if any(len(array) != len(rows) for array in examples.list_example_arrays(outputs)):
            raise InputError(
                f"Expected outputs with a row for each of {len(rows)} queries; got shapes "
                f"{examples.format_shapes(outputs)}. Return any other array in metajax.PerTask."
            )
        return jax.tree.map(np.asarray, outputs)
