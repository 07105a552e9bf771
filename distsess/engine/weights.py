"""Copies torch state to host arrays and back, with no pickle."""

import copy
import io
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Container, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from xxhash import xxh3_64_intdigest

from distsess.control.weights import Array, Lender, Weights, empty_arrays, new_memory
from distsess.engine.memory import as_bytes
from distsess.engine.shards import from_rows, is_cut_by_rows, is_sharded, local, mesh_of, own_rows
from distsess.errors import InputError

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def captured(
    part: str,
    state: Any,
    lend: Lender = new_memory,
    frozen: Container[torch.Tensor] = (),
    constant: Container[torch.Tensor] = (),
) -> Weights:
    """A copy of one part of the state. What is `constant` and on the host needs no copying."""
    tensors: dict[str, torch.Tensor] = {}
    structure = _encode(state, part, tensors)
    identities = {path: _identity(tensor) for path, tensor in tensors.items()}
    distinct = {identity: tensors[path] for path, identity in identities.items()}
    in_place = {each for each, t in distinct.items() if t in constant and _is_an_array(local(t))}
    layouts = [(each[1], _name_of(each[3])) for each in distinct if each not in in_place]
    memory = iter(empty_arrays(layouts, part, lend))
    copies = {}
    with torch.no_grad():
        for identity, tensor in distinct.items():
            if identity in in_place:
                data = local(tensor).detach().numpy()
            else:
                held = torch.from_numpy(data := next(memory))
                held = held if held.dtype == tensor.dtype else held.view(tensor.dtype)
                held.copy_(local(tensor))
            copies[identity] = Array(data, _name_of(tensor.dtype), identity[-1], tensor in frozen)
    return Weights({part: structure}, {path: copies[each] for path, each in identities.items()})


def _is_an_array(tensor: torch.Tensor) -> bool:
    is_known = tensor.dtype in (torch.float32, torch.float64)
    return tensor.is_cpu and is_known and tensor.is_contiguous()


def _identity(tensor: Any) -> tuple[int, torch.Size, object, torch.dtype, tuple[int, int] | None]:
    """Equal for tied tensors. It ends with a shard's place in the whole."""
    held, rows = local(tensor), None
    if is_sharded(tensor):
        rows = own_rows(len(tensor), tensor.device_mesh).start, len(tensor)
    view = held.stride(), held.is_conj(), held.is_neg()
    return held.data_ptr(), held.shape, view, held.dtype, rows


def check_storable(state: Mapping[str, Any]) -> None:
    for part, value in state.items():
        _encode(value, part, {})


def digest_of(state: Mapping[str, Any]) -> int:
    tensors: dict[str, torch.Tensor] = {}
    structure = _encode(state, "", tensors)
    digests = {path: _digest(tensor) for path, tensor in tensors.items()}
    return xxh3_64_intdigest(json.dumps([structure, digests], sort_keys=True).encode())


def _digest(tensor: torch.Tensor) -> int:
    """A sum misses values that change places, but spares a device a long copy to the host."""
    if tensor.is_cpu or tensor.nbytes < 2**20:
        return xxh3_64_intdigest(as_bytes(tensor).cpu().numpy().data)
    return int(word_sum(tensor))


def word_sum(tensor: torch.Tensor) -> torch.Tensor:
    """One pass, exact on any device, and changed by any one flipped bit."""
    words = as_bytes(tensor).view(_WORDS[min(tensor.element_size(), 4)])
    return words.sum(dtype=words.dtype).long()


def unpacked(weights: Weights, part: str, mesh: Any = None) -> Any:
    """One part of the state, which shares memory with `weights`. Shards are spread over `mesh`."""

    def tensor_at(path: str) -> torch.Tensor:
        array = weights.arrays[path]
        tensor = torch.from_numpy(array.data).view(getattr(torch, array.dtype))
        return from_rows(tensor, array.whole_shape, mesh) if array.rows else tensor

    return _decode(weights.structure[part], tensor_at)


def name_in_state(part: str, key: str) -> str:
    return f"{part}/{_quoted(key)}"


def own_copy(value: Any, device: torch.device) -> Any:
    """Of unpacked state, for code that keeps it. What was on an accelerator goes to `device`."""
    moved = {
        id(leaf): leaf.to(device, copy=True)
        for leaf in tree_leaves(value)
        if getattr(leaf, "was_on_accelerator", False)
    }
    return copy.deepcopy(value, moved)


def load_model(model: torch.nn.Module, weights: Weights, without: Collection[str] = ()) -> None:
    """The model keeps its own values under the names in `without`."""
    stored = unpacked(weights, "model", mesh_of(model.parameters()))
    stored = {name: value for name, value in stored.items() if name not in without}
    state = model.state_dict()
    version_numbers = getattr(state, "_metadata", None)
    # A module keeps its extra state as it is given, which must not be the snapshot's own memory.
    device = next(model.parameters(), torch.empty(0)).device
    extra = {
        name: own_copy(v, device) for name, v in stored.items() if name.endswith("_extra_state")
    }
    merged = OrderedDict(stored | extra | {name: state[name] for name in without if name in state})
    merged._metadata = version_numbers  # type: ignore[attr-defined]
    try:
        model.load_state_dict(merged)
    except RuntimeError as error:
        raise InputError(f"the task's model does not fit the stored weights. {error}") from None


