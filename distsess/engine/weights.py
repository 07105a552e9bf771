"""Copies torch state to host arrays and back, with no pickle."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from distsess.control.weights import Array, Weights
from distsess.errors import InputError

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
_NOT_IN_NUMPY = ("bfloat", "float8", "float4", "complex32")


def captured(state: Mapping[str, Any]) -> Weights:
    arrays: dict[str, Array] = {}
    copies: dict[tuple[Any, ...], Array] = {}

    def encode(value: Any, path: str) -> Any:
        match value:
            case torch.Tensor():
                identity = (value.data_ptr(), value.shape, value.stride(), value.dtype)
                if identity not in copies:
                    copies[identity] = _to_array(value)
                arrays[path] = copies[identity]
                return {"$array": path}
            case Mapping():
                items = {k: encode(v, f"{path}/{quote(str(k), safe='')}") for k, v in value.items()}
                plain = all(isinstance(key, str) and not key.startswith("$") for key in items)
                return items if plain else {"$items": [list(item) for item in items.items()]}
            case list() | tuple():
                entries = [encode(entry, f"{path}/{index}") for index, entry in enumerate(value)]
                return entries if isinstance(value, list) else {"$tuple": entries}
            case None | bool() | int() | float() | str():
                return value
        raise InputError(f"{path}: a snapshot holds tensors and JSON, not {type(value).__name__}")

    return Weights({part: encode(value, part) for part, value in state.items()}, arrays)


def unpacked(weights: Weights, part: str) -> Any:
    """The `model` or `optimizer` state. Its tensors share memory with `weights`."""

    def decode(value: Any) -> Any:
        match value:
            case {"$array": path}:
                array = weights.arrays[path]
                return torch.from_numpy(array.data).view(getattr(torch, array.dtype))
            case {"$items": items}:
                return {key: decode(item) for key, item in items}
            case {"$tuple": entries}:
                return tuple(map(decode, entries))
            case dict():
                return {key: decode(item) for key, item in value.items()}
            case list():
                return list(map(decode, value))
        return value

    return decode(weights.structure[part])


def load_model(model: torch.nn.Module, weights: Weights) -> None:
    stored = unpacked(weights, "model")
    state = model.state_dict()
    version_numbers = getattr(state, "_metadata", None)
    state = type(state)(stored)
    state._metadata = version_numbers  # type: ignore[attr-defined]
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"the task's model does not fit the stored weights. {error}") from None


def _to_array(tensor: torch.Tensor) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    held_as = _UNSIGNED[tensor.dtype.itemsize] if name.startswith(_NOT_IN_NUMPY) else tensor.dtype
    # NumPy asks the kernel for huge pages, which makes this copy much quicker than a clone.
    data = np.empty(tensor.shape, str(held_as).removeprefix("torch."))
    torch.from_numpy(data).view(tensor.dtype).copy_(tensor.detach())
    return Array(data, name)
