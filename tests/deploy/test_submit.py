"""`distsess submit` and a manifest's entrypoint, against a head and a worker on two machines."""

import http.server
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
import zipfile
from unittest import mock

import pytest
import yaml
from ray._private.runtime_env.packaging import create_package

from distsess.errors import InputError
from distsess.launch.ray import jobs as ray_jobs
from distsess.store.folder import Folder
from distsess.store.lease import read_holder
from distsess.store.record import read_run
from tests.deploy.jobs import submitter_script
from tests.deploy.project import Project
from tests.support.outside import free_port
from tests.support.ray_cluster import Cluster, send_signal

RESET_EVERYTHING = """
table inet cut {
    chain out { type filter hook output priority 0; oifname eth0 reject with tcp reset; }
}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.image = tmp_path_factory.mktemp("app")
        cluster.start_head("--num-cpus=0", cwd=cluster.image)
        cluster.start_worker("--num-cpus=2")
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
def test_a_submitted_run_saves_on_ctrl_c_and_a_manifests_entrypoint_finishes_it(cluster, project):
    laptop, here = cluster.laptop, {"cwd": project.folder}
    # Ray's own client would send the job to RAY_ADDRESS instead.
    elsewhere = {"RAY_ADDRESS": "http://127.0.0.1:9"}
    process = laptop.start(*submit(cluster), env=elsewhere, stderr=subprocess.PIPE, **here)
    project.wait_for(process, "Trained", updates=3)
    send_signal(process, signal.SIGINT)
    log = process.communicate(timeout=120)[1]
    assert process.returncode == 75, log
    assert log.count("Running entrypoint") == 1 and "Traceback" not in log, log
    assert cluster.environment["RAY_AUTH_TOKEN"] not in log
    saved = read_run(str(project.run_dir)).result
    assert saved.state == "interrupted" and saved.spent.updates >= 3

    project.hurry()
    shutil.copytree(project.folder, cluster.image, dirs_exist_ok=True)
    manifest = laptop.run("distsess", "manifest", "config.yaml", "--image=i", **here).stdout
    script = submitter_script(
        yaml.safe_load(manifest), f"ray job submit --address {cluster.dashboard}", {}
    )
    submitter = laptop.run("bash", "-ec", script)
    assert submitter.returncode == 0, submitter.stdout
    starts = [(event["updates"], event["workers"]) for event in project.events("Started")]
    assert starts == [(0, 2), (saved.spent.updates, 2)]
    assert read_run(str(project.run_dir)).result.weights_sha256 == project.unbroken_sha256()

    again = laptop.run(*submit(cluster), **here)
    assert again.returncode == 0 and len(project.events("Started")) == 2, again.stderr


@pytest.mark.cluster
@pytest.mark.timeout(900)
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
def test_a_run_folder_that_only_the_head_has_is_explained(cluster, project):
    result = cluster.laptop.run(
        *submit(cluster, f"run_dir={cluster.local}/run"), cwd=project.folder
    )
    (line,) = error_lines(result)
    assert result.returncode == 2 and "run_dir" in line


@pytest.mark.cluster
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
def try_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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


def test_a_folder_too_large_to_send_is_refused_until_the_cause_is_ignored(try_address, tmp_path):
    (tmp_path / "corpus").mkdir()
    with (tmp_path / "corpus/all.txt").open("wb") as file:
        file.truncate(50 * 2**30)
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match=r"limit of 100 MiB.*'corpus'"):
        try_address(address)
    (tmp_path / ".rayignore").write_text("corpus/\n")
    with pytest.raises(InputError, match="cannot reach"):
        try_address(address)


def test_files_of_keys_stay_at_home(try_address, tmp_path, tmp_path_factory, monkeypatch):
    (tmp_path / "deep").mkdir()
    for name in ("mine.py", "environment.py", ".env", ".env.local", "s3.env", "deep/s3.env"):
        (tmp_path / name).write_text("x")
    monkeypatch.setattr(ray_jobs, "_check_that_ray_answers", lambda url: None)
    monkeypatch.setattr(ray_jobs, "JobSubmissionClient", mock.Mock())
    runtime = try_address("127.0.0.1:9").client.submit_job.call_args.kwargs["runtime_env"]
    package = tmp_path_factory.mktemp("sent") / "package.zip"
    create_package(runtime["working_dir"], package, True, excludes=runtime["excludes"])
    with zipfile.ZipFile(package) as sent:
        assert sorted(sent.namelist()) == ["environment.py", "mine.py"]
