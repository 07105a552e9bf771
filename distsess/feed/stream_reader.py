"""Brings a stream to any position, and proves that it gives there what it gave before.

A *mark* is the fingerprint of an epoch up to some step. A reading that passes one must match it.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distsess.control.order import STREAM_HEAD
from distsess.control.timeline import Progress
from distsess.errors import InputError, one_line
from distsess.feed.fingerprint import fingerprint
from distsess.feed.reading import PROOF, Bookmark, Reading
from distsess.feed.seeding import borrowed_generators
from distsess.feed.stream import Stream

logger = logging.getLogger("distsess")

UNREPEATABLE = "does not repeat itself"
SEED_IT = (
    "Seed any generator of your own and any shuffle(), make any stream inside it anew in each call "
    "of dataset(), and keep the data as they are."
)
_SECONDS_BETWEEN_SIGNS = 0.5
_SEEKING = -1
_COSTLY_SECONDS, _PAUSE = 0.02, 50
"""A bookmark that takes longer is followed by so many times that without one."""


@dataclass(frozen=True)
class Rank:
    """What reading a stream needs of the rank that does it. The defaults are for one alone."""

    number: Callable[[], int] = lambda: 0
    each_ranks: Callable[[int], list[int]] = lambda own: [own]
    still_alive: Callable[[], None] = lambda: None
    check_storable: Callable[[Any], None] = lambda state: None


class StreamReader:
    def __init__(self, stream: Stream, seed: int, rank: Rank, training: bool, told: bool) -> None:
        """If `told`, the stream hears of each epoch. Only in `training` are bookmarks taken."""
        self._stream, self._seed, self._rank = stream, seed, rank
        self._training, self._told = training, told
        self._why_replayed = stream.why_replayed
        self._reading: Reading | None = None
        self._held: list[Any] = []
        """The last samples read: those that may yet be asked for."""
        self._marks: dict[tuple[int, int], int] = {}
        """By epoch and step."""
        self._bookmark: Bookmark | None = None
        self._unproven: list[Bookmark] = []
        """Later ones, with too few samples after them so far."""
        self._next_bookmark = 0.0
        self._restored: list[list[int]] = []
        """The marks of a cursor that has been loaded and not yet gone to."""
        self._may_differ = self._is_seeking = False

    def go_to(self, start: Progress) -> None:
        """All ranks call it together."""
        reading, restored = self._reading, {(e, steps): mark for e, steps, mark in self._restored}
        # After an amendment the old marks may only prove the bookmark, and bind nothing.
        if self._may_differ:
            self._marks.clear()
        self._marks |= restored
        if not (reading and reading.epoch == start.epoch and self._first_held <= start.position):
            self._is_seeking = True
            try:
                self._seek(start)
            finally:
                self._is_seeking = False
        if self._may_differ:
            self._marks.clear()
        self._restored, self._may_differ = [], False
        self._draw_level()

    def _draw_level(self) -> None:
        """After a regrouping, one rank may have a long replay, and another may have read ahead."""
        reading = self._reading
        assert reading
        while _SEEKING in (steps := self._rank.each_ranks(reading.steps)):
            self._rank.still_alive()
        self._held += self._read(reading, max(steps), reading.position)

    def read_to(self, position: int) -> int:
        """Returns how far it has read, which is short of `position` only at the epoch's end.

        All ranks call it together, since those with other batches could wait for ever.
        """
        reading = self._reading
        assert reading, "go_to comes first"
        # The last one was read only to look ahead, so no batch has had it yet.
        self._held += self._read(reading, position, reading.position, self._held[-1:])
        found = self._rank.each_ranks(reading.fingerprint)
        if others := [rank for rank, each in enumerate(found) if each != found[0]]:
            raise InputError(
                f"{self._stream.name} {UNREPEATABLE}: within {reading.position:,} samples of epoch "
                f"{reading.epoch}, rank {others[0]} read others than rank 0. Every worker reads "
                "all of a stream and takes its own share, so do not split it by rank, and seed any "
                "generator of your own."
            )
        return reading.position

    def sample(self, number: int) -> Any:
        """By its position in the epoch. -1, -2 and so on are the first epoch's first samples."""
        if number < 0:
            return self._head[-1 - number]
        assert number >= self._first_held, "it has been let go of"
        return self._held[number - self._first_held]

    def take_bookmark(self) -> None:
        """All ranks call it together, so that they hold the same cursor."""
        reading, began = self._reading, time.monotonic()
        if not (self._training and reading):
            return
        is_due = reading.position and not self._why_replayed and began >= self._next_bookmark
        if not all(self._rank.each_ranks(int(is_due))):
            return
        try:
            bookmark = reading.bookmark()
            self._rank.check_storable(bookmark.state)
        except Exception as error:
            self._give_up_bookmarks(f"its state_dict cannot be stored ({one_line(error)})")
        else:
            self._unproven.append(bookmark)
        if (cost := time.monotonic() - began) > _COSTLY_SECONDS:
            self._next_bookmark = began + _PAUSE * cost

    def settle(self, position: int) -> None:
        """Nothing before `position` will be asked for again, unless the run goes back."""
        if reading := self._reading:
            del self._held[: max(0, position - self._first_held)]
            latest = min(position - 1, reading.position - PROOF)
            while self._unproven and self._unproven[0].position <= latest:
                self._bookmark = self._unproven.pop(0)

    def state_dict(self) -> dict[str, Any]:
        """The cursor. Its marks may lie ahead of the run's position, but never its bookmark."""
        marks = self._restored
        if not marks and (reading := self._reading):
            early = [[*at, mark] for at, mark in self._marks.items() if at <= (1, STREAM_HEAD)]
            marks = [*early, [reading.epoch, reading.steps, reading.fingerprint]]
        cursor = {"marks": marks, "bookmark": self._bookmark and vars(self._bookmark)}
        # A worker that copies it before the stream is opened must know of the amendment too.
        return cursor | ({"may_differ": True} if self._may_differ else {})

    def load_state_dict(self, cursor: dict[str, Any] | None, amended: bool) -> None:
        """Reads nothing yet: weights are often restored only to be evaluated."""
        if not cursor or (amended and not self._training):
            cursor = {"marks": [], "bookmark": None}
        self._restored = cursor["marks"]
        self._may_differ = (amended and self._training) or "may_differ" in cursor
        self._bookmark, self._unproven = cursor["bookmark"] and Bookmark(**cursor["bookmark"]), []

    @property
    def _first_held(self) -> int:
        return self._reading.position - len(self._held) if self._reading else 0

    @cached_property
    def _head(self) -> list[Any]:
        reading = self._new_reading(1)
        samples = self._read(reading, STREAM_HEAD, 0)
        self._marks[1, reading.steps] = reading.fingerprint
        return samples

    def _seek(self, start: Progress) -> None:
        left, self._reading, self._held, self._unproven = self._reading, None, [], []
        if left and not self._may_differ:
            self._marks[left.epoch, left.steps] = left.fingerprint
        marked = [steps for epoch, steps, _ in self._restored if epoch == start.epoch]
        proof = max(marked, default=0) if self._training else 0
        if proof and self._opens_at_bookmark(start, proof):
            return
        self._bookmark = None
        if self._may_differ:
            self._marks.clear()
            proof = 0
        if self._training and not (left or (proof and self._why_replayed)):
            # Reading the beginning twice shows most faults now, and not at the first resume.
            head = len(self._head)
            self._try_a_bookmark()
            if start.epoch == 1:
                proof = max(proof, head)
            else:
                self._read(self._new_reading(1), head, head)
        self._replay(start, proof)

    def _try_a_bookmark(self) -> None:
        """A state may stay in a part that later readings share, and then they differ."""
        if self._why_replayed:
            return
        with suppress(Exception):  # any other fault of the state only costs a replay
            list((reading := self._new_reading(1)).up_to(1))
            bookmark = reading.bookmark()
            list(reading.up_to(2))
            self._new_reading(1, bookmark)

    def _opens_at_bookmark(self, start: Progress, proof: int) -> bool:
        bookmark = self._bookmark
        if self._why_replayed or not (bookmark and bookmark.epoch == start.epoch):
            return False
        try:
            self._open(start, proof, bookmark)
        except Exception as error:
            self._rank.each_ranks(_SEEKING)  # if a peer was lost, the bookmark is not to blame
            if not self._may_differ:
                how = "other samples followed" if UNREPEATABLE in str(error) else one_line(error)
                self._give_up_bookmarks(f"its state_dict did not bring it back ({how})")
            return False
        return True

    def _replay(self, start: Progress, proof: int) -> None:
        name, why, began = self._stream.name, self._why_replayed, time.monotonic()
        is_noted = self._training and (why or self._may_differ)
        if is_noted and start.position:
            since = why or "the recipe was amended"
            logger.info("Replaying %s samples of %s, since %s.", f"{start.position:,}", name, since)
        elif is_noted and not start.updates:
            logger.info(
                "A resume or roll-back will replay %s up to its place, since %s.", name, why
            )
        self._open(start, proof)
        if is_noted and start.position:
            logger.info("The replay took %.1f s.", time.monotonic() - began)

    def _open(self, start: Progress, proof: int, bookmark: Bookmark | None = None) -> None:
        reading = self._new_reading(start.epoch, bookmark)
        self._check(reading)
        self._held = self._read(reading, max(start.position, proof), start.position)
        self._reading = reading

    def _new_reading(self, epoch: int, bookmark: Bookmark | None = None) -> Reading:
        self._rank.still_alive()
        return Reading(self._stream, self._seed, epoch, self._training, self._told, bookmark)

    def _read(
        self, reading: Reading, end: int, wanted: int, waiting: Sequence[Any] = ()
    ) -> list[Any]:
        """The samples before `end` but not `wanted`. Reading must not change those `waiting`."""
        if reading.position >= end or reading.ended:
            return []
        samples, sign = list[Any](), time.monotonic()
        watched = [(sample, fingerprint(sample)) for sample in waiting]
        for sample in reading.up_to(end):
            self._check(reading)
            if reading.position > wanted:
                if not samples and reading.position < end:
                    watched.append((sample, fingerprint(sample)))
                samples.append(sample)
            elif (now := time.monotonic()) > sign + _SECONDS_BETWEEN_SIGNS:
                sign = now
                with borrowed_generators():
                    self._rank.still_alive()  # a replay may take longer than cluster.timeout
                if self._is_seeking:
                    self._rank.each_ranks(_SEEKING)
        self._check(reading)
        if any(fingerprint(sample) != earlier for sample, earlier in watched):
            raise InputError(
                f"{self._stream.name} changes a sample after it has given it, so a batch would "
                "hold other samples than were read. Yield a copy."
            )
        return samples

    def _check(self, reading: Reading) -> None:
        here = reading.epoch, reading.steps
        is_short = reading.ended and any(at[0] == here[0] and at > here for at in self._marks)
        if not is_short and self._marks.get(here, reading.fingerprint) == reading.fingerprint:
            return
        remedy = (
            "Have its state_dict hold all that decides the next samples, or remove that method."
            if reading.resumed_from
            else SEED_IT
        )
        raise InputError(
            f"{self._stream.name} {UNREPEATABLE}: the first {reading.position:,} samples of epoch "
            f"{reading.epoch} {'are all that it has now' if is_short else 'differ from before'}. "
            f"{remedy} To go on with the stream as it now is, pass --amend."
        )

    def _give_up_bookmarks(self, why: str) -> None:
        self._why_replayed, self._bookmark, self._unproven = why, None, []
        if self._rank.number() == 0:
            logger.warning("To get back to a place, %s is replayed: %s.", self._stream.name, why)
