"""Finds the samples at fault in a halted update, by trying each one without the others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from torch.nn.modules.batchnorm import _BatchNorm

from distsess.control.commands import Diagnose, Diagnosis
from distsess.control.sums import Sums
from distsess.engine.buffers import KeptBuffers
from distsess.engine.group import Group
from distsess.engine.strategy import Strategy
from distsess.feed.cut import Dealer
from distsess.feed.source import Source

_ORDINARY = 0.05  # of the limits. Above it the level has risen, and large samples are innocent
_SOUND = 1e12  # diverged weights leave some samples just short of overflow, which proves nothing


class Trial(NamedTuple):
    """The |loss| and the gradient norm of a sum over a sample or two."""

    loss: float
    norm: float
    counted: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss + self.norm)

    @property
    def sound(self) -> bool:
        return self.counted != 0 and self.loss + self.norm < _SOUND


class Diagnoser:
    """Every rank makes the same number of trials, in case `measure` holds a collective."""

    def __init__(
        self,
        command: Diagnose,
        strategy: Strategy,
        source: Source,
        still_alive: Callable[[], None],
    ) -> None:
        self._command, self._measurer, self._group = command, strategy.measurer, strategy.group
        self._dealer = Dealer(source, "train")
        self._sharers = Group() if strategy.in_rounds else strategy.group
        """Those among which the samples are shared out."""
        self._norm_of, self._still_alive = strategy.own_norm, still_alive
        self._buffers = KeptBuffers(self._measurer.stored_buffers)
        start = command.start
        samples = source.samples(start, command.size)
        self._positions = {sample: at for at, sample in enumerate(samples, start.position)}

    def diagnosis(self) -> Diagnosis:
        self._group.broadcast_tensors(self._measurer.stored_buffers().values())
        self._buffers.keep()
        self._measurer.train()
        for module in self._measurer.modules():
            if isinstance(module, _BatchNorm):
                module.eval()  # one sample has no statistics of its own
        alone = self._try_each()
        if self._command.cause == "spike":
            return Diagnosis(self._outliers(alone))
        return self._not_finite(alone)

    def _not_finite(self, alone: dict[int, Trial | None]) -> Diagnosis:
        """A sample is named if it fails alone, and again beside one that is known to be sound."""
        suspects = [sample for sample, trial in alone.items() if not (trial and trial.finite)]
        if not suspects:
            return Diagnosis([])
        sound = next((sample for sample, trial in alone.items() if trial and trial.sound), None)
        if sound is None:
            controls = self._command.controls
            others = [*controls, *alone][:6]
            # The pairs are for a task that cannot measure a batch of one.
            groups = [*([c] for c in controls), *pairwise(others)]
            trials = [self._try(group) for group in groups]
            sound = next((g[0] for g, t in zip(groups, trials, strict=True) if t and t.sound), None)
            if sound is None:
                return Diagnosis([], ruined=any(trial and trial.counted for trial in trials))
        paired = {sample: self._try([sample, sound]) for sample in suspects}
        return Diagnosis(sorted(s for s, trial in paired.items() if trial and not trial.finite))

    def _outliers(self, alone: dict[int, Trial | None]) -> list[int]:
        """Those that each make a spike of the batch, if they are few and the rest are ordinary."""
        trials = {sample: trial for sample, trial in alone.items() if trial and trial.finite}
        count = sum(trial.counted for trial in trials.values())
        loss, norm = (limit * count for limit in self._command.limits)
        rest = {s: trial for s, trial in trials.items() if trial.loss < loss and trial.norm < norm}
        explained = (
            2 * len(rest) > len(alone)
            and sum(trial.loss for trial in rest.values()) < _ORDINARY * loss
            and math.hypot(*(trial.norm for trial in rest.values())) < _ORDINARY * norm
        )
        return sorted(trials.keys() - rest.keys()) if explained else []

    def _try_each(self) -> dict[int, Trial | None]:
        samples, group = list(self._positions), self._sharers
        turns = range(group.rank, len(samples) + -len(samples) % group.size, group.size)
        mine = [self._try([samples[turn % len(samples)]]) for turn in turns]
        ranks = group.broadcast(group.gather(mine))
        return {sample: ranks[n % group.size][n // group.size] for n, sample in enumerate(samples)}

    def _try(self, samples: Sequence[int]) -> Trial | None:
        """None if the task raises. The first sample is augmented just as it was in the batch."""
        self._still_alive()  # a large batch may take longer than cluster.timeout
        start, sums = self._command.start, Sums()
        start = replace(start, position=self._positions.get(samples[0], start.position))
        try:
            loss = self._measurer(self._dealer.deal(start, list(samples)), 0, sums, eager=True)
            norm = self._norm_of(loss)
        except Exception:
            return None
        finally:
            self._buffers.put_back()
        if not (count := float(sums["loss"].count)):
            return Trial(0.0, 0.0, 0.0)
        return Trial(abs(float(sums["loss"].total)), norm, count)
