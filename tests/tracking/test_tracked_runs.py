"""Real training against a real server."""

import getpass
import json
import os
import shutil
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from mlflow import MlflowClient, pyfunc

import distsess as ds
from distsess.store.record import read_run
from tests.support.outside import ROOT
from tests.support.waiting import alive, wait_until
from tests.tracking.board import shown_in
from tests.tracking.line import LOGGED_AT, Line
from tests.tracking.mirrored import logs_of, series_of

pytestmark = pytest.mark.cluster


def settings(folder, **tracking):
    return {
        "run_dir": str(folder),
        "task": "tests.tracking.line:Line",
        "callbacks": ["tests.tracking.line:report", "tests.tracking.line:hold"],
        "batch": {"size": 4},
        "optimizer": {"name": "sgd", "lr": 0.3},
        "validation": {"readings": 3, "patience": 0},
        "stop": {"max_updates": 100, "max_annealings": 30},
        "cluster": {"threads": 1},
        "tracking": {"every": "2 updates", "experiment": folder.parent.name, **tracking},
    }


def train(config, callbacks=()):
    return ds.TrainingSession(ds.Config(**config), callbacks=callbacks).train()


def runs_of(client, folder):
    experiment = client.get_experiment_by_name(folder.name)
    return client.search_runs([experiment.experiment_id]) if experiment else []


def check_mirrored(client, folder, config, unbroken):
    """MLflow holds what a run that nothing disturbed has recorded, once each."""
    # On a busy machine, one wait at the exit may not be enough.
    note = folder / "run/tracking.json"
    wait_until(lambda: train(config) and json.loads(note.read_text())["complete"])
    (run,) = runs_of(client, folder)
    result, series = read_run(config["run_dir"]).result, series_of(client, run)
    assert (result.tracking.run_id, run.info.status) == (run.info.run_id, "FINISHED")
    assert result.weights_sha256 == unbroken.result.weights_sha256
    assert all(len(dict(points)) == len(points) for points in series.values())
    trained = [event for event in unbroken.history() if isinstance(event, ds.Trained)]
    assert series["train/loss"] == [(e.spent.updates, e.metrics["loss"]) for e in trained]
    readings = [value for window in unbroken.result.validations for value in window.readings]
    assert [value for _, value in series["window/reading"]] == readings
    rollbacks = [each.spent_updates for each in unbroken.result.rollbacks]
    assert [step for step, _ in series["window/rolled_back_to_step"]] == rollbacks != []
    assert all(b - a >= 16 for (a, _), (b, _) in pairwise(series["epoch/loss"]))  # whole epochs
    assert series["test/loss"] == [(100, unbroken.result.test["loss"])]
    assert series["my/number"] == [(step, step / 2) for step in LOGGED_AT]
    files, images = logs_of(client, run, folder / "artifacts")
    assert images == [("my~image", step, [[[step] * 3] * 5] * 2) for step in LOGGED_AT]
    assert files == {f"my/text/{step:08}.txt": f"größe {step}" for step in LOGGED_AT} | {
        f"my/table/{step:08}.json": {"columns": ["step", "word"], "data": [[step, "007"]]}
        for step in LOGGED_AT
    }
    return run


def check_same(board, series):
    """Timings are those of the first start that sent them, which may differ between the two."""
    series = {key: points for key, points in series.items() if not key.startswith("system/")}
    assert board.numbers.keys() == series.keys()
    for key, points in series.items():
        assert [step for step, _ in board.numbers[key]] == [step for step, _ in points], key
        if not key.startswith(("speed/", "time", "workers/restarts")):
            assert board.numbers[key] == [(step, np.float32(value)) for step, value in points]
    assert board.texts["my/text"] == [(step, f"<p>größe {step}</p>") for step in LOGGED_AT]
    assert board.images["my/image"] == [(step, [[[step] * 3] * 5] * 2) for step in LOGGED_AT]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    train(settings(folder, enabled=False))
    return read_run(str(folder))


