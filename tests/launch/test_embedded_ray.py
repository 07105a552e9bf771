import ipaddress
import json
import re
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from importlib.metadata import version

import psutil
import pytest
from packaging.version import Version

import distsess as ds
from distsess.config.keys import ClusterConfig
from distsess.launch.ray import launcher
from distsess.store.folder import Folder
from distsess.store.lease import ask_to_stop, read_holder
from distsess.store.record import read_run
from tests.support.command import committed_updates, distsess, finish, start, write_config
from tests.support.mortal import Fate
from tests.support.outside import ROOT, program
from tests.support.toy import Toy, essence, train, train_on
from tests.support.waiting import alive, is_gone, wait_until

pytestmark = pytest.mark.cluster
TWO = {"cluster": {"workers": 2}}


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.each_ray
def test_it_stays_on_loopback_behind_a_token_and_dies_with_its_driver(tmp_path):
    (tmp_path / "pause").write_text("0.2")
    (home := tmp_path / "home").mkdir()
    config = write_config(tmp_path, task="tests.support.odd_tasks:Slow", **TWO)
    process = start("train", config, cwd=tmp_path, env={"HOME": str(home)})
    try:
        wait_until(lambda: committed_updates(tmp_path / "run") >= 2)
        family = psutil.Process(process.pid).children(recursive=True)
        sockets, heads, commands = [], [], []
        for member in family:
            with suppress(psutil.NoSuchProcess):  # Ray has helpers that come and go
                sockets += member.net_connections()
                commands.append(" ".join(member.cmdline()[:3]))
                if member.name() == "gcs_server":
                    heads.append(member.environ())
    finally:
        process.kill()
    assert len(sockets) > 10
    actors = {*re.findall(r"^ray::(\w+)", "\n".join(commands), re.MULTILINE)}
    assert {name for name in actors if not re.match("IDLE|.*Agent", name)} == {
        *("Mailbox", "TrainController", "SynchronizationActor", "RayTrainWorker")
    }
    assert not re.search(r"monitor\.py|dashboard\.py", str(commands))
    assert [each for each in sockets if not is_loopback(each.laddr.ip)] == []
    (environment,) = heads
    assert environment["RAY_AUTH_MODE"] == "token" and len(environment["RAY_AUTH_TOKEN"]) == 64
    wait_until(lambda: not alive(family), "Ray to end", seconds=60)
    assert read_run(str(tmp_path / "run")).result.reason == "killed"
    assert list(home.iterdir()) == []


@pytest.fixture
def isolated():
    """A prefix that runs a command with only a loopback, and leaves the kernel's counts in a file.

    Every attempt to leave is then a count of "no route", and a name lookup is that or a datagram.
    """
    if subprocess.run([program("unshare"), "--net", "true"], capture_output=True).returncode:
        pytest.skip("needs root, for a network namespace")
    script = f'ip link set lo up && "$@" && {program("nstat")} -asjz > counts.json'
    return ["unshare", "--net", "sh", "-c", script, "-"]


def counted(folder, pattern):
    counts = json.loads((folder / "counts.json").read_text())["kernel"]
    return sum(n for name, n in counts.items() if re.search(pattern, name))


def attempts_to_leave(folder):
    return counted(folder, "OutNoRoutes|OutDatagrams")


