"""The JSON beside this file holds events recorded from CNTK 2.7's own training session."""

import json
from itertools import accumulate, pairwise
from pathlib import Path

import pytest

from distsess.config.durations import Clock, Duration
from distsess.control.commands import Train
from distsess.control.events import Stop, Trained, Validated
from tests.support.scripted import Script

SCENARIOS = json.loads((Path(__file__).parent / "cntk_events.json").read_text())
each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each["name"])


def cadence(frequency):
    if isinstance(frequency, list):
        return Duration(frequency[0], "updates")
    return Duration(frequency or 10**9, "samples")


@each_scenario
def test_cadences_fire_at_the_recorded_totals(scenario):
    clocks = [Clock(n, total) for n, total in enumerate([scenario["start"], *scenario["totals"]])]
    for kind, frequency in scenario["frequencies"].items():
        if frequency == 0:
            continue  # CNTK's "never"; we always commit at the end
        every, since, fired = cadence(frequency), clocks[0], []
        for now in clocks[1:]:
            if every.index(now) != every.index(since) or now is clocks[-1]:
                covered = now.samples - since.samples
                fired.append([now.samples, covered if kind == "progress" else every.index(since)])
                since = now
        assert fired == scenario["events"][kind], kind


@pytest.mark.parametrize(
    "scenario", [each for each in SCENARIOS if not each["start"]], ids=lambda each: each["name"]
)
def test_a_whole_run_fires_them_there_too(scenario):
    """CNTK's sequences give uneven batches, which a schedule by update reproduces."""
    totals, frequencies, expected = scenario["totals"], scenario["frequencies"], scenario["events"]
    sizes = {f"{n} updates": b - a for n, (a, b) in enumerate(pairwise([0, *totals]))}
    batch = {"size": scenario["size"], "epoch_size": scenario["epoch_size"]}
    script = Script(
        lambda *_: 1.0,
        {"train": 1000} | ({"validation": 25} if "cv" in frequencies else {}),
        cadences=[cadence(frequencies["progress"])],
        batch=batch if scenario["flat"] else {"size": sizes},
        validation={"every": cadence(frequencies.get("cv")), "readings": 1, "patience": None},
        checkpoint={"every": cadence(frequencies.get("checkpoint"))},
        stop={"max_samples": totals[-1]},
    ).run()
    trained = [
        size
        for command in script.commands
        if isinstance(command, Train)
        for _, (_, size) in zip(
            range(command.updates),
            script.plan.training.batches(command.start, command.sample_budget),
            strict=False,
        )
    ]
    assert list(accumulate(trained)) == totals
    assert [[e.spent.samples, e.samples] for e in script.of(Trained)] == expected["progress"]
    assert [[e.spent.samples, e.index] for e in script.of(Validated)] == expected.get("cv", [])
    wanted = {at for kind in ("checkpoint", "cv") for at, _ in expected.get(kind, [])}
    assert {at for at, _ in script.commits} == wanted | {totals[-1]}


def test_a_validation_callback_sees_the_counts_and_can_stop_the_run():
    script = Script(
        lambda *_: 0.92,
        {"train": 1000, "validation": 25, "test": 25},
        batch={"size": 4},
        validation={"every": "20 samples", "batch_size": [2, 8], "epoch_size": 4},
    )
    script.callback = lambda event: isinstance(event, Validated) and Stop()
    (event,) = script.run().of(Validated)
    assert (event.index, event.samples, event.batches) == (0, 25, 5)
    assert event.value == pytest.approx(0.92)
    assert script.state.spent.samples == 20
    assert script.state.test == {"loss": pytest.approx(0.92)}
    assert script.commits[-1][1].reason == "callback"
