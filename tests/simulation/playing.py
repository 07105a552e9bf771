"""Plays cases against the unbroken run."""

import logging
from contextlib import closing, contextmanager
from dataclasses import replace

from distsess.config.text import merged
from tests.simulation.cluster import Cluster
from tests.simulation.faults import Case, Fault
from tests.simulation.referee import BrokenError
from tests.simulation.runs import RUNS
from tests.simulation.worker import simulated_parts


class Simulation:
    def __init__(self):
        self._unbroken, self._cluster = {}, None

    @contextmanager
    def installed(self):
        logging.disable(logging.WARNING)
        try:
            with simulated_parts(lambda: self._cluster.scheduler.process):
                yield self
        finally:
            logging.disable(logging.NOTSET)

    def unbroken(self, name):
        """It commits after every update, so that it knows the state of every key."""
        if name not in self._unbroken:
            run = RUNS[name]
            run = replace(run, sections=merged(run.sections, {"checkpoint": {"every": "1 update"}}))
            self._unbroken[name] = self._play(Cluster(Case(name, 0), run, None))
        return self._unbroken[name]

    def play(self, case):
        """Returns its cluster. What breaks is raised with the case, and the story of it."""
        self._play(cluster := Cluster(case, RUNS[case.run], self.unbroken(case.run)))
        return cluster

    def at_each_step(self, case, kind):
        """The cases in which one more fault strikes each rank, at each step after the last one."""
        for rank, steps in self.play(case).steps.items():
            for step in range(1, steps + 1):
                yield case._replace(faults=(*case.faults, Fault(kind, rank, step)))

    def _play(self, cluster):
        self._cluster = cluster
        with closing(cluster.scheduler):
            try:
                cluster.play()
                return cluster.referee.outcome()
            except BrokenError as broken:
                failure = AssertionError(f"{broken}\n{cluster.case}")
                for seconds, *what in cluster.log[:200]:
                    failure.add_note(f"{seconds:9.3f} {' '.join(map(str, what))}")
                raise failure from broken.__cause__
