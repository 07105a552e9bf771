"""The mirror against the default store, SQLite."""

import copy
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import yaml

import distsess as ds
from distsess.control.logs import logged
from distsess.tracking.sidecar import Attachment
from tests.support.outside import ROOT
from tests.support.waiting import wait_until
from tests.tracking import story
from tests.tracking.mirrored import Mirrored, logs_of
from tests.tracking.story import STORY, finished, started, trained

pytestmark = pytest.mark.cluster
PATIENCE = 120  # for a busy machine; the bound on `close` has tests of its own


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("my runs")


@pytest.fixture
def mirrored(folder):
    return Mirrored(f"sqlite:///{folder}/mlflow.db")


def test_a_kill_while_the_database_is_made_harms_no_sibling(tmp_path, capfd, caplog):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    doomed = Mirrored(uri).start([started()])
    wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("*.partial")))
    assert not doomed.close(0)
    assert not (tmp_path / "mlflow.db").exists()
    caplog.clear()

    def attach(folder):
        (folder / "model").mkdir()
        (folder / "model/weights").write_text("123")

    first, second = Mirrored(uri), Mirrored(uri)
    mirrors = [run.start([*STORY, finished()], attach=attach) for run in (first, second)]
    assert [mirror.close(PATIENCE) for mirror in mirrors] == [True, True]
    assert (capfd.readouterr(), caplog.messages) == (("", ""), [])

    info = first.run.info
    assert (info.run_name, info.status) == ("story", "FINISHED")
    assert info.experiment_id == second.run.info.experiment_id
    assert first.remembered == [(info.run_id, False), (info.run_id, True)]
    assert first.series() == second.series()
    assert first.series()["train/loss"] == story.LOSSES
    artifacts = tmp_path / "mlflow-artifacts" / info.run_id / "artifacts"
    assert yaml.safe_load((artifacts / "config.yaml").read_text()) == story.config()
    assert (artifacts / "report.png").read_bytes().startswith(b"\x89PNG")
    assert (artifacts / "model/weights").read_text() == "123"


def test_a_resume_replays_steps_and_changes_parameters(mirrored):
    task = {"name": "t", "odd key[0]": "é" * 9000}
    odd = {"acc@1": 1.0, "a[0]": float("nan"), "a{0}": float("inf"), "../x": 4.0, "y" * 300: 5.0}
    tags = {"stage": "trial", "gone": 1, "kept": True, "who@home": "' OR 1 -- <b>é", "device": "x"}
    tags |= {"api_key": "hunter2", "mlflow": {"note": {"content": "n" * 4000}, "runName": ""}}
    before = story.config(task=task, stop={"max_updates": 30}, tracking={"tags": tags})
    events = [started(), trained(10, **odd), trained(20), finished("interrupted", 20)]
    assert mirrored.start(events, config=before).close(PATIENCE)
    assert mirrored.run.info.status == "KILLED"
    assert mirrored.run.data.tags["device"] == "x"

    tags = {"stage": "final", "gone": None, "never": None, "mlflow.runName": "renamed"}
    after = story.config(task=task, stop={"max_updates": 40}, tracking={"tags": tags})
    replay = [started(10, restarts=1, workers=3), trained(20, loss=-1.0), trained(30)]
    mirror = mirrored.start(replay, history=events[:2], config=after)
    wait_until(lambda: mirrored.run.info.status == "RUNNING")
    mirror(trained(40))
    mirror(finished("failed"))
    assert mirror.close(PATIENCE)

    run, series = mirrored.run, mirrored.series()
    assert run.info.status == "FAILED"
    assert series["train/loss"] == story.LOSSES
    assert series["workers/count"] == [(0, 2), (10, 2), (20, 2), (30, 3), (40, 3)]
    assert sum(key.startswith("train/") for key in series) == 1 + len(odd)
    assert (run.data.params["stop.max_updates"], run.data.tags["restarts"]) == ("30", "1")
    changed = {key: value for key, value in run.data.tags.items() if key.startswith("changed.")}
    assert changed == {"changed.stop.max_updates": "40"}
    assert run.data.params["task.odd key_0_"].startswith("ééé")
    tags = {"stage": "final", "kept": "true", "who_at_home": "' OR 1 -- <b>é", "api_key": "***"}
    tags |= {"gone": None, "mlflow.note.content": "n" * 4000}
    assert {name: run.data.tags.get(name) for name in tags} == tags
    assert (run.info.run_name, run.info.start_time) == ("renamed", 1000 * story.BEGAN)


