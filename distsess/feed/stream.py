"""Data that can only be read from front to back, and what can be told of it without reading."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from types import GeneratorType
from typing import Any

import numpy as np

from distsess.errors import InputError, one_line

_MOST_ENTRIES = 10_000  # a longer list holds samples


@dataclass(frozen=True)
class Stream:
    """Each reading gets a new object, so that no epoch depends on what was read before it."""

    name: str
    make: Callable[[], Any]
    first: Iterable[Any]
    """What `make` gave first. It is never read."""

    def __post_init__(self) -> None:
        if isinstance(self.first, Iterator):
            self.new()

    def new(self) -> Any:
        if (made := self.make()) is not self.first:
            return made
        # A copy of a mapped file would be all of it, in memory.
        files = {id(part): part for part in parts_of(made) if isinstance(part, np.memmap)}
        try:
            return copy.deepcopy(made, files)
        except Exception as error:
            raise InputError(
                f"{self.name} is the same {type(made).__name__} at every call, and cannot be "
                f"copied to be read again ({one_line(error)}). Make a new one in each call."
            ) from None

    @property
    def why_replayed(self) -> str | None:
        """Why it cannot be brought back to a place but by reading up to there."""
        if not all(hasattr(self.first, name) for name in ("state_dict", "load_state_dict")):
            return "it has no state_dict and load_state_dict"
        if _has_shuffle_buffer(self.first):
            return "its state_dict leaves out the buffer of shuffle()"
        return None


def set_epoch(data: Any, epoch: int) -> None:
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(data).__mro__):
        # Hugging Face counts from 0, and would reorder the shards even of an unshuffled stream.
        if _has_shuffle_buffer(data):
            data.set_epoch(epoch - 1)
    elif hasattr(data, "set_epoch"):
        data.set_epoch(epoch)


def parts_of(*roots: Any) -> Iterator[Any]:
    """A stream's attributes and variables, and those of the streams and data sets inside it."""
    seen, waiting = dict[int, Any](), list(roots)
    while waiting:
        if id(part := waiting.pop()) in seen:
            continue
        yield seen.setdefault(id(part), part)
        if isinstance(part, GeneratorType):
            values = [
                part.gi_yieldfrom,
                *(part.gi_frame.f_locals.values() if part.gi_frame else ()),
            ]
        elif hasattr(type(part), "__iter__") or hasattr(type(part), "__getitem__"):
            values = list(getattr(part, "__dict__", {}).values())
        else:
            continue
        for value in values:
            if isinstance(value, list | tuple | dict):
                waiting += islice(
                    value.values() if isinstance(value, dict) else value, _MOST_ENTRIES
                )
            else:
                waiting.append(value)


def _has_shuffle_buffer(data: Any) -> bool:
    """In a Hugging Face stream. Checking a few samples could miss that of a seldom drawn source."""
    return any(type(part).__name__ == "BufferShuffledExamplesIterable" for part in parts_of(data))
