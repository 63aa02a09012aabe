"""Equivalent forms of a loss's operations, whose derivatives XLA's CPU backend runs faster."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives
from jax.interpreters import batching

from metajax import tracing, trees
from metajax.autodiff import conv
from metajax.types import Leaf, PyTree

type Environment = dict[Var, Leaf]
"""The value of each variable of a program."""

_REWRITTEN_CALLS = ("jit", "closed_call", "checkpoint", "remat2", "scan", "while", "cond")


def _is_dense_layer(equation: JaxprEqn) -> bool:
    """Returns whether `equation` multiplies an array with several leading axes by a kernel."""
    if equation.primitive is not primitives.dot_general_p or conv.has_explicit_axes(equation):
        return False
    (contracted_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    rank = cast(ShapedArray, equation.invars[0].aval).ndim
    leading_count = rank - len(contracted_axes)
    is_trailing = tuple(contracted_axes) == tuple(range(leading_count, rank))
    return leading_count > 1 and is_trailing and not batch_axes


def _apply_dense_layer(
    inputs: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **params: Any
) -> jax.Array:
    """Computes a dense layer with the leading axes of `inputs` merged.

    XLA then folds the transposes of the kernel's gradient into the product. With several leading
    axes it copies the activations, with a stride that misses the cache.
    """
    (contracted_axes, kernel_axes), batch_axes = dimension_numbers
    leading_shape = inputs.shape[: inputs.ndim - len(contracted_axes)]
    rows = inputs.reshape(math.prod(leading_shape), *inputs.shape[len(leading_shape) :])
    axes = ((tuple(range(1, rows.ndim)), kernel_axes), batch_axes)
    outputs = primitives.dot_general_p.bind(rows, kernel, dimension_numbers=axes, **params)
    return outputs.reshape(*leading_shape, *outputs.shape[1:])


def _has_stock_convolution(program: tracing.Program) -> bool:
    return any(map(conv.can_replace, tracing.list_equations(program)))


def _rewrite_parameter(value: Any) -> Any:
    """Replaces the stock convolutions in a nested program, such as the body of `scan`."""
    if type(value) is tuple:
        return tuple(map(_rewrite_parameter, value))
    if not isinstance(value, Jaxpr | ClosedJaxpr) or not _has_stock_convolution(value):
        return value
    program = value if isinstance(value, ClosedJaxpr) else ClosedJaxpr(value, ())
    rewritten = jax.make_jaxpr(functools.partial(_evaluate_program, program))(*program.in_avals)
    return rewritten if isinstance(value, ClosedJaxpr) else rewritten.jaxpr


def evaluate_equation(equation: JaxprEqn, *operands: Leaf) -> Sequence[Leaf]:
    """Returns the results of `equation`, computed in a faster form if a CPU has one."""
    primitive, params, source = equation.primitive, equation.params, equation.source_info
    is_cpu = jax.default_backend() == "cpu"
    name_stack = source_info_util.current_name_stack() + source.name_stack
    with (
        source_info_util.user_context(source.traceback, name_stack=name_stack),
        equation.ctx.manager,
    ):
        if is_cpu and conv.can_replace(equation):
            return [conv.evaluate_equation(equation, *operands)]
        if is_cpu and _is_dense_layer(equation):
            return [_apply_dense_layer(*operands, **params)]
        if is_cpu and primitive.name in _REWRITTEN_CALLS:
            params = {name: _rewrite_parameter(value) for name, value in params.items()}
        params = primitive.get_bind_params(params)
        functions, params = params if isinstance(params, tuple) else ((), params)  # On JAX 0.7.
        results = primitive.bind(*functions, *operands, **params)
    return results if primitive.multiple_results else [results]


def read_values(environment: Environment, atoms: Sequence[Var | Literal]) -> list[Leaf]:
    """Returns the values of an equation's operands."""
    return [atom.val if isinstance(atom, Literal) else environment[atom] for atom in atoms]


def _evaluate_program(program: ClosedJaxpr, *arguments: Leaf) -> list[Leaf]:
    jaxpr = program.jaxpr
    values = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *arguments), strict=True)
    )
    for equation in jaxpr.eqns:
        results = evaluate_equation(equation, *read_values(values, equation.invars))
        values.update(zip(equation.outvars, results, strict=True))
    return read_values(values, jaxpr.outvars)


def may_hold_kernel(params: PyTree) -> bool:
    """Returns whether a leaf of `params` has the axes of a convolution's kernel."""
    return any(jnp.ndim(x) > 2 for x in jax.tree.leaves(params) if trees.is_inexact(x))


def call_with_fast_convolutions[Result](function: Callable[[], Result], params: PyTree) -> Result:
    """Returns `function()`, with its stock convolutions replaced if `params` may hold a kernel."""
    if jax.default_backend() != "cpu" or not may_hold_kernel(params):
        return function()
    try:
        program, shapes = jax.make_jaxpr(function, return_shape=True)()
    except tracing.CONCRETIZATION_ERRORS:  # Outside `jit`, Python may branch on an array's value.
        return function()
    return jax.tree.unflatten(jax.tree.structure(shapes), _evaluate_program(program))


@functools.cache
def replace_stock_batching_rule() -> None:
    """Makes `vmap` over the kernel of a stock convolution use our primitive, on a CPU.

    The caller of an inner loop evaluates each task's adapted kernel. The stock rule turns that
    into a grouped convolution, which XLA's CPU backend runs about 30 times slower.
    """
    primitive = primitives.conv_general_dilated_p
    stock_rule = batching.fancy_primitive_batchers.get(primitive) or (  # JAX 0.7 has a plain rule.
        lambda _, *args, **params: cast(Any, batching.primitive_batchers)[primitive](
            *args, **params
        )
    )

    def batch_convolution(
        axis_data: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
    ) -> tuple[jax.Array, int | None]:
        def convolve(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            return primitive.bind(lhs, rhs, **params)

        if all(axis is None for axis in axes):
            return convolve(*operands), None
        shapes = jax.eval_shape(
            lambda: [
                x if axis is None else x.sum(axis, x.dtype)
                for x, axis in zip(operands, axes, strict=True)
            ]
        )
        equation = jax.make_jaxpr(convolve)(*shapes).eqns[-1]
        if axes[1] is None or jax.default_backend() != "cpu" or not conv.can_replace(equation):
            return stock_rule(axis_data, operands, axes, **params)
        return jax.vmap(functools.partial(conv.evaluate_equation, equation), tuple(axes))(
            *operands
        ), 0

    batching.fancy_primitive_batchers[primitive] = batch_convolution
