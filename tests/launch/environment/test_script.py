"""A script that calls `train()` under a real torchrun, on one machine."""

import json
from pathlib import Path

import pytest

from tests.support.outside import ROOT
from tests.support.ray_cluster import Cluster
from tests.support.toy import train, train_on

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """torchrun's store listens on every interface, so it gets a machine of its own."""
    folder = tmp_path_factory.mktemp("script")
    with Cluster() as cluster:
        command = ["torchrun", "--nproc-per-node=2", Path(__file__).with_name("script.py")]
        ended = cluster.machine().run(*command, cwd=folder, env={"PYTHONPATH": str(ROOT)})
    assert ended.returncode == 0, ended.stderr
    notes = [json.loads((folder / f"notes-{rank}.json").read_text()) for rank in (0, 1)]
    return notes, ended.stderr


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    result = train(tmp_path_factory.mktemp("reference"), reproducible=True)
    return [result.state, result.reason, result.weights_sha256]


def both(ran, name):
    return [notes[name] for notes in ran[0]]


@pytest.mark.parametrize("name", ["whole", "again", "resumed", "mended"])
def test_every_rank_returns_the_result_that_one_worker_gets(ran, finished, name):
    assert both(ran, name) == [finished] * 2


def test_rank_0_calls_the_scripts_own_callback_and_torchrun_sets_the_size(ran):
    assert both(ran, "workers") == [[2], []]


def test_a_scripts_own_process_group_works_afterwards_and_none_is_left_otherwise(ran):
    assert both(ran, "own group") == [3, 3]
    assert both(ran, "left") == [[False, False, "0"], [False, False, "1"]]


def test_a_signal_to_one_rank_saves_and_stops_them_all(ran):
    assert [ending[:2] for ending in both(ran, "signalled")] == [["interrupted", "SIGUSR1"]] * 2


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("refused", "InputError", "holds a run with another recipe"),
        ("unpicklable", "InputError", "must be picklable"),
        ("failed", "RunError", "ValueError: a fault of the task"),
    ],
)
def test_an_error_reaches_every_rank(ran, name, kind, text):
    assert [(found, text in why) for found, why in both(ran, name)] == [(kind, True)] * 2


def test_a_sharded_run_is_the_one_that_other_workers_give(ran, tmp_path):
    result = train_on(2, tmp_path, cluster={"sharding": "full"})
    assert both(ran, "sharded") == [[result.state, result.reason, result.weights_sha256]] * 2


def test_ranks_with_a_folder_each_train_separate_runs(ran, finished):
    assert both(ran, "separate") == [finished] * 2
    assert "these are 2 separate runs" in ran[1]


def test_rank_0_trains_by_itself_if_no_other_does_and_is_told_how_not_to_wait(ran, finished):
    assert ran[0][0]["forsaken"] == ran[0][0]["alone"] == finished
    assert "If it is to train alone, set cluster.launcher: none" in ran[1]
    assert ran[1].count("rank 0 trains without them") == 1


def test_rank_0_does_not_go_on_without_a_rank_that_cannot_reach_it(ran):
    (first, its_cause), (second, cause) = both(ran, "unreachable")
    assert first == second == "RunError"
    assert "rank 1 of 2 did not join" in its_cause and "a firewall" in cause
