"""Gaussian and categorical policies."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from metajax.rl import network_policies
from metajax.rl.network_policies import OutputFn, PolicyInitFn
from metajax.rl.observations import Observation, ObservationSpec, is_vector
from metajax.types import InputError, Key, Network, Params

_MIN_STD = 1e-6
_DEFAULT_HIDDEN = (100, 100)


class Distribution(Protocol):
    """A batch of action distributions. An implementation must be a pytree."""

    def sample(self, key: Key) -> jax.Array:
        """Samples one action from each distribution."""

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """Returns the log-probability or log-density of each action."""

    def kl(self, other: Self) -> jax.Array:
        """Returns KL(self || other) for each distribution."""


class Gaussian(NamedTuple):
    """A normal distribution with diagonal covariance over the last axis."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, key: Key) -> jax.Array:
        """Samples unbounded actions, which the environment clips."""
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """Returns the log-density of each action."""
        z = (actions - self.mean) * jnp.exp(-self.log_std)
        return -(z * z / 2 + self.log_std + math.log(2 * math.pi) / 2).sum(-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """Returns KL(self || other)."""
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        log_std_ratio = self.log_std - other.log_std
        return ((z * z + jnp.expm1(2 * log_std_ratio)) / 2 - log_std_ratio).sum(-1)


class Categorical(NamedTuple):
    """A categorical distribution over the last axis."""

    logits: jax.Array

    def sample(self, key: Key) -> jax.Array:
        """Samples integer actions."""
        return jax.random.categorical(key, self.logits)

    def log_prob(self, actions: jax.Array) -> jax.Array:
        """Returns the log-probability of each action."""
        return jnp.take_along_axis(jax.nn.log_softmax(self.logits), actions[..., None], -1)[..., 0]

    def kl(self, other: "Categorical") -> jax.Array:
        """Returns KL(self || other)."""
        log_p, log_q = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


class Policy[D: Distribution](NamedTuple):
    """A stochastic policy, which maps observations to a distribution of actions.

    Attributes:
        init: `(key, observation) -> params`, for one observation.
        apply: `(params, observations) -> distribution`, where each leaf of `observations` has any
            leading axes `...`, and the environment's dtype. A distribution is a pytree with the
            methods `sample(key)`, `log_prob(actions)` and `kl(other)`. The last two return `(...)`.

    Examples:
        A policy that halves the observations of another:

        >>> import jax.numpy as jnp
        >>> from metajax import rl
        >>> from metajax.rl.policies import Categorical
        >>> linear = rl.Policy(lambda key, x: jnp.eye(len(x)), lambda w, x: Categorical(x @ w))
        >>> scaled = linear._replace(apply=lambda w, x: linear.apply(w, x / 2))
        >>> observation = jnp.array([2.0, 6.0])
        >>> scaled.apply(scaled.init(None, observation), observation).logits.tolist()
        [1.0, 3.0]
    """

    init: PolicyInitFn
    apply: Callable[[Params, Observation], D]


def _build_body(
    actions: int, hidden: Sequence[int], network: Network | None
) -> tuple[PolicyInitFn, OutputFn]:
    """Returns the functions that compute `(..., actions)` means or logits."""
    if isinstance(hidden, Network) or (network is not None and hidden is not _DEFAULT_HIDDEN):
        raise InputError(
            "Expected either layer widths as hidden, or a Network as network; got "
            f"hidden of type {type(hidden).__name__} and network of type {type(network).__name__}."
        )
    if network is None:
        return network_policies.build_mlp([*hidden, actions])
    return network_policies.wrap_policy_network(network, actions)


def gaussian_policy(
    actions: int,
    hidden: Sequence[int] = _DEFAULT_HIDDEN,
    std: float = 1.0,
    *,
    network: Network | None = None,
) -> Policy[Gaussian]:
    """Builds a Gaussian policy with an MLP mean and a learned, state-independent deviation.

    It maps observations with leading axes `...` to a distribution of `(..., actions)` values::

        action ~ Normal(mlp(observation), max(exp(log_std), 1e-6))

    Args:
        actions: the dimension of an action.
        hidden: the widths of the hidden ReLU layers. The MLP receives the leaves of an observation
            flattened and concatenated, with uint8 images scaled to [0, 1].
        std: the initial standard deviation.
        network: in place of the MLP, a result of `metajax.lift` that maps `(examples, ...)`
            observations to `(examples, actions)` means. It runs without dropout, and its batch norm
            must be fixed in evaluation mode.

    Examples:
        The biases start at zero, so a zero observation gives `Normal(0, std)`:

        >>> import jax, jax.numpy as jnp
        >>> from metajax import rl
        >>> policy, observation = rl.gaussian_policy(1, hidden=(), std=2.0), jnp.zeros(1)
        >>> params = policy.init(jax.random.key(0), observation)
        >>> log_density = policy.apply(params, observation).log_prob(jnp.zeros(1))
        >>> round(float(jnp.exp(log_density)), 3)  # 1 / (2 * sqrt(2 * pi))
        0.199
    """
    init_mean, compute_mean = _build_body(actions, hidden, network)

    def init_params(key: Key, observation: Observation) -> Params:
        return {"mean": init_mean(key, observation), "log_std": jnp.zeros(actions) + math.log(std)}

    def apply_policy(params: Params, observations: Observation) -> Gaussian:
        mean = compute_mean(params["mean"], observations)
        log_std = jnp.maximum(params["log_std"], math.log(_MIN_STD))
        return Gaussian(mean, jnp.expand_dims(log_std, range(mean.ndim - 1)))

    return Policy(init_params, apply_policy)


def categorical_policy(
    actions: int, hidden: Sequence[int] = _DEFAULT_HIDDEN, *, network: Network | None = None
) -> Policy[Categorical]:
    """Builds a policy over discrete actions, whose logits are the outputs of an MLP.

    It maps observations with leading axes `...` to a distribution of `(...)` integers::

        P(action) = softmax(mlp(observation))[action]

    Args:
        actions: the number of discrete actions.
        hidden: the widths of the hidden ReLU layers, as in `gaussian_policy`.
        network: in place of the MLP, a result of `metajax.lift` that returns `(examples, actions)`
            logits, as in `gaussian_policy`.

    Examples:
        The biases start at zero, so a zero observation gives the uniform distribution:

        >>> import jax, jax.numpy as jnp
        >>> from metajax import rl
        >>> policy, observation = rl.categorical_policy(4, hidden=()), jnp.zeros(1)
        >>> params = policy.init(jax.random.key(0), observation)
        >>> round(float(jnp.exp(policy.apply(params, observation).log_prob(jnp.array(3)))), 3)
        0.25
    """
    init_params, compute_logits = _build_body(actions, hidden, network)

    def apply_policy(params: Params, observations: Observation) -> Categorical:
        return Categorical(compute_logits(params, observations))

    return Policy(init_params, apply_policy)


def with_context[D: Distribution](
    policy: Policy[D], size: int, gain: float, scale: ArrayLike = 1.0
) -> Policy[D]:
    """Appends trainable context parameters to the inputs of `policy`, to encode the task.

    A policy gradient has a higher signal-to-noise ratio in a few context parameters than in
    thousands of weights. For `(..., features)` observations, `policy` receives
    `(..., features + size)`::

        inputs = concatenate([scale * observations, tanh(gain * context)])

    For an image or a dict, it receives `{"observation": ..., "context": tanh(gain * context)}`.

    Args:
        policy: the policy to wrap.
        size: the number of context parameters, which start at zero.
        gain: the scale factor of the context parameters. It multiplies their effective learning
            rate by `gain ** 2`.
        scale: a scalar or `(features,)` factor that normalises vector observations to order one.

    Returns:
        A `Policy` whose parameters have the keys "context" and "policy".

    References:
        Context parameters follow Zintgraf, Shiarlis, Kurin, Hofmann and Whiteson (2019),
        https://arxiv.org/abs/1810.03642, except that the inner step also adapts the weights.

    Examples:
        >>> import jax.numpy as jnp
        >>> from metajax import rl
        >>> identity = rl.Policy(lambda key, inputs: {}, lambda params, inputs: inputs)
        >>> policy = rl.with_context(identity, size=1, gain=10.0, scale=2.0)
        >>> params = {"context": jnp.array([0.1]), "policy": {}}
        >>> [round(float(value), 3) for value in policy.apply(params, jnp.array([3.0]))]
        [6.0, 0.762]
    """

    def append_context(params: Params, observations: Observation) -> Observation:
        spec = params.get("observation_spec")
        batch_shape = spec.get_batch_shape(observations) if spec else observations.shape[:-1]
        context = jnp.broadcast_to(jnp.tanh(gain * params["context"]), (*batch_shape, size))
        if spec:
            return {"observation": observations, "context": context}
        scaled_observations = observations * jnp.broadcast_to(scale, observations.shape)
        return jnp.concatenate([scaled_observations, context], -1)

    def init_params(key: Key, observation: Observation) -> Params:
        params: Params = {"context": jnp.zeros(size)}
        if not is_vector(observation):
            if np.any(np.asarray(scale) != 1):
                raise InputError(f"Expected scale=1 unless observations are vectors; got {scale}.")
            params["observation_spec"] = ObservationSpec.from_observation(observation)
        return params | {"policy": policy.init(key, append_context(params, observation))}

    def apply_policy(params: Params, observations: Observation) -> D:
        return policy.apply(params["policy"], append_context(params, observations))

    return Policy(init_params, apply_policy)
