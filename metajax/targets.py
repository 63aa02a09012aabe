"""The alignment of outputs with targets, for every loss and metric.

A loss is an opaque function, and broadcasting hides shape errors. It is therefore traced on
abstract arrays, to infer which shapes it accepts and whether it reads targets as values or labels.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.typing import DTypeLike

from metajax import examples, tracing, trees
from metajax.types import InputError, Loss, PyTree, Shape

# Primes, so that a traced axis of this length can only be the example axis.
PROBE_EXAMPLE_COUNTS = (101, 103, 107, 109)
_INDEXING_PRIMITIVES = {"slice", "dynamic_slice", "gather", "split", "unstack", "iota"}


class AlignedArguments(NamedTuple):
    """Arguments on which a loss pairs each example's outputs with its own targets only."""

    outputs: PyTree
    targets: PyTree
    are_labels: bool


def squeeze_shape(shape: Shape) -> Shape:
    """Removes the axes of length 1, except the example axis."""
    return (*shape[:1], *(size for size in shape[1:] if size != 1))


def _has_class_axis(outputs: jax.Array, targets: jax.Array) -> bool:
    return (
        outputs.ndim > 1
        and outputs.shape[-1] > 1
        and squeeze_shape(outputs.shape[:-1]) == squeeze_shape(targets.shape)
    )


def has_label_layout(outputs: jax.Array, targets: jax.Array) -> bool:
    """Returns whether `targets` are integers, with an output for each of several classes."""
    return not trees.is_inexact(targets) and _has_class_axis(outputs, targets)


