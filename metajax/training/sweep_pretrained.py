"""Sharing one copy of the pretrained frozen parameters among the members of a sweep."""

import jax
import numpy as np

from metajax import placement
from metajax.types import Leaf


class SharedArrays:
    """The device copies of a user's arrays, for all groups of a sweep."""

    def __init__(self) -> None:
        # Holding the source keeps its id unique.
        self._source_and_copy_by_id: dict[int, tuple[Leaf, jax.Array]] = {}

    def replicate_array(self, source: Leaf) -> jax.Array:
        """Returns `source` on all devices, as the same array in every call."""
        if id(source) not in self._source_and_copy_by_id:
            copy = placement.replicate_tree(np.asarray(source))  # CPU devices share it.
            self._source_and_copy_by_id[id(source)] = source, copy
        return self._source_and_copy_by_id[id(source)][1]
