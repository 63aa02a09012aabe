"""The types that all packages of the library share."""

from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple

import jax

type PyTree = Any
"""Nested containers of arrays. JAX has no static type for them."""
type Leaf = Any
"""A leaf of a user's pytree: an array, a Python scalar, or any object that is not a container."""
type Params = PyTree
"""The parameters that gradients train."""
type ModelState = PyTree
"""What a network updates without gradients, such as batch statistics."""
type OptimizerState = PyTree
"""The state of an optax transformation."""
type AdaptedModel = PyTree
"""The result of `Learner.adapt`, which holds all that `Learner.predict` reads."""
type Key = jax.Array
"""A typed random key."""
type Shape = tuple[int, ...]
type Metrics = dict[str, PyTree]
"""Scalars, vectors, or dicts of them."""
type JsonObject = dict[str, Any]
type Loss = Callable[[PyTree, PyTree], PyTree]
"""`(outputs, targets) -> (examples, ...)`; the library takes the mean."""


class InputError(ValueError):
    """An invalid argument, setting or file, with a message that is complete without a traceback.

    Examples:
        >>> import jax.numpy as jnp
        >>> import metajax
        >>> try:
        ...     metajax.cross_entropy(jnp.zeros((4, 3)), jnp.arange(2))
        ... except metajax.InputError as error:
        ...     print(error)
        Expected labels (4,) for logits (4, 3); got (2,).
    """


class Batch(NamedTuple):
    """Examples of one task, as pytrees of arrays with a common leading axis.

    A scalar, or a value in a `PerTask`, belongs to the whole task and has no such axis.

    Attributes:
        inputs: `(examples, ...)`, or a pytree of such arrays.
        targets: `(examples,)` integer labels, `(examples, ...)` real values, a pytree of them, or
            `None` for a loss that needs none.
        mask: `(examples,)` booleans, false on padding. `None` keeps every example.

    Examples:
        >>> import numpy as np
        >>> import metajax
        >>> mask = np.array([True, True, False])  # The last row is padding.
        >>> batch = metajax.Batch(np.ones((3, 2)), np.array([1, 0, 0]), mask)
        >>> batch.targets[batch.mask].tolist()
        [1, 0]
    """

    inputs: PyTree
    targets: PyTree
    mask: jax.Array | None = None


class Task(NamedTuple):
    """One few-shot problem, split into a support set and a query set.

    Attributes:
        support: the examples that a learner adapts on.
        query: the examples on which the adapted model's loss and score are computed.

    Examples:
        >>> import numpy as np
        >>> import metajax
        >>> x = np.arange(5.0)
        >>> task = metajax.Task(metajax.Batch(x[:2], 2 * x[:2]), metajax.Batch(x[2:], 2 * x[2:]))
        >>> task.support.targets.tolist(), task.query.targets.tolist()
        ([0.0, 2.0], [4.0, 6.0, 8.0])
    """

    support: Batch
    query: Batch


type Sampler = Callable[[Key], Task]
"""`key -> Task`. A `jax.tree_util.Partial` keeps its arrays out of the compiled program."""

type NetworkInitFn = Callable[[Key, PyTree], tuple[Params, ModelState]]
type NetworkApplyFn = Callable[
    Concatenate[Params, ModelState, PyTree, ...], tuple[jax.Array, ModelState]
]
type FindNormalizationFn = Callable[[PyTree], PyTree]


