"""The run as a pure state machine: ask for the next command, then record its outcome.

The coordinator moves the run. Its judge, skipper and reporter each keep their own part of `State`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from distsess.config.durations import Duration
from distsess.control.commands import (
    Capture,
    Command,
    Commit,
    Diagnose,
    Diagnosis,
    Evaluate,
    Finish,
    Leg,
    Omit,
    Regroup,
    Restore,
    Step,
    Train,
)
from distsess.control.criterion import Criterion, Statistic
from distsess.control.events import Anneal, Cause, Event, Request, RolledBack, Save, Skipped, Stop
from distsess.control.judge import Judge
from distsess.control.plan import Plan
from distsess.control.reporter import Reporter, Summarize
from distsess.control.result import Skip
from distsess.control.skipper import RUINED, Skipper
from distsess.control.state import State
from distsess.control.stoppers import budget_ends, finish_reason
from distsess.control.timeline import Progress
from distsess.errors import RunError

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
        loaded: int | None = 0,
        unstored: Iterable[int] = (),
    ) -> None:
        """`loaded` is the key of the weights that the replicas start with, if they have any.

        A commit has all its snapshots. The state of a lost rank 0 may name `unstored` keys.
        """
        self.plan, self.state = plan, state
        self.reporter = Reporter(plan, state, summarize, cadences)
        criterion = Criterion(plan.config.validation, statistic)
        self._judge = Judge(plan, state, criterion, self.reporter, base_rate)
        self._skipper = Skipper(plan, state)

        # What follows describes these processes rather than the run, so no commit holds it.
        self.loaded = loaded
        self._captured = {0, *state.snapshots.values()} - {*unstored}
        self._passes: dict[tuple[int | None, str], list[Step]] = {}
        self._leg_lengths: dict[str | None, int] = {}
        self._commit_due = self._commit_now = self._ended = False
        self._interruption: str | None = None
        self._regroup: Regroup | None = None
        self._halted: Diagnose | None = None  # unspent so far: after a kill it simply halts again
        self._failure: str | None = None  # raised once the work before it is committed

    def next_command(self) -> Command:
        state, judge = self.state, self._judge
        if self._ended and self._failure:
            raise RunError(self._failure)
        if self._ended:
            return Finish()
        if self._halted:  # before any commit, which would hold half of what hooks do for it
            return self._halted
        if self._failure:
            return self._commit(Commit("failed", self._failure))
        # Ruined weights must not replace the commit that an amended run would go on from.
        ruined = state.faults.ruined
        if self._interruption:
            return Finish() if ruined else self._commit(Commit("interrupted", self._interruption))
        if self._commit_now and not ruined:
            return self._commit(Commit("running"))
        reason = finish_reason(self.plan, state)
        to_test = state.candidate if "test" in self.plan.samples and state.test is None else None
        # Nobody should wait for a replacement only to write the last commit.
        if self._regroup and not (reason and state.judged == state.current and not to_test):
            return self._regroup
        if ruined and (reason or judge.needs_centre()):
            at = state.progress
            raise RunError(f"At epoch {at.epoch}, update {at.update}, {RUINED}")
        if reason and (untrained := self._skipper.untrained()):
            raise RunError(untrained)
        if lacking := judge.lacking():
            key, again = lacking
            return self._on(key, self._evaluate(again))
        if judge.needs_centre():
            return self._on(state.current, Capture(state.current))
        if split := judge.split_to_read():
            return self._on(state.current, self._evaluate(split))
        if reason and not to_test:
            return self._commit(Commit("finished", reason))
        if (self._commit_due and not ruined) or (reason and state.current not in self._captured):
            return self._commit(Commit("running"))
        if reason and to_test:
            return self._on(to_test.key, self._evaluate("test"))
        update = self._skipper.around_named(self._train())
        if isinstance(update, Omit) and (blockage := self._skipper.blockage(update.start)):
            self._failure = blockage
            return self.next_command()
        return self._on(state.current, update)

    def record(self, command: Command, outcome: Any, seconds: float) -> list[Event]:
        before, events = self.state.clock, []
        match command:
            case Train():
                events = self._trained(command, outcome, seconds)
            case Diagnose():
                self._spend_time("step", seconds)
                events = self._diagnosed(command, outcome)
            case Omit():
                events = self._skipped(command, self._skipper.skip_named(command))
            case Evaluate():
                self._spend_time("validation", seconds)
                events = self._evaluated_more(command, outcome, seconds)
            case Capture(key) if outcome:
                self._captured.add(key)
                if self._judge.needs_centre():
                    self._judge.take_centre()
            case Capture():
                events = self._diverged("some weights are not finite")
            case Restore(key):
                self.loaded = key
            case Commit(state):
                self._commit_due = self._commit_now = False
                self._ended = state != "running"
                self._captured = {0, *self.state.snapshots.values()}
        if isinstance(command, Capture | Restore | Commit) and not self._ended:
            self._spend_time("saving", seconds)
        every = self.plan.config.checkpoint.every
        if every and not isinstance(command, Commit):
            self._commit_due |= every.index(before) != every.index(self.state.clock)
        return self._settle(events)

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
                    events = self._roll_back("callback", factor)
                else:
                    self._judge.anneal(factor)
        return self._settle(events)

    def interrupt(self, reason: str) -> None:
        self._interruption = reason

    def regroup(self, command: Regroup | None) -> None:
        """Has it given after the next commit. None withdraws it."""
        self._commit_now |= command is not None and command != self._regroup
        self._regroup = command

    def _settle(self, events: list[Event]) -> list[Event]:
        """Draws every conclusion that the state now allows."""
        judge = self._judge
        judge.refresh_rate()
        if judge.is_due():
            events = [*events, *judge.verdict()]
            self._commit_due = True
        if judge.wants_to_leave_plateau():
            events = [*events, *self._roll_back("plateau")]
        if finish_reason(self.plan, self.state):
            judge.close_here()
            if self.state.judged == self.state.current:  # until then a verdict may roll back
                events += self.reporter.summaries(closing=True)
        return events

    def _diverged(self, what: str) -> list[Event]:
        self._judge.admit_divergence(what)
        return self._roll_back("divergence")

    def _roll_back(self, cause: Cause, factor: float | None = None) -> list[Event]:
        state, candidate = self.state, self.state.candidate
        assert candidate
        state.current, state.progress = candidate.key, candidate.progress
        self._judge.rewind(cause, factor)
        self._skipper.rewind(candidate.peaks)
        self.reporter.forget_sums()
        self._commit_due, self._halted, self._failure = True, None, None
        return [self.reporter.event(RolledBack, cause=cause, to_spent_updates=candidate.key)]

    def _on(self, key: int, command: Command) -> Command:
        """`command`, once the replicas hold the weights with this key."""
        return command if self.loaded == key else Restore(key, key <= self.state.amended_at)

    def _commit(self, commit: Commit) -> Command:
        current = self.state.current
        return commit if current in self._captured else Capture(current)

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
        return Train(start, updates, state.scale, budget, self._skipper.peaks)

    def _trained(self, command: Train, leg: Leg, seconds: float) -> list[Event]:
        reporter, updates = self.reporter, len(leg.steps)
        samples = sum(step.samples for step in leg.steps)
        if leg.steps:
            self._spend(command.start, samples, updates)
        self._pace(None, updates + bool(leg.halted), seconds)
        self._spend_time("data", leg.data_seconds)
        self._spend_time("step", seconds - leg.data_seconds)
        reporter.count_steps(leg.steps)
        self._skipper.watch(command.start, leg.steps)
        if not leg.halted:
            return self._summaries(leg.ends_stream)
        budget = command.sample_budget and command.sample_budget - samples
        start, size = next(
            self.plan.training.batches(command.start.after(samples, updates), budget)
        )
        size = leg.halted_size or size
        if leg.halted == "non-finite" and not self._judge.obstacle_at(start.updates + 1):
            self._spend(start, size)
            events = self._diverged("the loss or gradient is not finite")
            events += reporter.summaries(closing=False)
            reporter.restart_empty_tallies()
            return events
        self._halted = self._skipper.diagnose(start, size, leg.halted, leg.ends_stream)
        return []

    def _diagnosed(self, command: Diagnose, found: Diagnosis) -> list[Event]:
        self._halted = None
        if refusal := self._skipper.refusal(command, found):
            if found.ruined:
                raise RunError(refusal)
            self._failure = refusal
            return []
        return self._skipped(command, self._skipper.skip_diagnosed(command, found))

    def _skipped(self, command: Diagnose | Omit, skip: Skip) -> list[Event]:
        self._spend(command.start, command.size)
        known = isinstance(command, Omit)
        event = self.reporter.event(Skipped, cause=skip.cause, samples=[*skip.samples], known=known)
        events = [event, *self._summaries(isinstance(command, Diagnose) and command.ends_stream)]
        self.reporter.restart_empty_tallies()
        return events

    def _spend(self, start: Progress, samples: int, updates: int = 1) -> None:
        state, spent = self.state, self.state.spent
        state.spent = replace(
            spent, updates=spent.updates + updates, samples=spent.samples + samples
        )
        state.progress = start.after(samples, updates)
        state.current = self.loaded = state.spent.updates
        self._judge.refresh_rate()

    def _spend_time(self, activity: str, seconds: float) -> None:
        spent = self.state.spent
        self.state.spent = replace(spent, seconds=spent.seconds + seconds)
        self.reporter.count_time(activity, seconds)

    def _summaries(self, ends_stream: bool) -> list[Event]:
        if ends_stream:
            self.state.progress = replace(self.state.progress, ends_stream=True)
            self._judge.meet_end_of_stream()
        ends_epoch = self.plan.training.ends_epoch(self.state.progress)
        self.state.epochs_ended += ends_epoch
        events: list[Event] = [*self.reporter.summaries(closing=False)]
        return [*events, self.reporter.epoch_ended()] if ends_epoch else events

    def _evaluate(self, split: str) -> Evaluate:
        done = self._passes.get((self.loaded, split), [])
        start = Progress().after(sum(batch.samples for batch in done), len(done))
        left = self.plan.evaluation(split).epoch_end(start).updates - start.updates
        return Evaluate(split, start, min(left, self._leg_lengths.get(split, 1)))

    def _evaluated_more(self, command: Evaluate, leg: Leg, seconds: float) -> list[Event]:
        self._pace(command.split, command.batches, seconds)
        self._passes.setdefault((self.loaded, command.split), []).extend(leg.steps)
        if not leg.ends_stream and self._evaluate(command.split).batches:
            return []
        batches = self._passes.pop((self.loaded, command.split))
        diverged = self._judge.take_pass(command.split, batches)
        return self._diverged(diverged) if diverged else []

    def _pace(self, split: str | None, batches: int, seconds: float) -> None:
        """Sizes the next leg of training (None) or of a split by the speed of this one."""
        fitting = int(batches * LEG_SECONDS / max(seconds, 1e-6))
        self._leg_lengths[split] = max(1, min(fitting, 8 * self._leg_lengths.get(split, 1)))
