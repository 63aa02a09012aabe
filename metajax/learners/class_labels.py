"""A support set's labels as indices, whose size does not depend on the number of classes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from metajax import examples
from metajax.linalg import matmul
from metajax.losses import check_labels
from metajax.targets import squeeze_shape
from metajax.types import Batch, InputError

# Up to this, a matmul is cheap. It is also deterministic on a GPU, which a scatter is not.
_MAX_ONE_HOT_WAYS = 256


class ClassLabels(NamedTuple):
    """The factors of a one-hot `(examples, ways)` matrix.

    Attributes:
        indices: `(examples,)`, from 0 to `ways - 1`.
        weights: `(examples, 1)`: 1 for an example, 0 for padding, and NaN for an invalid label.
    """

    indices: jax.Array
    weights: jax.Array
    ways: int

    def to_one_hot(self) -> jax.Array:
        """Returns the `(examples, ways)` matrix."""
        return self.weights * jax.nn.one_hot(self.indices, self.ways, dtype=self.weights.dtype)

    def sum_by_class(self, rows: jax.Array) -> jax.Array:
        """Returns the `(ways, columns)` sums of `(examples, columns)`, without the padding."""
        if self.ways <= _MAX_ONE_HOT_WAYS:
            return matmul(self.to_one_hot().T, rows)
        return jax.ops.segment_sum(self.weights * rows, self.indices, self.ways)

    def count_by_class(self) -> jax.Array:
        """Returns the `(ways,)` class sizes, which are all NaN if a label is invalid."""
        return self.sum_by_class(self.weights)[:, 0] + 0 * self.weights.sum()


def encode_labels(support: Batch, ways: int, dtype: DTypeLike) -> ClassLabels:
    """Returns the labels of `support`. Raises `InputError` for an invalid one that is known."""
    labels = examples.select_labels(support.targets)
    if len(squeeze_shape(labels.shape)) != 1:
        raise InputError(
            f"A fitted head expects (examples,) class labels; got targets {labels.shape}."
        )
    check_labels(support, ways)
    labels = jnp.ravel(labels)
    indices = labels.astype(jnp.int32).clip(0, ways - 1)
    weights = jnp.where(indices == labels, 1, jnp.nan).astype(dtype)[:, None]
    return ClassLabels(indices, examples.zero_padding(weights, support.mask), ways)
