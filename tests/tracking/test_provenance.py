"""Who started a `train`, from which commit, and as which job."""

import json
import subprocess

import pytest

from distsess.provenance import Provenance, find_provenance, variables_for_job


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("LOGNAME", "starter")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    git("init")
    (folder / "task.py").write_text("rate = 1\n")
    return folder


def commit():
    git("add", ".")
    git("commit", "-m", "Begin")
    return git("log", "--format=%H")


def test_only_a_change_to_a_tracked_file_is_dirty(project, monkeypatch):
    assert find_provenance() == Provenance("starter")
    head = commit()
    (project / "runs").mkdir()
    (project / "runs" / "mlflow.db").touch()
    monkeypatch.chdir(project / "runs")
    assert find_provenance() == Provenance("starter", head, dirty=False)
    (project / "task.py").write_text("rate = 20\n")
    assert find_provenance() == Provenance("starter", head, dirty=True)
    monkeypatch.setenv("PATH", "")
    assert find_provenance() == Provenance("starter")


def test_a_job_is_told_what_it_cannot_see(project, tmp_path, monkeypatch):
    head, user = commit(), "a $(HOME) ${PATH} 5%41 é"
    (project / "task.py").write_text("rate = 20\n")
    monkeypatch.setenv("LOGNAME", user)
    variables = variables_for_job("table-1a2b3c")
    assert "$" not in "".join(variables.values())
    monkeypatch.chdir(tmp_path)
    for name, value in {**variables, "LOGNAME": "ray", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    assert find_provenance() == Provenance(user, head, True, "table-1a2b3c")


def test_the_job_is_rays_or_else_slurms(project, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert find_provenance().job == "4711"
    settings = {"metadata": {"job_submission_id": "raysubmit_1\x1b\n"}}
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(settings))
    assert find_provenance().job == "raysubmit_1"
