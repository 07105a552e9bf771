"""Cuts a batch into micro-batches and deals them to ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distsess.control.timeline import Progress, Timeline
from distsess.feed.source import Source


class DealtBatch(NamedTuple):
    """A global batch, as one rank holds it."""

    start: Progress
    size: int
    parts: int
    """Micro-batches over all ranks."""
    mine: dict[int, Any]
    """This rank's micro-batches by index."""
    idle: bool = False
    """This rank has no share, and `mine` repeats another's so that collectives line up."""
    holders: Sequence[int] = (0,)
    """The rank that has each micro-batch."""
    offsets: Sequence[Sequence[int]] = ()
    """Where each micro-batch's samples stand in the batch."""
    idlers: Sequence[int] = ()
    """All the ranks that are `idle`."""
    padding: int = 0
    """How often this rank repeats a micro-batch, to run as many as any other."""
    ends_stream: bool = False

    @property
    def turns(self) -> list[tuple[int, bool]]:
        """Each micro-batch that this rank runs, and whether it counts."""
        own = [(part, not self.idle) for part in self.mine]
        return own + [(part, False) for part, _ in own[:1] * self.padding]


@dataclass(frozen=True)
class Dealer:
    """Reads one rank's share of a source's batches."""

    source: Source
    purpose: Literal["train", "evaluate", "predict"]
    micro_size: int | None = None
    rank: int = 0
    workers: int = 1
    smallest_part: int = 1
    in_rounds: bool = False
    """Micro-batch p goes to rank p % n, and every rank runs one in each round."""

    def __getitem__(self, place: tuple[Progress, int]) -> DealtBatch:
        start, size = place
        return self.deal(start, self.source.samples(start, size))

    def read(
        self, timeline: Timeline, start: Progress, budget: int | None, count: int
    ) -> Iterator[DealtBatch]:
        """The batches at `Source.places`. Training settles for itself, since it may halt."""
        for place in self.source.places(timeline, start, budget, count):
            batch = self[place.start, place.size]
            if self.purpose != "train":
                self.source.settle(place.start.position + place.size)
            yield batch._replace(ends_stream=True) if place.ends_stream else batch

    def deal(self, start: Progress, samples: list[int]) -> DealtBatch:
        size, workers, training = len(samples), self.workers, self.purpose == "train"
        parts = count_parts(size, self.micro_size, workers, self.smallest_part)
        may_reorder = parts > 1 and self.purpose != "predict"
        offsets = cut(size, parts, self.source.lengths(start, samples) if may_reorder else None)
        if self.in_rounds:
            holders = [part % workers for part in range(parts)]
        else:
            # Evaluation rotates the shares, so that small batches still keep every rank busy.
            turn = 0 if training else start.updates
            holders = [(part * workers // parts - turn) % workers for part in range(parts)]
        indices = [part for part, holder in enumerate(holders) if holder == self.rank]
        all_run = training or self.in_rounds
        idle = all_run and not indices
        mine = {
            i: self.source.load(start, samples, i, offsets[i]) for i in ([0] if idle else indices)
        }
        idlers = sorted({*range(workers)} - {*holders}) if all_run else ()
        padding = holders.count(0) - len(mine) if self.in_rounds else 0
        return DealtBatch(start, size, parts, mine, idle, holders, offsets, idlers, padding)


def count_parts(size: int, micro_size: int | None, workers: int, smallest: int = 1) -> int:
    """With `micro_size` set, the number of workers plays no part."""
    wanted = -(-size // micro_size) if micro_size else workers
    return max(1, min(wanted, size // smallest))


def cut(size: int, parts: int, lengths: Sequence[int] | None = None) -> list[Sequence[int]]:
    """Offsets into the batch, in parts whose sizes differ by at most one."""
    if lengths is not None:
        # Longest first, dealt back and forth, so that every part costs about the same.
        dealt: list[list[int]] = [[] for _ in range(parts)]
        for turn, offset in enumerate(sorted(range(size), key=lambda at: -int(lengths[at]))):
            lap, seat = divmod(turn, parts)
            dealt[-1 - seat if lap % 2 else seat].append(offset)
        return list(dealt)
    return [share(size, part, parts) for part in range(parts)]


def share(count: int, rank: int, workers: int) -> range:
    """A rank's consecutive share of `count` things. Rank 0 always has the first."""
    return range(-(-count * rank // workers), -(-count * (rank + 1) // workers))