def test_three_kills_give_one_run(tmp_path, server_port, unbroken, monkeypatch):
    uri = f"http://127.0.0.1:{server_port}"
    client, began = MlflowClient(uri), time.time()
    config = settings(tmp_path / "run", uri=uri, tensorboard=str(tmp_path / "board"))
    del config["tracking"]["experiment"]
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))

    def last_step():
        runs = runs_of(client, tmp_path)
        losses = client.get_metric_history(runs[0].info.run_id, "train/loss") if runs else []
        return max((loss.step for loss in losses), default=0)

    def last_image():
        (run,) = runs_of(client, tmp_path)
        paths = [file.path for file in client.list_artifacts(run.info.run_id, "images")]
        return max((int(path.split("+")[2]) for path in paths), default=0)

    def samples():
        (run,) = runs_of(client, tmp_path)
        return client.get_metric_history(run.info.run_id, "system/system_memory_usage_megabytes")

    def sampled_since(moment):
        return any(sample.timestamp / 1000 > moment for sample in samples())

    starts = {  # each is killed past the last commit, and the first commit is at 16
        6: {"MLFLOW_EXPERIMENT_NAME": tmp_path.name, "LOGNAME": "first", "SLURM_JOB_ID": "4711"},
        28: {"MLFLOW_EXPERIMENT_NAME": "elsewhere", "DISTSESS_JOB": "run-1a2b3c"},
        60: {},
    }
    monkeypatch.setenv("LOGNAME", "later")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.5")
    for (step, variables), job in zip(starts.items(), ["4711", "run-1a2b3c", None], strict=True):
        variables |= {"HOLD_AT": str(step), "DISTSESS_GIT_COMMIT": f"{str(step) * 40}-dirty"}
        command = [sys.executable, "-m", "distsess", "train", tmp_path / "c.yaml"]
        with psutil.Popen(command, cwd=ROOT, env=os.environ | variables) as process:
            try:
                wait_until(lambda: last_step() == step and last_image() == step - 2)  # noqa: B023
                wait_until(lambda: sampled_since(process.create_time()))
                helpers = process.children()
            finally:
                process.kill()
        assert helpers
        wait_until(lambda: not alive(helpers))  # noqa: B023
        result, (run,) = read_run(config["run_dir"]).result, runs_of(client, tmp_path)
        assert result.spent.updates < step
        assert result.to_dict()["job"] == run.data.tags.get("job") == job

    monkeypatch.setenv("DISTSESS_GIT_COMMIT", "c100")
    run = check_mirrored(client, tmp_path, config, unbroken)
    origin = {"mlflow.user": "first", "changed.user": "later", "changed.commit": "c100"}
    origin |= {"mlflow.source.git.commit": "6" * 40, "mlflow.source.git.dirty": "true"}
    origin |= {"commit": "666666666666-dirty"}
    assert origin.items() <= run.data.tags.items()
    assert began < run.info.start_time / 1000 < samples()[0].timestamp / 1000
    assert [sample.step for sample in samples()] == list(range(len(samples())))
    assert 0 < samples()[0].value < psutil.virtual_memory().total / 1e6
    assert not client.get_experiment_by_name("elsewhere")
    check_same(shown_in(tmp_path / "board"), series_of(client, run))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    result, metrics = read_run(config["run_dir"]).result, run.data.metrics
    assert (metrics["time/incidents"], run.data.tags["time.incidents"]) == (3, "3")
    assert metrics["time/idle"] == result.time.idle > 0
    assert 0 < metrics["time/goodput"] < 1
    kept = json.loads(
        Path(client.download_artifacts(run.info.run_id, "time.json", str(tmp_path))).read_text()
    )
    assert kept["incidents"] == result.to_dict()["incidents"]
    assert [incident["cause"] for incident in kept["incidents"]] == ["killed"] * 3
    assert run.data.params["task.dropout"] == "0.2"
    sent = client.download_artifacts(run.info.run_id, "config.yaml", str(tmp_path))
    assert ds.Config.from_yaml(sent).task.arguments == {}  # Line() would refuse its attribute
    model, x = pyfunc.load_model(f"runs:/{run.info.run_id}/model"), torch.randn(5, 4)
    assert torch.from_numpy(model.predict(x.numpy())).equal(ds.load(config["run_dir"], Line())(x))


def test_trackers_that_are_added_to_a_finished_run_catch_up(
    tmp_path, server_port, unbroken, monkeypatch
):
    shutil.copytree(unbroken.folder.uri, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISTSESS_USER", "only-the-sender")
    train(settings(tmp_path / "run", enabled=False, tensorboard="board"))
    board = shown_in(tmp_path / "board")

    client = MlflowClient(uri := f"http://127.0.0.1:{server_port}")
    config = settings(tmp_path / "run", uri=uri)
    run = check_mirrored(client, tmp_path, config, unbroken)
    check_same(board, series := series_of(client, run))
    assert not any(key.startswith("system/") for key in series)
    assert run.info.start_time / 1000 == pytest.approx(unbroken.account.zero, abs=2, rel=0)
    assert run.data.tags["mlflow.user"] == getpass.getuser()


def test_a_copy_that_parts_from_its_original_gets_a_run_of_its_own(tmp_path, server_port):
    def send(name, updates, callbacks=(), tag="early"):
        config = settings(tmp_path / name, uri=uri, tags={"step": tag})
        config["stop"] = {"max_updates": updates}
        note = tmp_path / name / "tracking.json"
        wait_until(lambda: train(config, callbacks) and json.loads(note.read_text())["complete"])
        record = read_run(config["run_dir"])
        trained = [event for event in record.history() if isinstance(event, ds.Trained)]
        run = client.get_run(record.result.tracking.run_id)
        losses = [(event.spent.updates, event.metrics["loss"]) for event in trained]
        assert series_of(client, run)["train/loss"] == losses
        assert run.data.tags["step"] == tag
        return run.info.run_id

    def timid(event):
        return ds.Anneal(0.01) if isinstance(event, ds.Started) else None

    client = MlflowClient(uri := f"http://127.0.0.1:{server_port}")
    original = send("a", 4)
    assert send("a", 4, tag="after the end") == original
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert send("moved", 8) == original
    assert send("copy", 12, [timid]) != original
    assert len(runs_of(client, tmp_path)) == 2


def test_a_failing_server_changes_no_weight(tmp_path, server_port, relay, unbroken):
    relay.mode, ended = "down", []

    def trouble(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 30:
            wait_until(lambda: relay.connections)
            relay.mode = "slow"
        if isinstance(event, ds.Trained) and event.spent.updates == 60:
            relay.mode = "hung"
        if isinstance(event, ds.Finished):
            ended.append(time.monotonic())

    config = settings(tmp_path / "run", uri=relay.uri)
    assert train(config, [trouble]).weights_sha256 == unbroken.result.weights_sha256
    assert time.monotonic() - ended[0] < 10
    relay.mode = "up"
    check_mirrored(MlflowClient(f"http://127.0.0.1:{server_port}"), tmp_path, config, unbroken)
