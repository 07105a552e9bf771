"""The account of time under a scripted clock. The expected seconds are added up by hand."""

from dataclasses import asdict, astuple, replace
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distsess.control.account import MOST_SPANS
from distsess.control.result import Incident, Spent
from distsess.control.roster import Lost, Waiting
from tests.support.clocked import Script

AT_4 = Spent(4, 32, 4.0)


@pytest.fixture
def run():
    script = Script()
    script.start(10)
    return script


def parts(run):
    return {name: part for name, part in asdict(run.account.time()).items() if part}


def costs(run):
    return [(i.cause, i.seconds_lost, i.updates_lost) for _, i in run.account.incidents]


def test_an_unbroken_run_with_a_test_pass_and_a_slow_last_commit(run):
    run.train(5)
    run.train(1, validation=3, saving=0.5)
    run.spend(7)
    run.land(7 + 20)
    run.after(2)
    run.close("finished", validation=7)
    assert parts(run) == {
        "wall": 48.5,
        "starting": 10,
        "training": 6,
        "validating": 10,
        "saving": 22.5,
    }
    assert (run.account.time().goodput, costs(run)) == (round(16 / 48.5, 4), [])


def test_a_hang_is_lost_time_and_news_that_comes_twice_counts_once(run):
    last = run.train(5, validation=1)
    run.after(600, Lost("why", "worker hung", 0, "a"))
    run.spend(2, updates=2)  # finished before the hang, and not yet reported
    run.start(1, workers=2)
    run.after(0, last)
    run.train(3)
    assert parts(run) == {
        "wall": 624,
        "starting": 10,
        "training": 10,
        "validating": 5,
        "recovering": 599,
    }
    assert run.account.incidents == [
        (620, Incident("2026-12-27T12:10:20Z", "worker hung", 0, "a", 599, 0))
    ]


def test_a_node_costs_its_time_once_and_its_replacement_is_no_incident(run):
    run.train(5)
    run.after(10, Lost("why", "worker died", 1, "b"))
    run.after(0.5, Lost("why", "worker died", 2, "b"))
    run.start(1, workers=1)  # only to commit
    run.land(1)
    run.after(0.5, Waiting(1, 2))
    run.start(17, workers=2)
    run.train(2)
    run.start(3, workers=3)
    assert costs(run) == [("worker died", 30, 0), ("worker died", 0, 0)]
    assert parts(run) == {"wall": 50, "starting": 10, "training": 7, "recovering": 33}
    steps = [workers for workers, _ in groupby(span.workers for span in run.account.spans)]
    assert steps == [0, 3, 0, 2, 0]


def test_a_return_to_a_commit_repeats_work_but_not_what_that_commit_had_yet_to_report(run):
    run.train(4)
    run.spend(50)
    commit = run.spent
    run.after(51, replace(run.summary(), seconds={"step": 1.0, "validation": 50.0}))
    run.train(5)
    run.after(2, Lost("why"))
    run.start(8, at=commit)
    run.after(1, replace(run.summary(), seconds={"step": 1.0, "validation": 50.0}))
    run.train(7)
    assert costs(run) == [("worker died", 10 + 6, 6)]
    assert parts(run) == {
        "wall": 88,
        "starting": 10,
        "training": 12,
        "validating": 50,
        "recovering": 10,
        "repeated": 6,
    }


@pytest.mark.parametrize(("clocks", "idle"), [(3600, 3600), (-86400, 0)])
def test_a_kill_and_the_next_train_whatever_its_clock_says(run, clocks, idle):
    run.train(10)
    run.after(0.5)
    run.close("running", "killed", at=AT_4)
    run.resume(clocks)
    run.start(5)
    run.train(8)
    run.close("finished")
    assert costs(run) == [("killed", 6.5, 6)]
    expected = {
        "wall": 33.5 + idle,
        "starting": 15,
        "training": 12,
        "recovering": 0.5,
        "repeated": 6,
    }
    assert parts(run) == expected | ({"idle": idle} if idle else {})
    assert run.account.time().goodput == round(12 / 33.5, 4)


@pytest.mark.parametrize(
    ("loss", "status", "ending", "commit", "expected"),
    [
        (False, "interrupted", "stopped", None, []),
        (False, "finished", "killed", None, []),  # while it waited for MLflow
        (False, "running", "stopped", None, []),
        (False, "running", "stopped", AT_4, [("stopped", 3, 1)]),
        (False, "running", "killed", None, [("killed", 2, 0)]),
        (False, "failed", "failed", None, [("failed", 2, 0)]),
        (False, "running", "killed", Spent(9, 72, 9.0), [("killed", 0, 0)]),
        (True, "running", "failed", AT_4, [("worker died", 3, 1)]),
        (True, "running", "killed", AT_4, [("worker died", 2, 0), ("killed", 1, 1)]),
    ],
)
def test_which_ends_are_incidents(run, loss, status, ending, commit, expected):
    run.train(5)
    run.after(2, Lost("why") if loss else None)
    run.close(status, ending, at=commit)
    assert costs(run) == expected


def test_a_long_run_keeps_few_spans_and_its_outage(run):
    run.train(3000, step=2)
    run.after(1, Lost("why"))
    run.start(29)
    run.train(3000, step=4)
    spans = run.account.spans
    assert len(spans) <= MOST_SPANS
    assert [span.seconds for span in spans if not span.workers] == [10, 30]
    assert sum(span.seconds for span in spans) == 10 + 6000 + 30 + 12000
    assert {span.samples / span.busy for span in spans if span.workers} == {4, 2}


MOVES = ["train", "claim", "lose", "wait", "start", "fall back", "land", "kill", "stop"]


@given(st.lists(st.tuples(st.sampled_from(MOVES), st.floats(0, 100)), max_size=30))
def test_whatever_happens_the_parts_are_the_wall_clock(moves):
    run, commit, wall = Script(), Spent(), 0.0
    for move, seconds in moves:
        wall += seconds
        match move:
            case "train" | "claim":  # rank 0 may claim more than the driver saw
                run.after(seconds, run.summary(validation=seconds + 50 * (move == "claim")))
            case "lose" | "wait":
                run.after(seconds, Lost("why") if move == "lose" else Waiting(1, 2))
            case "start" | "fall back":
                run.start(seconds, at=commit if move == "fall back" else None)
            case "land":
                run.land(seconds, commit := run.spent)
            case _:
                run.close("running", "killed" if move == "kill" else "stopped", at=commit)
                run.resume(seconds)
    whole, *each = astuple(run.account.time())
    assert min(each) >= 0
    assert sum(each) == pytest.approx(whole, abs=1e-6)
    assert whole == pytest.approx(wall, abs=0.01)
    assert all(min(cost[1:]) >= 0 for cost in costs(run))