class Network(NamedTuple):
    """A framework-independent network of pure functions, as `metajax.lift` returns it.

    `inputs` is that of a `Batch`, `features` is `(examples, ...)` and `mask` is `(examples,)`.

    Attributes:
        init: `(key, inputs) -> (params, state)`.
        apply: `(params, state, inputs, *, mask, key, train) -> (features, state)`. With `train`,
            batch norm uses and records the batch's statistics. Dropout is on only with a `key`.
            If it also accepts `max_momentum`, that caps the weight of the old statistics.
        find_normalization: optional `inputs -> booleans` in the structure of `params`, true for
            the parameters of normalisation layers.

    Examples:
        One step of MAML on the linear model `w * x`, from `w = 0` towards `w = 2`:

        >>> import jax, jax.numpy as jnp
        >>> import metajax
        >>> network = metajax.Network(
        ...     init=lambda key, inputs: (jnp.zeros(()), {}),
        ...     apply=lambda params, state, inputs, **mode: (params * inputs, state),
        ... )
        >>> learner = metajax.maml(network, inner_lr=0.25, inner_steps=1)
        >>> key, batch = jax.random.key(0), metajax.Batch(jnp.ones(2), jnp.full(2, 2.0))
        >>> params, state = learner.init(key, metajax.Task(batch, batch))
        >>> learner.predict(learner.adapt(params, state, key, batch), batch.inputs).tolist()
        [1.0, 1.0]
    """

    init: NetworkInitFn
    apply: NetworkApplyFn
    find_normalization: FindNormalizationFn | None = None


type LearnerInitFn = Callable[[Key, Task], tuple[Params, ModelState]]
type AdaptFn = Callable[[Params, ModelState, Key, Batch], AdaptedModel]
type PredictFn = Callable[[AdaptedModel, PyTree], jax.Array]
type ObjectiveResult = tuple[jax.Array, tuple[ModelState, Metrics]]
type ObjectiveFn = Callable[[Params, ModelState, Key, Task, jax.Array], ObjectiveResult]
type TransduceFn = Callable[[AdaptedModel, PyTree, jax.Array | None], jax.Array]
type ObserveFn = Callable[[AdaptedModel], PyTree]
type TraceFn = Callable[[Params, ModelState, Key, Batch, ObserveFn], PyTree]


class Learner(NamedTuple):
    """A meta-learning method, as pure functions of one task.

    Attributes:
        init: `(key, example_task) -> (params, state)`. Gradients train `params` only.
        adapt: `(params, state, key, support) -> adapted`, a pytree of all that `predict` needs.
        predict: `(adapted, inputs) -> outputs`: `(examples, ways)` logits for labels, or else the
            targets' shape. No output depends on another input.
        objective: `(params, state, key, task, step) -> (loss, (state, metrics))`.
        transduce: optional `(adapted, inputs, mask) -> outputs`, normalising the inputs together.
        trace: optional `(params, state, key, support, observe) -> observations`, which stacks
            `observe(adapted)` before the first adaptation step and after each.
        loss: optional `(outputs, targets) ->` a loss for each example, or a `network_loss`.
            `evaluate` infers from it whether the targets are class labels, and its default metric.
        global_class_count: if `objective` needs labels that index all training classes, their
            number. Training then refuses a sampler that numbers each task's classes from 0.

    Examples:
        A learner that predicts the mean support target, times a meta-learned factor:

        >>> import jax, jax.numpy as jnp
        >>> import metajax
        >>> def adapt(params, state, key, support):
        ...     return params * support.targets.mean()
        >>> def predict(adapted, inputs):
        ...     return jnp.full(len(inputs), adapted)
        >>> def compute_objective(params, state, key, task, step):
        ...     outputs = predict(adapt(params, state, key, task.support), task.query.inputs)
        ...     return jnp.mean((outputs - task.query.targets) ** 2), (state, {})
        >>> init = lambda key, task: (0.5, {})
        >>> learner = metajax.Learner(init, adapt, predict, compute_objective)
        >>> batch = metajax.Batch(jnp.zeros(2), jnp.array([1.0, 3.0]))
        >>> key, task = jax.random.key(0), metajax.Task(batch, batch)
        >>> float(learner.objective(*learner.init(key, task), key, task, 0)[0])
        2.0
    """

    init: LearnerInitFn
    adapt: AdaptFn
    predict: PredictFn
    objective: ObjectiveFn
    transduce: TransduceFn | None = None
    trace: TraceFn | None = None
    loss: Loss | None = None
    global_class_count: int | None = None
