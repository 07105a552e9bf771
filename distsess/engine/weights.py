"""Copies torch state to host arrays and back, with no pickle."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote

import torch

from distsess.control.weights import Array, Weights
from distsess.engine.memory import Block
from distsess.errors import InputError

_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}
_NOT_IN_NUMPY = ("bfloat", "float8", "float4", "complex32")


class Capturer:
    """Copies into the memory of the last copy, once the store has let go of that."""

    def __init__(self) -> None:
        self._blocks: defaultdict[str, Block] = defaultdict(Block)

    def capture(self, state: Mapping[str, Any]) -> Weights:
        tensors: dict[str, torch.Tensor] = {}
        structure = {part: _encode(value, part, tensors) for part, value in state.items()}
        arrays: dict[str, Array] = {}
        copies: dict[tuple[Any, ...], Array] = {}
        for path, tensor in tensors.items():
            identity = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if identity not in copies:
                copies[identity] = _to_array(tensor, self._blocks[path])
            arrays[path] = copies[identity]
        return Weights(structure, arrays)


def unpacked(weights: Weights, part: str) -> Any:
    """The `model` or `optimizer` state. Its tensors share memory with `weights`."""
    return _decode(weights.structure[part], weights.arrays)


def load_model(model: torch.nn.Module, weights: Weights, without: Collection[str] = ()) -> None:
    """The model keeps its own values under the names in `without`."""
    stored = {name: v for name, v in unpacked(weights, "model").items() if name not in without}
    state = model.state_dict()
    version_numbers = getattr(state, "_metadata", None)
    state = type(state)(stored | {name: state[name] for name in without if name in state})
    state._metadata = version_numbers  # type: ignore[attr-defined]
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"the task's model does not fit the stored weights. {error}") from None


def misfits(model: torch.nn.Module, weights: Weights, cast: bool = True) -> dict[str, str]:
    """Why each entry that cannot be loaded cannot. With `cast`, another type can."""
    stored, own = unpacked(weights, "model"), model.state_dict()
    found = {name: "not in the model" for name in stored if name not in own}
    for name, new in own.items():
        if name not in stored:
            found[name] = "not stored"
        elif isinstance(old := stored[name], torch.Tensor) and isinstance(new, torch.Tensor):
            if old.shape != new.shape and new.numel():  # an empty one is sized as it loads
                found[name] = f"stored as {tuple(old.shape)}, now {tuple(new.shape)}"
            elif old.dtype != new.dtype and not cast:
                found[name] = f"stored as {old.dtype}, now {new.dtype}"
    return found


def _encode(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """`value` as JSON. Its tensors go to `tensors`."""
    match value:
        case torch.Tensor():
            tensors[path] = value
            return {"$array": path}
        case Mapping():
            items = {
                key: _encode(item, f"{path}/{quote(str(key), safe='')}", tensors)
                for key, item in value.items()
            }
            plain = all(isinstance(key, str) and not key.startswith("$") for key in items)
            return items if plain else {"$items": [list(item) for item in items.items()]}
        case list() | tuple():
            entries = [_encode(entry, f"{path}/{at}", tensors) for at, entry in enumerate(value)]
            return entries if isinstance(value, list) else {"$tuple": entries}
        case None | bool() | int() | float() | str():
            return value
    raise InputError(f"{path}: a snapshot holds tensors and JSON, not {type(value).__name__}")


def _decode(value: Any, arrays: Mapping[str, Array]) -> Any:
    match value:
        case {"$array": path}:
            return torch.from_numpy(arrays[path].data).view(getattr(torch, arrays[path].dtype))
        case {"$items": items}:
            return {key: _decode(item, arrays) for key, item in items}
        case {"$tuple": entries}:
            return tuple(_decode(entries, arrays))
        case dict():
            return {key: _decode(item, arrays) for key, item in value.items()}
        case list():
            return [_decode(entry, arrays) for entry in value]
    return value


def _to_array(tensor: torch.Tensor, block: Block) -> Array:
    name = str(tensor.dtype).removeprefix("torch.")
    held_as = _UNSIGNED[tensor.dtype.itemsize] if name.startswith(_NOT_IN_NUMPY) else tensor.dtype
    data = block.lend(tensor.nbytes).view(str(held_as).removeprefix("torch.")).reshape(tensor.shape)
    torch.from_numpy(data).view(tensor.dtype).copy_(tensor.detach())
    return Array(data, name)
