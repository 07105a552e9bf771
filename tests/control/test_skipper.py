import logging

import pytest

from distsess.config.durations import Duration
from distsess.control.commands import Diagnose
from distsess.control.events import EpochEnded, RolledBack, Skipped, Trained
from distsess.errors import RunError
from tests.control.test_coordinator import SIZES, falling
from tests.support.scripted import STATE, Script


def scripted(samples=SIZES, size=1, cadences=(), skip_spikes=False, **stop):
    batch, optimizer = {"size": size, "shuffle": False}, {"skip_spikes": skip_spikes}
    stop = {"max_epochs": 2} | stop
    return Script(falling, samples, cadences=cadences, batch=batch, optimizer=optimizer, stop=stop)


def skips(script):
    return [(skip.spent_updates, skip.samples) for skip in script.state.skipped]


@pytest.mark.parametrize(
    ("diverge_at", "stop", "rollbacks", "skipped"),
    [
        ({3}, {}, [], 3),  # no candidate
        ({25, 33}, {}, [25], 33),  # the same place again
        ({25, 30}, {"max_rollbacks": 1}, [25], 30),
    ],
)
def test_what_cannot_be_rolled_back_is_skipped(diverge_at, stop, rollbacks, skipped):
    script = scripted(**stop)
    script.diverge_at = diverge_at
    script.run()
    assert [event.spent.updates for event in script.of(RolledBack)] == rollbacks
    assert skips(script) == [(skipped, [])]
    assert script.stored[script.state.current] == 39


def test_a_named_sample_is_skipped_unrun_and_is_not_counted():
    script = scripted(max_epochs=3, max_skips=1)
    script.bad = {4}
    script.run()
    assert skips(script) == [(5, [4]), (25, [4]), (45, [4])]
    assert [event.known for event in script.of(Skipped)] == [False, True, True]
    assert sum(isinstance(command, Diagnose) for command in script.commands) == 1
    assert (script.state.rollbacks, script.state.spent.samples) == ([], 60)


def test_skips_at_a_centre_and_an_epochs_end_keep_windows_and_summaries():
    script = scripted()
    script.bad = {16, 19}
    script.run()
    first = script.validations[0]
    assert first.readings == [1000 - 10 * age for age in (14, 15, 16, 16, 17, 18, 18)]
    assert script.candidates[0] == [20, 1, 17, 16]
    means = [event.metrics["loss"] for event in script.of(EpochEnded)]
    assert means == pytest.approx([9.5 / 7, 27.5 / 7])


def test_a_period_of_skips_has_no_summary_and_moves_no_other():
    script = scripted(cadences=[Duration(2, "updates")], max_updates=8)
    script.bad, script.seconds = {2, 3}, 9
    summaries = [(e.spent.updates, e.index, e.updates) for e in script.run().of(Trained)]
    assert summaries == [(2, 0, 2), (6, 2, 2), (8, 3, 2)]


def test_a_sample_budget_may_end_on_a_skip():
    script = scripted(size=4, max_samples=10)
    script.bad = {9, 11}
    assert skips(script.run()) == [(3, [9])]
    assert (script.state.spent.samples, script.commits[-1][1].reason) == (10, "max_samples")


def test_forgotten_faults_are_trained_on_and_stay_in_the_record():
    script = scripted({"train": 4, "validation": 1}, size=4, max_epochs=3)
    script.bad = {2}
    with pytest.raises(RunError, match=r"every update ahead .* sample 2\).* --amend"):
        script.run()
    script.state.forget_faults()
    script.bad, script.committed = set(), STATE.dump_python(script.state)
    script.restart()
    assert skips(script.run()) == [(1, [2])]
    assert script.stored[script.state.current] == 2


@pytest.mark.parametrize(("bad", "epochs"), [({2}, 1), (set(), 3)])
def test_a_run_never_finishes_untrained(bad, epochs):
    script = scripted({"train": 4, "validation": 1}, size=4, max_epochs=epochs)
    script.bad, script.diverge_at = bad, set(range(99))
    with pytest.raises(RunError, match="nothing was trained"):
        script.run()


@pytest.mark.parametrize("stop", [{"max_skips": 2}, {"max_updates": 8}, {"max_skips": 99}])
def test_ruined_weights_are_neither_committed_nor_a_result(stop):
    script = Script(falling, {"train": 20}, checkpoint={"every": "2 updates"}, stop=stop)
    script.ruined_from = 5
    with pytest.raises(RunError, match=r"weights are at fault .* --amend"):
        script.run()
    assert [samples for samples, _ in script.commits] == [2, 4]
    assert script.state.candidate is None


def test_spikes_only_warn_by_default_and_ever_more_rarely(caplog):
    script = scripted({"train": 40})
    script.level = lambda spent, _: 100.0 ** min(max(spent - 20, 0), 9)
    with caplog.at_level(logging.WARNING, "distsess"):
        assert skips(script.run()) == []
    assert len(caplog.messages) == 4
    assert "epoch 1, update 21" in caplog.messages[0]
    assert "100 times the recent peak. optimizer.skip_spikes" in caplog.messages[0]


def test_a_lasting_change_of_level_is_accepted():
    script = scripted({"train": 40}, skip_spikes=True, max_skips=0)
    script.level = lambda spent, _: 1e9 if spent == 70 else 1e6 if spent > 20 else 1
    assert [spent for spent, _ in skips(script.run())] == [*range(21, 31), 70]


def test_past_their_bound_spikes_are_trained_on(caplog):
    script = scripted({"train": 200}, skip_spikes=True)
    script.level = lambda spent, _: 1000 if spent > 10 and spent % 2 else 1
    assert len(skips(script.run())) == 100
    assert "already skipped its 100" in caplog.text


def test_a_roll_back_rewinds_the_peaks():
    """The abandoned updates climb to a level at which update 40 would be no spike."""
    script = scripted(skip_spikes=True, max_epochs=3)
    script.level = lambda spent, _: {22: 10, 23: 100, 24: 1000, 40: 100}.get(spent, 1)
    script.diverge_at = {25}
    assert skips(script.run()) == [(40, [])]
