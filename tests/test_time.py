"""The account of time and the log of real runs, against this test's own clock."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import astuple
from datetime import UTC, datetime

import pytest

import distsess as ds
from distsess import bookkeeper
from distsess.cli.status import status
from distsess.store import trains
from distsess.store.folder import Folder, StorageError
from distsess.store.record import read_run
from tests.support.command import finish, start, write_config
from tests.support.toy import Toy, settings, train, train_on
from tests.support.waiting import wait_until

STEP = 0.05
PLAIN = {"checkpoint": {"every": None}, "validation": {"every": "1000 updates", "readings": 1}}


class Paced(Toy):
    """It takes its time as a device would, and holds still at the update HOLD_AT."""

    def __init__(self):
        super().__init__(validation=4)
        self._updates = 0

    def prepare(self):
        time.sleep(0.3)

    def measure(self, model, batch):
        self._updates += model.training
        if str(self._updates) == os.environ.get("HOLD_AT"):
            print("holding with password=hunter22")
            time.sleep(600)
        time.sleep(STEP if model.training else 4 * STEP)
        return super().measure(model, batch)


def save_at_5(event):
    return ds.Save() if isinstance(event, ds.Trained) and event.spent.updates == 5 else None


def log_of(run):
    return (run / trains.newest_log(Folder(str(run)))).read_text()


@pytest.mark.slow
def test_a_requested_stop_is_no_incident_and_the_parts_are_what_the_task_slept(tmp_path):
    def interrupt(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 10:
            signal.raise_signal(signal.SIGINT)

    began, changes = time.monotonic(), PLAIN | {"stop": {"max_updates": 20}}
    assert train(tmp_path, Paced(), [interrupt], **changes).state == "interrupted"
    time.sleep(0.5)
    result = train(tmp_path, Paced(), **changes)
    elapsed, took = time.monotonic() - began, result.time
    assert (result.incidents, took.repeated, took.recovering) == ([], 0, 0)
    assert elapsed - 1 < took.wall <= elapsed
    assert sum(astuple(took)[1:]) == pytest.approx(took.wall)
    # One batch validates and two test. Both starts prepare.
    slept = {"training": 20 * STEP, "validating": 3 * 4 * STEP, "starting": 0.6, "idle": 0.5}
    assert all(getattr(took, part) > least - 0.02 for part, least in slept.items()), took
    used = (took.training + took.validating) / (took.wall - took.idle)
    assert result.goodput == pytest.approx(used, abs=1e-4)


@pytest.mark.slow
def test_a_sigkill_is_an_incident_at_once_and_for_good(tmp_path, capsys):
    changes = PLAIN | {"stop": {"max_updates": 40}, "task": "tests.test_time:Paced"}
    changes["callbacks"], run = ["tests.test_time:save_at_5"], tmp_path / "run"
    with start("train", write_config(tmp_path, **changes), env={"HOLD_AT": "31"}) as process:
        try:
            wait_until(lambda: any(run.glob("trains/*.log")) and "holding" in log_of(run))
            assert read_run(str(run)).result.incidents == []
        finally:
            process.kill()
        killed_at = datetime.now(UTC)
        finish(process, -signal.SIGKILL)
    assert "Training 41 parameters" in log_of(run)
    assert "holding with password=***\n" in log_of(run)

    status(str(run), as_json=True)
    (incident,) = json.loads(capsys.readouterr().out)["incidents"]
    assert (incident["cause"], incident["updates_lost"]) == ("killed", 30 - 5)
    assert incident["seconds_lost"] > 25 * STEP
    assert 0 <= (killed_at - datetime.fromisoformat(incident["at"])).total_seconds() < 10
    status(str(run))
    words = capsys.readouterr().out
    assert f"{incident['at']}  killed: lost " in words
    assert f"Log: {run}/trains/0001.log" in words

    result = train(run, Paced(), [save_at_5], **PLAIN, stop={"max_updates": 40})
    assert result.to_dict()["incidents"] == [incident]
    assert result.time.repeated > 25 * STEP - 0.1
    assert result.time.training > 40 * STEP - 0.1


def test_a_failure_is_an_incident_and_ends_the_log(tmp_path, monkeypatch):
    def fail(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 3:
            print("last words", end="", file=sys.stderr)
            raise KeyError("see s3cr3t-value")

    monkeypatch.setenv("ACME_TOKEN", "s3cr3t-value")
    with pytest.raises(KeyError):
        train(tmp_path, callbacks=[fail], **PLAIN)
    (incident,) = read_run(str(tmp_path)).result.incidents
    assert (incident.cause, incident.updates_lost) == ("failed", 3)
    assert " last words\n" in (log := log_of(tmp_path))
    assert ", in fail\n" in log
    assert log.endswith("KeyError: 'see ***'\n")


def test_the_account_follows_its_run_and_logs_are_few(tmp_path, monkeypatch):
    monkeypatch.setattr(trains, "KEPT_LOGS", 3)
    run = tmp_path / "run"
    for updates in range(1, 5):
        old = train(run, stop={"max_updates": updates})
    assert sorted(path.name for path in run.glob("trains/*")) == [
        *("0001.log", "0005.json", "0005.log", "0007.json", "0007.log")
    ]
    assert "Finished (max_updates) after 4 updates" in log_of(run)
    copy = shutil.copytree(run, tmp_path / "copy")
    assert read_run(str(copy)).result.time == old.time
    (copy / "trains/0007.json").write_text("{")
    assert read_run(str(copy)).result.time.wall <= old.time.wall

    new = ds.TrainingSession(settings(run, stop={"max_updates": 1}), Toy()).train(fresh=True)
    assert (new.time.idle, len(list(run.glob("trains/*.log")))) == (0, 1)
    aside = read_run(str(next(run.glob("old/*")))).result
    assert (aside.time, aside.incidents) == (old.time, [])

    shutil.rmtree(copy / "trains")  # as a run of format 1 is
    result = train(copy, stop={"max_updates": 5})
    assert (result.time, result.goodput, result.incidents) == (None, None, None)
    assert "Resuming on 1 worker" in log_of(copy)


@pytest.mark.parametrize("trouble", ["full", "hung"])
def test_a_log_that_cannot_be_written_harms_no_run(tmp_path, monkeypatch, trouble):
    def write(folder, name, data):
        if not name.startswith("trains/"):
            return real(folder, name, data)
        wait_until(lambda: trouble == "full" or over)
        raise StorageError("No space left on device")

    real, over = Folder.write, []
    monkeypatch.setattr(Folder, "write", write)
    monkeypatch.setattr(bookkeeper, "LONGEST_WAIT", 0.05)
    over.append(train(tmp_path, stop={"max_updates": 2}))
    assert (over[0].state, over[0].time) == ("finished", None)


class Lame(Toy):
    """Rank 1 is slow to read, or in its forward pass. Rank 0 waits for it in `ds.gather`."""

    def __init__(self, where):
        super().__init__(samples=400, validation=0)
        self.where = where

    def model(self):
        sys.modules["distsess.feed.effort"].PERIOD_SECONDS = 0.3
        return super().model()

    def limp(self, where):
        time.sleep(0.04 if (where, os.environ.get("LOCAL_RANK")) == (self.where, "1") else 0.002)

    def collate(self, samples):
        self.limp("reading")
        return super().collate(samples)

    def measure(self, model, batch):
        self.limp("forward")
        if self.where == "reading":
            ds.gather(batch[1])
        return super().measure(model, batch)


@pytest.mark.cluster
@pytest.mark.parametrize("where", ["reading", "forward"])
def test_a_slow_rank_is_named_with_its_host(tmp_path, capsys, monkeypatch, where):
    def stop_once_named(event):
        return (
            ds.Stop()
            if isinstance(event, ds.Trained) and read_run(run).account.stragglers
            else None
        )

    run = str(tmp_path)
    changes = PLAIN | {"cluster": {"timeout": "10 seconds"}, "tracking": {"every": "10 updates"}}
    train_on(2, run, Lame(where), [stop_once_named], **changes)
    words = f"Rank 1 on {os.uname().nodename} keeps the others waiting"
    status(run)
    shown = capsys.readouterr()
    for text in (shown.err, shown.out, log_of(tmp_path)):
        assert (text.count(words), text.count("keeps the others")) == (1, 1)
