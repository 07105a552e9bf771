import math
import random
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from distsess.config.durations import Duration
from distsess.control.commands import Commit, Evaluate, Restore, Train
from distsess.control.events import (
    Anneal,
    EpochEnded,
    RolledBack,
    Skipped,
    Stop,
    Trained,
    Validated,
)
from distsess.errors import InputError, RunError
from tests.support.scripted import Script

SIZES = {"train": 20, "validation": 1}


def by_window(*values):
    return lambda script, *_: values[script.state.verdicts]


def falling(script, *_):
    return 1000 - 10 * script.age


def verdicts(script):
    return [validation.improved for validation in script.validations]


def test_replicas_that_start_with_no_weights_restore_only_those_to_go_on_from():
    script = Script(falling, SIZES, stop={"max_epochs": 2})
    script.restart(loaded=None)
    while not script.state.candidate or not isinstance(script.commands[-1], Commit):
        script.carry_out(script.coordinator.next_command())
    script.restart(loaded=None)
    script.run()
    restores = [command for command in script.commands if isinstance(command, Restore)]
    assert script.commands[0] is restores[0] and [each.key for each in restores] == [0, 20]


def test_windows_are_numbered_from_zero():
    script = Script(falling, SIZES, stop={"max_epochs": 3}).run()
    assert [event.index for event in script.of(Validated)] == [0, 1, 2]


@pytest.mark.slow
def test_penn_treebank_window():
    taken = []
    script = Script(
        lambda script, *_: taken.append(script.state.progress.update) or 1.0,
        {"train": 1778, "validation": 1},
        stop={"max_epochs": 1},
    ).run()
    assert taken == list(range(1772, 1779))
    assert script.state.candidate.progress.update == 1775


@pytest.mark.parametrize(("readings", "centre"), [(1, 20), (2, 19), (4, 18), (7, 17)])
def test_the_centre_is_the_middle_reading_or_the_one_before(readings, centre):
    script = Script(falling, SIZES, validation={"readings": readings}, stop={"max_epochs": 1}).run()
    assert script.candidates == [[20, 1, centre, centre]]


@pytest.mark.parametrize(("statistic", "value"), [(statistics.median, 830), (max, 860)])
def test_the_statistic_is_honoured(statistic, value):
    script = Script(falling, SIZES, statistic=statistic, stop={"max_epochs": 1}).run()
    assert script.state.candidate.value == value


@pytest.mark.parametrize(
    ("goal", "values"),
    [
        ("max", [1000, 1001, 1001.1]),
        ("min", [-1000, -1001, -1001.1]),
        ("max", [-1000, -999, -998.9]),
    ],
)
def test_the_margin_is_a_share_of_the_magnitude(goal, values):
    script = Script(by_window(*values), SIZES, validation={"goal": goal}, stop={"max_epochs": 3})
    assert verdicts(script.run()) == [True, False, True]


@pytest.mark.parametrize(
    ("goal", "pairs", "expected"),
    [
        ("min", [(0.5, 0.6), (0.4, 0.6), (0.45, 0.55), (0.46, 0.3)], [True, False, True, False]),
        ("max", [(0.5, 0.6), (0.6, 0.6), (0.6, 0.7), (0.7, 0.5)], [True, True, False, False]),
    ],
)
def test_training_and_validation_must_both_improve(goal, pairs, expected):
    script = Script(
        lambda script, split, _: pairs[script.state.verdicts][split != "train"],
        SIZES,
        validation={"goal": goal, "require_train": True, "min_improvement": 0, "patience": None},
        stop={"max_epochs": 4},
    )
    assert verdicts(script.run()) == expected


@pytest.mark.parametrize("seed", range(12))
def test_the_paired_test_agrees_with_scipy(seed):
    draw = random.Random(seed)
    old = [draw.gauss(10, 3) for _ in range(9)]
    new = [value - draw.gauss(0.3, 0.5) for value in old]
    script = Script(
        lambda script, _, at: (old, new)[script.state.verdicts][at.updates],
        {"train": 20, "validation": 9},
        validation={"confidence": 0.95, "min_improvement": 0},
        stop={"max_epochs": 2},
    )
    significant = stats.ttest_rel(old, new, alternative="greater").pvalue < 0.05
    assert verdicts(script.run()) == [True, significant]


@pytest.mark.parametrize(("offset", "significant"), [(-1e-4, True), (1e-4, False)])
def test_the_paired_test_turns_at_scipys_p_value(offset, significant):
    old, new = [5.0, 7.0, 6.0], [4.0, 6.5, 5.9]
    confidence = 1 - stats.ttest_rel(old, new, alternative="greater").pvalue + offset
    script = Script(
        lambda script, _, at: (old, new)[script.state.verdicts][at.updates],
        {"train": 20, "validation": 3},
        validation={"confidence": confidence},
        stop={"max_epochs": 2},
    )
    assert verdicts(script.run()) == [True, significant]


