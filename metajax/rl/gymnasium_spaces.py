"""Conversion between the values of Gymnasium's spaces and arrays of fixed shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from metajax.rl.observations import Observation
from metajax.types import InputError

type ActionDecoder = Callable[[np.ndarray], Any]
"""Converts one of the policy's actions to an element of the action space."""


def stack_observations(
    space: spaces.Space,
    values: Sequence[Any],
    name: str = "observation",
    check_bounds: bool = False,
) -> Observation:
    """Stacks elements of `space` to `(len(values), ...)` arrays; discrete ones become one-hot."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        is_dict = isinstance(space, spaces.Dict)
        children = dict(space.spaces if is_dict else enumerate(space.spaces))
        for value in values:
            keys = _list_keys(value)
            if set(keys) != children.keys():
                raise InputError(
                    f"Expected {name} to have the keys {list(children)} of its space; got a "
                    f"{type(value).__name__} with {list(keys)}."
                )
        stacked = {
            key: stack_observations(
                child, [value[key] for value in values], f"{name}[{key!r}]", check_bounds
            )
            for key, child in children.items()
        }
        return stacked if is_dict else tuple(stacked.values())
    is_categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    if not (is_categorical or isinstance(space, spaces.Box | spaces.MultiBinary)):
        raise InputError(
            f"Expected the space of {name} to be Box, Discrete, MultiDiscrete, MultiBinary, or a "
            f"Dict or Tuple of them; got {space}."
        )
    arrays = [np.asarray(value) for value in values]
    is_integer_space = space.dtype.kind != "f"
    for array in arrays:
        is_valid = array.shape == space.shape and array.dtype.kind in (
            "biu" if is_integer_space else "biuf"
        )
        # A cast could wrap integers around, so those of another dtype are always checked.
        if is_valid and is_integer_space and (is_categorical or array.dtype != space.dtype):
            is_valid = (array.astype(space.dtype) == array).all()
            is_valid = is_valid and space.contains(array.astype(space.dtype))
        elif is_valid and check_bounds:
            is_valid = space.contains(array.astype(space.dtype))
        if not is_valid:
            raise InputError(
                f"Expected {name} to be in its space {space}; got shape {array.shape}, dtype "
                f"{array.dtype} and the value {np.array2string(array, threshold=8)}."
            )
    if is_categorical:
        return np.array([spaces.flatten(space, array) for array in arrays], np.float32)
    stacked_array = np.array(arrays, _choose_dtype(space))
    if not np.isfinite(stacked_array).all():
        raise InputError(f"Expected {name} to be finite in float32; got NaN or infinity.")
    return stacked_array


def _list_keys(value: Any) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return list(value)
    return range(len(value)) if isinstance(value, tuple | list) or np.ndim(value) else []


def _choose_dtype(space: spaces.Space) -> np.typing.DTypeLike:
    """Returns the space's dtype if it is small, int32 if that holds its range, and else float32."""
    if space.dtype.kind == "f":
        return np.float32
    if space.dtype.itemsize < 8:
        return space.dtype
    limits = np.iinfo(np.int32)
    return (
        np.int32 if limits.min <= space.low.min() <= space.high.max() <= limits.max else np.float32
    )


def describe_actions(space: spaces.Space) -> tuple[bool, int]:
    """Returns whether actions are discrete, and their count or dimension."""
    if isinstance(space, spaces.Discrete):
        return True, int(space.n)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        return False, math.prod(space.shape)
    raise InputError(
        f"Expected action_space to be Discrete or a floating-point Box; got {space}. Convert it "
        "with gymnasium.wrappers.TransformAction."
    )


def make_action_decoder(space: spaces.Space) -> ActionDecoder:
    """Returns the decoder that adds a Discrete's `start`, or maps [-1, 1] to a Box's bounds."""
    if isinstance(space, spaces.Discrete):
        start = int(space.start)
        return lambda action: start + int(action)
    # Some environments write "unbounded" as the largest float.
    is_bounded = np.maximum(abs(space.low), abs(space.high)) < np.finfo(space.dtype).max
    low, high = np.where(is_bounded, space.low, -1), np.where(is_bounded, space.high, 1)
    center, radius = low / 2 + high / 2, high / 2 - low / 2

    def decode_action(action: np.ndarray) -> np.ndarray:
        scaled_action = center + radius * action.reshape(space.shape)
        return np.asarray(np.minimum(np.maximum(scaled_action, space.low), space.high), space.dtype)

    return decode_action
