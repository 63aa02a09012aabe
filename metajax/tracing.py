"""Inspection of the programs that JAX traces from a user's functions."""

import hashlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from metajax import trees
from metajax.types import InputError, Leaf, PyTree

type Program = Jaxpr | ClosedJaxpr

CONCRETIZATION_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# A uniform binary choice outside the key passes all of these traces with probability 1 / 2,048.
_PURITY_TRACE_COUNT = 12
_PURITY_HINT = (
    "It is traced once and compiled, so draw with jax.random from the key, and index JAX arrays. "
    "A supervised learner also takes an iterable of tasks from the host, such as a generator."
)


def is_concrete(tree: PyTree) -> bool:
    """Returns whether the values of all leaves are known while tracing."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def trace_function(function: Callable[..., PyTree], *args: PyTree) -> ClosedJaxpr:
    """Returns the closed jaxpr of `function(*args)`, with the current values of what it reads."""
    # JAX caches traces by the function's identity, so each trace gets a new wrapper.
    return jax.make_jaxpr(lambda *values: function(*values))(*args)


def iterate_programs(program: Program) -> Iterator[Program]:
    """Yields a jaxpr, open or closed, and all those that are nested in it."""
    yield program
    for equation in program.eqns:
        for parameter in equation.params.values():
            for value in parameter if isinstance(parameter, tuple | list) else [parameter]:
                if hasattr(value, "eqns"):
                    yield from iterate_programs(value)


def list_equations(program: Program) -> list[JaxprEqn]:
    """Returns the equations of a jaxpr and of all those that are nested in it."""
    return [equation for nested in iterate_programs(program) for equation in nested.eqns]


def list_constants(program: Program) -> list[Leaf]:
    """Returns the literals and closed-over arrays of a jaxpr and of all nested ones."""
    constants: list[Leaf] = []
    for nested in iterate_programs(program):
        operands = [operand for equation in nested.eqns for operand in equation.invars]
        operands += getattr(nested, "jaxpr", nested).outvars
        constants += getattr(nested, "consts", [])
        constants += [operand.val for operand in operands if isinstance(operand, Literal)]
    return constants


def _hash_values(constant: Leaf) -> bytes:
    values = np.ascontiguousarray(trees.unwrap_keys(constant))
    return hashlib.sha256(values.view(np.uint8).data).digest()


def _list_operations(program: Program) -> list[tuple[object, ...]]:
    """Returns each equation's primitive, result types and integer parameters."""
    return [
        (
            equation.primitive,
            [variable.aval for variable in equation.outvars],
            [value for value in jax.tree.leaves(equation.params) if isinstance(value, int)],
        )
        for equation in list_equations(program)
    ]


def _is_same_program(first: Program, second: Program) -> bool:
    first_constants, second_constants = list_constants(first), list_constants(second)
    return (
        _list_operations(first) == _list_operations(second)
        and len(first_constants) == len(second_constants)
        and all(
            a is b or not is_concrete((a, b)) or _hash_values(a) == _hash_values(b)
            for a, b in zip(first_constants, second_constants, strict=True)
        )
    )


def check_pure(name: str, function: Callable[..., PyTree], *args: PyTree) -> None:
    """Raises `InputError` if repeated calls of `function(*args)` trace to different programs.

    Compilation would freeze the first call's values, so every later call would repeat them.
    """
    try:
        first_program = trace_function(function, *args)
    except CONCRETIZATION_ERRORS as error:
        raise InputError(f"{name} needs the value of a traced array. {_PURITY_HINT}") from error
    for _ in range(_PURITY_TRACE_COUNT - 1):
        if not _is_same_program(first_program, trace_function(function, *args)):
            raise InputError(
                f"{name} returns different values for the same key, so it has randomness or state "
                f"outside its key (NumPy, `random`, an iterator). {_PURITY_HINT}"
            )
