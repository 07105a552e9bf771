import os
import shlex
import subprocess

import pytest

from distsess.config.keys import Config
from distsess.deploy.entrypoint import entrypoint
from distsess.errors import InputError
from distsess.launch.environment.place import find_place
from tests.deploy.jobs import AWKWARD_TEXT, config, job, submitter_script


def received(script, folder):
    """The configuration that `distsess train` would read when bash runs `script`."""
    for name, reads in (("distsess", 'test "$1" = train && cat "$2"'), ("python", "cat")):
        (folder / name).write_text(f"#!/bin/sh\n{reads} > received.yaml\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, check=True)
    assert sorted(path.name for path in folder.iterdir()) == ["distsess", "python", "received.yaml"]
    return Config.from_yaml(folder / "received.yaml")


@pytest.fixture
def awkward():
    return config(
        task={"texts": AWKWARD_TEXT, "keys": dict.fromkeys(AWKWARD_TEXT, 1e-7), "ids": {1: None}},
        batch={"size": {"0 samples": 8, "2 epochs": 16}},
        checkpoint={"every": "90 minutes"},
        cluster={"workers": [1, 3], "launcher": "none"},
    )


def test_text_stays_text_in_a_ray_jobs_shell(awkward, tmp_path):
    assert received(entrypoint(awkward), tmp_path) == awkward


def test_text_stays_text_through_the_kubelet_and_kuberays_shell(awkward, tmp_path):
    script = submitter_script(job(awkward), "env", {"RAY_AUTH_TOKEN": "leaked"})
    assert received(script, tmp_path) == awkward


def test_only_the_given_keys_travel_so_that_a_tasks_defaults_still_apply(tmp_path):
    sent = config(cluster={"address": "laptop:6379", "workers": 2})
    assert received(entrypoint(sent), tmp_path).given() == {
        "run_dir": "s3://bucket/runs/one",
        "task": {"name": "mine:Line"},
        "cluster": {"workers": 2, "launcher": "none"},
    }


@pytest.mark.parametrize("cluster", [{}, {"launcher": "slurm"}])
def test_a_job_trains_on_ray_whatever_started_its_cluster(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert find_place(received(entrypoint(config(cluster=cluster)), tmp_path).cluster) is None


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"run_dir": "s3://AKIA:hunter2hunter2@bucket/run"}, "run_dir"),
        ({"tracking": {"uri": "https://me:hunter2hunter2@mlflow"}}, "tracking.uri"),
        ({"task": {"train": ["s3://b/a?secret_key=hunter2hunter2"]}}, "task.train"),
        ({"task": {"hub": {"hf_token": "hunter2hunter2"}}}, "task.hub.hf_token"),
        ({"task": {"weights": {"s3://AKIA:hunter2hunter2@b/a": 1}}}, "task.weights"),
        ({"callbacks": [{"name": "a:B", "password": "hunter2hunter2"}]}, "callbacks"),
        ({"task": {"note": "from-the-environment"}}, "task.note"),
    ],
)
def test_a_secret_is_refused_by_its_key(changes, key, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    with pytest.raises(InputError, match=f"^{key}.*holds a secret") as refusal:
        entrypoint(config(**changes))
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run_dir": "runs/one"}, "run_dir: .* relative path would be lost"),
        ({"run_dir": "~/runs/one"}, "run_dir: .* absolute path"),
        ({"tracking": {"tensorboard": "board"}}, "tracking.tensorboard: .* would be lost"),
        ({"tracking": {"uri": "sqlite:///mlflow.db"}}, "tracking.uri: .* would be lost"),
        ({"task": None}, "task: this key is required"),
        ({"task": {"words": "x" * 100_000}}, "limit of 100,000 bytes"),
    ],
)
def test_what_cannot_work_as_a_job_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        entrypoint(config(**changes))


def test_an_s3_endpoint_and_an_absolute_database_are_no_secret_and_not_lost():
    run_dir = "s3://bucket/run?endpoint_override=s3:8333&scheme=http"
    command = entrypoint(config(run_dir=run_dir, tracking={"uri": "sqlite:////shared/ml.db"}))
    assert run_dir in shlex.split(command)[-1]
