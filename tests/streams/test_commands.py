"""Every command on a task whose data are streams."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from distsess.cli.app import app
from tests.support.streams import Endless, Streamed
from tests.support.toy import settings

pytestmark = pytest.mark.slow
TASK = "tests.streams.test_commands:Boundless"


class Boundless(Streamed):
    def __init__(self, boasts=False):
        self._boasts = boasts
        super().__init__(Endless, others=Endless)
        self._calls = 0

    def measure(self, model, batch):
        self._calls += 1
        return super().measure(model, batch)

    def summarize(self, sums):
        return super().summarize(sums) | ({"calls": self._calls} if self._boasts else {})


def command(*words):
    outcome = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


def written(folder, **changes):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(settings(folder / "run", **{"task": TASK} | changes).given()))
    return path


@pytest.mark.parametrize("sharding", [None, "full"])
def test_a_dry_run_rehearses_and_leaves_open_what_needs_a_length(tmp_path, sharding):
    config = written(tmp_path, task={"name": TASK, "boasts": True}, cluster={"sharding": sharding})
    outcome = CliRunner().invoke(app, ["train", str(config), "--dry-run", "--json"])
    assert "summarize() uses something that measure() kept" in outcome.stderr
    plan = json.loads(outcome.stdout)
    assert plan["samples"] == {"train": None, "validation": None, "test": None}
    assert plan["updates_per_epoch"] is plan["first_window"] is None


def test_a_run_is_reported_evaluated_and_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where `report` draws
    bounds = {"validation": {"every": "8 updates", "max_samples": 9}, "test": {"max_samples": 7}}
    config, run = written(tmp_path, **bounds, stop={"max_updates": 8}), tmp_path / "run"
    plan = json.loads(command("train", config, "--dry-run", "--json"))
    assert plan["first_window"] == {"first": 2, "centre": 5, "last": 8}
    result = json.loads(command("train", config, "--json"))
    assert json.loads(command("status", run, "--json")) == result
    command("report", run)
    found = json.loads(command("evaluate", run, "--task", TASK, "--json"))
    assert (found["samples"], found["metrics"]) == (7, result["test"])
    found = json.loads(command("evaluate", run, "--task", TASK, "--data", 11, "--json"))
    assert (found["samples"], found["metrics"]["index"]) == (11, 5)
    assert command("predict", run, "--task", TASK, "--data", 9).split()[-9:] == [*"012345678"]