def test_monitored_splits_are_read_once_at_the_centre():
    script = Script(
        lambda script, split, _: script.age + 100 * (split == "test"),
        SIZES | {"test": 1},
        validation={"monitor": ["test"]},
        stop={"max_epochs": 1},
    ).run()
    assert script.of(Validated)[0].metrics == {"test": {"loss": 117}, "validation": {"loss": 17}}


def test_the_test_pass_sees_the_candidate_and_leaves_the_current_weights():
    script = Script(
        lambda script, *_: script.age, SIZES | {"test": 1}, stop={"max_epochs": 2}
    ).run()
    assert script.state.test == {"loss": 17}
    assert script.stored[script.state.current] == 40


def test_a_new_candidate_is_tested_afresh():
    first, longer = (Script(falling, SIZES | {"test": 1}, stop={"max_epochs": n}) for n in (1, 2))
    assert first.run().state.test == {"loss": 830}
    longer.stored, longer.committed = first.stored, first.committed
    longer.restart()
    assert longer.run().state.test == {"loss": 630}


@pytest.mark.parametrize(
    ("stop", "updates", "samples", "readings"),
    [({"max_updates": 9}, 9, 36, 7), ({"max_samples": 10}, 3, 10, 3)],
)
def test_a_budget_between_points_closes_with_a_window(stop, updates, samples, readings):
    script = Script(falling, {"train": 400, "validation": 1}, batch={"size": 4}, stop=stop).run()
    assert (script.state.spent.updates, script.state.spent.samples) == (updates, samples)
    (validation,) = script.validations
    assert (validation.update, len(validation.readings)) == (updates, readings)


def test_a_closing_window_never_rolls_back():
    script = Script(by_window(1, 2), SIZES, validation={"patience": 0}, stop={"max_updates": 30})
    assert verdicts(script.run()) == [True, False]
    assert script.state.rollbacks == []


def test_a_time_budget_closes_with_one_reading():
    script = Script(falling, {"train": 10**6, "validation": 1}, stop={"max_time": "1 second"})
    script.seconds = 0.3
    script.run()
    assert script.commits[-1][1] == Commit("finished", "max_time")
    assert script.state.candidate.key == script.state.spent.updates
    assert len(script.validations[0].readings) == 1


def test_the_cap_ends_a_run_that_would_roll_back_for_ever():
    script = Script(
        lambda *_: 1.0,
        SIZES,
        validation={"patience": 0},
        stop={"rule": "epoch-count", "max_rollbacks": 4},
    ).run()
    assert [each.learning_rate for each in script.state.rollbacks] == [0.5, 0.25, 0.125, 0.0625]
    assert script.commits[-1][1] == Commit("finished", "max_rollbacks")


def test_a_better_candidate_cancels_a_postponed_stop():
    script = Script(
        by_window(9, 10, 10, 8, 7, 6, 5, 4),
        SIZES,
        validation={"per_epoch": 2, "patience": 0},
        stop={"rule": "no-improvement", "min_epochs": 2, "max_epochs": 3},
    ).run()
    assert len(script.state.rollbacks) == 2
    assert script.commits[-1][1].reason == "max_epochs"


def test_divergence_rolls_back_without_using_up_annealings():
    script = Script(falling, SIZES, stop={"max_epochs": 3, "max_annealings": 0})
    script.diverge_at = {25}
    (event,) = script.run().of(RolledBack)
    assert (event.cause, event.spent.updates, event.update) == ("divergence", 25, 17)
    assert (script.state.learning_rate, script.commits[-1][1].reason) == (0.5, "max_epochs")


def test_a_roll_back_is_committed_at_once_and_forgets_the_abandoned_losses():
    script = Script(falling, SIZES, stop={"max_epochs": 2})
    script.diverge_at = {25}
    script.run()
    assert (25, Commit("running")) in script.commits
    assert script.of(EpochEnded)[1].metrics["loss"] == pytest.approx((18 + 19 + 20) / 3 / 7)


def test_a_reading_that_is_not_finite_cannot_be_skipped():
    with pytest.raises(RunError, match=r"loss is nan, and there is no candidate .* --amend"):
        Script(lambda *_: math.nan, SIZES).run()


def test_a_reading_that_is_not_finite_is_a_divergence():
    script = Script(
        lambda script, *_: math.nan if script.state.spent.updates == 38 else falling(script),
        SIZES,
        stop={"max_epochs": 2},
    ).run()
    assert [event.cause for event in script.of(RolledBack)] == ["divergence"]
    assert all(map(math.isfinite, script.validations[-1].readings))


def test_an_unknown_metric_names_the_nearest():
    with pytest.raises(InputError, match="did you mean 'loss'"):
        Script(falling, SIZES, validation={"metric": "los", "goal": "min"}).run()


def test_callbacks_anneal_with_or_without_a_roll_back():
    script = Script(falling, SIZES, cadences=[Duration(5, "updates")], stop={"max_epochs": 2})
    requests = {5: Anneal(0.1), 30: Anneal(roll_back=True)}
    script.callback = lambda e: isinstance(e, Trained) and requests.get(e.spent.updates)
    script.run()
    assert {c.scale for c in script.commands if isinstance(c, Train)} == {1, 0.1, 0.05}
    assert [(e.cause, e.update) for e in script.of(RolledBack)] == [("callback", 17)]
    assert script.state.spent.updates == 53


