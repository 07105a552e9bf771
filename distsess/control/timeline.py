"""Where each update falls in the data, given the batch sizes."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

from distsess.config.batch_sizes import Schedule
from distsess.config.durations import Clock, Duration

UNKNOWN = 10**15
"""Stands for the length of a stream, whose epoch is taken to go on until it is seen to end."""


@dataclass(frozen=True)
class Progress:
    """The position in the data. A roll-back rewinds it.

    After an epoch's last update it stays in that epoch until the next update begins.
    """

    epoch: int = 1
    update: int = 0
    position: int = 0
    updates: int = 0
    samples: int = 0
    ends_stream: bool = False
    """A stream's epoch has been seen to end here."""

    def after(self, samples: int, updates: int = 1) -> "Progress":
        return Progress(
            self.epoch,
            self.update + updates,
            self.position + samples,
            self.updates + updates,
            self.samples + samples,
        )


@dataclass(frozen=True)
class Timeline:
    samples: int
    sizes: Schedule
    drop_last: bool = False

    @property
    def has_length(self) -> bool:
        return self.samples != UNKNOWN

    def clock(self, at: Progress) -> Clock:
        return Clock(at.updates, at.samples, at.epoch - 1 + self.ends_epoch(at))

    def ends_epoch(self, at: Progress) -> bool:
        return at.ends_stream or self.samples - at.position < self.fewest(at)

    def fewest(self, at: Progress) -> int:
        """The samples that it takes for a batch to start here."""
        return self.size(at) if self.drop_last else 1

    def epoch_updates(self, at: Progress) -> int | None:
        return self.epoch_end(at).update if self.has_length or at.ends_stream else None

    def begun(self, at: Progress) -> Progress:
        """Where the next update starts."""
        return Progress(at.epoch + 1, 0, 0, at.updates, at.samples) if self.ends_epoch(at) else at

    def size(self, at: Progress) -> int:
        """The scheduled size of a batch that starts here."""
        return self.sizes[self._stage(at)][1]

    def batches(self, at: Progress, budget: int | None = None) -> Iterator[tuple[Progress, int]]:
        """The start and size of every batch from here, until `budget` samples are used."""
        left = math.inf if budget is None else budget
        while left > 0:
            at = self.begun(at)
            size = int(min(self.size(at), self.samples - at.position, left))
            yield at, size
            at, left = at.after(size), left - size

    def until(self, at: Progress, *targets: Duration) -> Progress:
        """The first progress from here that reaches any target, found without visiting each."""
        while not any(target.reached(self.clock(at)) for target in targets):
            at = self.begun(at)
            size = min(self.size(at), self.samples - at.position)
            coming = self._stage(at) + 1
            limits = [*targets, *(start for start, _ in self.sizes[coming : coming + 1])]
            if at.position == 0:
                at = self._past_whole_epochs(at, size, limits)
            updates = (self.samples - at.position) // size
            for limit in limits:
                if limit.unit == "updates":
                    updates = min(updates, int(limit.amount) - at.updates)
                elif limit.unit == "samples":
                    updates = min(updates, -((at.samples - int(limit.amount)) // size))
            at = at.after(updates * size, updates)
        return at

    def epoch_end(self, at: Progress) -> Progress:
        return self.until(at, Duration(at.epoch, "epochs"))

    def _stage(self, at: Progress) -> int:
        """Which entry of `sizes` holds for a batch that starts here."""
        if len(self.sizes) == 1:
            return 0
        clock = Clock(at.updates, at.samples, at.epoch - 1)
        return bisect_left(self.sizes, True, key=lambda entry: not entry[0].reached(clock)) - 1

    def _past_whole_epochs(self, at: Progress, size: int, limits: list[Duration]) -> Progress:
        """From the start of an epoch to the start of the one in which a limit is first reached."""
        updates = self.samples // size if self.drop_last else -(-self.samples // size)
        samples = min(updates * size, self.samples)
        done = {"updates": at.updates, "samples": at.samples, "epochs": at.epoch - 1}
        each = {"updates": updates, "samples": samples, "epochs": 1}
        epochs = min((int(end.amount) - done[end.unit] - 1) // each[end.unit] for end in limits)
        return Progress(
            at.epoch + epochs, 0, 0, at.updates + epochs * updates, at.samples + epochs * samples
        )
