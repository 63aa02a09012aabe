"""Serialisation of a model's `adapt` and `predict` as one StableHLO program."""

import collections
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import Exported

from metajax import examples
from metajax.output_files import check_output_path, write_atomically
from metajax.training.serving_inputs import Examples, synthesize_examples
from metajax.training.serving_padding import PaddingPolicy, are_outputs_close
from metajax.training.serving_programs import ProgramCache, SupportType
from metajax.types import Batch, InputError, PyTree

_PROGRAM_NAME = "adapt_and_predict"
_CHECKED_QUERY_COUNT = 6


class _Variant(NamedTuple):
    """One way to trace the program. Code that calls `len` on an axis needs a fixed size."""

    passes_mask: bool  # First, because a mask also serves smaller support sets.
    has_symbolic_support: bool
    batches_queries: bool


def _convert_containers(tree: PyTree) -> PyTree:
    """Returns the leaves of `tree`, in order, in containers that JAX can deserialise alone."""
    if examples.is_per_task(tree):
        return _convert_containers(tree.value)
    if jax.tree_util.all_leaves([tree]):
        return tree
    children, structure = jax.tree.flatten(tree, lambda node: node is not tree)
    children = list(map(_convert_containers, children))
    is_built_in = tree is None or type(tree) in (dict, collections.OrderedDict, list)
    return jax.tree.unflatten(structure, children) if is_built_in else tuple(children)


def _trace_variant(
    programs: ProgramCache,
    support_type: SupportType,
    support_size: int,
    variant: _Variant,
    platforms: Sequence[str],
) -> Exported:
    def adapt_and_predict(
        inputs: PyTree, targets: PyTree, mask: jax.Array, queries: PyTree
    ) -> PyTree:
        inputs, targets, mask, queries = jax.tree.unflatten(
            jax.tree.structure(specs), jax.tree.leaves((inputs, targets, mask, queries))
        )
        support = Batch(inputs, targets, mask if variant.passes_mask else None)
        adapted = programs.adapt_model(programs.weights, support)

        def predict_row(rows: list[jax.Array]) -> PyTree:
            query = examples.replace_example_arrays(queries, [row[None] for row in rows])
            return examples.map_examples(lambda x: x[0], programs.learner.predict(adapted, query))

        if variant.batches_queries:
            outputs = programs.learner.predict(adapted, queries)
        else:
            outputs = jax.lax.map(predict_row, examples.list_example_arrays(queries))
        is_valid = mask.any() if variant.passes_mask else mask.all()
        return _convert_containers(jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), outputs))

    sizes: Sequence[Any] = jax.export.symbolic_shape("support_count, query_count")
    support_count, query_count = sizes
    row_count = support_count if variant.has_symbolic_support else support_size
    specs = (
        *(each.make_batch_spec(row_count) for each in support_type),
        jax.ShapeDtypeStruct((row_count,), bool),
        support_type.inputs.make_batch_spec(query_count),
    )
    export = jax.export.export(jax.jit(adapt_and_predict), platforms=platforms)
    return export(*_convert_containers(specs))


def _is_program(path: Path) -> bool:
    try:
        return jax.export.deserialize(bytearray(path.read_bytes())).fun_name == _PROGRAM_NAME
    except ImportError:
        raise
    except Exception:  # Other bytes raise many types in flatbuffers.
        return False


def export_program(
    path: Path,
    programs: ProgramCache,
    policy: PaddingPolicy,
    inputs: Examples,
    targets: Examples,
    platforms: Sequence[str],
) -> Exported:
    """Writes the most general variant whose outputs on random examples equal the learner's."""
    check_output_path(path, _is_program)
    support_type, size = SupportType(inputs.example_type, targets.example_type), inputs.row_count
    platforms = list(dict.fromkeys([jax.export.default_export_platform(), *platforms]))
    support = synthesize_examples(inputs, size, seed=0), synthesize_examples(targets, size, seed=1)
    queries, query_rows = synthesize_examples(inputs, size, seed=2), range(_CHECKED_QUERY_COUNT)

    def matches_learner(program: Exported, unmasked_count: int) -> bool:
        adaptation = programs.adapt(*support, unmasked_count, None)
        arguments = (
            *(each.take_rows(range(size)) for each in support),
            np.arange(size) < unmasked_count,
            queries.take_rows(query_rows),
        )
        expected = _convert_containers(programs.predict(adaptation, queries, query_rows))
        return are_outputs_close(program.call(*_convert_containers(arguments)), expected)

    mask_choices = (True, False) if policy.find_buckets(support_type) else (False,)
    last_error = None
    for choices in itertools.product(mask_choices, (True, False), (True, False)):
        variant = _Variant(*choices)
        try:
            program = _trace_variant(programs, support_type, size, variant, platforms)
            counts = {size, (size + 1) // 2} if variant.passes_mask else {size}
            if all(matches_learner(program, count) for count in counts):
                break
            last_error = None
        except Exception as error:  # A symbolic size can raise any type in a user's code.
            last_error = error
    else:
        reason = last_error or (
            "its outputs on random examples are NaN or differ from the learner's, as they do if "
            "`predict` mixes queries."
        )
        raise InputError(f"Cannot export the learner to {path}: {reason}") from last_error
    content = program.serialize()
    with write_atomically(path) as file:
        file.write(content)
    return program
