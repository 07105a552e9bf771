"""The small runs that are simulated. Between them they meet every kind of command."""

import statistics
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

from distsess.config.keys import Config
from distsess.config.text import merged
from distsess.control.events import Anneal, Finished, Log, Trained, Validated
from distsess.control.plan import Plan
from distsess.control.sums import Sum
from distsess.worker.job import Job
from tests.simulation.referee import require

SESSION = "simulated"
TIMEOUT = 30.0

_BASE = {
    "batch": {"size": 1, "shuffle": False},
    "validation": {"readings": 3, "patience": 0},
    "stop": {"rule": "epoch-count", "max_updates": 4},
    "checkpoint": {"every": "1000 updates", "keep": 1},
    "tracking": {"enabled": False, "every": "3 updates"},
}


class Counting:
    """It logs and anneals by what it remembers, so an event that is lost or doubled shows."""

    every = "3 updates"

    def __init__(self):
        self.seen = 0

    def __call__(self, event):
        if isinstance(event, Validated) and event.rows:
            return Log("rows", event.rows["states"].values[0] % 1000)
        if isinstance(event, Finished):
            require(event.result.state != "failed", f"callbacks hear: {event.result.reason}")
        if isinstance(event, Trained):
            self.seen += 1
            return [Log("seen", self.seen), Anneal(1 - self.seen / 64)]
        return None

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class _Config(Config):
    def recorded(self):
        """No more than a resume looks at, since every commit copies and encodes it."""
        return {"stop": None, "test": {"max_samples": None}}


def _summarize(sums):
    return {name: each.mean for name, each in sums.items() if isinstance(each, Sum)}


@dataclass(eq=False)
class Run:
    workers: int
    sections: dict = field(default_factory=dict)
    fewest: int | None = None
    bad_sample: int | None = None
    diverges_at: int | None = None
    """An update of progress, until the rate has been halved."""
    overflows_at: int | None = None
    """The same, but its step is taken, and leaves weights that are not finite."""
    best_age: int = 1000
    """Readings get worse after this many updates."""
    gathers: bool = False
    can_undo: bool = True
    gives_rows: bool = False

    @cached_property
    def plan(self):
        workers = (self.fewest, self.workers) if self.fewest else self.workers
        sections = merged(merged(_BASE, {"cluster": {"workers": workers}}), self.sections)
        return Plan(_Config(run_dir="/run", **sections), {"train": 4, "validation": 1, "test": 1})

    def job(self):
        task = SimpleNamespace(summarize=_summarize, assets={})
        given = {"session": SESSION, "rehearsed": True, "datasets": {"train": []}}
        return Job(self.plan, task, [Counting()], statistics.median, {}, **given)

    def halts(self, start, scale):
        is_bad = start.position == self.bad_sample
        return is_bad or (start.updates + 1 == self.diverges_at and scale > 0.5)

    def overflows(self, start, scale):
        return start.updates + 1 == self.overflows_at and scale > 0.5

    def reading(self, age):
        return 1 + abs(age - self.best_age)

    @property
    def sizes(self):
        """Those that a launcher may change to."""
        if self.plan.config.reproducible and not self.gathers:
            return range(1, 5)
        return range(self.fewest or self.workers, self.workers + 1)

    @property
    def needs_all(self):
        config = self.plan.config
        is_flexible = config.reproducible or self.fewest
        return bool(self.gathers or config.cluster.sharding or not is_flexible)


def _lasting(updates, **sections):
    return {"stop": {"max_updates": updates}, **sections}


_EXACT = {"reproducible": True}
RUNS = {
    "brief": Run(2, _EXACT),
    "plateau": Run(3, _lasting(9, **_EXACT), best_age=3, gives_rows=True),
    "skip": Run(2, _lasting(6, **_EXACT), bad_sample=1),
    "divergence": Run(2, _lasting(7), diverges_at=6),
    "overflow": Run(2, _lasting(9, **_EXACT), overflows_at=7),
    "plain": Run(3),
    "four": Run(4, {"checkpoint": {"every": "2 updates", "keep": 2}, **_EXACT}),
    "range": Run(3, _lasting(6, validation={"per_epoch": 0}), fewest=2),
    "gathering": Run(2, _EXACT, gathers=True),
    "restless": Run(2, _EXACT, can_undo=False),
    "sharded": Run(2, _lasting(5, cluster={"sharding": "full"}, **_EXACT)),
}
