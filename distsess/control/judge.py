"""Steering: windows of readings, verdicts, promotion and annealing, and when to roll back."""

import math
from dataclasses import replace
from typing import Any

from distsess.config.durations import Duration
from distsess.control.commands import Step, joined_rows, whole_pass
from distsess.control.criterion import Criterion, check_pairs
from distsess.control.events import Cause, Event, Validated
from distsess.control.plan import UNAVERAGED, Plan
from distsess.control.reporter import Reporter
from distsess.control.result import Rollback
from distsess.control.state import Centre, State, Window
from distsess.control.stoppers import budget_ends, out_of_patience
from distsess.control.timeline import Progress
from distsess.errors import InputError, RunError


class Judge:
    def __init__(
        self, plan: Plan, state: State, criterion: Criterion, reporter: Reporter, base_rate: float
    ) -> None:
        self._plan, self._state, self._criterion = plan, state, criterion
        self._reporter, self._base_rate = reporter, base_rate
        self._config = plan.config.validation
        self._centre_rows: dict[str, Any] = {}
        self._last_pass: Progress | None = None
        if state.window and state.progress.updates < state.window.first:
            # The budget may have changed. Not later, when a lost rank 0's leg may have reached it.
            state.window = next_window(plan, state)

    @property
    def _window(self) -> Window:
        if self._state.window is None:
            self._state.window = next_window(self._plan, self._state)
        return self._state.window

    def next_stop(self) -> int:
        """The update of progress at which training must next pause for the window."""
        return max(self._window.first, self._state.progress.updates + 1)

    def needs_centre(self) -> bool:
        return self._window.centre is None and self._state.progress.updates == self._window.middle

    def take_centre(self) -> None:
        state = self._state
        self._window.centre = Centre(state.current, state.progress, peaks=state.peaks)

    def split_to_read(self) -> str | None:
        """What must be evaluated before training goes on."""
        window, now = self._window, self._state.progress.updates
        if not self._plan.validates or len(window.readings) > now - window.first:
            return None
        if window.centre and now == window.middle:
            implied = ["train"] * self._config.require_train + [UNAVERAGED] * self._config.average
            for split in (*self._config.monitor, *implied):
                if split not in window.centre.metrics and split != self._config.split:
                    return split
        return self._config.split

    def lacking(self) -> tuple[int, str] | None:
        """Earlier weights that must be evaluated again: their key, and the split."""
        if self._state.candidate and (split := self._split_to_reread()):
            return self._state.candidate.key, split
        centre = self._lost_rows()
        return (centre.key, self._config.split) if centre else None

    def take_pass(self, split: str, batches: list[Step]) -> str | None:
        """Takes the evaluation that was wanted first. Returns what has diverged, if anything."""
        if self._split_to_reread():
            self._reread(split, batches)
        elif centre := self._lost_rows():
            self._centre_rows = joined_rows(batches)
            centre.has_rows = bool(self._centre_rows)
        elif self.split_to_read():
            return self._read(split, batches)
        else:
            self._state.test = self._reporter.metrics(whole_pass(batches))
        return None

    def _read(self, split: str, batches: list[Step]) -> str | None:
        window, criterion, summarize = self._window, self._criterion, self._reporter.metrics
        metrics = summarize(sums := whole_pass(batches))
        at_centre = window.centre if self._state.progress.updates == window.middle else None
        if at_centre:
            at_centre.metrics[split] = metrics
        if split != self._config.split:
            return None
        if not math.isfinite(reading := criterion.reading(metrics)):
            if not sums["loss"].count and not self._state.candidate:
                raise InputError(
                    f"validation.metric: nothing in the {split} data counts towards the "
                    f"{self._config.metric}. Check its labels, and pass --amend."
                )
            return f"the {split} {self._config.metric} is {reading}"
        self._last_pass = Progress().after(sum(batch.samples for batch in batches), len(batches))
        check_pairs(self._config, len(batches))
        window.readings.append(reading)
        if at_centre:
            at_centre.batch_values = self._batch_values(batches)
            self._centre_rows = {name: sums[name] for name in batches[0].rows}
            at_centre.has_rows = bool(self._centre_rows)
        return None

    def _lost_rows(self) -> Centre | None:
        """The centre, if its rows went with an earlier process. No commit holds them."""
        centre = self._state.window and self._state.window.centre
        return centre if centre and centre.has_rows and not self._centre_rows else None

    def _split_to_reread(self) -> str | None:
        """What the candidate must be evaluated on, once an amendment has voided its value."""
        best = self._state.candidate
        if not (best and best.value is None and self._plan.validates):
            return None
        needs_train = self._config.require_train and "train" not in best.metrics
        return "train" if needs_train else self._config.split

    def _reread(self, split: str, batches: list[Step]) -> None:
        best, summarize = self._state.candidate, self._reporter.metrics
        assert best
        best.metrics[split] = summarize(whole_pass(batches))
        if split == self._config.split:
            if not math.isfinite(reading := self._criterion.reading(best.metrics[split])):
                raise RunError(
                    f"Under the amended recipe, the candidate's {split} {self._config.metric} is "
                    f"{reading}. Mend the data, and pass --amend."
                )
            best.value, best.batch_values = reading, self._batch_values(batches)

    def _batch_values(self, batches: list[Step]) -> list[float]:
        paired = batches if self._config.confidence else []
        return [
            self._criterion.reading(self._reporter.metrics(whole_pass([batch]))) for batch in paired
        ]

    def close_here(self) -> None:
        """Judges the present weights by one reading, for a run that ends without notice."""
        now = self._state.progress.updates
        if self._state.judged != self._state.current and self._window.last != now:
            self._state.window = Window(now, now, closing=True)

    def meet_end_of_stream(self) -> None:
        """It comes without notice, so a point that lies there gets a window of one reading."""
        state, now = self._state, self._state.progress
        self.refresh_rate()
        if now.updates >= self._window.first:
            return
        # After a roll-back the candidate's own point is not visited again.
        point = _point_after(self._plan, replace(now, ends_stream=False))
        is_here = (
            point.reached(self._plan.training.clock(now)) and now.updates > state.settled.updates
        )
        state.window = Window(now.updates, now.updates) if is_here else None

    def is_due(self) -> bool:
        window = self._window
        complete = self._state.progress.updates == window.last and not self.split_to_read()
        return complete and window.centre is not None

    def verdict(self) -> list[Event]:
        state, window = self._state, self._window
        centre, index = window.centre, _window_index(self._plan, state)
        assert centre
        centre.point = state.settled = state.progress
        state.judged, state.window = state.current, None
        if not self._plan.validates:
            state.candidate, state.test = centre, None
            return []
        centre.value = float(self._criterion.statistic(list(window.readings)))
        if not math.isfinite(centre.value):
            raise RunError(f"validation.statistic gave {centre.value} for {window.readings}")
        if improved := self._criterion.beats(centre, state.candidate):
            state.candidate, state.misses, state.test = centre, 0, None
        elif not window.closing:
            state.misses += 1
        return [self._announce(window.readings, centre, improved, index)]

    def wants_to_leave_plateau(self) -> bool:
        state = self._state
        return bool(state.candidate) and out_of_patience(self._plan, state) and self.may_roll_back()

    def admit_divergence(self, what: str) -> None:
        """Fails unless it can be rolled back: bad weights cannot be skipped as an update can."""
        at = self._state.progress
        if obstacle := self.obstacle_at(at.updates):
            raise RunError(
                f"At epoch {at.epoch}, update {at.update}, {what}, {obstacle}. Mend the data, "
                "lower optimizer.lr or set optimizer.clip_norm, and pass --amend."
            )
        self._state.divergences.append(at.updates)

    def obstacle_at(self, updates: int) -> str | None:
        """Why a divergence at this update of progress cannot be rolled back."""
        if updates in self._state.divergences:
            return "as it was before the roll-back"
        if self._state.candidate is None:
            return "and there is no candidate to roll back to yet"
        return None if self.may_roll_back() else "and stop.max_rollbacks is used up"

    def may_roll_back(self) -> bool:
        return len(self._state.rollbacks) < self._plan.config.stop.max_rollbacks

    def rewind(self, cause: Cause, factor: float | None) -> None:
        """For a roll-back, once the run stands at the candidate again."""
        state, candidate, at = self._state, self._state.candidate, self._state.progress
        assert candidate and candidate.point
        state.judged, state.settled = candidate.key, candidate.point
        state.window, state.misses = None, 0
        if cause == "plateau":
            state.plateaus.append(candidate.key)
        self.anneal(factor)
        state.rollbacks.append(
            Rollback(state.spent.updates, at.epoch, at.update, state.learning_rate)
        )

    def anneal(self, factor: float | None) -> None:
        self._state.scale *= self._config.anneal_factor if factor is None else float(factor)
        self.refresh_rate()

    def refresh_rate(self) -> None:
        state = self._state
        state.learning_rate = (
            self._base_rate * self._plan.rates.factor(state.progress) * state.scale
        )

    def _announce(self, readings: list[float], centre: Centre, improved: bool, index: int) -> Event:
        state = self._state
        assert centre.value is not None and state.candidate
        state.verdicts += 1
        whole = self._last_pass or self._plan.evaluation(self._config.split).epoch_end(Progress())
        return self._reporter.event(
            Validated,
            index=index,
            metric=self._config.metric,
            readings=list(readings),
            value=centre.value,
            improved=improved,
            best=state.candidate.value,
            misses=state.misses,
            centre_epoch=centre.progress.epoch,
            centre_update=centre.progress.update,
            centre_spent_updates=centre.key,
            metrics={split: dict(metrics) for split, metrics in centre.metrics.items()},
            samples=whole.samples,
            batches=whole.updates,
            rows=self._centre_rows,
        )


