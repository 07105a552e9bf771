"""Builds events from the state, and keeps the running sums that summaries are made of."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from distsess.config.durations import Duration
from distsess.control.commands import Step
from distsess.control.events import EpochEnded, Event, Trained
from distsess.control.plan import Plan
from distsess.control.state import State, Tally
from distsess.control.stoppers import updates_left
from distsess.control.sums import Sum, Sums, accumulated

Summarize = Callable[[Mapping[str, Sum]], Mapping[str, float]]
E = TypeVar("E", bound=Event)
ACTIVITIES = ("data", "step", "validation", "saving")


class Reporter:
    def __init__(
        self, plan: Plan, state: State, summarize: Summarize, cadences: Iterable[Duration]
    ) -> None:
        self._plan, self._state, self._summarize = plan, state, summarize
        self.cadences = {str(every): every for every in cadences}
        state.tallies = {
            name: state.tallies.get(name, Tally(state.clock)) for name in self.cadences
        }

    def event(self, kind: type[E], **details: Any) -> E:
        state = self._state
        at = state.progress
        return kind(at.epoch, at.update, state.spent, state.learning_rate, **details)

    def metrics(self, sums: Sums) -> dict[str, float]:
        return {name: float(value) for name, value in self._summarize(sums).items()}

    def count_time(self, activity: str, seconds: float) -> None:
        for tally in self._state.tallies.values():
            tally.seconds[activity] = tally.seconds.get(activity, 0.0) + seconds

    def count_steps(self, steps: list[Step]) -> None:
        state = self._state
        parts = [step.sums for step in steps]
        state.epoch_sums = accumulated(state.epoch_sums, parts)
        for tally in state.tallies.values():
            tally.sums = accumulated(tally.sums, parts)
            tally.updates += len(steps)
            for step in steps:
                tally.count += step.sums["loss"].count
                tally.samples += step.samples
                tally.tokens += step.sums["tokens"].total if "tokens" in step.sums else 0
                tally.gradient_norms += step.gradient_norm

    def restart_empty_tallies(self) -> None:
        """A period with no update taken has no summary, and must not make the next one early."""
        for tally in self._state.tallies.values():
            if not tally.updates:
                tally.since = self._state.clock

    def forget_sums(self) -> None:
        self._state.epoch_sums = {}
        for tally in self._state.tallies.values():
            tally.sums = {}

    def epoch_ended(self) -> EpochEnded:
        sums, self._state.epoch_sums = self._state.epoch_sums, {}
        return self.event(EpochEnded, metrics=self._training_metrics(sums))

    def summaries(self, closing: bool) -> list[Trained]:
        """One for each cadence that is due. A closing run reports whatever is left."""
        state, due = self._state, []
        for name, every in self.cadences.items():
            tally = state.tallies[name]
            if tally.updates and (closing or every.index(state.clock) != every.index(tally.since)):
                due.append(self._summary(every, tally))
                state.tallies[name] = Tally(state.clock)
        return due

    def _summary(self, every: Duration, tally: Tally) -> Trained:
        return self.event(
            Trained,
            index=every.index(tally.since),
            metrics=self._training_metrics(tally.sums),
            gradient_norm=tally.gradient_norms / tally.updates,
            updates=tally.updates,
            samples=tally.samples,
            count=tally.count,
            seconds=dict.fromkeys(ACTIVITIES, 0.0) | tally.seconds,
            epoch_updates=self._plan.training.epoch_updates(self._state.progress),
            updates_left=updates_left(self._plan, self._state),
            every=str(every),
            tokens=tally.tokens,
        )

    def _training_metrics(self, sums: Sums) -> dict[str, float]:
        # Batches in which nothing counted have no metrics, and a task's summary may divide.
        return self.metrics(sums) if sums and sums["loss"].count else {}
