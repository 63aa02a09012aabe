"""Reading and restoring the state of a data loader, and its encoding as JSON."""

import base64
import copy
import io
import sys
from typing import Any

import numpy as np

# PyTorch's convention, and Grain's.
_ACCESSOR_NAMES = (("state_dict", "load_state_dict"), ("get_state", "set_state"))
_COLLECTION_TYPES = {"list": list, "tuple": tuple, "set": set}

type IteratorState = Any
"""What a loader's `state_dict` or `get_state` returns."""


def _find_accessors(loader: object) -> tuple[str, str] | None:
    pairs = (pair for pair in _ACCESSOR_NAMES if all(hasattr(loader, name) for name in pair))
    return next(pairs, None)


def has_state(loader: object) -> bool:
    """Returns whether `loader` has methods that get and set its state."""
    return _find_accessors(loader) is not None


def get_state(loader: object) -> IteratorState:
    """Returns a copy of the state of `loader`, or `None` if it exposes none."""
    names = _find_accessors(loader)
    return copy.deepcopy(getattr(loader, names[0])()) if names else None


def set_state(loader: object, state: IteratorState) -> None:
    """Gives a copy of `state` to a loader for which `has_state` is true."""
    names = _find_accessors(loader)
    assert names is not None
    getattr(loader, names[1])(copy.deepcopy(state))


def encode_state(value: IteratorState) -> Any:
    """Returns `value` in JSON's types, or raises `TypeError`. Unlike a pickle, it holds no code."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, dict):
        return {"dict": [[encode_state(x) for x in pair] for pair in value.items()]}
    if type(value) in _COLLECTION_TYPES.values():
        return {type(value).__name__: [encode_state(item) for item in value]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(file := io.BytesIO(), value)
        return {
            "array" if isinstance(value, np.ndarray) else "scalar": encode_state(file.getvalue())
        }
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return {"tensor": encode_state(value.numpy(force=True))}
    raise TypeError(f"it contains a {type(value).__name__}")


def decode_state(encoded: Any) -> IteratorState:
    """Undoes `encode_state`."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    match kind:
        case "dict":
            return {decode_state(key): decode_state(value) for key, value in content}
        case "bytes":
            return base64.b64decode(content)
        case "array" | "scalar":
            array = np.load(io.BytesIO(decode_state(content)))
            return array if kind == "array" else array[()]
        case "tensor":
            import torch

            return torch.from_numpy(decode_state(content))
    return _COLLECTION_TYPES[kind](map(decode_state, content))
