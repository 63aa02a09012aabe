"""Networks that start from the weights of a trained model."""

import re
from pathlib import Path
from typing import Protocol

import jax

from metajax import trees
from metajax.network_inputs import wrap_network
from metajax.runs import model_io, user_models
from metajax.runs.checkpoints import Arrays
from metajax.runs.job import Model
from metajax.types import InputError, Key, ModelState, Network, Params, PyTree


class HasWeights(Protocol):
    """A trained model, such as a `TrainState`, an `Outcome` or a `TrainedModel`."""

    @property
    def params(self) -> Params:
        """The learner's parameters."""

    @property
    def state(self) -> ModelState:
        """The learner's model state."""


def _read_arrays(source: str | Path | HasWeights) -> Arrays:
    if isinstance(source, str | Path):
        return model_io.read_stored_run(source, allow_user_code=True).select_kept_arrays(None)
    if not (hasattr(source, "params") and hasattr(source, "state")):
        raise InputError(
            "Expected a run directory, an export, or a model with `params` and `state` as the "
            f"source of a warm start; got a {type(source).__name__}."
        )
    params = trees.map_frozen(lambda node: node.value, source.params)
    return user_models.flatten_model(Model(params, source.state))


def select_body_arrays(arrays: Arrays) -> Arrays:
    """Returns the network's part of a learner's arrays, or raises `InputError` if it has none."""
    # Learners of inner rates keep the model beside them, under "weights".
    arrays = {re.sub(r"^params\.weights\.", "params.", name): x for name, x in arrays.items()}
    body_arrays = {name: x for name, x in arrays.items() if name.split(".")[1:2] == ["body"]}
    if not any(name.startswith("params") for name in body_arrays):
        raise InputError(
            "A warm start requires a network's weights as params['body']; the source has only "
            f"{sorted(arrays)[:5]}."
        )
    return body_arrays


def initialize_from_arrays(network: Network, body_arrays: Arrays) -> Network:
    """Returns `network` with an `init` that returns the result of `select_body_arrays`."""
    network = wrap_network(network)

    def init(key: Key, inputs: PyTree) -> tuple[Params, ModelState]:
        template = user_models.trace_template(network.init, inputs)
        try:
            with jax.ensure_compile_time_eval():  # `freeze` recognises given weights as concrete.
                params, state = user_models.fill_model(
                    Model({"body": template.params}, {"body": template.state}), body_arrays
                )
        except InputError as error:
            raise InputError(f"The network does not match its warm start. {error}") from error
        return params["body"], state["body"]

    return network._replace(init=init)


def warm_start(network: Network, source: str | Path | HasWeights) -> Network:
    """Starts `network` from the weights and batch statistics that another learner trained.

    The source's head and inner rates are not copied, so one model from `pretrain` can start every
    method, at any number of ways. Its training classes must not be among the test classes.
    MAML++ has normalisation weights for each step, so with such layers it cannot be a source.

    Args:
        network: the model, from `metajax.lift`, with the architecture of the source's network.
        source: a run directory, a file from `export` or `save`, or the result of `train`,
            `experiment` or `load`.

    Returns:
        A `Network` with the same inputs and outputs. Its `init` raises `InputError` unless the
        names and shapes of the weights match.

    Examples:
        One step of pre-training moves the weight to 1, where MAML then starts:

        >>> import jax, jax.numpy as jnp, metajax, optax
        >>> network = metajax.lift(lambda weight, x: weight * x, jnp.zeros(()))
        >>> batch = metajax.Batch(jnp.array([1.0]), jnp.array([2.0]))
        >>> task = metajax.Task(batch, batch)
        >>> pretrained = metajax.train(
        ...     metajax.pretrain(network), lambda key: task, optax.sgd(0.25), steps=1,
        ...     meta_batch=1, progress=False,
        ... )
        >>> learner = metajax.maml(metajax.warm_start(network, pretrained))
        >>> float(learner.init(jax.random.key(0), task)[0]["body"])
        1.0
    """
    return initialize_from_arrays(network, select_body_arrays(_read_arrays(source)))
