"""Pytree observations: their shapes, and their conversion to rows and to feature vectors."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from metajax import network_inputs
from metajax.types import InputError, PyTree, Shape

type Observation = PyTree
"""Any pytree of arrays: a vector, an image, or a dict of them."""


def is_vector(observation: Observation) -> bool:
    """Returns whether one observation is a single `(features,)` array."""
    return getattr(observation, "ndim", None) == 1


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """The shapes of one observation's leaves, as a pytree node without leaves.

    A policy keeps it among its parameters, to tell batch axes from the axes of an image.
    """

    shapes: tuple[Shape, ...]

    @classmethod
    def from_observation(cls, observation: Observation) -> "ObservationSpec":
        """Returns the spec of one observation."""
        return cls(tuple(jnp.shape(leaf) for leaf in jax.tree.leaves(observation)))

    def get_batch_shape(self, observations: Observation) -> Shape:
        """Returns the leading axes of `observations`; raises `InputError` for other shapes."""
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(observations)]
        batch_shape = shapes[0][: len(shapes[0]) - len(self.shapes[0])]
        if shapes != [batch_shape + shape for shape in self.shapes]:
            raise InputError(
                f"Expected observations with the shapes {list(self.shapes)} after any common "
                f"leading axes, as in policy.init; got {shapes}."
            )
        return batch_shape


def convert_to_rows(observations: Observation, batch_shape: Shape) -> Observation:
    """Merges the leading axes `batch_shape` into one, and scales uint8 images to [0, 1]."""
    row_count = math.prod(batch_shape)
    rows = jax.tree.map(
        lambda leaf: jnp.reshape(leaf, (row_count, *jnp.shape(leaf)[len(batch_shape) :])),
        observations,
    )
    return network_inputs.convert_inputs(rows)


def concatenate_features(rows: Observation) -> jax.Array:
    """Flattens and concatenates `(rows, ...)` leaves, in pytree order, to `(rows, features)`."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(rows)], -1)
