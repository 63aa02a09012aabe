"""A gradient whose reverse-mode derivative is computed in forward mode, and stores no activations.

The Hessian is symmetric, so the cotangent of `grad(loss)(weights)` is a JVP of the gradient in the
cotangent's direction (Kemaev et al., 2025, https://arxiv.org/abs/2505.00793). `custom_vjp` could
express that, but has no forward mode. The gradient therefore has a custom JVP, whose tangent is a
linear primitive with that transpose.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from metajax import tracing, trees
from metajax.types import Leaf, PyTree

# The derivative rules of these packages are true derivatives.
_TRUSTED_PACKAGES = tuple(
    f"{os.sep}{path.replace('/', os.sep)}{os.sep}"
    for path in ("jax/_src", "optax/losses", "metajax/models", "metajax/autodiff")
)


def _has_true_derivative(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return not equation.primitive.name.startswith(("custom_vjp", "custom_lin_", "linear_call"))
    functions = equation.params["call_jaxpr"].jaxpr, equation.params["jvp_jaxpr_fun"]
    sources = [function.debug_info.func_src_info or "" for function in functions]
    return all(any(path in source for path in _TRUSTED_PACKAGES) for source in sources)


def supports_program(program: ClosedJaxpr) -> bool:
    """Returns whether the gradient of `program` is known to have a JVP that is its own transpose.

    A `custom_vjp` has no JVP. A user's `custom_jvp` may be a surrogate, such as a straight-through
    estimator, whose gradient has an asymmetric Jacobian. The primitive declares no effects, and so
    cannot hold a collective.
    """
    if program.effects or program.jaxpr.is_high:
        return False
    return all(map(_has_true_derivative, tracing.list_equations(program)))


class _Loss(NamedTuple):
    """A loss without a closure, and the positions of the tangents that are not zero.

    Attributes:
        program: `(*weights, *other_inputs) -> (loss, *aux)`. Under `vmap`, `loss` has batch axes.
        active_inputs: the indices of the inputs that have a tangent.
        active_outputs: the indices of the outputs that depend on those.
    """

    program: ClosedJaxpr
    weight_count: int
    active_inputs: tuple[int, ...] = ()
    active_outputs: tuple[int, ...] = ()

    def evaluate(self, inputs: Sequence[Leaf]) -> list[Leaf]:
        """Returns `(loss, *aux)`."""
        return jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, *inputs)

    def compute_outputs(self, inputs: Sequence[Leaf]) -> tuple[list[Leaf], list[Leaf]]:
        """Returns `(loss, *aux)`, and the gradient of `loss.sum()` in the weights."""

        def compute_total(weights: list[Leaf]) -> tuple[jax.Array, list[Leaf]]:
            outputs = self.evaluate([*weights, *inputs[self.weight_count :]])
            return jnp.sum(outputs[0]), outputs

        grads, outputs = jax.grad(compute_total, has_aux=True)(list(inputs[: self.weight_count]))
        return outputs, grads


def _replace_items(items: Sequence[Leaf], indices: Sequence[int], values: Sequence[Leaf]) -> list:
    return list((dict(enumerate(items)) | dict(zip(indices, values, strict=True))).values())


def _compute_tangents(*operands: Leaf, loss: _Loss) -> list[jax.Array]:
    """Maps `(*inputs, *tangents)` to the tangents of the active outputs and of the gradient."""
    input_count = len(loss.program.in_avals)
    inputs, tangents = operands[:input_count], operands[input_count:]

    def compute_active_outputs(*values: Leaf) -> list[jax.Array]:
        outputs, grads = loss.compute_outputs(_replace_items(inputs, loss.active_inputs, values))
        return [*(outputs[index] for index in loss.active_outputs), *grads]

    return jax.jvp(compute_active_outputs, tuple(inputs[i] for i in loss.active_inputs), tangents)[
        1
    ]


def _evaluate_abstract(*operands: ShapedArray, loss: _Loss) -> list[ShapedArray]:
    outputs = [loss.program.out_avals[index] for index in loss.active_outputs]
    return [x.to_tangent_aval() for x in (*outputs, *loss.program.in_avals[: loss.weight_count])]


def _transpose_tangents(cotangents: list[Leaf], *operands: Leaf, loss: _Loss) -> list[Leaf | None]:
    """Computes the cotangents of the active inputs as one JVP of the loss's pullback.

    The weights move along the gradient's cotangent, which gives the second derivatives. The
    pullback's seed moves along the cotangents of the loss and `aux`, which gives the first ones.
    """
    inputs = operands[: len(loss.program.in_avals)]
    nonzero = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    output_count = len(loss.active_outputs)
    direction = {i - output_count: x for i, x in nonzero.items() if i >= output_count}
    seed_direction = {loss.active_outputs[i]: x for i, x in nonzero.items() if i < output_count}

    def pull_back(weights: dict[int, Leaf], seeds: dict[int, Leaf]) -> tuple[Leaf, ...]:
        point = _replace_items(inputs, list(weights), list(weights.values()))

        def compute_seeded_outputs(*values: Leaf) -> tuple[jax.Array, dict[int, Leaf]]:
            outputs = loss.evaluate(_replace_items(point, loss.active_inputs, values))
            return jnp.sum(outputs[0]), {index: outputs[index] for index in seeds}

        (total, _), pull = jax.vjp(compute_seeded_outputs, *(point[i] for i in loss.active_inputs))
        return pull((jnp.ones_like(total), seeds))

    primals = {i: inputs[i] for i in direction}, jax.tree.map(jnp.zeros_like, seed_direction)
    return [*[None] * len(inputs), *jax.jvp(pull_back, primals, (direction, seed_direction))[1]]


def _differentiate_tangents(
    operands: Sequence[Leaf], tangents: Sequence[Leaf], *, loss: _Loss
) -> tuple[list[jax.Array], list[jax.Array]]:
    indices = [index for index, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    return jax.jvp(
        lambda *values: _compute_tangents(*_replace_items(operands, indices, values), loss=loss),
        [operands[index] for index in indices],
        [tangents[index] for index in indices],
    )


def _batch_tangents(
    axis_data: Any, operands: Sequence[Leaf], axes: Sequence[int | None], *, loss: _Loss
) -> tuple[list[jax.Array], list[int | None]]:
    """Applies the primitive to the batched loss, in which each task has its own weights."""
    if all(axis is None for axis in axes):  # JAX calls this rule for unbatched operands too.
        results = _tangent_p.bind(*operands, loss=loss)
        return results, [None] * len(results)
    input_count = len(loss.program.in_avals)
    owners = [*range(input_count), *loss.active_inputs]  # A tangent is batched like its input.
    batched = {owner for owner, axis in zip(owners, axes, strict=True) if axis is not None}
    batched.update(range(loss.weight_count))
    out_axes = [0 if owner in batched else None for owner in owners]
    vmap = functools.partial(jax.vmap, axis_size=axis_data.size)
    operands = vmap(lambda *values: list(values), tuple(axes), out_axes)(*operands)
    evaluate = vmap(loss.evaluate, (out_axes[:input_count],))
    program = jax.make_jaxpr(evaluate)(operands[:input_count])
    results = _tangent_p.bind(*operands, loss=loss._replace(program=program))
    return results, [0] * len(results)


_tangent_p = Primitive("metajax_gradient_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_compute_tangents)
_tangent_p.def_abstract_eval(_evaluate_abstract)
ad.primitive_jvps[_tangent_p] = _differentiate_tangents
ad.primitive_transposes[_tangent_p] = _transpose_tangents
batching.fancy_primitive_batchers[_tangent_p] = _batch_tangents
mlir.register_lowering(_tangent_p, mlir.lower_fun(_compute_tangents, multiple_results=True))


def _list_active(tangents: Sequence[Leaf]) -> tuple[int, ...]:
    return tuple(
        index
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero) and trees.is_inexact(tangent)
    )


def _find_active_outputs(loss: _Loss, inputs: Sequence[Leaf]) -> tuple[int, ...]:
    """Returns the outputs that have a tangent; a frozen layer's statistics must not get one."""
    if len(loss.program.out_avals) == 1:
        return (0,)
    active_outputs: set[int] = set()
    probe = jax.custom_jvp(lambda outputs: outputs)

    @functools.partial(probe.defjvp, symbolic_zeros=True)
    def record_tangents(primals: tuple[list[Leaf]], tangents: tuple[list[Leaf]]) -> PyTree:
        active_outputs.update(_list_active(tangents[0]))
        return primals[0], tangents[0]

    def run_probe(*values: Leaf) -> None:
        probe(loss.evaluate(_replace_items(inputs, loss.active_inputs, values)))

    jax.make_jaxpr(lambda x: jax.jvp(run_probe, x, x))([inputs[i] for i in loss.active_inputs])
    return tuple(sorted(active_outputs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_outputs(loss: _Loss, inputs: list[Leaf]) -> tuple[list[Leaf], list[Leaf]]:
    return loss.compute_outputs(inputs)


@functools.partial(_compute_outputs.defjvp, symbolic_zeros=True)
def _compute_jvp(loss: _Loss, primals: tuple[list[Leaf]], tangents: tuple[list[Leaf]]) -> PyTree:
    (inputs,), (input_tangents,) = primals, tangents
    loss = loss._replace(active_inputs=_list_active(input_tangents))
    loss = loss._replace(active_outputs=_find_active_outputs(loss, inputs))
    outputs, grads = _compute_outputs(loss, inputs)
    results = _tangent_p.bind(*inputs, *(input_tangents[i] for i in loss.active_inputs), loss=loss)
    zeros = [SymbolicZero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    count = len(loss.active_outputs)
    output_tangents = _replace_items(zeros, loss.active_outputs, results[:count])
    return (outputs, grads), (output_tangents, list(results[count:]))


def compute_value_and_gradient(
    loss_fn: Callable[..., tuple[jax.Array, PyTree]], weights: list[jax.Array], *args: PyTree
) -> tuple[tuple[jax.Array, PyTree], list[jax.Array]]:
    """Computes `jax.value_and_grad(loss_fn, has_aux=True)(weights, *args)`.

    Its reverse-mode derivative stores only the arguments and what `loss_fn` closes over.
    `loss_fn` must trace to a program that `supports_program` accepts.
    """
    closure, shapes = jax.make_jaxpr(lambda x: loss_fn(x, *args), return_shape=True)(weights)

    def evaluate(weights: list[Leaf], constants: list[Leaf]) -> list[Leaf]:
        return jax.core.eval_jaxpr(closure.jaxpr, constants, *weights)

    constants = list(closure.consts)
    loss = _Loss(jax.make_jaxpr(evaluate)(weights, constants), len(weights))
    outputs, grads = _compute_outputs(loss, [*weights, *constants])
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), grads
