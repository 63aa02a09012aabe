"""The digest that is stored instead of a pretrained parameter, which the user's code supplies."""

import hashlib
import weakref

import jax
import numpy as np

from metajax.types import Leaf

_digest_by_array_id: dict[int, np.ndarray] = {}


def _hash_values(values: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)  # Training sees float64 as float32.
    digest = hashlib.sha256(f"{dtype.name}{list(values.shape)}".encode())
    digest.update(np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def compute_digest(array: Leaf) -> np.ndarray:
    """Returns the SHA-256 of the dtype, the shape and the row-major values, as `(32,)` uint8.

    A JAX array is immutable, so it is hashed only once.
    """
    if not isinstance(array, jax.Array):
        return _hash_values(np.asarray(array))
    if id(array) not in _digest_by_array_id:
        local_array = array.addressable_data(0) if array.is_fully_replicated else array
        if jax.default_backend() != "cpu":  # An array caches its host copy until it is deleted.
            local_array = jax.device_put(local_array, may_alias=False)
        _digest_by_array_id[id(array)] = _hash_values(np.asarray(local_array))
        weakref.finalize(array, _digest_by_array_id.pop, id(array))
    return _digest_by_array_id[id(array)]
