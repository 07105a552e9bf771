"""A hash of what a sample holds, which is the same in every process."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

_PLAIN = {int, float, bool, complex, str, type(None)}
_DEEPEST = 12  # a sample may hold a cycle


def fingerprint(sample: Any, earlier: int = 0) -> int:
    """63 bits that depend on `sample` and on `earlier`, the fingerprint of those before it."""
    digest = xxh3_64(seed=earlier)
    for piece in _pieces(sample, _DEEPEST):
        digest.update(piece)
    return digest.intdigest() >> 1


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, str):
        yield value.encode(errors="surrogatepass")
    elif isinstance(value, int | float):
        yield str(value).encode()
    elif isinstance(value, bytes | bytearray):
        yield value
    elif isinstance(value, list | tuple) and {*map(type, value)} <= _PLAIN:
        yield ascii(list(value)).encode()
    elif isinstance(value, torch.Tensor) and _is_dense(value):
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    elif _is_array(value) and not (array := np.asarray(value)).dtype.hasobject:
        yield array.tobytes()
    elif depth:
        for part in _parts(value):
            yield from _pieces(part, depth - 1)
    yield b";"


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_array(value: Any) -> bool:
    """PIL's images too. Asking the object and not its class would copy their pixels."""
    return hasattr(type(value), "__array_interface__")


def _parts(value: Any) -> list[Any]:
    """Of an unknown object, its public attributes: the others are often caches or handles."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Set):  # whose order differs between processes
        return sorted(map(fingerprint, value))
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, torch.Tensor):
        return [value.detach().to_sparse_coo().coalesce().values()] if value.is_sparse else []
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    if not isinstance(value, Mapping):
        value = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return [value[key] for key in sorted(value, key=str)]
