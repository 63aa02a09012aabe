"""Checks that a program with traced hyperparameters equals the one built from Python floats.

Most Python code that needs a traced value raises an error, but `isinstance` and `str` do not, and
arithmetic on a Python float has more precision. Constant folding shows all such differences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from metajax import tracing, trees
from metajax.types import Leaf

_MAX_FOLDED_SIZE = 64
_RELATIVE_TOLERANCE = 1e-4  # In float32, 1 - 0.999 has a relative error of 1e-5.
_INLINED_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")


class _Variable(NamedTuple):
    """An output of an operation, or with `operation_index=-1` an argument of the program."""

    operation_index: int
    output_index: int


type _Operand = _Variable | Leaf


class Operation(NamedTuple):
    """An equation that depends on the program's arguments, with constant operands evaluated."""

    description: object
    operands: Sequence[_Operand] = ()


def _list_calls(
    equation: JaxprEqn, operands: list[_Operand]
) -> list[tuple[tracing.Program, list[_Operand]]]:
    """Returns each jaxpr that is nested in `equation`, with its arguments."""
    params = equation.params
    if equation.primitive.name == "while":
        condition_count, body_count = params["cond_nconsts"], params["body_nconsts"]
        carry = operands[condition_count + body_count :]
        return [
            (params["cond_jaxpr"], operands[:condition_count] + carry),
            (params["body_jaxpr"], operands[condition_count:]),
        ]
    if equation.primitive.name == "custom_linear_solve":
        ends = np.cumsum(params["const_lengths"])
        return [
            (program, operands[end - count : end] + operands[ends[-1] :])
            for program, count, end in zip(
                params["jaxprs"], params["const_lengths"], ends, strict=True
            )
            if program is not None
        ]
    programs = [value for value in jax.tree.leaves(params) if hasattr(value, "eqns")]
    return [(program, operands) for program in programs]


def _is_foldable(equation: JaxprEqn, operands: list[_Operand]) -> bool:
    variables = [*equation.invars, *equation.outvars]
    return (
        not equation.effects
        and not any(isinstance(operand, _Variable) for operand in operands)
        and all(
            getattr(variable.aval, "size", np.inf) <= _MAX_FOLDED_SIZE
            and not trees.is_key(variable.aval)
            for variable in variables
        )
        and "axis_name" not in equation.params
    )


def _fold_program(
    program: tracing.Program, arguments: Sequence[_Operand], operations: list[Operation]
) -> list[_Operand]:
    """Appends the operations of `program` that are not constant, and returns its outputs."""
    jaxpr: Any = getattr(program, "jaxpr", program)
    # A leading operand can belong to the caller, as the index of `cond` does.
    values = dict(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))
    values.update(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False))

    def read_operand(atom: Leaf) -> _Operand:
        dtype = atom.aval.dtype
        if isinstance(atom, Literal):
            return np.asarray(atom.val, dtype)
        value = values.get(atom, _Variable(-1, -1))
        # A loop's body receives slices of its operands.
        is_whole = isinstance(value, _Variable) or np.shape(value) == atom.aval.shape
        return value if is_whole else _Variable(-1, -1)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read_operand, equation.invars))
        types = [(variable.aval.shape, variable.aval.dtype) for variable in equation.outvars]
        calls = _list_calls(equation, operands)
        if name in _INLINED_PRIMITIVES:
            outputs = _fold_program(*calls[0], operations)
        elif name == "convert_element_type" and equation.invars[0].aval.dtype == types[0][1]:
            outputs = operands
        elif not calls and _is_foldable(equation, operands):
            result = equation.primitive.bind(*map(jnp.asarray, operands), **equation.params)
            outputs = result if equation.primitive.multiple_results else [result]
        else:
            for call in calls:
                operations.append(Operation("return", _fold_program(*call, operations)))
            outputs = [_Variable(len(operations), index) for index in range(len(types))]
            if calls:  # A traced value is one more operand, which the nested operations show.
                operations.append(Operation((name, types, equation.params.get("length"))))
            else:
                options = [x for x in jax.tree.leaves(equation.params) if isinstance(x, int | str)]
                operations.append(Operation((name, types, options), operands))
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_operand, jaxpr.outvars))


def fold_constants(program: ClosedJaxpr, constants: Sequence[float] = ()) -> list[Operation]:
    """Returns the operations that remain when `program`'s first arguments are `constants`."""
    variable_count = len(program.in_avals) - len(constants)
    arguments = [*map(jnp.asarray, constants), *(_Variable(-1, i) for i in range(variable_count))]
    operations: list[Operation] = []
    outputs = _fold_program(program, arguments, operations)
    return [*operations, Operation("return", outputs)]


def _is_same_operand(first: _Operand, second: _Operand) -> bool:
    if first is second:
        return True
    if isinstance(first, _Variable) or isinstance(second, _Variable):
        return type(first) is type(second) and first == second
    tolerance = _RELATIVE_TOLERANCE if trees.is_inexact(first) else 0
    first, second = map(np.asarray, trees.unwrap_keys((first, second)))
    if np.array_equal(first, second):  # Unlike `allclose`, it does not copy pretrained weights.
        return True
    return first.shape == second.shape and np.allclose(first, second, tolerance, 0, equal_nan=True)


def are_equivalent(first: list[Operation], second: list[Operation]) -> bool:
    """Returns whether two results of `fold_constants` are equal, up to the constants' rounding."""
    return len(first) == len(second) and all(
        a.description == b.description
        and len(a.operands) == len(b.operands)
        and all(map(_is_same_operand, a.operands, b.operands))
        for a, b in zip(first, second, strict=True)
    )
