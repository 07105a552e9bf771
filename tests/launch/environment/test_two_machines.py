"""The command under a real torchrun and a real Slurm, across two machines."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from distsess.store.record import read_run
from tests.deploy.project import Project
from tests.support.outside import ROOT
from tests.support.ray_cluster import Cluster
from tests.support.slurm import Slurm
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]
TRAIN = ["distsess", "train", "config.yaml"]
UPDATES = 150


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        cluster.machine(), cluster.machine()
        yield cluster


def worker_on(machine):
    """The oldest process there that has a rank."""
    space, found = Path(f"/proc/{machine.pid}/ns/pid").readlink(), []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if Path(f"/proc/{process.pid}/ns/pid").readlink() == space:
                names, program = process.environ().keys(), process.name()
                if names & {"RANK", "SLURM_STEP_ID"} and program.startswith(("python", "distsess")):
                    found.append(process)
    return min(found, key=psutil.Process.create_time)


def after_some_updates(project, deed):
    """Does it once a start has made three updates. Returns how many have been spent."""
    since = time.time()
    wait_until(lambda: len(project.events("Trained", since)) >= 3, "three updates")
    spent = project.events("Trained")[-1]["updates"]
    starts = len(project.events("Started"))
    deed()
    return spent, starts


def next_start(project, starts):
    return wait_until(lambda: project.events("Started")[starts:], "another start")[0]


def test_torchruns_restarts_resume_and_neither_start_afresh_nor_undo_a_stop(cluster, tmp_path):
    project, (first, second) = Project(tmp_path, UPDATES), cluster.machines

    def torchrun(machine, own, *arguments):
        command = ["torchrun", "--nnodes=2", *own.split(), "-m", *TRAIN, *arguments]
        with (tmp_path / "log").open("a") as log:
            return machine.start(*command, cwd=project.folder, stdout=log, stderr=log)

    meeting = f"--rdzv-backend=c10d --rdzv-endpoint={first.name}:29400 --max-restarts=3"
    agents = [torchrun(machine, meeting, "--fresh") for machine in cluster.machines]
    assert project.wait_for(agents[0], "Started")["workers"] == 2
    spent, starts = after_some_updates(project, worker_on(second).kill)
    assert next_start(project, starts)["updates"] >= spent  # the survivor has committed
    spent, starts = after_some_updates(project, worker_on(first).kill)
    assert 0 < next_start(project, starts)["updates"] <= spent

    stop = ["distsess", "stop", project.run_dir]
    _, starts = after_some_updates(project, lambda: first.run(*stop))
    for agent in agents:
        agent.wait(200)
    log, result = (tmp_path / "log").read_text(), read_run(str(project.run_dir)).result
    assert "Start a new job to go on" in log and len(project.events("Started")) == starts, log
    assert (result.state, result.reason) == ("interrupted", "distsess stop")
    assert [each.cause for each in result.incidents][:1] == ["worker died"]
    assert not (project.run_dir / "old").exists()

    project.hurry()
    agents = [  # as templates for pods often have it
        torchrun(first, "--node-rank=0 --master-addr=localhost"),
        torchrun(second, f"--node-rank=1 --master-addr={first.name}"),
    ]
    assert [agent.wait(200) for agent in agents] == [0, 0]
    assert read_run(str(project.run_dir)).result.weights_sha256 == project.unbroken_sha256()


def test_the_sbatch_file_outlasts_a_lost_task_and_its_time_limit(cluster, tmp_path):
    project, slurm = Project(tmp_path, UPDATES), Slurm(cluster, cluster.machines)
    here, sbatch = {"cwd": project.folder}, ROOT / "deploy/slurm/train.sbatch"

    rivals = slurm.start("srun", "--ntasks=2", "--nodes=1", *TRAIN, **here)
    assert any("set cluster.launcher: slurm" in line for line in rivals.stderr)
    slurm.run("distsess", "stop", project.run_dir)
    assert rivals.wait(60) == 75

    submitted = slurm.run("sbatch", "--parsable", "-N2", sbatch, "config.yaml", "--fresh", **here)
    job = submitted.stdout.strip()
    start = next_start(project, len(project.events("Started")))
    assert (start["workers"], start["updates"]) == (2, 0)
    spent, starts = after_some_updates(project, worker_on(cluster.machines[1]).kill)
    assert next_start(project, starts)["updates"] >= spent

    warn = ["scancel", "--batch", f"--signal={signal.SIGUSR1.name}", job]
    spent, starts = after_some_updates(project, lambda: slurm.run(*warn))
    wait_until(lambda: slurm.job(job)["JobState"] == "PENDING", "the requeue")
    assert read_run(str(project.run_dir)).result.reason == "SIGUSR1"
    project.hurry()
    time.sleep(2)  # slurmd revokes a job's credential by the second, and would refuse it anew
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")  # or it waits two minutes
    assert next_start(project, starts)["updates"] >= spent
    wait_until(lambda: slurm.job(job)["JobState"] == "COMPLETED", "the job's end")

    result = read_run(str(project.run_dir)).result
    assert result.weights_sha256 == project.unbroken_sha256()
    assert slurm.job(job)["Restarts"] == "1" and len([*project.run_dir.glob("old/*")]) == 1
