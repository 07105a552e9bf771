"""Which ends of `train` may cost a new cluster. test_submit.py has a real cluster's part."""

import itertools

import pytest

from distsess.deploy import supervisor
from distsess.store import lease
from distsess.store.folder import Folder
from tests.deploy.jobs import config

WHOLE, SHORT, MENDED = {"head": 0, "a": 2}, {"head": 0}, {"head": 0, "b": 2}


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "run"))


@pytest.fixture
def supervise(folder, monkeypatch):
    """Each of `trains` stands for one `train`, and gives its status. The last of `nodes` lasts."""

    def run(*trains, nodes=(WHOLE,), terminated=False):
        looks, waiting = itertools.chain(nodes, itertools.repeat(nodes[-1])), list(trains)
        monkeypatch.setattr(supervisor, "_LOOK_SECONDS", 0)
        monkeypatch.setattr(supervisor, "cpus_by_node", lambda: next(looks))
        monkeypatch.setattr(supervisor, "_train", lambda text: (waiting.pop(0)(), terminated))
        status, why = supervisor.supervise(config(run_dir=folder.uri, cluster={"workers": 2}), "")
        assert not waiting
        return status, "stopped" if why else "left to KubeRay"

    return run


def holding(folder, status, asked=False):
    def train():
        held = lease.Lease(folder, on_stop=print)
        if asked:
            lease.ask_to_stop(folder, lease.read_holder(folder))
        held.release()
        return status

    return train


@pytest.mark.parametrize(
    ("status", "asked", "fate"),
    [
        (0, False, "left to KubeRay"),
        (0, True, "left to KubeRay"),
        (1, False, "left to KubeRay"),
        (1, True, "stopped"),
        (2, False, "stopped"),
        (75, False, "left to KubeRay"),
        (75, True, "stopped"),
        (137, False, "left to KubeRay"),
    ],
)
def test_only_bad_input_and_a_request_stop_the_job(supervise, folder, status, asked, fate):
    assert supervise(holding(folder, status, asked)) == (status, fate)


def test_a_request_to_an_earlier_train_does_not_stop_a_preempted_one(supervise, folder):
    holding(folder, 75, asked=True)()
    assert supervise(lambda: 75) == (75, "left to KubeRay")


def test_a_folder_that_the_last_cluster_still_holds_is_no_bad_input(supervise, folder):
    draining = lease.Lease(folder, on_stop=print)
    assert supervise(lambda: draining.release() or 2) == (2, "left to KubeRay")


def test_an_error_after_sigterm_is_no_bad_input(supervise):
    assert supervise(lambda: 2, terminated=True) == (2, "left to KubeRay")


def test_a_pod_that_goes_as_training_starts_is_waited_for(supervise, capsys):
    nodes = [SHORT, SHORT, WHOLE, SHORT, SHORT, MENDED]
    assert supervise(lambda: 2, lambda: 0, nodes=nodes) == (0, "left to KubeRay")
    assert capsys.readouterr().err == "Waiting for worker pods.\n" * 2


def test_a_key_that_the_images_distsess_lacks_stops_the_job(monkeypatch, capsys):
    stopped = []
    monkeypatch.setattr(supervisor, "stop_job", stopped.append)
    monkeypatch.setattr(supervisor, "_SECONDS_TO_BE_STOPPED", 0)
    assert supervisor.main("the-job", "run_dir: /a\nnewer: 1") == 2
    assert stopped == ["the-job"] and "error: newer: unknown key" in capsys.readouterr().err
