"""`Replica`, whose state is a hash of all that has been done to it, in order."""

from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import numpy as np

from distsess.control.commands import Diagnosis, Leg, Step
from distsess.control.sums import Sum
from distsess.control.weights import Array, Weights
from distsess.engine.across import SeveralMicroBatchesError
from tests.simulation.referee import require

SECONDS_AN_UPDATE = 0.2
_ROWS = 12  # so that any number of workers up to four has even shards


class State:
    has_constants = False
    model = SimpleNamespace(parameters=tuple)
    optimizers = SimpleNamespace(is_own=False, base_rates=[1.0], members=())

    def __init__(self, group, is_sharded):
        self._group, self._is_sharded = group, is_sharded
        self.chain = self.rounding = self.age = 0
        """`rounding` is of the numbers of workers, if they matter. `age` counts updates, and is
        negative once the weights are not finite."""

    @property
    def values(self):
        return self.chain, self.rounding, self.age

    def digest(self):
        return hash(self.values)

    def is_finite(self):
        return self.age >= 0

    def share(self):
        return (lambda *_: self._rows()) if self._is_sharded else None

    def _rows(self):
        each = _ROWS // self._group.size
        return range(each * self._group.rank, each * (self._group.rank + 1))

    def capture(self, lend=None):
        rows = self._rows() if self._is_sharded else range(1)
        data = np.array([self.values] * len(rows), np.int64)
        array = Array(data, "int64", (rows.start, _ROWS) if self._is_sharded else None)
        return Weights({"model": {"hashes": {"$array": "model/hashes"}}}, {"model/hashes": array})

    def restore(self, weights):
        rows = {*map(tuple, weights.arrays["model/hashes"].data.tolist())}
        require(len(rows) == 1, "a snapshot has pieces of different states")
        ((self.chain, self.rounding, self.age),) = rows


@dataclass(frozen=True)
class Rows:
    values: tuple

    def joined(self, parts):
        return Rows(sum((part.values for part in parts), ()))


class Replica:
    measurer = SimpleNamespace(gives_rows=True)

    def __init__(self, worker, plan, group):
        self._worker, self._run, self._plan, self.group = worker, worker.run, plan, group
        self.state = State(group, bool(plan.config.cluster.sharding))
        self.agreement = SimpleNamespace(check=self._check_agreement)
        self._steps, self._before_update = [], None
        if plan.config.cluster.sharding:
            group.each_ranks(0)  # they build it together

    def _check_agreement(self):
        self._worker.is_halted = False
        require(len({*self.group.gather(self.state.values)}) <= 1, "the replicas differ")

    def regroup(self, source=None):
        self.group.broadcast(None, source or 0)

    def description(self):
        return {"device": "cpu", "parameters": 3}

    def train(self, command):
        batches = self._plan.training.batches(command.start, command.sample_budget)
        self._worker.is_halted = False
        halted = not all(
            self._update(*batch, command.scale) for batch in islice(batches, command.updates)
        )
        self.group.check()
        steps, self._steps, self._before_update = self._steps, [], None
        self._worker.is_halted = halted
        return Leg(steps, halted="non-finite" if halted else None)

    def _update(self, start, size, scale):
        state, group, worker = self.state, self.group, self._worker
        require(state.is_finite(), "they train on from weights that are not finite")
        self._before_update = state.chain
        self._run_hook(start)
        worker.sleep(worker.scheduler.about(SECONDS_AN_UPDATE / 20) + SECONDS_AN_UPDATE)
        if self._run.gathers:
            group.has_gathered = True
            if worker.seating.is_short:
                raise SeveralMicroBatchesError("ds.gather needs the whole batch at once")
        begun = group.each_ranks((state.values, start.updates, scale))
        require(len({*begun}) == 1, f"the ranks have begun different updates: {begun}")
        if self._run.halts(start, scale) or (group.is_cut and group.size > 1):
            return False
        state.chain, state.age = hash((state.chain, start.updates, scale)), state.age + 1
        if self._run.overflows(start, scale):
            state.age = -1
        if not self._plan.config.reproducible:
            state.rounding = hash((state.rounding, group.size))
        self._before_update = None
        self._steps.append(Step(size, {"loss": Sum(self._noise * size, size)}, 0.1, (1.0, 0.1)))
        worker.referee.see_update(worker, state.chain)
        worker.step()
        return True

    def _run_hook(self, start):
        self.state.chain = hash((self.state.chain, start.updates))

    @property
    def _noise(self):
        return self.state.chain % 1024 / 2**20

    is_uneven = False

    def salvage(self):
        steps, self._steps = self._steps, []
        before, self._before_update = self._before_update, None
        if before is not None:
            if not self._run.can_undo:
                return None
            self.state.chain = before
        return Leg(steps), len(steps) * SECONDS_AN_UPDATE

    def omit(self, command):
        self._worker.is_halted = False
        self._run_hook(command.start)

    def diagnose(self, command, still_alive):
        self.group.each_ranks(0)
        return Diagnosis([command.start.position])

    def evaluate(self, command):
        self._worker.is_halted = False
        self._worker.sleep(self._worker.scheduler.about(0.02))
        ranks = self.group.gather(self.state.values)
        require(len({*ranks}) <= 1, "the ranks have evaluated different states")
        sums = {"loss": Sum(self._run.reading(self.state.age) + self._noise, 1)}
        rows = {"states": Rows((self.state.chain,))} if self._run.gives_rows else {}
        return Leg([Step(1, sums, rows=rows)] * command.batches if ranks else [])

    def restore(self, weights, amended):
        self._worker.is_halted = False
        self.state.restore(weights)

    def close(self):
        pass