def _trace_loss(
    loss: Callable[..., PyTree], *arguments: tuple[Shape, DTypeLike]
) -> ClosedJaxpr | None:
    """Returns the jaxpr of `loss` on `(shape, dtype)` arguments, or `None` if it rejects them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return tracing.trace_function(loss, *(jax.ShapeDtypeStruct(*x) for x in arguments))
    except Exception:  # A user's loss can reject its arguments with any exception type.
        return None


def _reads_values(loss: Loss, output_shape: Shape, target_shape: Shape) -> bool:
    """Returns whether `loss` has a derivative in its targets, which class labels do not give."""
    jvp_calls = []

    @jax.custom_jvp
    def probe_derivative(values: jax.Array) -> jax.Array:
        return values

    @probe_derivative.defjvp
    def record_tangent(
        primals: tuple[jax.Array], tangents: tuple[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        jvp_calls.append(True)  # JAX skips this rule if the loss is constant in the targets.
        return primals[0], tangents[0]

    def differentiate_loss(outputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(lambda x: probe_derivative(loss(outputs, x)), (targets,), (targets,))

    _trace_loss(differentiate_loss, (output_shape, jnp.float32), (target_shape, jnp.float32))
    return bool(jvp_calls)


def _is_symmetric(loss: Loss) -> bool:
    """Returns whether `loss` compares equal shapes of any width, without indexing a column."""
    argument = PROBE_EXAMPLE_COUNTS[:2], jnp.float32
    if (program := _trace_loss(loss, argument, argument)) is None:
        return False
    operand_ids = {id(operand) for equation in program.eqns for operand in equation.invars}
    primitives = {equation.primitive.name for equation in tracing.list_equations(program)}
    reads_both_arguments = all(id(variable) in operand_ids for variable in program.jaxpr.invars)
    return reads_both_arguments and not primitives & _INDEXING_PRIMITIVES


def _choose_shapes[Shapes: tuple[Shape, ...]](
    loss: Callable[..., PyTree],
    candidates: Sequence[Shapes],
    dtypes: Sequence[DTypeLike],
    example_count: int,
) -> Shapes | None:
    """Returns the first candidate with the fewest `(examples, examples)` intermediates.

    A candidate is skipped if `loss` rejects it or returns such an array; `None` if all are.
    """
    best_shapes, min_pairwise_count = None, math.inf
    for shapes in dict.fromkeys(candidates):
        probe_shapes = [(example_count, *shape[1:]) for shape in shapes]
        program = _trace_loss(loss, *zip(probe_shapes, dtypes, strict=True))
        if program is None or any(x.shape.count(example_count) > 1 for x in program.out_avals):
            continue
        intermediates = [
            x.aval for equation in tracing.list_equations(program) for x in equation.outvars
        ]
        pairwise_count = sum(
            getattr(x, "shape", ()).count(example_count) > 1 for x in intermediates
        )
        if not pairwise_count:
            return shapes
        if pairwise_count < min_pairwise_count:  # A contrastive or ranking loss needs some.
            best_shapes, min_pairwise_count = shapes, pairwise_count
    return best_shapes


def _rewards_label_output(loss: Loss, outputs: jax.Array, targets: jax.Array) -> bool:
    """Returns whether label 1 has a lower loss if the argmax of the outputs is 1 than if it is 0.

    This is false for ordinal thresholds or ranks, where an argmax has no meaning.
    """
    with jax.ensure_compile_time_eval():
        labels, columns = jnp.ones(targets.shape, targets.dtype), np.arange(outputs.shape[-1])
        # 0.9 and 0.1 are valid as logits and as probabilities.
        rows = (np.where(columns == index, 0.9, 0.1).astype(outputs.dtype) for index in (1, 0))
        values = [loss(jnp.broadcast_to(row, outputs.shape), labels) for row in rows]
        if isinstance(values[0], dict):  # Several metrics have no common direction.
            return False
        return not tracing.is_concrete(values) or bool(jnp.sum(values[0]) < jnp.sum(values[1]))


def _choose_probe_count(shapes: Sequence[Shape]) -> int:
    inner_sizes = {size for shape in shapes for size in shape[1:]}
    return next(size for size in PROBE_EXAMPLE_COUNTS if size not in inner_sizes)


def _check_call(loss: Loss, outputs: PyTree, targets: PyTree, message: str) -> None:
    """Raises `InputError` with `message` and the cause if `loss` rejects these arguments."""
    try:
        loss(outputs, targets)
    except (TypeError, ValueError, LookupError, AssertionError, AttributeError) as error:
        if isinstance(error, AttributeError) or "not callable" in str(error):
            message += " Mark a function of (model, batch) with metajax.network_loss."
        raise InputError(f"{message} It raised: {error}") from error


def _align_shapes(loss: Loss, outputs: jax.Array, targets: jax.Array) -> tuple[Shape, Shape]:
    """Returns the shapes of `outputs` and `targets` on which `loss` does not broadcast."""
    shapes, dtypes = (outputs.shape, targets.shape), (outputs.dtype, targets.dtype)
    squeezed_shapes = (squeeze_shape(shapes[0]), squeeze_shape(shapes[1]))
    higher_rank_shape = max(shapes, key=len)
    inner_sizes = shapes[0][1:] + shapes[1][1:]
    example_count = _choose_probe_count(shapes)
    mismatch_message = (
        f"Outputs {shapes[0]} do not match targets {shapes[1]} for the loss or metric "
        f"{getattr(loss, '__name__', type(loss).__name__)}. Expected equal shapes, or integer "
        "labels with (examples, classes) logits. Check `outputs`, and flatten the features."
    )
    candidates = [shapes, (shapes[0], squeezed_shapes[1]), squeezed_shapes]
    is_symmetric = _is_symmetric(loss)
    if squeezed_shapes[0] == squeezed_shapes[1]:
        insertion_index = 0 if is_symmetric else len(candidates)
        candidates.insert(insertion_index, (higher_rank_shape, higher_rank_shape))
    elif is_symmetric:
        # A loss may take both forms of target, as `compute_default_loss` does.
        may_be_labels = has_label_layout(outputs, targets)
        if may_be_labels and _choose_shapes(loss, [squeezed_shapes], dtypes, example_count):
            return squeezed_shapes
        if outputs.size != targets.size or shapes[0][:1] != shapes[1][:1]:
            raise InputError(mismatch_message)
    if shapes[0][:1] != shapes[1][:1]:
        return shapes
    chosen_shapes = _choose_shapes(loss, candidates, dtypes, example_count)
    # A loss that closes over a weight for each example accepts only the actual example count.
    if chosen_shapes is None and (len(targets) not in inner_sizes or shapes[0] == shapes[1]):
        chosen_shapes = _choose_shapes(loss, candidates, dtypes, len(targets))
    if chosen_shapes is not None:
        return chosen_shapes
    _check_call(loss, outputs, targets, mismatch_message)
    if shapes[0] != shapes[1]:
        raise InputError(mismatch_message)
    return shapes


def _align_trees(loss: Loss, outputs: PyTree, targets: PyTree) -> AlignedArguments:
    """Removes the axes of length 1 from pytrees if `loss` would broadcast along them."""
    arguments = outputs, targets
    # Small integers wrap around in `2 * targets - 1`.
    arrays = [
        jnp.asarray(x, jnp.int32 if x.dtype.kind in "iu" and x.dtype.itemsize < 4 else None)
        for x in examples.list_example_arrays(arguments)
    ]

    def merge_arrays(*arrays: jax.Array) -> tuple[PyTree, PyTree]:
        return examples.unwrap_per_task(examples.replace_example_arrays(arguments, list(arrays)))

    def compute_loss(*arrays: jax.Array) -> PyTree:
        return loss(*merge_arrays(*arrays))

    shapes, dtypes = tuple(x.shape for x in arrays), [x.dtype for x in arrays]
    example_count = _choose_probe_count(shapes)
    candidates = [shapes, tuple(map(squeeze_shape, shapes))]
    if chosen_shapes := _choose_shapes(compute_loss, candidates, dtypes, example_count):
        return AlignedArguments(*merge_arrays(*map(jnp.reshape, arrays, chosen_shapes)), False)
    description = f"outputs and targets {examples.format_shapes(arguments)}"
    probe_shapes = [(example_count, *shape[1:]) for shape in shapes]
    if _trace_loss(compute_loss, *zip(probe_shapes, dtypes, strict=True)):
        raise InputError(
            "Expected the loss or metric to return a value for each example; got one for each pair "
            f"of examples, from {description}."
        )
    _check_call(loss, *merge_arrays(*arrays), f"The loss or metric rejects {description}.")
    return AlignedArguments(*merge_arrays(*arrays), False)


def align_targets(
    loss: Loss, outputs: PyTree, targets: PyTree, is_cross_entropy: bool = False
) -> AlignedArguments:
    """Reshapes and casts `outputs` and `targets` for a loss or metric.

    Only axes of length 1 are added or removed. Integer targets become floats if `loss` reads them
    as values, and count as class labels if it rewards the output that each one indexes.
    `is_cross_entropy` skips the latter test, which compiles each operation of `loss`.

    Raises:
        InputError: if `loss` would have to broadcast one argument against the other.
    """
    outputs, targets = trees.widen_floats((outputs, jax.tree.map(jnp.asarray, targets)))
    if not (hasattr(outputs, "shape") and examples.has_example_axis(targets)):
        return _align_trees(loss, outputs, targets)
    # Small integers wrap around in `2 * targets - 1`, and booleans cannot index.
    is_binary_target = targets.dtype == bool and not has_label_layout(outputs, targets)
    if targets.dtype.itemsize < 4 and not is_binary_target:
        targets = targets.astype(jnp.int32)
    output_shape, target_shape = _align_shapes(loss, outputs, targets)
    outputs, targets = outputs.reshape(output_shape), targets.reshape(target_shape)
    has_class_axis, are_inexact = _has_class_axis(outputs, targets), trees.is_inexact(targets)
    if are_inexact and not has_class_axis:
        return AlignedArguments(outputs, targets, False)
    if _reads_values(loss, output_shape, target_shape):
        dtype = targets.dtype if are_inexact else jnp.result_type(outputs.real, jnp.float32)
        return AlignedArguments(outputs, targets.astype(dtype), False)
    are_labels = has_class_axis and (
        is_cross_entropy or _rewards_label_output(loss, outputs, targets)
    )
    return AlignedArguments(outputs, targets, are_labels)