def misfits(model: torch.nn.Module, weights: Weights, cast: bool = True) -> dict[str, str]:
    """Why each entry that cannot be loaded cannot. With `cast`, another type can."""
    stored, own = unpacked(weights, "model", mesh_of(model.parameters())), model.state_dict()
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
        case torch.Tensor() if is_sharded(value) and not is_cut_by_rows(value):
            raise InputError(f"cluster.sharding: {path} is not cut by rows, as the weights are")
        case torch.Tensor() if value.layout == torch.strided and not value.is_quantized:
            while path in tensors:  # as under the keys 1 and "1"
                path += "%again"
            tensors[path] = value
            return {"$array": path} if value.is_cpu else {"$array": path, "accelerator": True}
        case torch.Tensor() if not value.is_quantized:
            entries = value.detach().to_sparse_coo()
            pieces = [entries._indices(), entries._values(), list(value.shape)]
            facts = [str(value.layout).removeprefix("torch."), entries.is_coalesced()]
            return {"$sparse": _encode([*pieces, *facts], path, tensors)}
        case None | bool() | int() | float() | str() if not isinstance(value, np.generic):
            return value
        case np.ndarray() | np.generic() if value.dtype.kind in "biufc":
            kind = "$numpy" if isinstance(value, np.ndarray) else "$numpy_scalar"
            return {kind: _encode(torch.from_numpy(np.array(value)), path, tensors)}
        case np.str_():
            return str(value)
        case bytes() | io.BytesIO():
            kind, data = (
                ("$bytes", value) if isinstance(value, bytes) else ("$io", value.getvalue())
            )
            return {kind: _encode(np.frombuffer(data, np.uint8), path, tensors)}
        case torch.dtype():
            return {"$dtype": _name_of(value)}
        case Counter():
            return {"$counter": _encode(dict(value), path, tensors)}
        case defaultdict() if value.default_factory in _FACTORIES.values():
            factory = value.default_factory.__name__  # type: ignore[union-attr]
            return {"$defaultdict": _encode(dict(value), path, tensors), "of": factory}
        case Mapping() if not any(isinstance(key, torch.Tensor) for key in value):
            items = [
                [
                    _encode(key, f"{path}/%key{at}", tensors),
                    _encode(item, f"{path}/{_quoted(key)}", tensors),
                ]
                for at, (key, item) in enumerate(value.items())
            ]
            plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
            return dict(items) if plain else {"$items": items}
        case list():
            return [_encode(entry, f"{path}/{at}", tensors) for at, entry in enumerate(value)]
        case tuple():
            return {"$tuple": _encode(list(value), path, tensors)}
        case set():
            return {"$set": _encode(sorted(value, key=repr), path, tensors)}
        case deque():
            return {"$deque": _encode(list(value), path, tensors), "most": value.maxlen}
    kind = "a mapping keyed by tensors" if isinstance(value, Mapping) else type(value).__name__
    raise InputError(
        f"{path}: a snapshot holds tensors, arrays, bytes and JSON-like data, and no pickle, so "
        f"not {kind}. Have its owner's state_dict turn it into those."
    )


def _quoted(key: Any) -> str:
    """HDF5 gives the names "" and "." a meaning of their own."""
    return {"": "%", ".": "%2E"}.get(text := quote(str(key), safe=""), text)


def _decode(value: Any, tensor_at: Callable[[str], torch.Tensor]) -> Any:
    match value:
        case {"$array": path}:
            tensor: Any = tensor_at(path)
            if "accelerator" in value:
                tensor.was_on_accelerator = True
            return tensor
        case {"$counter": counts}:
            return Counter(_decode(counts, tensor_at))
        case {"$defaultdict": items, "of": factory}:
            return defaultdict(_FACTORIES[factory], _decode(items, tensor_at))
        case {"$sparse": encoded}:
            *pieces, layout, coalesced = _decode(encoded, tensor_at)
            entries = torch.sparse_coo_tensor(
                *pieces, is_coalesced=coalesced, check_invariants=True
            )
            return entries.to_sparse(layout=getattr(torch, layout))
        case {"$numpy": encoded}:
            return _decode(encoded, tensor_at).numpy()
        case {"$numpy_scalar": encoded}:
            return _decode(encoded, tensor_at).numpy()[()]
        case {"$bytes": encoded}:
            return _decode(encoded, tensor_at).tobytes()
        case {"$io": encoded}:
            return io.BytesIO(_decode(encoded, tensor_at).tobytes())
        case {"$dtype": name}:
            return getattr(torch, name)
        case {"$items": items}:
            return dict(_decode(items, tensor_at))
        case {"$tuple": entries}:
            return tuple(_decode(entries, tensor_at))
        case {"$set": entries}:
            return set(_decode(entries, tensor_at))
        case {"$deque": entries, "most": most}:
            return deque(_decode(entries, tensor_at), most)
        case dict():
            return {key: _decode(item, tensor_at) for key, item in value.items()}
        case list():
            return [_decode(entry, tensor_at) for entry in value]
    return value


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