def next_window(plan: Plan, state: State) -> Window:
    """The window at the next point, or at the end of the budget if that comes first.

    It shrinks to fit the gap. After a roll-back the candidate's own point is not visited again.
    Without validation it is just the last update of the epoch, and takes no readings.
    """
    timeline, now = plan.training, state.progress
    after = max(now, state.settled, key=lambda at: at.updates)
    point = _point_after(plan, after)
    end = timeline.until(now, point, *budget_ends(plan.config.stop, state).values())
    last = max(end.updates, now.updates + 1)
    floor = after.updates if last > after.updates else now.updates
    readings = plan.config.validation.readings if plan.validates else 1
    closing = not point.reached(timeline.clock(end))
    return Window(max(floor + 1, last - readings + 1), last, closing)


def _point_after(plan: Plan, at: Progress) -> Duration:
    validation, timeline = plan.config.validation, plan.training
    if plan.validates and validation.every:
        return validation.every.next_after(timeline.clock(at))
    at = timeline.begun(at)
    if not timeline.has_length:
        return Duration(at.epoch, "epochs")
    points = validation.per_epoch if plan.validates else 1
    updates = timeline.epoch_end(at).update
    passed = at.update * points // updates
    update = -(-(passed + 1) * updates // points)
    return Duration(at.updates - at.update + update, "updates")


def _window_index(plan: Plan, state: State) -> int:
    """Periods of `validation.every` that had passed at the previous point, or windows so far."""
    every = plan.config.validation.every
    return every.index(plan.training.clock(state.settled)) if every else state.verdicts
