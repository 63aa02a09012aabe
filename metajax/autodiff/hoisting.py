"""Moves the invariant part of a traced function, such as a frozen backbone, out of its loop."""

import functools
from collections.abc import Callable, Sequence

from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from metajax.autodiff.cpu_rewrites import Environment, evaluate_equation, read_values
from metajax.types import Leaf

type FlatFn = Callable[..., Sequence[Leaf]]


def _evaluate_partially(
    program: ClosedJaxpr, arguments: Sequence[Leaf | None]
) -> tuple[list[Leaf | None], FlatFn]:
    """Returns the outputs that the known `arguments` determine, and a function for all outputs."""
    jaxpr = program.jaxpr
    # A variable is `None` if it depends on an argument that is not known yet.
    known: Environment = dict(zip(jaxpr.constvars, program.consts, strict=True))
    known.update(zip(jaxpr.invars, arguments, strict=True))
    deferred: list[tuple[JaxprEqn, FlatFn]] = []
    for equation in jaxpr.eqns:
        operands = read_values(known, equation.invars)
        evaluate: FlatFn = functools.partial(evaluate_equation, equation)
        results: Sequence[Leaf | None] = [None] * len(equation.outvars)
        is_invariant = all(operand is not None for operand in operands)
        if is_invariant:
            results = evaluate(*operands)
        elif equation.primitive.name == "jit":
            results, evaluate = _evaluate_partially(equation.params["jaxpr"], operands)
        known.update(zip(equation.outvars, results, strict=True))
        # A broadcast costs nothing once it is fused, but memory once it is hoisted.
        if not is_invariant or equation.primitive is primitives.broadcast_in_dim_p:
            deferred.append((equation, evaluate))

    def evaluate_deferred(*arguments: Leaf) -> list[Leaf]:
        values = known | dict(zip(jaxpr.invars, arguments, strict=True))
        for equation, evaluate in deferred:
            results = evaluate(*read_values(values, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read_values(values, jaxpr.outvars)

    return read_values(known, jaxpr.outvars), evaluate_deferred


def hoist_invariants(program: ClosedJaxpr) -> FlatFn:
    """Evaluates what depends on no argument of `program`, and returns a function for the rest.

    `program` must have no side effects, because they would be reordered.
    """
    return _evaluate_partially(program, [None] * len(program.in_avals))[1]
