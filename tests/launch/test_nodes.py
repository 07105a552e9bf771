"""One elastic run through deaths, joins, a partition, a freeze and a drain, on real Ray nodes.

`pytest -s` shows the recovery times.
"""

import json
import platform
import re
import sys
import time
from importlib.metadata import version

import pytest

from distsess.store.record import read_run
from tests.deploy.project import Project
from tests.support.corpora import readings, write_numbers
from tests.support.outside import ROOT
from tests.support.ray_cluster import Cluster
from tests.support.waiting import alive, wait_until

pytestmark = pytest.mark.cluster
DRAIN_SECONDS = 10
# Far above what an idle machine needs, because a busy one takes several times as long.
MOST_SECONDS = 240


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_head("--num-cpus=0", "--include-dashboard=false")
        for _ in range(2):
            add_node(cluster)
        yield cluster


def add_node(cluster, cpus=1):
    drain = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(DRAIN_SECONDS)}
    return cluster.start_worker(f"--num-cpus={cpus}", env=drain)


def test_more_workers_than_the_cluster_can_hold_is_refused_with_nothing_written(cluster, tmp_path):
    project = Project(tmp_path, cluster={"workers": 3, "address": cluster.address})
    began = time.monotonic()
    result = cluster.head.run("distsess", "train", "config.yaml", cwd=project.folder)
    seconds = time.monotonic() - began
    print(f"\nrefused too many workers in {seconds:.1f} s")
    assert result.returncode == 2 and "error: cluster.workers" in result.stderr, result.stderr
    assert seconds < MOST_SECONDS / 4
    assert not project.run_dir.exists()


JOIN_AS_ANOTHER_VERSION = """
import sys, types, ray
from distsess.launch.ray.cluster import connect

ray.__version__ = "2.60.99"
connect(types.SimpleNamespace(address=sys.argv[1], verbose=False))
"""


@pytest.mark.each_ray
def test_a_cluster_of_another_version_is_refused_with_both_versions(cluster):
    result = cluster.head.run(sys.executable, "-c", JOIN_AS_ANOTHER_VERSION, cluster.address)
    python = platform.python_version()
    both = f"Ray {version('ray')} on Python {python}, and this is Ray 2.60.99 on Python {python}"
    assert both in result.stderr.splitlines()[-1], result.stderr


READ_A_CORPUS = """
import sys
import distsess as ds
from distsess import session
from distsess.formats import parallel
from tests.support.corpora import Numbers, samples

parallel.BYTES_WORTH_A_CLUSTER = 0
session.run = lambda prepared, *_: print([samples(d) for d in prepared.job.datasets.values()])
Numbers.prepare = lambda task: None
task = Numbers("readings.log", train="shared", validation=sys.argv[1])
ds.TrainingSession(ds.Config(run_dir="run"), task).train()
"""


def test_nodes_tokenise_the_shards_that_they_see_and_the_driver_the_rest(cluster, tmp_path):
    shared = write_numbers(tmp_path / "shared")
    on_the_head = write_numbers(cluster.head.disk / "own", 6)
    done = cluster.head.run(
        *[sys.executable, "-c", READ_A_CORPUS, cluster.local / "own"],
        cwd=tmp_path,
        env={"RAY_ADDRESS": cluster.address, "PYTHONPATH": str(ROOT)},
    )
    assert done.stdout == f"{[shared, on_the_head]}\n", done.stderr
    hosts = [host for *_, host in readings(tmp_path / "readings.log")]
    assert cluster.head.name not in hosts[:4] and hosts[-1] == cluster.head.name
    assert "Reading the rest on this machine" in done.stderr
    assert "do not share the cache" in done.stderr


class Run:
    def __init__(self, cluster, project):
        self.cluster, self.project = cluster, project
        self.log = project.run_dir.with_name("driver.log")
        with self.log.open("w") as log:
            command = "distsess", "train", "config.yaml"
            self.driver = cluster.head.start(*command, cwd=project.folder, stderr=log)
        self.start = self.wait_for("Started", 0, workers=2)
        self.wait_for("Trained", 0, updates=2)

    def wait_for(self, kind, after, **fields):
        return self.project.wait_for(self.driver, kind, after, **fields)

    def trained(self):
        return self.project.events("Trained")[-1]["updates"]

    def saved(self):
        return read_run(str(self.project.run_dir)).result.spent.updates

    def node_of_rank_0(self):
        return next(m for m in self.cluster.machines if m.name == self.start["rank_0"])

    def goes_on(self, what, workers):
        """From now, training must go on at the new size."""
        began = time.time()
        self.start = self.wait_for("Started", began, workers=workers)
        seconds = self.wait_for("Trained", self.start["time"], workers=workers)["time"] - began
        print(f"\n{what}: training on {workers} after {seconds:.1f} s")
        assert seconds < MOST_SECONDS


