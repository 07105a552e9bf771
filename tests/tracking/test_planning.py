"""Where a run is tracked, as planning settles it."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import h5py
import pytest

import distsess as ds
from distsess.cli.app import app
from distsess.planning.prepare import prepare
from distsess.store.folder import Folder
from distsess.store.record import read_run
from distsess.store.tracking_note import read_tracking, write_tracking
from distsess.worker.mirroring import catch_up
from tests.support.outside import ROOT
from tests.support.toy import Toy, settings, train
from tests.tracking.board import shown_in
from tests.tracking.story import BEGAN


@pytest.fixture
def planned(tmp_path):
    def planned(fresh=False, **tracking):
        config = settings(tmp_path / "run", tracking={"enabled": True, **tracking})
        prepared = prepare(config, Toy(), (), fresh)
        return prepared.job.plan.config.tracking, prepared.surprises

    return planned


@pytest.fixture
def begin(tmp_path, monkeypatch):
    """Trains with a mirror that sends nothing."""
    monkeypatch.setattr("distsess.tracking.mirror.Mirror._work", lambda self: None)
    return lambda **tracking: train(tmp_path / "run", tracking=tracking, stop={"max_updates": 2})


def test_a_run_stays_in_the_experiment_that_the_variable_named(planned, begin, monkeypatch):
    assert planned()[0].experiment == "distsess"
    begin()  # untracked, so it is in none yet
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "first")
    assert planned()[0].experiment == "first"
    assert planned(experiment="distsess")[0].experiment == "distsess"
    begin(enabled=True)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "second")
    tracking, (warning,) = planned()
    assert tracking.experiment == "first"
    assert "one MLflow run in 'first'. Set tracking.experiment" in warning
    for tracking, warnings in planned(experiment="second"), planned(fresh=True):
        assert (tracking.experiment, warnings) == ("second", [])


def test_a_resume_that_lacks_its_server_is_told_so(planned, begin, tmp_path, monkeypatch):
    begin(enabled=True, uri="http://me:hunter2@127.0.0.1:9")
    note = read_tracking(folder := Folder(str(tmp_path / "run")), read_run(folder).run_id)
    write_tracking(folder, replace(note, mlflow_run_id="sent"))
    (warning,) = planned()[1]
    assert warning.startswith("This run was tracked at http://127.0.0.1:9, and now goes to")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    assert planned()[1] == []


@pytest.mark.parametrize(
    ("kinds", "warned"),
    [(["autofs", "nfs4"], True), (["fuse.gcsfuse"], True), (["nfs", "tmpfs"], False)],
)
def test_the_default_database_on_a_network_file_system(
    planned, tmp_path, monkeypatch, kinds, warned
):
    mounts = [("/", "ext4"), *((tmp_path, kind) for kind in kinds), (f"{tmp_path}2", "nfs")]
    listed = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: listed)
    assert ["can damage SQLite. Set tracking.uri" in each for each in planned()[1]] == [
        True
    ] * warned
    assert planned(uri="sqlite:////scratch/mlflow.db")[1] == planned(enabled=False)[1] == []


@pytest.mark.parametrize(
    ("tracking", "message"),
    [
        ({"tags": ["a", "b"]}, "tracking.tags: expected a valid dictionary"),
        ({"tags": {"team": ["a"]}}, "tracking.tags: 'team' must be text, a number or null"),
        ({"tags": {"distsess": {"run_id": "x"}}}, "'distsess.run_id' begins with 'distsess.'"),
        ({"tags": {"note": "n" * 5001}}, "'note' must be at most 5,000 characters"),
        ({"tags": {"note": "a\0"}}, "no NUL"),
        ({"tags": {"note": "caf\udce9"}}, "characters of UTF-8"),
        ({"tensorboard": True}, "tracking.tensorboard: expected a valid string"),
        ({"tensorboard": "gs://bucket/board"}, "give a local path or an s3:// URI"),
    ],
)
def test_what_no_tracker_could_take_is_refused(planned, tracking, message):
    with pytest.raises(ds.InputError, match=message):
        planned(**tracking)


def test_status_names_the_job_and_the_event_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    result = train("run", tracking={"tensorboard": "board"}, stop={"max_updates": 2})
    assert (result.job, result.tracking) == ("4711", None)
    app(["status", "run"], standalone_mode=False)
    folder = tmp_path / "board" / shown_in(tmp_path / "board").name
    assert f"Job: 4711\nTensorBoard: {folder}\n" in capsys.readouterr().out


def test_the_job_is_the_latest_even_if_it_went_back_to_an_older_commit(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("DISTSESS_JOB", "earlier")
    train(tmp_path, stop={"max_updates": 4})
    file = tmp_path / read_run(str(tmp_path)).manifest.snapshots["current"].files[0]
    with h5py.File(file, "r+") as snapshot:  # only a worker reads this far
        snapshot["model/0.weight"][0] = 7
    monkeypatch.setenv("DISTSESS_JOB", "latest")
    assert train(tmp_path, stop={"max_updates": 6}).job == "latest"
    assert "damaged" in capfd.readouterr().err


def test_a_run_of_format_1_is_dated_by_its_commits(tmp_path):
    shutil.copytree(ROOT / "tests/store/format-1", tmp_path / "run")
    for file in (tmp_path / "run/commits").iterdir():
        os.utime(file, (BEGAN, BEGAN))
    record, board = read_run(str(tmp_path / "run")), tmp_path / "board"
    config = settings(tmp_path / "run", tracking={"tensorboard": str(board)})
    catch_up(SimpleNamespace(plan=SimpleNamespace(config=config)), record)
    times = shown_in(board).times
    assert BEGAN - record.result.spent.seconds - 1 < min(times) < BEGAN + 1
