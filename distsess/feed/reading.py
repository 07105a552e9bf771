"""One reading of an epoch of a stream, from its beginning or from a bookmark."""

import copy
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch

from distsess.errors import InputError
from distsess.feed.fingerprint import fingerprint
from distsess.feed.seeding import generator_states, seed_generators, set_generator_states
from distsess.feed.stream import Stream, parts_of, set_epoch

PROOF = 32
"""So many samples after a bookmark must come out as before, for it to be believed."""
_END = object()


@dataclass
class Bookmark:
    """A stream's own state and the global generators, just before the sample at `position`."""

    epoch: int
    position: int
    state: Any
    generators: tuple[Any, ...]
    fingerprint: int
    """Of the epoch up to there."""
    drawn: list[int] = field(default_factory=list)
    """The fingerprint of each global generator, one sample later."""
    inner: list[int] = field(default_factory=list)
    """Those of its state and of its own generators, `PROOF` samples later."""


class Reading:
    """To the stream, the global generators are its alone, and were seeded as the epoch began."""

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
        self.epoch, self.resumed_from = epoch, bookmark
        self._stream, self._seed, self._told = stream, seed, told
        self._unfinished: list[Bookmark] = []
        seed_generators("stream", seed, int(training), epoch)
        self._seeded = generator_states()
        if bookmark:
            self._resume(bookmark)
        else:
            self._begin(self._seeded)

    def _begin(self, generators: tuple[Any, ...], bookmark: Bookmark | None = None) -> None:
        self.position, self.fingerprint, self.ended = 0, 0, False
        self._data = data = self._stream.new()
        if self._told:
            seed_generators("epoch", self._seed, self.epoch)
            set_epoch(data, self.epoch)
        if bookmark:
            set_generator_states(self._seeded)
            data.load_state_dict(copy.deepcopy(bookmark.state))
            self.position, self.fingerprint = bookmark.position, bookmark.fingerprint
        set_generator_states(generators)
        self._samples = iter(data)
        self._generators = generator_states()

    @property
    def steps(self) -> int:
        """Finding the end is one too."""
        return self.position + self.ended

    def up_to(self, end: int) -> Iterator[Any]:
        """The samples before this position. Nothing else may draw until the last has been taken."""
        set_generator_states(self._generators)
        while self.position < end and not self.ended:
            sample = next(self._samples, _END)
            self.ended = sample is _END
            self.fingerprint = fingerprint("the end" if self.ended else sample, self.fingerprint)
            if not self.ended:
                self.position += 1
                self._follow_bookmarks()
                yield sample
        self._generators = generator_states()

    def bookmark(self) -> Bookmark:
        """It is complete once `PROOF` more samples have been read."""
        set_generator_states(self._generators)  # which the state may hold
        state = copy.deepcopy(self._data.state_dict())
        bookmark = Bookmark(self.epoch, self.position, state, self._generators, self.fingerprint)
        self._unfinished.append(bookmark)
        return bookmark

    def _resume(self, bookmark: Bookmark) -> None:
        """What a stream draws as it begins, such as its epoch's order, needs the epoch's seed.

        That is right only if the generator has not been drawn on since, and so ends as it did.
        """
        choices = zip(bookmark.generators, self._seeded, strict=True)
        for generators in product(
            *([kept] if kept == new else [kept, new] for kept, new in choices)
        ):
            self._begin(generators, bookmark)
            list(self.up_to(bookmark.position + 1))
            if [*map(fingerprint, self._generators)] == bookmark.drawn:
                return
        raise InputError("other draws followed")

    def _follow_bookmarks(self) -> None:
        """A long buffer or a draw for each file would hide a wrong state from the next samples."""
        for bookmark in self._unfinished:
            if self.position == bookmark.position + 1:
                bookmark.drawn = [*map(fingerprint, generator_states())]
        while self._unfinished and self.position == self._unfinished[0].position + PROOF:
            self._unfinished.pop(0).inner = self._inner()
        if (used := self.resumed_from) and self.position == used.position + PROOF:
            state, generators = self._inner()
            if generators != used.inner[1]:
                raise InputError("it leaves out a random generator")
            if state != used.inner[0]:
                raise InputError("another state followed")

    def _inner(self) -> list[int]:
        drawn = generator_states()
        try:
            state = _comparable(self._data.state_dict())
        except Exception:  # as it does at the next bookmark, which gives them up
            state = None
        set_generator_states(drawn)
        own = map(_generator_state, parts_of(self._data, self._samples))
        return [fingerprint(state), fingerprint({fingerprint(s) for s in own if s is not None})]


def _comparable(state: Any) -> Any:
    """Without a Hugging Face stream's, which tells one place otherwise once it has been loaded."""
    if isinstance(state, Mapping):
        is_theirs = "examples_iterable" in state
        return None if is_theirs else {key: _comparable(part) for key, part in state.items()}
    if isinstance(state, list | tuple) and state and isinstance(state[0], Mapping):
        return [*map(_comparable, state)]
    return state


def _generator_state(value: Any) -> Any:
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.get_state() if isinstance(value, np.random.RandomState | torch.Generator) else None
