"""Data that can only be read from front to back, and one reading of an epoch of it."""

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from distsess.errors import InputError, one_line
from distsess.feed.fingerprint import fingerprint
from distsess.feed.seeding import generator_states, seed_generators

_END = object()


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
        try:
            return copy.deepcopy(made)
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
        if _has_shuffle_buffer(self.first, set()):
            return "its state_dict leaves out the buffer of shuffle()"
        return None

    def head(self, count: int, seed: int) -> list[Any]:
        """Its first samples, without `set_epoch`."""
        return list(islice(Reading(self, seed, epoch=1), count))


def _set_epoch(data: Any, epoch: int) -> None:
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(data).__mro__):
        # Hugging Face counts from 0, and would reorder the shards even of an unshuffled stream.
        if _has_shuffle_buffer(data, set()):
            data.set_epoch(epoch - 1)
    elif hasattr(data, "set_epoch"):
        data.set_epoch(epoch)


def _has_shuffle_buffer(part: Any, seen: set[int]) -> bool:
    """In a Hugging Face stream. Checking a few samples could miss that of a seldom drawn source."""
    if isinstance(part, list | tuple):
        parts = [each for each in part[:10_000] if hasattr(each, "load_state_dict")]
    elif hasattr(part, "load_state_dict") and id(part) not in seen:
        seen.add(id(part))
        parts = list(getattr(part, "__dict__", {}).values())
    else:
        return False
    return type(part).__name__ == "BufferShuffledExamplesIterable" or any(
        _has_shuffle_buffer(each, seen) for each in parts
    )


def _generator_state(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.get_state() if isinstance(value, np.random.RandomState | torch.Generator) else None


@dataclass
class Bookmark:
    """A stream's own state, from just before the sample at `position`."""

    epoch: int
    position: int
    state: Any
    fingerprint: int = 0
    """Of the epoch up to and with that sample."""
    generators: int = 0
    own_generators: int = 0
    """The fingerprints of the global generators and of the stream's, once that sample was read."""


class Reading:
    """An iterator over one epoch. Each step is seeded from its position, and is fingerprinted."""

    def __init__(
        self,
        stream: Stream,
        seed: int,
        epoch: int,
        training: bool = False,
        told: bool = False,
        bookmark: Bookmark | None = None,
    ) -> None:
        """With a `bookmark`, it begins after that one's sample."""
        self.epoch, self.is_resumed = epoch, bookmark is not None
        self._stream, self._seed, self._told = stream, seed, told
        self._key = "stream", seed, int(training), epoch
        self._unfinished: Bookmark | None = None
        self._begin(bookmark)
        if bookmark:
            self.position = bookmark.position
            next(self, None)
            if fingerprint(generator_states()) != bookmark.generators:
                # It draws as it begins, such as its epoch's order, and so needs that first seed.
                self._begin(bookmark)
                next(self, None)
            # Its next draw may be far off, as for the next file, so the samples would not show it.
            if self._own_generators() != bookmark.own_generators:
                raise InputError("it leaves out a random generator")
            self.position, self.fingerprint = bookmark.position + 1, bookmark.fingerprint

    def _begin(self, bookmark: Bookmark | None) -> None:
        self.position, self.fingerprint, self.ended = 0, 0, False
        self._data = data = self._stream.new()
        if self._told:
            seed_generators("epoch", self._seed, self.epoch)
            _set_epoch(data, self.epoch)
        if bookmark:
            seed_generators(*self._key)
            data.load_state_dict(copy.deepcopy(bookmark.state))
        seed_generators(*self._key)
        self._samples = iter(data)

    @property
    def steps(self) -> int:
        """Finding the end is one too."""
        return self.position + self.ended

    def __iter__(self) -> "Reading":
        return self

    def __next__(self) -> Any:
        if self.ended:
            raise StopIteration
        seed_generators(*self._key, self.position)
        sample = next(self._samples, _END)
        self.ended = sample is _END
        self.fingerprint = fingerprint("the end" if self.ended else sample, self.fingerprint)
        if self.ended:
            raise StopIteration
        self.position += 1
        if bookmark := self._unfinished:
            bookmark.fingerprint, self._unfinished = self.fingerprint, None
            bookmark.generators = fingerprint(generator_states())
            bookmark.own_generators = self._own_generators()
        return sample

    def _own_generators(self) -> int:
        """Those among its attributes, and among the variables of its `__iter__`."""
        frame = getattr(self._samples, "gi_frame", None)
        owned = [
            *getattr(self._data, "__dict__", {}).values(),
            *(frame.f_locals if frame else {}).values(),
        ]
        return fingerprint(
            {fingerprint(state) for state in map(_generator_state, owned) if state is not None}
        )

    def bookmark(self) -> Bookmark:
        """It is complete once another sample has been read."""
        state = copy.deepcopy(self._data.state_dict())
        self._unfinished = self._unfinished or Bookmark(self.epoch, self.position, state)
        return self._unfinished
