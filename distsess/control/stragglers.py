"""Names a rank whose own work is persistently much slower than the others'."""

from dataclasses import dataclass
from statistics import median

FACTOR = 1.5
"""How much longer it must take, both for a micro-batch and for a sample."""
SHARE = 0.1
"""The part of the wall clock by which its work must exceed theirs, or nobody waits for it."""
STRIKES = 3
"""Periods in a row. A start, a compilation or a hiccup spoils only one or two."""
PULSE_SECONDS = 5.0
"""How often each worker is heard from, at least."""
_SILENCE_SECONDS = 2.5 * PULSE_SECONDS
"""A worker that has missed two pulses may be gone, and is no yardstick."""


@dataclass(frozen=True)
class Effort:
    """One worker's reading and forward passes over one period, without waiting for others."""

    host: str
    process: int
    period: int
    elapsed: float
    seconds: float
    parts: int
    samples: int


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    factor: float


class Stragglers:
    """Knows workers by their processes, since ranks change when they regroup."""

    def __init__(self) -> None:
        self._heard: dict[tuple[str, int], tuple[float, Effort]] = {}
        self._strikes: dict[tuple[str, int], int] = {}
        self._named: set[tuple[str, int]] = set()
        self._named_seats: set[tuple[str, int]] = set()

    def hear(self, rank: int, effort: Effort, now: float) -> Straggler | None:
        """A worker repeats its last period until the next has ended."""
        worker = effort.host, effort.process
        last, self._heard[worker] = self._heard.get(worker), (now, effort)
        if last and last[1] == effort:
            return None
        self._heard = {who: at for who, at in self._heard.items() if now - at[0] < _SILENCE_SECONDS}
        others = [each for _, each in self._heard.values() if each.parts and each is not effort]
        factor = _slowness(effort, others) if others and effort.parts else 0.0
        self._strikes[worker] = self._strikes.get(worker, 0) + 1 if factor >= FACTOR else 0
        seat = effort.host, rank
        if self._strikes[worker] < STRIKES or worker in self._named or seat in self._named_seats:
            return None
        self._named.add(worker)
        self._named_seats.add(seat)
        return Straggler(rank, effort.host, round(factor, 1))


def _slowness(own: Effort, others: list[Effort]) -> float:
    """The lesser of two measures, so that neither more nor larger micro-batches count."""
    if own.seconds / own.elapsed - median(e.seconds / e.elapsed for e in others) < SHARE:
        return 0.0
    a_part = max(median(each.seconds / each.parts for each in others), 1e-6)
    a_sample = max(median(each.seconds / each.samples for each in others), 1e-9)
    return min(own.seconds / own.parts / a_part, own.seconds / own.samples / a_sample)
