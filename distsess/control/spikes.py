"""What counts as a spike: an update far above the recent peak of the loss or the gradient norm."""

import math
from dataclasses import dataclass

from distsess.control.timeline import Progress, Timeline

FACTOR = 50.0
DECAY = 0.99
WARM_UP = 10
"""Updates that only set the peaks."""

Levels = tuple[float, float]
"""An update's |mean loss| and gradient norm, each times the `batch_weight`."""
NO_LIMITS: Levels = (math.inf, math.inf)


@dataclass(frozen=True)
class Peaks:
    """The highest recent levels. `engine.guard` follows them through a leg, to the same bits."""

    levels: Levels = (0.0, 0.0)
    updates: int = 0

    @property
    def limits(self) -> Levels:
        """What the next update must stay below."""
        loss, norm = (FACTOR * peak or math.inf for peak in self.levels)
        return (loss, norm) if self.updates >= WARM_UP else NO_LIMITS

    def after(self, levels: Levels) -> "Peaks":
        (loss, norm), (new_loss, new_norm) = self.levels, levels
        return Peaks((max(DECAY * loss, new_loss), max(DECAY * norm, new_norm)), self.updates + 1)


def batch_weight(timeline: Timeline, start: Progress, size: int) -> float:
    """Below 1 for a short batch, such as an epoch's last, whose means are that much noisier."""
    return math.sqrt(size / timeline.size(start))
