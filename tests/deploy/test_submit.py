"""`distsess submit` and a manifest's entrypoint, against a head and a worker on two machines."""

import http.server
import json
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from importlib.metadata import version

import pytest
import yaml
from mlflow import MlflowClient

from distsess.errors import InputError
from distsess.launch.ray import jobs as ray_jobs
from distsess.store.folder import Folder
from distsess.store.lease import read_holder
from distsess.store.record import read_run
from tests.deploy.jobs import config, job, operators_script, submitter_script
from tests.deploy.project import Project
from tests.deploy.wheels import write_wheel
from tests.support.outside import ROOT, free_port
from tests.support.ray_cluster import WORKER_SETTINGS, Cluster, send_signal
from tests.test_docs import EXAMPLE, blocks

RESET_EVERYTHING = """
table inet cut {
    chain out { type filter hook output priority 0; oifname eth0 reject with tcp reset; }
}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.image = tmp_path_factory.mktemp("app")
        cluster.use_thin_environment()
        cluster.start_head("--num-cpus=0", cwd=cluster.image)
        cluster.start_worker("--num-cpus=2", env=WORKER_SETTINGS | {"ON_THE_NODE": "kept"})
        cluster.laptop = cluster.machine()
        yield cluster


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, cluster={"workers": 2})


def submit(cluster, *arguments):
    return ["distsess", "submit", "config.yaml", "--address", cluster.dashboard, *arguments]


def error_lines(result):
    assert "Traceback" not in result.stderr, result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("error:")]


@pytest.mark.cluster
@pytest.mark.timeout(900)
@pytest.mark.each_ray
def test_one_run_goes_from_torchrun_to_submit_to_a_manifests_entrypoint(cluster, tmp_path):
    uri = f"sqlite:///{tmp_path}/tracked.db"
    project = Project(tmp_path, cluster={"workers": 2}, tracking={"uri": uri, "every": "1 updates"})
    laptop, here = cluster.laptop, {"cwd": project.folder}
    torchrun = "torchrun --nproc-per-node=3 --signals-to-handle=SIGUSR1 -m distsess train"
    process = laptop.start(*torchrun.split(), "config.yaml", stderr=subprocess.PIPE, **here)
    project.wait_for(process, "Trained", updates=2)
    send_signal(process, signal.SIGUSR1)
    log = process.communicate(timeout=120)[1]
    begun = read_run(str(project.run_dir)).result
    assert (begun.state, begun.reason) == ("interrupted", "SIGUSR1"), log

    # Ray's own client would send the job to RAY_ADDRESS instead.
    elsewhere = {"RAY_ADDRESS": "http://127.0.0.1:9"}
    process = laptop.start(*submit(cluster), env=elsewhere, stderr=subprocess.PIPE, **here)
    project.wait_for(process, "Trained", updates=begun.spent.updates + 2)
    send_signal(process, signal.SIGINT)
    log = process.communicate(timeout=120)[1]
    assert process.returncode == 75, log
    assert log.count("Running entrypoint") == 1 and "Traceback" not in log, log
    assert cluster.environment["RAY_AUTH_TOKEN"] not in log
    saved = read_run(str(project.run_dir)).result
    assert saved.state == "interrupted" and saved.spent.updates >= begun.spent.updates + 2

    project.hurry()
    shutil.copytree(project.folder, cluster.image, dirs_exist_ok=True)
    manifest = laptop.run("distsess", "manifest", "config.yaml", "--image=i", **here).stdout
    script = submitter_script(
        yaml.safe_load(manifest), f"ray job submit --address {cluster.dashboard}", {}
    )
    submitter = laptop.run("bash", "-ec", script)
    assert submitter.returncode == 0, submitter.stdout
    starts = [(event["updates"], event["workers"]) for event in project.events("Started")]
    assert starts == [(0, 3), (begun.spent.updates, 2), (saved.spent.updates, 2)]
    assert read_run(str(project.run_dir)).result.weights_sha256 == project.unbroken_sha256()

    again = laptop.run(*submit(cluster), **here)
    assert again.returncode == 0 and len(project.events("Started")) == 3, again.stderr
    client = MlflowClient(uri)
    (tracked,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    steps = [point.step for point in client.get_metric_history(tracked.info.run_id, "train/loss")]
    assert tracked.info.status == "FINISHED" and sorted(steps) == list(range(1, 501))


@pytest.mark.cluster
@pytest.mark.timeout(900)
@pytest.mark.long
def test_the_remedies_for_a_url_a_killed_job_and_a_lost_connection(cluster, project):
    laptop, here = cluster.machine(), {"cwd": project.folder}
    url = f"cluster.address={cluster.dashboard}"
    refused = laptop.run("distsess", "train", "config.yaml", url, **here)
    assert "use `distsess submit`" in refused.stderr

    process = laptop.start(*submit(cluster, url), stderr=subprocess.PIPE, **here)
    project.wait_for(process, "Trained", updates=3)
    cluster.head.shell(f"kill -KILL {read_holder(Folder(str(project.run_dir))).pid}")
    log = process.communicate(timeout=120)[1]
    assert "killed by signal 9; submit it again" in log, log

    killed_at = time.time()
    process = laptop.start(*submit(cluster, url), stderr=subprocess.PIPE, **here)
    resumed = project.wait_for(process, "Started", after=killed_at)
    project.wait_for(process, "Trained", after=resumed["time"])
    laptop.shell(f"nft -f - <<<'{RESET_EVERYTHING}'")
    project.hurry()
    log = process.communicate(timeout=120)[1]
    laptop.shell("nft delete table inet cut")
    advice = re.search("may still be running; see `(.*)`", log)
    assert advice, log
    assert "Finished" in laptop.run(*shlex.split(advice[1])).stdout
    assert read_run(str(project.run_dir)).result.weights_sha256 == project.unbroken_sha256()


@pytest.mark.cluster
def test_the_tutorials_job_ends_with_the_weights_of_its_notebook(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = ROOT / "docs/tutorial.md", {}
    for file, _, block in EXAMPLE.findall(page.read_text()):
        if file:
            (tmp_path / file).write_text(block)
    line = blocks(page, "sh")[-1].replace("http://HEAD:8265", cluster.dashboard)
    words = shlex.split(line.replace("/shared", str(cluster.root)))
    done = cluster.laptop.run(*words, "tracking.enabled=false", cwd=tmp_path)
    assert done.returncode == 0 and "parameters on 2 workers" in done.stderr, done.stderr

    _, task, train, *_ = blocks(page, "python")
    exec(task + train.replace("**recipe", "**recipe, tracking={'enabled': False}"), names)
    submitted = read_run(str(cluster.root / "runs/digits")).result
    assert submitted.weights_sha256 == names["calm"].weights_sha256


NOTES_WHAT_IT_HAS = """
import json, os, socket
from importlib.metadata import version
import extra
from mine import Paced

