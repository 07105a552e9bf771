"""The run as a pure state machine: ask for the next command, then record its outcome."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from distsess.control.commands import (
    Command,
    Commit,
    Evaluate,
    Finish,
    Leg,
    Restore,
    Snapshot,
    Step,
    Train,
)
from distsess.control.criterion import Criterion, Statistic
from distsess.control.durations import Duration
from distsess.control.events import Anneal, Event, Request, RolledBack, Save, Stop
from distsess.control.judge import Judge
from distsess.control.plan import Plan
from distsess.control.reporter import Reporter, Summarize
from distsess.control.state import State
from distsess.control.stoppers import budget_ends, finish_reason
from distsess.control.sums import added
from distsess.control.timeline import Progress

LEG_SECONDS = 0.5
"""How long the ranks work between commands. It bounds the delay of a stop and changes no result."""


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        state: State,
        *,
        summarize: Summarize,
        statistic: Statistic,
        base_rate: float,
        cadences: Iterable[Duration] = (),
    ) -> None:
        self.plan, self.state = plan, state
        self.reporter = Reporter(plan, state, summarize, cadences)
        criterion = Criterion(plan.config.validation, statistic)
        self._judge = Judge(plan, state, criterion, self.reporter, base_rate)

        # What follows describes these processes rather than the run, so no commit holds it.
        self._loaded = 0
        self._captured = {0, *state.snapshots.values()}
        self._passes: dict[tuple[int, str], list[Step]] = {}
        self._leg_lengths: dict[str | None, int] = {}
        self._commit_due = self._commit_now = self._ended = False
        self._interruption: str | None = None

    def next_command(self) -> Command:
        state, judge = self.state, self._judge
        if self._ended:
            return Finish()
        if self._interruption:
            return self._commit(Commit("interrupted", self._interruption))
        if self._commit_now:
            return self._commit(Commit("running"))
        if judge.needs_centre():
            return self._on(state.current, Snapshot(state.current))
        if split := judge.split_to_read():
            return self._on(state.current, self._evaluate(split))
        reason = finish_reason(self.plan, state)
        to_test = state.candidate if "test" in self.plan.samples and state.test is None else None
        if reason and not to_test:
            return self._commit(Commit("finished", reason))
        if self._commit_due or (reason and state.current not in self._captured):
            return self._commit(Commit("running"))
        if reason and to_test:
            return self._on(to_test.key, self._evaluate("test"))
        return self._on(state.current, self._train())

    def record(self, command: Command, outcome: Any, seconds: float) -> list[Event]:
        before, events = self.state.clock, []
        match command:
            case Train():
                events = self._trained(command, outcome, seconds)
            case Evaluate():
                self.reporter.count_time("validation", seconds)
                events = self._evaluated_more(command, outcome, seconds)
            case Snapshot(key) if outcome:
                self._captured.add(key)
                if self._judge.needs_centre():
                    self._judge.take_centre()
            case Snapshot():
                events = self._judge.diverged("some weights are not finite")
            case Restore(key):
                self._loaded = key
            case Commit(state):
                self._commit_due = self._commit_now = False
                self._ended = state != "running"
                self._captured = {0, *self.state.snapshots.values()}
        if isinstance(command, Snapshot | Restore | Commit) and not self._ended:
            self.reporter.count_time("saving", seconds)
        every = self.plan.config.checkpoint.every
        if every and not isinstance(command, Commit):
            self._commit_due |= every.index(before) != every.index(self.state.clock)
        return self.settle(events)

    def request(self, request: Request) -> list[Event]:
        state, events = self.state, []
        if self._ended:
            return []
        match request:
            case Stop(reason):
                state.stop_request = state.stop_request or str(reason)
            case Save():
                self._commit_now = True
            case Anneal(factor, roll_back):
                ahead = state.candidate and state.candidate.key != state.current
                if roll_back and ahead and self._judge.may_roll_back():
                    events = self._judge.roll_back("callback", factor)
                else:
                    self._judge.anneal(factor)
        return self.settle(events)

    def interrupt(self, reason: str) -> None:
        self._interruption = reason

    def settle(self, events: list[Event]) -> list[Event]:
        """Draws every conclusion that the state now allows."""
        judge = self._judge
        judge.refresh_rate()
        if judge.is_due():
            events = [*events, *judge.verdict()]
            self._commit_due = True
        events = [*events, *judge.leave_plateau()]
        self._commit_due |= any(isinstance(event, RolledBack) for event in events)
        if finish_reason(self.plan, self.state):
            judge.close_here()
            if self.state.judged == self.state.current:  # until then a verdict may roll back
                events += self.reporter.summaries(closing=True)
        return events

    def _on(self, key: int, command: Command) -> Command:
        """`command`, once the replicas hold the weights with this key."""
        return command if self._loaded == key else Restore(key)

    def _commit(self, commit: Commit) -> Command:
        current = self.state.current
        return commit if current in self._captured else Snapshot(current)

    def _train(self) -> Train:
        """A leg that ends where anything could next happen."""
        state, config, timeline = self.state, self.plan.config, self.plan.training
        start = timeline.begun(state.progress)
        pause = min(self._judge.next_stop(), start.updates + self._leg_lengths.get(None, 1))
        ends = [Duration(pause, "updates"), Duration(start.epoch, "epochs")]
        ends += budget_ends(config.stop, state).values()
        for every in (*self.reporter.cadences.values(), config.checkpoint.every):
            if every and every.unit in ("updates", "samples"):
                due = every.next_after(state.clock).amount
                ends.append(Duration(state.in_progress(due, every.unit), every.unit))
        updates = timeline.until(start, *ends).updates - start.updates
        budget = config.stop.max_samples and config.stop.max_samples - state.spent.samples
        return Train(start, updates, state.scale, budget)

    def _trained(self, command: Train, leg: Leg, seconds: float) -> list[Event]:
        state, reporter = self.state, self.reporter
        updates = len(leg.steps) + (leg.diverged_on is not None)
        samples = sum(step.samples for step in leg.steps) + len(leg.diverged_on or ())
        spent = state.spent
        state.spent = replace(
            spent, updates=spent.updates + updates, samples=spent.samples + samples
        )
        state.progress = command.start.after(samples, updates)
        state.current = self._loaded = state.spent.updates
        self._judge.refresh_rate()
        self._pace(None, updates, seconds)
        reporter.count_time("data", leg.data_seconds)
        reporter.count_time("step", seconds - leg.data_seconds)
        reporter.count_steps(leg.steps)
        if leg.diverged_on is not None:
            what = (
                f"the loss or gradient on training samples {_listed(leg.diverged_on)} is not finite"
            )
            return [*self._judge.diverged(what), *reporter.summaries(closing=False)]
        ends_epoch = self.plan.training.ends_epoch(state.progress)
        state.epochs_ended += ends_epoch
        events: list[Event] = [*reporter.summaries(closing=False)]
        return [*events, reporter.epoch_ended()] if ends_epoch else events

    def _evaluate(self, split: str) -> Evaluate:
        done = self._passes.get((self._loaded, split), [])
        start = Progress().after(sum(batch.samples for batch in done), len(done))
        left = self.plan.evaluation(split).epoch_end(start).updates - start.updates
        return Evaluate(split, start, min(left, self._leg_lengths.get(split, 1)))

    def _evaluated_more(self, command: Evaluate, leg: Leg, seconds: float) -> list[Event]:
        self._pace(command.split, command.batches, seconds)
        self._passes.setdefault((self._loaded, command.split), []).extend(leg.steps)
        if self._evaluate(command.split).batches:
            return []
        batches = self._passes.pop((self._loaded, command.split))
        if self._judge.split_to_read():
            return self._judge.read(command.split, batches)
        self.state.test = self.reporter.metrics(added(batch.sums for batch in batches))
        return []

    def _pace(self, split: str | None, batches: int, seconds: float) -> None:
        """Sizes the next leg of training (None) or of a split by the speed of this one."""
        fitting = int(batches * LEG_SECONDS / max(seconds, 1e-6))
        self._leg_lengths[split] = max(1, min(fitting, 8 * self._leg_lengths.get(split, 1)))


def _listed(samples: list[int], most: int = 64) -> str:
    more = f" and {len(samples) - most} more" if len(samples) > most else ""
    return ", ".join(map(str, sorted(samples)[:most])) + more
