"""A hash of what a sample holds, which is the same in every process."""

import array
import io
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import torch
from xxhash import xxh3_64

_PLAIN = {int, float, bool, complex, str, type(None)}
_PRINTABLE = (int, float, Number, date, time, timedelta, UUID, Enum)
_DEEPEST = 32  # a list may hold itself
_DEEPEST_UNORDERED = 3  # each of a graph's nodes may hold the set of all others


def fingerprint(sample: Any, earlier: int = 0) -> int:
    """63 bits that depend on `sample` and on `earlier`, the fingerprint of those before it."""
    return _digest(sample, _DEEPEST, earlier)


def _digest(value: Any, depth: int, earlier: int = 0) -> int:
    digest = xxh3_64(seed=earlier)
    for piece in _pieces(value, depth, {}):
        digest.update(piece)
    return digest.intdigest() >> 1


def _pieces(value: Any, depth: int, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, str):
        yield value.encode(errors="surrogatepass")
    elif isinstance(value, bytes | bytearray):
        yield value
    elif type(value) in (list, tuple) and {*map(type, value)} <= _PLAIN:
        yield ascii(list(value)).encode()
    elif isinstance(value, torch.Tensor) and _is_dense(value):
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    elif isinstance(value, _PRINTABLE):
        yield str(value).encode()
    elif _is_array(value) and not (plain := np.asarray(value)).dtype.hasobject:
        yield plain.tobytes()
    elif depth and value is not None:
        # A stored state gives a named tuple back as a plain one, which `collate` would notice.
        yield b"dict" if type(value) is OrderedDict else type(value).__name__.encode()
        for part in _parts(value, depth - 1, seen):
            yield from _pieces(part, depth - 1, seen)
    yield b";"


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_array(value: Any) -> bool:
    """PIL's images too. Asking the object and not its class would copy their pixels."""
    return hasattr(type(value), "__array_interface__")


def _parts(value: Any, depth: int, seen: dict[int, Any]) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping) and {*map(type, value)} <= _PLAIN:
        return [keys := sorted(value, key=str), *(value[key] for key in keys)]
    if isinstance(value, Set | Mapping):  # whose order may differ between processes
        entries = value.items() if isinstance(value, Mapping) else value
        return sorted(_digest(entry, min(depth, _DEEPEST_UNORDERED)) for entry in entries)
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.is_quantized:
            return value.unbind() if value.is_nested else [value.int_repr()]
        entries = value.detach().to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    if isinstance(value, PurePath):  # its folder may differ between machines
        return [value.name]
    if isinstance(value, io.BytesIO):
        return [value.getvalue()]
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if id(value) in seen:  # as a tree's nodes know their parent
        return []
    seen[id(value)] = value
    return _contents(value)


def _contents(value: Any) -> Sequence[Any]:
    """Of an unknown object, what is public: its other attributes are often caches or handles."""
    kind = type(value)
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, deque | range | memoryview | array.array):
        return [list(value)]
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    names = [name for name in (*getattr(value, "__dict__", ()), *slots) if name[:1] != "_"]
    if names:
        return [getattr(value, name, None) for name in sorted(names)]
    for method in ("to_pylist", "to_numpy", "to_dict"):  # Arrow, pandas, and graphs
        if hasattr(kind, method):
            with suppress(Exception):
                return [getattr(value, method)()]
    return []
