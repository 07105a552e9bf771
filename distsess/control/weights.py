"""A replica's state in host memory: what the engine hands to the store."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Lender = Callable[[str, int], Bytes]
"""Gives this many uninitialised bytes for a part of the state."""
Share = Callable[[str, tuple[int, ...], bool | None], range | None]
"""Which rows of a stored tensor this rank holds, or None for all of it.

It is given the name, the shape, and whether it was stored in shards, which is None if nothing was.
"""

_STAND_INS = {"bfloat": "uint16", "complex32": "uint32", "float8": "uint8", "float4": "uint8"}
_ALIGNMENT = 64


@dataclass(eq=False, slots=True)
class Array:
    """A tensor, or some consecutive rows of one."""

    data: NDArray[Any]
    dtype: str
    """torch's name for it."""
    rows: tuple[int, int] | None = None
    """For a shard: its first row, and the whole tensor's number of rows."""
    frozen: bool = False
    """It is not expected to change. Only its content can show that it has not."""

    @property
    def first_row(self) -> int | None:
        return self.rows[0] if self.rows else None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return (self.rows[1], *self.data.shape[1:]) if self.rows else self.data.shape

    @property
    def bytes(self) -> Bytes:
        return self.data.reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Weights:
    structure: dict[str, Any]
    """Each part of the state as JSON, with `{"$array": name}` for a tensor."""
    arrays: Mapping[str, Array]
    """A name begins with its part's. Tied tensors are one object under several names."""

    def sha256(self) -> str:
        """Of the model's bytes, in name order. The tensors must be whole."""
        digest = hashlib.sha256()
        for _, entry in sorted(self.structure["model"].items()):
            if isinstance(entry, dict) and "$array" in entry:
                digest.update(self.arrays[entry["$array"]].data.data)
        return digest.hexdigest()


def part_of(name: str) -> str:
    return name.partition("/")[0]


def new_memory(part: str, size: int) -> Bytes:
    return np.empty(size, np.uint8)


def empty_arrays(
    layouts: Sequence[tuple[Sequence[int], str]], part: str, lend: Lender = new_memory
) -> list[NDArray[Any]]:
    """One for each shape and type, side by side in one loan."""
    starts, end = [], 0
    for shape, dtype in layouts:
        starts.append(end)
        end += -(-math.prod(shape) * _held_as(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT
    memory = lend(part, end)
    return [
        np.ndarray(shape, _held_as(dtype), memory, start)
        for (shape, dtype), start in zip(layouts, starts, strict=True)
    ]


def hollow_array(shape: tuple[int, ...], dtype: str) -> Array:
    """Zeros that take no memory."""
    zero = np.zeros(1, _held_as(dtype))
    return Array(np.ndarray(shape, zero.dtype, zero, strides=[0] * len(shape)), dtype)


@cache
def _held_as(dtype: str) -> np.dtype[Any]:
    """A type that NumPy lacks is held as unsigned integers of its width."""
    return np.dtype(next((v for kind, v in _STAND_INS.items() if dtype.startswith(kind)), dtype))