def test_many_tables_and_a_half_sent_image_arrive_once(mirrored, folder, tmp_path):
    name, steps = "t" * 100, range(1, 71)  # their paths overflow the tag that lists tables
    history = [logged(ds.Log(name, {"n": [step]}), trained(step)) for step in steps]
    history += [logged(ds.Log(*each), trained(70)) for each in [("none", []), ("eye", np.eye(2))]]
    assert mirrored.start([started(), *history]).close(PATIENCE)
    (thumbnail,) = (folder / "mlflow-artifacts" / mirrored.run.info.run_id).rglob("*.webp")
    thumbnail.unlink()
    replayed = logged(ds.Log(name, {"n": [-1]}), trained(70))
    assert mirrored.start([replayed], history).close(PATIENCE)

    files, images = logs_of(mirrored.client, mirrored.run, tmp_path / "artifacts")
    assert [table["data"] for _, table in sorted(files.items())] == [[], *([[n]] for n in steps)]
    assert images == [("eye", 70, [[255, 0], [0, 255]])]
    assert len(list(tmp_path.rglob("*.webp"))) == 1
    listed = json.loads(mirrored.run.data.tags["mlflow.loggedArtifacts"])
    assert listed[-2] == {"path": f"logs/{name}/00000070.json", "type": "table"}


def test_a_model_that_is_not_ready_in_time_is_reported(mirrored, monkeypatch, caplog):
    awaited, wait, discard = threading.Event(), Attachment.wait, Attachment.discard
    monkeypatch.setattr(Attachment, "wait", lambda self: awaited.set() or wait(self))
    mirror = mirrored.start([started(), finished()], attach=lambda folder: time.sleep(PATIENCE))
    # The sending thread wakes when the writing is ended, and here it always gets to its end first.
    monkeypatch.setattr(Attachment, "discard", lambda *how: discard(*how) or mirror._thread.join())
    assert awaited.wait(PATIENCE)
    assert not mirror.close(1.0)
    assert "lacks only this run's artifacts" in caplog.text


def test_of_two_copies_that_go_on_together_one_gives_way(mirrored):
    history = [started(), trained(10)]
    assert mirrored.start(history).close(PATIENCE)
    twin = copy.deepcopy(mirrored)
    first = mirrored.start([started(10)], history)
    wait_until(lambda: mirrored.run.data.tags["distsess.sender"] == mirrored.senders[-1])
    second = twin.start([started(10), trained(20, loss=2.0), finished()], history)
    assert second.close(PATIENCE)
    first(trained(20, loss=1.0))
    first(finished())
    assert first.close(PATIENCE)
    runs = [mirrored.client.get_run(each.remembered[-1][0]) for each in (mirrored, twin)]
    assert [run.data.metrics["train/loss"] for run in runs] == [1.0, 2.0]


def test_a_failed_attachment_and_a_deleted_run_only_warn(mirrored, caplog):
    def attach(folder):
        raise ValueError("cannot be traced")

    assert mirrored.start([*STORY, finished()], attach=attach).close(PATIENCE)
    assert caplog.messages == [f"MLflow at {mirrored.uri} gets no model: cannot be traced"]
    run_id = mirrored.run.info.run_id
    mirrored.client.delete_run(run_id)
    assert not mirrored.start([finished()], history=STORY).close(PATIENCE)
    assert sum(f"{run_id} is deleted" in message for message in caplog.messages) == 1


def test_a_deleted_experiment_or_a_bad_uri_only_warns(mirrored, caplog):
    mirrored.client.delete_experiment(mirrored.client.create_experiment("old"))
    config = story.config(tracking={"experiment": "old"})
    mirrors = [
        mirrored.start([*STORY, finished()], config=config),
        Mirrored("htp://me:hunter2@127.0.0.1").start([*STORY, finished()]),
    ]
    assert [mirror.close(PATIENCE) for mirror in mirrors] == [False, False]
    assert caplog.text.count("the experiment 'old' is deleted") == 1
    assert caplog.text.count("htp://127.0.0.1 cannot be written to") == 1
    assert "hunter2" not in caplog.text


def test_without_mlflow_it_warns_once(mirrored, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert not mirrored.start([*STORY, finished()]).close(10)
    assert caplog.messages == ["MLflow is not installed, so this run is not tracked in it"]


ENDLESS_ATTACHMENT = """
import sys, time, torch
from distsess.tracking.destinations import Subject, to_mlflow
from distsess.tracking.mirror import Mirror
from tests.tracking.story import *

def attach(folder):
    while True:
        torch.ones(99, 99) @ torch.ones(99, 99)

mirror = Mirror(to_mlflow(sys.argv[1], ["me"], Subject("id", config(), 0)), STORY, print, attach)
mirror(finished())
began = time.monotonic()
assert not mirror.close(1) and time.monotonic() - began < 5
assert "mlflow" not in sys.modules
"""


def test_the_process_exits_cleanly_in_the_middle_of_an_attachment(mirrored):
    command = [sys.executable, "-c", ENDLESS_ATTACHMENT, mirrored.uri]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