@pytest.mark.timeout(1800)
@pytest.mark.each_ray
def test_a_run_outlives_its_nodes_and_ends_with_the_same_weights(cluster, tmp_path):
    # Just enough restarts, if workers that go together cost one and a preemption costs none.
    settings = {"workers": [1, 3], "address": cluster.address, "max_restarts": 3}
    run = Run(cluster, project := Project(tmp_path, cluster=settings))

    dead = run.node_of_rank_0()
    (heir,) = set(cluster.machines[1:]) - {dead}
    survivors = heir.workers()
    dead.power_off()
    run.goes_on("dead node", workers=1)
    second = add_node(cluster)
    run.goes_on("node joined, in place", workers=2)
    assert run.node_of_rank_0() is heir and survivors == heir.workers() != set()

    # The old rank 0 lives on, and still sees the run folder.
    survivors = second.workers()
    heir.cut_off()
    run.goes_on("partition", workers=1)
    assert run.node_of_rank_0() is second and survivors == second.workers()
    parted = run.start["time"]

    large = add_node(cluster, cpus=2)
    run.goes_on("node joined, with a restart", workers=3)

    # A frozen worker cannot end itself, nor answer the call that begins a replacement.
    survivors, (frozen, killed) = second.workers(), large.workers()
    frozen.suspend()
    killed.kill()
    run.goes_on("one frozen and one killed", workers=1)
    run.goes_on("both replaced", workers=3)
    assert not alive([frozen]) and survivors == second.workers()

    wait_until(lambda: run.saved() >= run.start["updates"], "the commit of the last regrouping")
    trained, notice = run.trained(), time.time()
    large.drain()
    wait_until(lambda: run.saved() >= trained, "a commit")
    print(f"\ndrain: committed after {time.time() - notice:.1f} s")
    assert run.wait_for("Trained", time.time())["workers"] == 3
    assert not project.events("Started", notice)
    run.goes_on("drained node left", workers=1)
    assert survivors == second.workers()

    project.hurry()
    assert run.driver.wait() == 0, run.log.read_text()
    assert not re.search("cannot be refreshed|Ray cannot say", run.log.read_text())
    record = read_run(str(project.run_dir))
    assert record.result.weights_sha256 == project.unbroken_sha256()
    updates = [event["updates"] for event in project.events("Trained")]
    assert updates == sorted(set(updates)), "an update was repeated"
    later = project.events("Trained", parted) + project.events("Committed", parted)
    assert heir.name not in {event["rank_0"] for event in later}


NOTES_ITS_GPUS = """
import json, os, pathlib, time
import distsess as ds
from mine import Paced

class Noting(Paced):
    def __setstate__(self, state):  # as it reaches a worker, before a GPU is needed
        vars(self).update(state)
        if "RAY_JOB_ID" in os.environ:
            from ray.train.torch import get_device
            names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"
            seen = [*map(os.environ.get, names), str(get_device())]
            pathlib.Path(f"{os.getpid()}.seen").write_text(json.dumps(seen))
            if seen[0] == "1" and not os.path.exists("died"):
                open("died", "w").close()
                os._exit(1)
            while len([p for p in pathlib.Path().glob("*.seen") if p.read_text()]) < 3:
                time.sleep(0.1)
            raise ds.InputError("these GPUs are only numbers")
"""


@pytest.mark.long
def test_workers_and_a_replacement_on_a_joined_cluster_see_each_others_gpus(tmp_path):
    with Cluster() as cluster:
        cluster.start_head("--num-cpus=2", "--num-gpus=3", "--include-dashboard=false")
        project = Project(tmp_path, cluster={"workers": 2, "address": cluster.address})
        (project.folder / "noting.py").write_text(NOTES_ITS_GPUS)
        command = "distsess", "train", "config.yaml", "task.name=noting:Noting"
        result = cluster.head.run(*command, cwd=project.folder)
    assert "these GPUs are only numbers" in result.stderr, result.stderr
    seen = sorted(json.loads(path.read_text()) for path in project.folder.glob("*.seen"))
    assert seen == [["0", "2", "0,1,2", "cuda:0"], *[["1", "2", "0,1,2", "cuda:1"]] * 2]
