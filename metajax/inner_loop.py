"""The inner loop: differentiable gradient descent on one task."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from metajax import network_inputs, optimizers, tracing, trees
from metajax.autodiff import cpu_rewrites, scans
from metajax.autodiff.strategy import Strategy, choose_strategy
from metajax.examples import format_shapes
from metajax.implicit import ImplicitOptions, differentiate_solution
from metajax.types import InputError, Key, ModelState, OptimizerState, Params, PyTree

type InnerOptimizer = Any
"""An optax transformation, a pytree of learning rates, or a function of the step to such a tree."""
type LeafSelection = PyTree
"""A predicate on leaf paths, or a prefix of the parameters that is made of booleans."""
type StatefulLossFn = Callable[..., tuple[Any, ...]]
"""`(params, state, batch, key) -> (scalar, state)`, or `(scalar, state, aux)` with `has_aux`."""


class Inner(NamedTuple):
    """The state of an inner loop, which `unroll` takes and returns.

    Attributes:
        params: the parameters that are adapted.
        state: the model state that the loss function returns, such as batch statistics.
        opt_state: the state of an optax `optimizer`; `None` before it is initialised.

    Examples:
        A second call of `unroll` continues with the momentum of the first:

        >>> import optax
        >>> import metajax
        >>> loss_fn = lambda params, state, batch, key: (params, state)  # Its gradient is 1.
        >>> inner, optimizer = metajax.Inner(0.0), optax.sgd(1.0, momentum=0.5)
        >>> for _ in range(2):
        ...     inner, _ = metajax.unroll(loss_fn, inner, None, optimizer=optimizer)
        ...     print(float(inner.params))
        -1.0
        -2.5
    """

    params: Params
    state: ModelState = None
    opt_state: OptimizerState = None


def adapt(
    loss_fn: Callable[..., PyTree],
    params: Params,
    batch: PyTree,
    *,
    optimizer: InnerOptimizer = 0.01,
    steps: int = 1,
    first_order: bool = False,
    select: LeafSelection = True,
    batch_per_step: bool = False,
    key: Key | None = None,
    remat: bool = False,
    return_losses: bool = False,
    has_aux: bool = False,
    differentiated_steps: int | None = None,
    implicit: bool | ImplicitOptions = False,
) -> PyTree:
    """Runs differentiable gradient descent on the loss of one task.

    With a learning rate as `optimizer`, each step computes::

        params = params - optimizer * grad(loss_fn)(params, batch)

    This is the inner loop of MAML (Finn et al., 2017, https://arxiv.org/abs/1703.03400).
    It composes with `jit`, `vmap`, `grad`, `jvp` and `shard_map`, and its derivatives are exact.

    Args:
        loss_fn: `(params, batch) -> scalar`, or `(params, batch, key)` when `key` is given.
        params: any pytree. Leaves that are not real or complex floating-point pass through.
            Steps on 16-bit leaves accumulate in float32, and are rounded once at the end.
        batch: any pytree, passed to `loss_fn`.
        optimizer: a learning rate; a pytree of rates that is a prefix of `params`; a function from
            the step's index to either; or an optax transformation. Rates can be differentiated.
            Give Adam an `eps_root > 0`: its square root has no derivative at a zero gradient.
        steps: the number of steps.
        first_order: treat each inner gradient as a constant. Rates still receive gradients.
        select: the leaves to adapt: a predicate on paths such as `"head/kernel"`, or a prefix of
            `params` made of booleans. The others are returned unchanged.
        batch_per_step: every leaf of `batch` has a leading axis of length `steps`.
        key: a random key, from which each step derives its own.
        remat: always recompute each step in the backward pass, its optimiser update included. By
            default, activations are recomputed if they are larger than the adapted leaves.
        return_losses: also return the loss before each step, which costs no extra pass.
        has_aux: `loss_fn` returns `(scalar, aux)`; also return each step's `aux`, any pytree.
        differentiated_steps: differentiate only this many last steps. The earlier steps add a
            constant to `params`, so their Jacobian is the identity, and nothing else receives a
            derivative from them. `None` differentiates all steps.
        implicit: differentiate the minimum of `loss_fn` that the steps approach, not the steps:
            `True`, or `ImplicitOptions`. All steps then receive `key` itself. The initial values
            of the adapted leaves, `optimizer`, the losses and `aux` have no derivative.

    Returns:
        The adapted parameters, in the structure, shapes and dtypes of `params`. With
        `return_losses` or `has_aux`, a tuple of those, the `(steps,)` losses if requested, and
        `aux` as `(steps, ...)` arrays if requested.

    Examples:
        Each step halves the distance to the target, and the derivative in the initial weight:

        >>> import jax
        >>> import metajax
        >>> def adapt_weight(weight):
        ...     loss_fn = lambda weight, target: (weight - target) ** 2
        ...     return metajax.adapt(loss_fn, weight, 4.0, optimizer=0.25, steps=2)
        >>> adapted, derivative = jax.value_and_grad(adapt_weight)(0.0)
        >>> float(adapted), float(derivative)
        (3.0, 0.25)
    """
    if not callable(loss_fn):
        raise TypeError(
            f"Expected loss_fn, the first argument, to be callable; got a {type(loss_fn).__name__}."
        )

    if not isinstance(implicit, bool | ImplicitOptions):
        raise InputError(f"Expected implicit to be a bool or ImplicitOptions; got {implicit!r}.")
    if implicit and (first_order or batch_per_step or differentiated_steps is not None):
        raise InputError(
            "implicit differentiates the minimum of one loss, not its steps. Expected the defaults "
            f"with it; got {first_order=}, {batch_per_step=}, {differentiated_steps=}."
        )

    def compute_stateful_loss(
        params: Params, state: None, batch: PyTree, step_key: Key | None
    ) -> tuple[PyTree, ...]:
        keys = () if key is None else (key if implicit else step_key,)
        result = loss_fn(params, batch, *keys)
        value, *aux = _check_result(result, "scalar", "aux") if has_aux else (result,)
        return value, state, *aux

    (adapted, *_), _, *history = unroll(
        compute_stateful_loss,
        Inner(params),
        batch,
        optimizer=optimizer,
        steps=steps,
        first_order=first_order,
        select=select,
        batch_per_step=batch_per_step,
        key=key,
        remat=remat,
        return_losses=return_losses,
        has_aux=has_aux,
        differentiated_steps=0 if implicit else differentiated_steps,
    )
    if implicit:
        select_leaves, merge_leaves = trees.partition_leaves(params, select)
        solution = differentiate_solution(
            lambda weights: compute_stateful_loss(merge_leaves(weights), None, batch, key)[0],
            select_leaves(adapted),
            ImplicitOptions() if implicit is True else implicit,
            start=select_leaves(params),
        )
        adapted = merge_leaves(solution)
    return (adapted, *history) if history else adapted


def unroll(
    loss_fn: StatefulLossFn,
    start: Inner,
    batch: PyTree,
    *,
    optimizer: InnerOptimizer = 0.01,
    steps: int = 1,
    first_order: bool = False,
    select: LeafSelection = True,
    batch_per_step: bool = False,
    key: Key | None = None,
    remat: bool = False,
    return_losses: bool = False,
    has_aux: bool = False,
    differentiated_steps: int | None = None,
    observe: Callable[[Inner], PyTree] | None = None,
) -> tuple[Any, ...]:
    """Runs the inner loop of `adapt` with model state, optimiser state and per-step outputs.

    The arguments that are not listed here are those of `adapt`.

    Args:
        loss_fn: `(params, state, batch, key) -> (scalar, state)`; `key` may be `None`. With
            `has_aux` it returns `(scalar, state, aux)`.
        start: the initial `Inner`. An `opt_state` of `None` is initialised, even if `steps=0`.
        observe: `Inner -> pytree`, called after each step.

    Returns:
        The final `Inner`, and the results of `observe` as `(steps, ...)` arrays. The latter is
        `None` without `observe` or with `steps=0`. The losses and `aux` follow if requested.

    Examples:
        >>> import metajax
        >>> def compute_loss(weight, step_count, target, key):
        ...     return (weight - target) ** 2, step_count + 1
        >>> start, get_params = metajax.Inner(params=0.0, state=0), lambda inner: inner.params
        >>> final, trajectory = metajax.unroll(
        ...     compute_loss, start, 4.0, optimizer=0.25, steps=3, observe=get_params
        ... )
        >>> trajectory.tolist(), int(final.state)
        ([2.0, 3.0, 3.5], 3)
    """
    if not (tracing.is_concrete(steps) and hasattr(steps, "__index__") and steps >= 0):
        raise InputError(f"Expected a non-negative number of steps, a static int; got {steps=}.")
    if optimizer is None:
        raise InputError("Expected a learning rate or an optax rule as optimizer; got None.")
    if differentiated_steps is not None and differentiated_steps < 0:
        raise InputError(f"Expected None or a non-negative count; got {differentiated_steps=}.")
    if batch_per_step and any(jnp.shape(x)[:1] != (steps,) for x in jax.tree.leaves(batch)):
        raise ValueError(
            f"With batch_per_step=True and {steps=}, expected a leading axis of {steps} on every "
            f"leaf of batch; got shapes {format_shapes(batch)}."
        )
    network_inputs.check_integer_range("batch", batch)
    select_leaves, merge_leaves = trees.partition_leaves(start.params, select)
    uses_optax = optimizers.is_optimizer(optimizer)
    initial_weights = [
        jnp.asarray(leaf, jnp.result_type(leaf)) for leaf in select_leaves(start.params)
    ]
    weights = trees.widen_floats(initial_weights)
    if cpu_rewrites.may_hold_kernel(weights):
        cpu_rewrites.replace_stock_batching_rule()

    def merge_params(weights: list[jax.Array]) -> Params:
        pairs = zip(weights, initial_weights, strict=True)
        return merge_leaves([weight.astype(initial.dtype) for weight, initial in pairs])

    def merge_optax_tree(leaves: list[jax.Array]) -> PyTree:
        # optax masks and labels refer to leaves by name, so they need the structure of `params`.
        return merge_leaves(leaves, fill=False)

    opt_state = start.opt_state
    if uses_optax and opt_state is None:
        opt_state = optimizers.init_state(optimizer, merge_optax_tree(weights))

    def compute_loss(
        weights: list[jax.Array], state: ModelState, index: jax.Array | int
    ) -> tuple[jax.Array, PyTree]:
        step_batch = (
            jax.tree.map(lambda x: jnp.asarray(x)[index], batch) if batch_per_step else batch
        )
        step_key = None if key is None else jax.random.fold_in(key, index)
        result = loss_fn(merge_params(weights), state, step_batch, step_key)
        value, *outputs = _check_result(result, "scalar", "state", *["aux"] * has_aux)
        if not jax.tree_util.all_leaves([value]) or jnp.shape(value):
            raise TypeError(
                f"Expected loss_fn to return a scalar loss; got shapes {format_shapes(value)}. "
                "Reduce it with mean or sum, and pass has_aux=True to return other values."
            )
        return value, outputs

    def run_step(strategy: Strategy, carry: Inner, index: jax.Array) -> tuple[Inner, PyTree]:
        weights, state, opt_state = carry
        # Stopping the input too keeps JAX from tracing second derivatives only to drop them.
        gradient_point = jax.lax.stop_gradient(weights) if first_order else weights
        result = strategy.value_and_grad(gradient_point, state, index)
        (value, (state, *aux)), grads = jax.lax.stop_gradient(result) if first_order else result
        grads = optimizers.conjugate_gradients(grads)
        if uses_optax:
            # A line search is a while loop, which has no reverse-mode derivative.
            is_constant_update = first_order and optimizers.has_line_search(opt_state)
            loss_state = jax.lax.stop_gradient(carry.state) if is_constant_update else carry.state
            updates, opt_state = optimizers.compute_updates(
                optimizer,
                merge_optax_tree(grads),
                jax.lax.stop_gradient(opt_state) if is_constant_update else opt_state,
                merge_optax_tree(gradient_point if is_constant_update else weights),
                value=value,
                value_fn=lambda x: strategy.loss_fn(jax.tree.leaves(x), loss_state, index)[0],
            )
            updates = jax.tree.leaves(updates)
        else:
            rates = optimizer(index) if trees.is_function(optimizer) else optimizer
            if optimizers.is_optimizer(rates):
                raise TypeError(
                    "Expected optimizer to be an optax transformation, such as optax.sgd(0.1); got "
                    f"the uncalled constructor {getattr(optimizer, '__name__', optimizer)}."
                )
            updates = [-rate * grad for rate, grad in zip(select_leaves(rates), grads, strict=True)]
        updated = optimizers.apply_updates(merge_optax_tree(weights), merge_optax_tree(updates))
        weights = jax.tree.leaves(updated)
        carry = Inner(weights, state, opt_state)
        observation = observe(carry._replace(params=merge_params(weights))) if observe else None
        return carry, (observation, *[value] * return_losses, *aux)

    carry, observations, history = Inner(weights, start.state, opt_state), None, []
    if steps and trees.is_in_shard_map():
        # Gradients of replicated parameters are summed over devices, which would mix the tasks.
        carry = trees.match_varying_axes(carry, compute_loss(weights, start.state, 0)[0])

    def run_steps(carry: Inner, indices: range, is_exact: bool) -> tuple[Inner, PyTree]:
        strategy = choose_strategy(
            compute_loss, *carry, len(indices), is_exact=is_exact, remat=remat
        )
        return strategy.scan(functools.partial(run_step, strategy), carry, indices)

    constant_count = 0 if differentiated_steps is None else max(steps - differentiated_steps, 0)
    outputs = []
    if constant_count:
        carry, output = scans.call_without_derivative(
            functools.partial(run_steps, carry, range(constant_count), is_exact=False)
        )
        offsets = trees.subtract_trees(weights, jax.lax.stop_gradient(weights))
        carry = carry._replace(params=optax.tree.add(carry.params, offsets))
        outputs.append(output)
    if constant_count < steps:
        carry, output = run_steps(carry, range(constant_count, steps), is_exact=not first_order)
        outputs.append(output)
    if steps:
        observations, *history = jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)
    elif return_losses or has_aux:
        _, (_, *history) = run_steps(carry, range(0), is_exact=False)
    return carry._replace(params=merge_params(carry.params)), observations, *history


def _check_result(result: PyTree, *names: str) -> tuple[PyTree, ...]:
    """Returns the `result` of `loss_fn`; raises `InputError` unless it has an item per name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise InputError(
            f"Expected loss_fn to return ({', '.join(names)}); "
            f"got shapes {format_shapes(result)} in a {type(result).__name__}."
        )
    return tuple(result)
