"""What the simulation cannot bring about: replicas that differ, and restarts that run out."""

from dataclasses import replace

from distsess.control.roster import (
    Arrival,
    Dismissal,
    Lost,
    OutOfRestarts,
    Report,
    Roster,
    Seating,
    Standing,
)


def seated(names, max_restarts=10):
    roster = Roster(len(names), max_restarts)
    arrive(roster, **dict.fromkeys(names, Report()))
    roster.mail()
    return roster


def arrive(roster, **reports):
    for name, report in reports.items():
        roster.hear(name, Arrival(f"host {name}", "door", report), 0)


def at(commands, digest, fewest=1):
    return Report(Standing(commands, 0, digest), fewest, "a connection was lost")


def mail_of(roster, kind):
    return [(name, message) for name, message in roster.mail() if isinstance(message, kind)]


def test_the_last_rank_is_the_heir_and_the_furthest_is_the_source():
    roster = seated("abcd")
    roster.lose("a", "killed", 0)
    arrive(roster, b=at(5, 50), c=at(6, 60), d=at(5, 50))
    seatings = mail_of(roster, Seating)
    assert [(name, seating.rank) for name, seating in seatings] == [("d", 0), ("b", 1), ("c", 2)]
    assert {(seating.source, seating.behind) for _, seating in seatings} == {(2, (0, 1))}


def test_replicas_that_have_drifted_apart_start_over_and_do_not_copy_one_another():
    roster = seated("abc")
    roster.lose("c", "killed", 0)
    arrive(roster, a=at(5, 50), b=at(5, 51))
    assert [seating.source for _, seating in mail_of(roster, Seating)] == [None, None]


def test_workers_that_are_lost_together_cost_one_restart():
    roster = seated("abc", max_restarts=1)
    roster.lose("b", "its node died", 0)
    roster.lose("c", "its node died", 0)
    arrive(roster, a=at(5, 50))
    assert not mail_of(roster, OutOfRestarts)
    roster.lose("a", "killed", 0)
    assert mail_of(roster, OutOfRestarts) == [(None, OutOfRestarts("killed"))]


def test_workers_that_keep_losing_each_other_run_out_of_restarts():
    roster = seated("abc", max_restarts=2)
    roster.lose("c", "killed", 0)
    for _ in range(2):  # too few to train, they are seated only to commit
        arrive(roster, a=at(5, 50, None), b=at(5, 50, None))
    assert [loss.cause for _, loss in mail_of(roster, Lost)] == ["worker died", "connection lost"]
    for news in ([Lost], [Lost, OutOfRestarts]):  # they have one more try at that commit
        arrive(roster, a=at(5, 50, None), b=at(5, 50, None))
        assert [type(message) for name, message in roster.mail() if not name] == news


def test_when_restarts_run_out_those_who_are_left_commit_first():
    roster = seated("abc", max_restarts=0)
    roster.lose("c", "killed", 0)
    arrive(roster, a=at(5, 50), b=at(5, 50))
    assert [message.trains for name, message in roster.mail()[-2:]] == [False, False]
    saved = replace(at(7, 50), trouble=None, is_saved=True)
    arrive(roster, a=saved, b=saved)
    assert roster.mail()[-1] == (None, OutOfRestarts("killed"))


def test_silence_drops_only_a_worker_that_the_others_miss():
    roster = seated("ab")
    roster.tick(1000)
    assert not roster.mail()
    roster.hear("a", Arrival("host a", "door", at(5, 50)), 1000)
    assert mail_of(roster, Dismissal) == [("b", Dismissal())]


def test_after_an_abort_of_nccl_nobody_who_got_further_is_trusted():
    for further, source in ((at(5, 50), 0), (at(6, 60), None)):
        roster = seated("abc")
        roster.lose("c", "killed", 0)
        arrive(roster, a=replace(at(5, 50), may_mislead=True), b=further)
        assert [seating.source for _, seating in mail_of(roster, Seating)] == [source] * 2
