"""The product's own protocol, under faults at every step. The referee says what must hold.

A failure prints its case, which `Simulation.play` repeats exactly, and the roster's mail.
"""

from collections import Counter

import pytest

from distsess.control.roster import Waiting
from tests.simulation.faults import HEIR, Case, Fault, Kind, mixed, paced
from tests.simulation.playing import Simulation
from tests.simulation.runs import RUNS


@pytest.fixture(scope="module")
def simulation():
    with Simulation().installed() as installed:
        yield installed


def play_all(simulation, cases):
    """Counts the faults that have come about, by kind."""
    return Counter(fault.kind for case in cases for fault in simulation.play(case).struck)


def test_the_runs_meet_what_they_are_meant_to(simulation):
    def events(name):
        return simulation.unbroken(name).history

    def causes(name):
        return [event["cause"] for event in events(name) if event["event"] == "RolledBack"]

    assert causes("plateau") == ["plateau"]
    assert causes("divergence") == causes("overflow") == ["divergence"]
    assert [event["known"] for event in events("skip") if "known" in event] == [False, True]
    assert {event.get("name") for event in events("plateau")} == {None, "seen", "rows"}
    assert all(simulation.unbroken(name).decisions["test"] for name in RUNS)


def test_a_seed_decides_everything(simulation):
    case = paced("plateau", 1, Fault("kill", 0, 40), Fault("freeze", HEIR, 9))
    assert simulation.play(case).log == simulation.play(case).log
    assert simulation.play(case).log != simulation.play(case._replace(seed=2)).log


@pytest.mark.parametrize(
    "name",
    [
        "brief",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("plateau", "skip", "divergence", "four")
        ),
    ],
)
def test_each_rank_is_killed_at_each_step(simulation, name):
    cases = list(simulation.at_each_step(Case(name, 0), "kill"))
    assert play_all(simulation, cases) == {"kill": len(cases)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kill", "freeze"])
def test_a_second_fault_strikes_at_each_step_of_a_recovery(simulation, kind):
    first = Case("plain", 1, (Fault("kill", 0, 25),), storage=0.2)
    cases = [case for case in simulation.at_each_step(first, kind) if case.faults[1].step <= 16]
    assert play_all(simulation, cases).total() == 2 * len(cases)


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 150])
def test_mixes_of_faults(simulation, first):
    struck = play_all(simulation, (mixed(seed, RUNS) for seed in range(first, first + 150)))
    assert struck.keys() == {*Kind.__args__}


def test_survivors_do_not_wait_for_a_replacement_only_to_finish(simulation):
    case = Case("plain", 0, replacement=None)
    last = simulation.play(case).steps[0]
    for step in range(last - 3, last):
        cluster = simulation.play(case._replace(faults=(Fault("kill", 0, step),)))
        assert cluster.struck
        assert not any(isinstance(entry[-1], Waiting) for entry in cluster.log)


def around(case, steps):
    """With its last fault at each of these steps, so that no change of the code dodges it."""
    *earlier, last = case.faults
    return [case._replace(faults=(*earlier, last._replace(step=step))) for step in steps]


ONCE_BROKEN = {
    "a gatherer that finds itself short-handed costs no second restart": around(
        Case("gathering", 0, (Fault("kill", 1, 0),), replacement=2.0), range(4, 12)
    ),
    "a spare copy that is not finite is not committed": around(
        Case("overflow", 1, (Fault("kill", 0, 0),)), range(51, 60)
    ),
    "a dropped rank 0 neither fences its successor nor says that the run has failed": around(
        Case("plain", 1, (Fault("kill", 0, 25), Fault("freeze", 0, 0)), 0.002, 0.2, 0.01),
        range(4, 13),
    ),
}


@pytest.mark.parametrize("promise", ONCE_BROKEN)
def test_what_was_once_broken(simulation, promise):
    cases = ONCE_BROKEN[promise]
    assert play_all(simulation, cases).total() == sum(len(case.faults) for case in cases)