def test_an_attempt_to_leave_the_machine_is_counted(tmp_path, isolated):
    code = "import socket; socket.socket().connect_ex(('192.0.2.1', 80))"
    subprocess.run([*isolated, sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert attempts_to_leave(tmp_path) == 1


def pids_by_update(folder):
    """Of the first time that each was trained."""
    steps = Fate(folder / "fate", {}).steps
    return {at: {*[pid for update, pid in steps if update == at][:2]} for at, _ in steps}


@pytest.mark.each_ray
def test_a_run_outlives_each_worker_calls_nothing_outside_and_leaves_nothing(tmp_path, isolated):
    mark = uuid.uuid4().hex
    rarely = {"checkpoint": {"every": "1000 updates"}}
    task = "tests.support.odd_tasks:Doomed"
    config = write_config(tmp_path, task=task, tracking={"enabled": True}, **rarely, **TWO)
    result, messages = distsess(
        "train", config, "--json", prefix=isolated, env={"MARK": mark}, cwd=tmp_path
    )
    assert result["weights_sha256"] == train_on(2, tmp_path / "plain").weights_sha256
    assert messages.count("Lost a worker") == 2
    before, between, after = map(pids_by_update(tmp_path).get, (2, 5, 9))
    assert len(before & between) == len(between & after) == 1 and not before & after
    starts = [e for e in read_run(str(tmp_path / "run")).history() if isinstance(e, ds.Started)]
    assert [start.spent.updates for start in starts if start.workers == 2] == [0, 4, 8]
    assert counted(tmp_path, "TcpActiveOpens") > 10
    assert attempts_to_leave(tmp_path) == 0
    assert not re.search(r"INFO|pid=|Warning", messages)
    marked = (p for p in psutil.process_iter(["environ"]) if mark in str(p.info["environ"]))
    assert alive(marked) == []


def test_shards_outlive_a_worker_and_a_stop_does_not_wait_for_a_replacement(tmp_path):
    sharded = {"reproducible": True, "cluster": {"workers": 2, "sharding": "full"}}
    config = write_config(tmp_path, task="tests.support.odd_tasks:Stranded", **sharded)
    process = start("train", config, cwd=tmp_path)
    try:
        wait_until((tmp_path / "hanging").exists)
    finally:
        process.terminate()
    assert "gave up" not in finish(process, status=75)[1]
    before, after = map(pids_by_update(tmp_path).get, (1, 6))
    assert len(before & after) == 1
    assert committed_updates(tmp_path / "run") > 4
    resumed = train_on(2, tmp_path / "run", type("Stranded", (Toy,), {})(), **sharded)
    assert essence(resumed) == essence(train_on(2, tmp_path / "unbroken", **sharded))


@pytest.mark.long
def test_a_lost_worker_and_a_stuck_start_each_cost_one_of_the_bounded_restarts(tmp_path):
    config = write_config(
        tmp_path,
        task="tests.support.odd_tasks:Unlucky",
        batch={"loader_workers": 1},
        cluster={"workers": 2, "timeout": "15 seconds", "max_restarts": 1},
    )
    _, messages = distsess("train", config, cwd=tmp_path, status=1)
    assert "loading" in messages and messages.count("Restarting the loaders") == 1
    (loss,) = re.findall("Lost a worker.*", messages)
    assert "rank 1" in loss and "cluster.timeout" not in loss
    assert "cluster.timeout, 15 seconds: it is in dataset (odd_tasks.py" in messages
    assert is_gone(int((tmp_path / "hanging").read_text()))
    result = read_run(str(tmp_path / "run")).result
    assert result.state == "failed" and result.spent.updates > 0
    assert "lost more than cluster.max_restarts (1) times. The last: a replacement" in result.reason
    resumed = train_on(2, tmp_path / "run", type("Unlucky", (Toy,), {})())
    assert essence(resumed) == essence(train_on(2, tmp_path / "unbroken"))


DIES_ONCE_AS_IT_IS_HANDED_ITS_FUNCTION = """
import os, sys, traceback

def die(event, arguments):
    if event == "pickle.find_class" and arguments[1] == "_train_worker":
        if "run_train_fn" in str(traceback.extract_stack()):
            try:
                os.mkdir(os.path.dirname(__file__) + "/died")
            except FileExistsError:
                return
            os._exit(1)

sys.addaudithook(die)
"""


@pytest.mark.skipif(Version(version("ray")) >= Version("2.61"), reason="Ray sees to this itself")
@pytest.mark.each_ray
def test_a_worker_that_dies_as_it_starts_does_not_end_the_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DIES_ONCE_AS_IT_IS_HANDED_ITS_FUNCTION)
    paths = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    config = write_config(tmp_path, **TWO)
    result, messages = distsess("train", config, "--json", env=paths, cwd=tmp_path)
    assert "Ray could not start a worker, so all are restarted" in messages
    assert result["weights_sha256"] == train_on(2, tmp_path / "plain").weights_sha256


@pytest.fixture
def hung_ray(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("import time; time.sleep(3600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


def test_distsess_stop_ends_a_run_that_waits_for_workers(tmp_path, hung_ray):
    def stop():
        ask_to_stop(folder, wait_until(lambda: read_holder(folder)))

    folder, before = Folder(str(tmp_path / "run")), psutil.Process().children()
    threading.Thread(target=stop, daemon=True).start()
    assert train(tmp_path / "run", **TWO).state == "interrupted"
    assert psutil.Process().children() == before


def test_a_ray_that_never_comes_up_is_not_waited_for(tmp_path, monkeypatch, hung_ray):
    monkeypatch.setattr(launcher, "EMBEDDED_START_SECONDS", 0)
    before = psutil.Process().children()
    with pytest.raises(ds.RunError, match=r"cluster\.timeout.*cluster\.workers=1"):
        train(tmp_path / "run", cluster={"workers": 2, "timeout": "1 seconds"})
    assert psutil.Process().children() == before
    assert train(tmp_path / "run", cluster={"workers": 1}).state == "finished"


def test_a_shared_cluster_may_take_any_time_to_find_room():
    launcher._refuse_long_silence(ClusterConfig(address="head:6379"), seconds=1e9)
    with pytest.raises(ds.RunError):
        launcher._refuse_long_silence(ClusterConfig(), seconds=1e9)


def test_a_users_error_is_shown_once_and_not_retried(tmp_path):
    config = write_config(tmp_path, task="tests.support.odd_tasks:Broken", **TWO)
    _, messages = finish(start("train", config, cwd=tmp_path), status=1)
    assert messages.count("Traceback") == messages.count("ZeroDivisionError: my own") == 1
    assert re.findall(r'File ".*/(.*)"', messages) == ["odd_tasks.py"]
    assert (tmp_path / "attempts").read_text() == "x"
    assert read_run(str(tmp_path / "run")).result.reason == "ZeroDivisionError: my own mistake"


def test_one_worker_needs_neither_ray_nor_a_tracker(tmp_path):
    script = (
        "import sys; sys.modules.update(ray=None, mlflow=None, tensorboard=None, pynvml=None)\n"
        "from tests.support.toy import train\n"
        f"print(train({str(tmp_path)!r}, tracking={{'enabled': True}}).state)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"finished\n"