def test_a_stop_inside_a_window_judges_the_weights_as_they_are():
    script = Script(falling, SIZES, cadences=[Duration(1, "updates")])
    script.callback = lambda event: event.spent.updates == 18 and Stop("enough")
    script.run()
    assert script.candidates == [[18, 1, 18, 18]]
    assert script.commits[-1][1] == Commit("finished", "enough")


def test_a_long_evaluation_can_be_interrupted():
    script = Script(falling, {"train": 20, "validation": 10**6})
    script.run(lambda c: isinstance(c, Evaluate) and script.coordinator.interrupt("SIGTERM"))
    assert script.commits[-1][1] == Commit("interrupted", "SIGTERM")
    assert script.state.window.readings == []


def test_the_verdict_comes_before_the_checkpoint_at_one_position():
    script = Script(falling, SIZES, checkpoint={"every": "20 updates"}, stop={"max_epochs": 2})
    script.run(lambda c: isinstance(c, Commit) and script.coordinator.interrupt("test"))
    assert script.commits[0] == (20, Commit("running"))
    assert script.committed["verdicts"] == 1


def test_epoch_summaries_are_exact_means():
    script = Script(falling, SIZES, stop={"max_epochs": 2}).run()
    means = [event.metrics["loss"] for event in script.of(EpochEnded)]
    assert means == pytest.approx([10.5 / 7, 30.5 / 7])


@st.composite
def runs(draw):
    cadence = st.one_of(
        st.builds(dict, per_epoch=st.integers(0, 4)),
        st.builds(dict, every=st.sampled_from(["7 samples", "5 updates", "2 epochs"])),
    )
    return {
        "samples": {"train": draw(st.integers(4, 30)), "validation": 3, "test": 2},
        "batch": {"size": draw(st.integers(1, 4)), "drop_last": draw(st.booleans())},
        "validation": draw(cadence)
        | {"readings": draw(st.integers(1, 7)), "patience": draw(st.integers(0, 2))},
        "optimizer": {"skip_spikes": draw(st.booleans())},
        "checkpoint": {"every": f"{draw(st.integers(1, 9))} updates"},
        "stop": {
            "rule": draw(st.sampled_from(["annealing-count", "epoch-count", "no-improvement"])),
            "max_epochs": draw(st.integers(1, 4)),
            "min_epochs": draw(st.integers(0, 2)),
            "max_rollbacks": draw(st.integers(0, 4)),
            "max_samples": draw(st.none() | st.integers(1, 90)),
            "max_skips": draw(st.sampled_from([10, 10, 1])),
        },
    }


@st.composite
def faults(draw):
    """Samples that are not finite, and the spent updates that diverge and that spike."""
    samples, updates = (
        st.sets(st.integers(0, 20), max_size=2),
        st.sets(st.integers(1, 30), max_size=4),
    )
    return draw(samples), draw(updates), draw(updates)


@given(
    runs(),
    faults(),
    st.integers(0, 99),
    st.sets(st.integers(1, 200)),
    st.sampled_from([1e-4, 0.3, 9]),
)
def test_kills_and_leg_lengths_change_nothing(settings, faults, seed, kills, seconds):
    def start():
        def noisy(script, *_):
            return random.Random(f"{seed} {script.age} {script.state.scale}").uniform(1, 2)

        script = Script(noisy, cadences=[Duration(3, "updates")], **settings)
        script.bad, script.diverge_at, spikes = faults
        script.level = lambda spent, _: 1000 if spent in spikes else 1
        return script

    def failure(script, after_command=lambda _: None):
        try:
            script.run(after_command)
        except RunError as error:
            return str(error)
        return None

    def outcome(script):
        state = script.state
        summaries = {e.spent.updates: (e.index, e.metrics) for e in script.of(Trained)}
        timeless = replace(state, spent=replace(state.spent, seconds=0), tallies={}, window=None)
        skips = {e.spent.updates: (e.epoch, e.update, e.samples) for e in script.of(Skipped)}
        verdicts = [(e.spent.updates, e.readings, e.value, e.improved) for e in script.validations]
        return timeless, summaries, skips, verdicts

    unbroken, killed = start(), start()
    killed.seconds = seconds
    error = failure(unbroken)
    assert failure(killed, lambda _: len(killed.commands) in kills and killed.restart()) == error
    assert outcome(killed) == outcome(unbroken)
    if error:
        return
    assert (killed.stored, killed.commits[-1]) == (unbroken.stored, unbroken.commits[-1])
    state, stop = unbroken.state, settings["stop"]
    assert state.candidate and state.test
    assert len(state.rollbacks) <= stop["max_rollbacks"]
    assert state.spent.samples <= (stop["max_samples"] or math.inf)
    assert all(
        0 < len(v.readings) <= settings["validation"]["readings"] for v in unbroken.validations
    )
