"""Which updates are skipped, and when skipping has to give up."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from distsess.control import spikes
from distsess.control.commands import Diagnose, Diagnosis, Omit, Step, Train
from distsess.control.order import STREAM_HEAD, Order
from distsess.control.plan import Plan
from distsess.control.result import Skip, SkipCause, listed_samples
from distsess.control.state import State
from distsess.control.timeline import Progress

logger = logging.getLogger("distsess")

MOST_SPIKES = 100
"""Past this many skipped spikes, the next ones only warn."""
NEW_LEVEL = 10
"""After this many spikes in a row, the level has changed and the peaks start again."""
_LOOK_AHEAD = 32  # at least this many updates, since a tiny epoch may be all skipped by chance
_CONTROLS = 3

RUINED = (
    "no sample gives a finite loss and gradient, so the weights are at fault and raising "
    "stop.max_skips cannot help. Lower optimizer.lr or set optimizer.clip_norm, and pass --amend "
    "to go on from the last commit, or --fresh to start again."
)


class Skipper:
    def __init__(self, plan: Plan, state: State) -> None:
        self._plan, self._state = plan, state
        self._is_stream = not plan.training.has_length
        """Then a sample is known by its position, where another epoch may have another one."""
        seed = plan.seed if plan.config.batch.shuffle and not self._is_stream else None
        self._order = Order(plan.training.samples, seed)
        self._spikes_let_through = 0

    @property
    def peaks(self) -> spikes.Peaks | None:
        """For the ranks, if they are to halt at a spike."""
        skips = self._plan.config.optimizer.skip_spikes and self._state.faults.spikes < MOST_SPIKES
        return self._state.peaks if skips else None

    def watch(self, start: Progress, steps: list[Step]) -> None:
        """Follows updates that were trained on, and warns of the spikes among them."""
        state = self._state
        for update, step in enumerate(steps, start.update + 1):
            (loss, norm), (loss_limit, norm_limit) = step.levels, state.peaks.limits
            if (excess := max(loss / loss_limit, norm / norm_limit)) >= 1:
                self._warn(f"epoch {start.epoch}, update {update}", excess * spikes.FACTOR)
            state.peaks = state.peaks.after(step.levels)
        if steps:
            state.faults.spikes_in_a_row, state.faults.ruined = 0, False

    def _warn(self, place: str, ratio: float) -> None:
        self._spikes_let_through += 1
        count = self._spikes_let_through
        if count.bit_count() > 1:  # only the 1st, 2nd, 4th, 8th and so on
            return
        advice = (
            f"optimizer.skip_spikes has already skipped its {MOST_SPIKES}"
            if self._plan.config.optimizer.skip_spikes
            else "optimizer.skip_spikes: true would skip it"
        )
        logger.warning(
            "A spike at %s was trained on: its loss or gradient norm is %s times the recent peak. "
            "%s.%s",
            place,
            f"{ratio:,.0f}" if ratio < 1e6 else f"{ratio:.0e}",
            advice,
            f" That makes {count} spikes; not all are shown." if count > 2 else "",
        )

    def around_named(self, leg: Train) -> Train | Omit:
        """The leg up to the first update that holds a named sample, or that update's omission."""
        if self._is_stream or not self._state.faults.named:
            return leg
        batches = self._plan.training.batches(leg.start, leg.sample_budget)
        for done, (start, size) in enumerate(islice(batches, leg.updates)):
            if self._named_in(start, size):
                return replace(leg, updates=done) if done else Omit(start, size)
        return leg

    def diagnose(
        self, start: Progress, size: int, cause: SkipCause, ends_stream: bool = False
    ) -> Diagnose:
        batch, whole = set(self._samples(start, size)), self._plan.samples["train"] or STREAM_HEAD
        # Spread over the set, because bad samples often lie together.
        spread = dict.fromkeys(whole * step // 16 for step in (0, 8, 15, 4, 12, 2, 10, 6, 14))
        others = [s for s in spread if s not in batch and s not in self._state.faults.named]
        weight = spikes.batch_weight(self._plan.training, start, size)
        loss, norm = self._state.peaks.limits
        limits = (loss / weight, norm / weight)
        controls = [-1 - sample if self._is_stream else sample for sample in others[:_CONTROLS]]
        return Diagnose(start, size, cause, controls, limits, ends_stream)

    def refusal(self, command: Diagnose, found: Diagnosis) -> str | None:
        """Why this update may not be skipped."""
        bound = self._plan.config.stop.max_skips
        if (
            command.cause == "spike"
            or self._state.faults.non_finite < bound
            or self._is_known(found)
        ):
            return None
        if found.ruined:
            return f"{_place(command.start)}, {RUINED}"
        on = f" on training {listed_samples(found.samples)}" if found.samples else ""
        return (
            f"{_place(command.start)}, the loss or gradient{on} is not finite, and stop.max_skips "
            f"({bound}) is used up. Raise stop.max_skips; or mend the data, lower optimizer.lr or "
            "set optimizer.clip_norm, and pass --amend."
        )

    def blockage(self, start: Progress) -> str | None:
        """Why the run cannot go on, if named samples leave it nothing to train on from here."""
        timeline = self._plan.training
        ahead = max(_LOOK_AHEAD, timeline.epoch_end(start).update)
        batches = islice(timeline.batches(start), ahead)
        if self._is_stream or not all(self._named_in(*batch) for batch in batches):
            return None
        return (
            f"{_place(start)}, every update ahead would be skipped, because each holds a sample "
            f"at fault (training {listed_samples(self._state.faults.named)}). "
            "Mend the data or lower batch.size, and pass --amend."
        )

    def untrained(self) -> str | None:
        """Why a run at its budget's end has no result."""
        state = self._state
        trained = state.spent.updates - len(state.skipped) - len(state.divergences)
        if trained > 0 or state.stop_request or not state.skipped:
            return None
        named = state.faults.named
        at_fault = f" (at fault: training {listed_samples(named)})" if named else ""
        return (
            f"Every update was skipped, so nothing was trained{at_fault}. "
            "Mend the data and pass --fresh."
        )

    def skip_diagnosed(self, command: Diagnose, found: Diagnosis) -> Skip:
        state, faults = self._state, self._state.faults
        is_known = self._is_known(found)
        faults.named |= dict.fromkeys(found.samples, command.cause)
        faults.ruined = found.ruined
        if command.cause == "spike":
            faults.spikes += 1
            faults.spikes_in_a_row += 1
            if faults.spikes_in_a_row >= NEW_LEVEL:
                state.peaks = spikes.Peaks()
        elif not is_known:
            faults.non_finite += 1
        return self._skip(command.cause, found.samples)

    def _is_known(self, found: Diagnosis) -> bool:
        """A stream's named samples are run again, but use up no more skips than any others."""
        return bool(found.samples) and {*found.samples} <= self._state.faults.named.keys()

    def skip_named(self, command: Omit) -> Skip:
        samples = self._named_in(command.start, command.size)
        return self._skip(self._state.faults.named[samples[0]], samples)

    def _skip(self, cause: SkipCause, samples: list[int]) -> Skip:
        self._state.skipped.append(skip := Skip(self._state.spent.updates + 1, cause, samples))
        return skip

    def rewind(self, peaks: spikes.Peaks) -> None:
        """For a roll-back to weights that had these peaks. Named samples stay named."""
        state = self._state
        state.peaks, state.faults.spikes_in_a_row, state.faults.ruined = peaks, 0, False

    def _samples(self, start: Progress, size: int) -> Iterable[int]:
        return self._order.samples(start.epoch, start.position, size)

    def _named_in(self, start: Progress, size: int) -> list[int]:
        return sorted(self._state.faults.named.keys() & self._samples(start, size))


def _place(start: Progress) -> str:
    return f"At epoch {start.epoch}, update {start.update + 1}"
