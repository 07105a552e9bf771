"""The JSON beside this file holds decisions recorded from TheanoLM 1.3.2's own trainer."""

import json
from dataclasses import astuple
from pathlib import Path

import pytest

from distsess.control.commands import Commit, Restore
from distsess.control.events import Save
from tests.support.scripted import Script

HERE = Path(__file__).parent
SCENARIOS = json.loads((HERE / "theanolm_decisions.json").read_text())


def reload(script, command):
    """Saves through JSON and starts a new coordinator, as an interruption here would."""
    if isinstance(command, Restore) or (isinstance(command, Commit) and command.state != "running"):
        return  # a restore changes nothing that is saved, and is the first thing a resume repeats
    script.coordinator.request(Save())
    while not isinstance(script.commands[-1], Commit):
        script.carry_out(script.coordinator.next_command())
    script.restart()


@pytest.mark.slow
@pytest.mark.parametrize("reloading", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario["name"])
def test_decisions_match(scenario, reloading):
    config, end = scenario["config"], scenario["end"]
    script = Script(
        lambda script, *_: scenario["readings"][str(script.state.spent.updates)],
        {"train": config["updates_per_epoch"]}
        | ({"validation": 1} if config["has_validation"] else {}),
        validation={
            "per_epoch": config["validation_frequency"],
            "readings": config["samples_per_validation"],
            "patience": None if config["patience"] < 0 else config["patience"],
        },
        stop={
            "rule": config["stopping_criterion"],
            "min_epochs": config["min_epochs"],
            "max_epochs": config["max_epochs"],
            "max_annealings": config["max_annealing_count"],
        },
    )
    script.run(lambda command: reloading and reload(script, command))
    state = script.state
    verdicts = [
        [v.spent.updates, v.epoch, v.update, v.value, v.improved] for v in script.validations
    ]
    assert verdicts == scenario["verdicts"]
    assert script.candidates == scenario["candidates"]
    assert [list(astuple(rollback)) for rollback in state.rollbacks] == scenario["rollbacks"]
    reason = config["stopping_criterion"] if end["reason"] == "stopper" else end["reason"]
    assert script.commits[-1][1] == Commit("finished", reason)
    assert (state.spent.updates, state.learning_rate) == (end["steps"], end["learning_rate"])
    assert script.stored[state.current] == end["model_age"]


@pytest.mark.parametrize(
    ("updates", "per_epoch", "points"), json.loads((HERE / "theanolm_points.json").read_text())
)
def test_validation_points_match(updates, per_epoch, points):
    taken = []
    script = Script(
        lambda script, *_: taken.append(script.state.progress.update) or 1.0,
        {"train": updates, "validation": 1},
        validation={"per_epoch": per_epoch, "patience": None},
        stop={"max_epochs": 1},
    ).run()
    assert [validation.update for validation in script.validations] == points
    near = [u for u in range(1, updates + 1) if any(0 <= point - u < 7 for point in points)]
    assert taken == near
