"""Drives the coordinator with scripted readings in place of a model."""

import json
import statistics
from itertools import islice

from pydantic import TypeAdapter

from distsess.config.keys import Config
from distsess.control.commands import (
    Capture,
    Commit,
    Diagnose,
    Diagnosis,
    Evaluate,
    Finish,
    Leg,
    Restore,
    Step,
    Train,
)
from distsess.control.coordinator import Coordinator
from distsess.control.events import Validated
from distsess.control.order import Order
from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.control.sums import Sum

STATE = TypeAdapter(State)


class Script:
    """The "weights" are their age: the number of updates that they contain."""

    def __init__(self, reading, samples, *, cadences=(), statistic=statistics.median, **sections):
        sections.setdefault("batch", {"size": 1})
        self.plan = Plan(Config(run_dir="unused", **sections), samples)
        self.reading, self.cadences, self.statistic = reading, cadences, statistic
        self.events, self.commands, self.candidates, self.validations = [], [], [], []
        self.diverge_at, self.seconds, self.callback = set(), 0.01, lambda event: None
        self.bad, self.ruined_from = set(), None  # samples that are not finite; an age
        self.level = lambda spent, samples: 1.0
        self.order = Order(samples["train"], 1 if self.plan.config.batch.shuffle else None)
        self.stored, self.committed, self.commits = {0: 0}, STATE.dump_python(State()), []
        self.restart()

    def restart(self, loaded=0):
        """As after a kill: only what was committed is left."""
        self.age, self.held = loaded, {}
        self.coordinator = Coordinator(
            self.plan,
            STATE.validate_python(json.loads(json.dumps(self.committed))),
            summarize=lambda sums: {name: value.mean for name, value in sums.items()},
            statistic=self.statistic,
            base_rate=1.0,
            cadences=self.cadences,
            loaded=loaded,
        )
        del self.validations[self.state.verdicts :]

    @property
    def state(self):
        return self.coordinator.state

    def run(self, after_command=lambda command: None):
        for _ in range(100_000):
            command = self.coordinator.next_command()
            if isinstance(command, Finish):
                return self
            self.carry_out(command)
            after_command(command)
        raise AssertionError("the run never ends")

    def carry_out(self, command):
        self.commands.append(command)
        before = self.state.candidate
        events = self.coordinator.record(command, self._outcome(command), self.seconds)
        while events:
            self.events.append(event := events.pop(0))
            if isinstance(event, Validated):
                self.validations.append(event)
            if request := self.callback(event):
                events += self.coordinator.request(request)
        if (best := self.state.candidate) is not before:
            age, at = (self.stored | self.held)[best.key], best.progress
            self.candidates.append([self.state.spent.updates, at.epoch, at.update, age])

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def _samples(self, at, size):
        return set(self.order.samples(at.epoch, at.position, size))

    def _ruined(self):
        return self.ruined_from is not None and self.age >= self.ruined_from

    def _train(self, command):
        steps, peaks = [], command.peaks
        batches = self.plan.training.batches(command.start, command.sample_budget)
        for spent, (at, size) in enumerate(
            islice(batches, command.updates), self.state.spent.updates + 1
        ):
            samples = self._samples(at, size)
            if spent in self.diverge_at or samples & self.bad or self._ruined():
                return Leg(steps, halted="non-finite")
            level = self.level(spent, samples)
            if peaks and level >= peaks.limits[0]:
                return Leg(steps, halted="spike")
            self.age, peaks = self.age + 1, peaks and peaks.after((level, 0.1))
            steps.append(Step(size, {"loss": Sum(self.age / 7 * size, size)}, 0.1, (level, 0.1)))
        return Leg(steps)

    def _outcome(self, command):
        match command:
            case Train():
                return self._train(command)
            case Diagnose(start, size):
                named = sorted(self._samples(start, size) & self.bad)
                return Diagnosis([], ruined=True) if self._ruined() else Diagnosis(named)
            case Evaluate(split, start, count):
                batches, steps = self.plan.evaluation(split).batches(start), []
                for _ in range(count):
                    at, size = next(batches)
                    steps.append(Step(size, {"loss": Sum(self.reading(self, split, at), 1)}))
                return Leg(steps)
            case Capture(key):
                self.held[key] = self.age
                return True
            case Restore(key):
                self.age = (self.stored | self.held)[key]
            case Commit():
                available = self.stored | self.held
                self.stored = {key: available[key] for key in (0, *self.state.snapshots.values())}
                self.held, self.committed = {}, STATE.dump_python(self.state)
                self.commits.append((self.state.spent.samples, command))
        return None