class Needy(Paced):
    def model(self):
        names = "TYPED", "FROM_HERE", "RENAMED"
        seen = [socket.gethostname(), version("ray"), extra.WORD, *map(os.environ.get, names)]
        with open(f"{os.environ['NOTES']}/{seen[0]}-{os.getenv('LOCAL_RANK')}.seen", "w") as file:
            json.dump(seen, file)
        return super().model()

    def files(self):
        self.model()
        return super().files()
"""


@pytest.mark.cluster
@pytest.mark.timeout(900)
@pytest.mark.long
@pytest.mark.each_ray
def test_packages_and_variables_reach_the_driver_and_every_worker(cluster, project, tmp_path):
    laptop, here = cluster.laptop, {"cwd": project.folder}
    project.hurry()
    (project.folder / "needy.py").write_text(NOTES_WHAT_IT_HAS)
    command = submit(cluster, "task.name=needy:Needy", "stop.max_updates=2")
    lacking = laptop.run(*command, **here)
    assert re.search("No module named 'extra'.*submit --pip", lacking.stderr), lacking.stderr

    wheel = write_wheel(project.folder / "dist", "extra", "WORD = 'installed'")
    (project.folder / ".gitignore").write_text("dist/")
    (project.folder / "needs.txt").write_text(f"--no-index\ndist/{wheel.name}  # ours", "utf-8-sig")
    settings = f"NOTES={tmp_path}", "TYPED=a b", "FROM_HERE", "RENAMED=${ON_THE_NODE}"
    options = ["--pip=needs.txt", "--verbose", *(f"--env={each}" for each in settings)]
    done = laptop.run(*command, *options, env={"FROM_HERE": "$HOME ${HOME}"}, **here)
    assert done.returncode == 0, done.stderr
    assert "Uploading package" in done.stderr and "Connected to Ray cluster" in done.stderr
    seen = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.seen"))]
    everywhere = [version("ray"), "installed", "a b", "$HOME ${HOME}"]
    assert seen == [["machine-1", *everywhere, ""], *[["machine-2", *everywhere, "kept"]] * 2]
    assert f"Job: {done.stdout}" in laptop.run("distsess", "status", project.run_dir).stdout


@pytest.mark.cluster
def test_a_package_that_cannot_be_installed_is_explained_in_pips_words(cluster, project):
    result = cluster.laptop.run(
        *submit(cluster, "--pip=--no-index", "--pip=absent==1"), cwd=project.folder
    )
    (line,) = error_lines(result)
    assert result.returncode == 1 and "No matching distribution found for absent==1" in line


@pytest.mark.cluster
@pytest.mark.each_ray
def test_a_manifests_job_is_stopped_by_bad_input_since_kuberay_would_retry_a_failed_one(cluster):
    made = job(config(run_dir=str(cluster.root / "run"), task={"name": "absent:Task"}))
    log = cluster.laptop.run("bash", "-ec", operators_script(made, cluster.dashboard)).stdout
    assert "error: task.name: no module 'absent'" in log, log
    assert f"Job '{made['spec']['jobId']}' was stopped" in log, log


@pytest.mark.cluster
@pytest.mark.long
def test_a_run_folder_that_only_the_head_has_is_explained(cluster, project):
    result = cluster.laptop.run(
        *submit(cluster, f"run_dir={cluster.local}/run"), cwd=project.folder
    )
    (line,) = error_lines(result)
    assert result.returncode == 2 and "run_dir" in line


@pytest.mark.cluster
@pytest.mark.long
def test_data_that_only_the_head_has_is_explained(cluster, project):
    shutil.copy(project.folder / "rows.txt", cluster.head.disk)
    path = cluster.local / "rows.txt"
    result = cluster.laptop.run(*submit(cluster, f"task.data={path}"), cwd=project.folder)
    (line,) = error_lines(result)
    assert result.returncode == 2 and str(path) in line and "worker" in line


@pytest.mark.cluster
def test_a_detached_job_is_known_by_the_id_printed_and_lacks_ignored_files(cluster, project):
    (project.folder / ".gitignore").write_text("*.txt\n")
    detached = cluster.laptop.run(*submit(cluster, "--detach"), cwd=project.folder)
    assert (detached.returncode, detached.stderr) == (0, "")
    follow = ["ray", "job", "logs", "--follow", "--address", cluster.dashboard]
    log = cluster.laptop.run(*follow, detached.stdout.strip()).stdout
    assert re.search(r"rows\.txt(: no such file| not found)", log), log


@pytest.mark.cluster
@pytest.mark.parametrize("token", [{"RAY_AUTH_TOKEN": "not-the-token"}, {"RAY_AUTH_TOKEN": ""}])
def test_a_wrong_or_missing_token_is_explained(cluster, project, token):
    result = cluster.laptop.run(*submit(cluster), cwd=project.folder, env=token)
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert "the token is missing or wrong" in result.stderr


@pytest.fixture
def try_address(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    return lambda address: ray_jobs.submit(address, "name", "true", {})


def test_an_address_where_nothing_listens_is_explained(try_address):
    with pytest.raises(InputError, match=r"cannot reach http://127\.0\.0\.1.*refused"):
        try_address(f"127.0.0.1:{free_port()}")


def test_a_server_that_is_not_ray_is_explained(try_address):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(InputError, match="answers, but not as Ray's Jobs API"):
            try_address(f"http://127.0.0.1:{server.server_port}")


@pytest.mark.parametrize(
    "address", ["ray://127.0.0.1:9", "http://", "127.0.0.1:port", "http://me:hunter2@127.0.0.1:9"]
)
def test_what_is_not_a_dashboards_url_is_refused(try_address, address):
    with pytest.raises(InputError, match="expected the URL of Ray's dashboard"):
        try_address(address)
