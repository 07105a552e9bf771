"""A short run written out by hand: two candidates, a miss, a roll-back and a last candidate."""

from distsess import Config
from distsess.control.events import EpochEnded, Finished, RolledBack, Started, Trained, Validated
from distsess.control.result import Candidate, Result, Rollback, Spent

BEGAN = 1_700_000_000.0
SECONDS = {"data": 0.1, "step": 0.4, "validation": 0.3, "saving": 0.2}


def at(step, rate=0.5):
    return 1, step, Spent(step, 8 * step, step / 10), rate


def started(step=0, restarts=0, workers=2):
    return Started(*at(step), 0, workers, "cpu", 99, restarts)


def trained(step, rate=0.5, **metrics):
    return Trained(
        *at(step, rate), 0, {"loss": 100 / step} | metrics, 1.5, 10, 80, 400, SECONDS, 50, 0
    )


def validated(step, value, best, rate=0.5, metric="loss"):
    readings, metrics = [value + 1, value, value - 1], {"validation": {metric: value}}
    centre = (1, step - 1, step - 1)
    return Validated(
        *at(step, rate), 0, metric, readings, value, value == best, best, 0, *centre, metrics, 9, 1
    )


def finished(state="finished", step=40):
    test = {"loss": 6.5} if state == "finished" else None
    rollbacks, best = [Rollback(30, 1, 19, 0.25)], Candidate("a.h5", 1, 28, 6.0)
    result = Result(state, "max_updates", at(step)[2], 0.25, [], rollbacks, best, test, None, None)
    return Finished(*at(step, 0.25), result)


def config(**changes):
    return Config(**{"run_dir": "runs/story"} | changes).recorded()


STORY = [
    started(),
    trained(10),
    validated(10, 9.0, best=9.0),
    trained(20),
    validated(20, 7.0, best=7.0),
    trained(30),
    validated(30, 8.0, best=7.0),
    RolledBack(*at(30, 0.25), "plateau", 19),
    EpochEnded(*at(31, 0.25), {"loss": 99.0}),
    trained(40, 0.25),
    EpochEnded(2, *at(40, 0.25)[1:], {"loss": 3.0}),
    validated(40, 6.0, best=6.0, rate=0.25),
]
LOSSES = [(step, 100 / step) for step in (10, 20, 30, 40)]
