"""Losses and metrics that call the network themselves, and so can differentiate it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from metajax import examples, trees
from metajax.targets import PROBE_EXAMPLE_COUNTS
from metajax.types import Batch, InputError, Loss, Params, PyTree


@dataclasses.dataclass(frozen=True)
class BoundModel:
    """A network with its current parameters, as a function `inputs -> outputs`."""

    apply: Callable[[PyTree], PyTree]
    params: Params

    def __call__(self, inputs: PyTree) -> PyTree:
        return self.apply(inputs)


class NetworkLoss:
    """A loss or metric `(model, batch) -> (examples, ...)`, as `network_loss` returns it."""

    def __init__(self, function: Callable[[BoundModel, Batch], PyTree]) -> None:
        self.function, self.__name__ = function, getattr(function, "__name__", "")

    def __call__(self, model: BoundModel, batch: Batch) -> PyTree:
        return self.function(model, batch)


type AnyLoss = Loss | NetworkLoss


def network_loss(function: Callable[[BoundModel, Batch], PyTree]) -> NetworkLoss:
    """Marks a function of `(model, batch)` as a `loss`, `inner_loss` or `metric`.

    `model(inputs)` applies the network with its current parameters, `model.params`, to any number
    of examples. It can be called repeatedly, and differentiated in its inputs. Batch norm uses the
    statistics of `batch` in every call, so each output depends on its own input only.

    Args:
        function: returns `(examples, ...)` values, whose mean over the unmasked examples is the
            loss. It may return a scalar if the batch has no mask.

    Examples:
        The residual of `u'(x) = 3`. One step moves the slope of `u(x) = w * x` from 0 to 3:

        >>> import jax, jax.numpy as jnp, metajax
        >>> @metajax.network_loss
        ... def compute_residual(model, batch):
        ...     _, slopes = jax.jvp(model, (batch.inputs,), (jnp.ones_like(batch.inputs),))
        ...     return (slopes - 3) ** 2
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> learner = metajax.maml(network, loss=compute_residual, inner_lr=0.5)
        >>> key, batch = jax.random.key(0), metajax.Batch(jnp.array([0.0, 1.0]), None)
        >>> adapted = learner.adapt(*learner.init(key, metajax.Task(batch, batch)), key, batch)
        >>> learner.predict(adapted, jnp.array([2.0])).tolist()
        [6.0]
    """
    if not callable(function):
        raise InputError(f"Expected a function of (model, batch); got {function!r}.")
    return NetworkLoss(function)


def _check_pairwise(loss: NetworkLoss, model: BoundModel, batch: Batch) -> None:
    """Raises `InputError` if the values of `loss` have two axes of examples at any batch size."""
    probe_count = PROBE_EXAMPLE_COUNTS[0]
    values = jax.eval_shape(
        lambda probe: loss(model, examples.unwrap_per_task(probe)),
        examples.make_example_spec(batch, probe_count),
    )
    if any(leaf.shape.count(probe_count) > 1 for leaf in jax.tree.leaves(values)):
        raise InputError(
            f"Expected {loss.__name__} to return a value for each example; got one for each pair "
            "of examples. Do not broadcast (examples, 1) against (examples,)."
        )


def compute_network_loss(
    loss: NetworkLoss, model: BoundModel, batch: Batch, outputs: PyTree
) -> PyTree:
    """Returns the values of `loss`, given the `outputs` of `model` on the inputs of `batch`."""
    filled = batch._replace(
        inputs=examples.fill_padding(batch.inputs, batch.mask),
        targets=examples.fill_padding(batch.targets, batch.mask),
    )
    plain = examples.unwrap_per_task(filled)

    def apply_model(inputs: PyTree) -> PyTree:
        if inputs is plain.inputs:
            return examples.fill_padding(outputs, batch.mask)
        return model(examples.wrap_per_task(inputs, batch.inputs))

    bound_model = BoundModel(apply_model, trees.unwrap_frozen(model.params))
    values, example_count = loss(bound_model, plain), examples.count_examples(batch)
    if any(jnp.shape(x).count(example_count) > 1 for x in jax.tree.leaves(values)):
        _check_pairwise(loss, bound_model, filled)
    return values
