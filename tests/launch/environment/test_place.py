"""What a process makes of its variables, where the real launchers would take too long to show."""

import signal
import socket
import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import pytest

import distsess as ds
from distsess.config.keys import ClusterConfig
from distsess.launch import desk, interrupts, watchdog
from distsess.launch.environment import gathering
from distsess.launch.environment.launcher import Gathered
from distsess.launch.environment.place import find_place, first_host
from distsess.launch.environment.worker import Greeting, Outcome, follow
from distsess.planning.dry_run import try_run
from distsess.store.folder import Folder
from distsess.store.launch_note import is_repeat, note_launch
from tests.support.toy import Toy, settings, train
from tests.support.waiting import wait_until

TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "none",
    "MASTER_ADDR": "127.0.0.1",
    **dict.fromkeys(["RANK", "LOCAL_RANK"], "0"),
    **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "1"),
}
BATCH = {"SLURM_JOB_ID": "71", "SLURM_NTASKS": "3", "SLURM_PROCID": "0"}
SRUN = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "3",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_STEP_NODELIST": "here",
    "SLURM_LOCALID": "0",
}
SLURM = ClusterConfig(launcher="slurm")


@pytest.fixture
def given(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*each) for each in variables.items()]


@pytest.mark.parametrize(
    ("hosts", "first"),  # as `scontrol show hostnames` begins
    [
        ("node7", "node7"),
        ("a,b", "a"),
        ("gpu[007-009,012],cpu3", "gpu007"),
        ("gpu[9,11]", "gpu9"),
        ("login,gpu[1-2]", "login"),
        ("r[2-3]n[01-04]", "r2n01"),
    ],
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert first_host(hosts) == first


def test_slurms_tasks_join_only_if_asked_and_a_torchrun_under_srun_comes_first(given):
    given(SRUN)
    assert find_place(ClusterConfig()) is None and find_place(SLURM).size == 3
    given(TORCHRUN)
    assert find_place(SLURM).starter == "torchrun"
    assert find_place(ClusterConfig(launcher="none")) is None


def test_a_batch_script_that_forgets_srun_is_told_and_can_still_check_its_plan(given, tmp_path):
    given(BATCH)
    with pytest.raises(ds.InputError, match=r"room for 3 tasks.*Put srun in front"):
        train(tmp_path, cluster={"launcher": "slurm"})
    config = settings(tmp_path, task="tests.support.toy:Toy", cluster={"launcher": "slurm"})
    assert try_run(config, fresh=False)["action"] == "start"


def test_a_torchrun_of_one_trains_in_place_and_cuts_a_batch_as_its_range_would(given, tmp_path):
    unbroken = train(tmp_path / "unbroken", batch={"micro_size": 1})
    given(TORCHRUN | {"RAY_ADDRESS": "127.0.0.1:9"})
    result = train(tmp_path / "run", cluster={"workers": [1, 4]})
    assert result.weights_sha256 == unbroken.weights_sha256


def test_a_variable_that_is_missing_or_no_number_is_named(given, monkeypatch, tmp_path):
    given(TORCHRUN | {"WORLD_SIZE": "two"})
    with pytest.raises(ds.InputError, match="WORLD_SIZE: expected a whole number"):
        train(tmp_path)
    monkeypatch.delenv("WORLD_SIZE")
    with pytest.raises(ds.InputError, match=r"WORLD_SIZE is not set.*launcher: none"):
        train(tmp_path)
    assert train(tmp_path, cluster={"launcher": "none"}).state == "finished"


@pytest.mark.parametrize("restore", [True, False])
def test_a_requeued_job_of_one_task_starts_afresh_only_once(given, tmp_path, restore):
    def runs_set_aside(**variables):
        given({"SLURM_JOB_ID": "71"} | variables)
        config = settings(tmp_path, stop={"max_updates": 2}, checkpoint={"restore": restore})
        ds.TrainingSession(config, Toy()).train(fresh=restore)
        return len([*tmp_path.glob("old/*")])

    assert [runs_set_aside(), runs_set_aside()] == [0, 1]  # as typed twice in one allocation
    assert runs_set_aside(SLURM_RESTART_COUNT="1") == 1
    assert runs_set_aside(SLURM_JOB_ID="72") == 2


@pytest.mark.parametrize("damage", [b"", b"{", b"[1]"])
def test_a_requeued_job_is_known_after_another_has_trained_meanwhile(tmp_path, damage):
    (folder := Folder(str(tmp_path))).write("launch.json", damage)
    note_launch(folder, {"queued": "0"})
    note_launch(folder, {"other": "0"})
    assert is_repeat(folder, {"queued": "1"}) and not is_repeat(folder, {"new": "1"})


def call_in_as(place, *greetings):
    for rank, greeting in enumerate(greetings, 1):
        arguments = replace(place, rank=rank), greeting, 30
        threading.Thread(target=gathering.call_in, args=arguments, daemon=True).start()


def test_a_stranger_at_the_door_is_not_taken_for_a_rank(given):
    given(SRUN)
    place, door = find_place(SLURM), gathering._slurm_door(find_place(SLURM))

    def stranger_first():
        while (link := socket.socket()).connect_ex((door.host, door.port)):
            link.close()
        with link:
            link.sendall(b"GET / HTTP/1.1\r\n\r\n")
        call_in_as(place, "one", "two")

    threading.Thread(target=stranger_first, daemon=True).start()
    assert [caller.greeting for caller in gathering.gather(place, 30)] == ["one", "two"]


def test_a_port_that_is_taken_is_named_and_the_next_step_has_another(given):
    given(SRUN)
    door = gathering._slurm_door(place := find_place(SLURM))
    with socket.create_server((door.host, door.port)):
        with pytest.raises(ds.RunError, match=f"cannot listen on port {door.port}"):
            gathering.gather(place, 30)
        given({"SLURM_STEP_ID": "1"})
        call_in_as(place, "one", "two")
        assert len(gathering.gather(place, 30)) == 2


def test_ranks_that_only_partly_agree_on_the_folder_are_refused(given):
    given(SRUN | {"SLURM_JOB_ID": "73"})
    call_in_as(place := find_place(SLURM), Greeting("/a", None, {}), Greeting("/b", None, {}))
    with pytest.raises(ds.InputError, match="the ranks disagree: '/a' and '/b'"):
        Gathered(place, settings("/a")).are_separate_runs()


def test_a_signalled_rank_waits_for_as_long_as_rank_0_needs(given, monkeypatch):
    given(SRUN | {"SLURM_JOB_ID": "74", "SLURM_STEP_NUM_TASKS": "2"})
    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(interrupts, "_UNWATCHED_SECONDS", 0.01)
    monkeypatch.setattr(signal, "getsignal", lambda _: signal.SIG_DFL)
    place, heard = find_place(SLURM), []

    def slow_rank_0():
        (caller,) = gathering.gather(place, 30)
        wait_until(lambda: "distsess-receiver" in [each.name for each in threading.enumerate()])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        heard.append(caller.line.receive(30).reason)
        time.sleep(0.6)
        caller.line.send(Outcome(ds.InputError("the end")))

    threading.Thread(target=slow_rank_0, daemon=True).start()
    with pytest.raises((ds.InputError, KeyboardInterrupt), match="the end"):
        follow(replace(place, rank=1), settings("/a"))
    assert heard == ["SIGUSR1"]


@pytest.mark.parametrize(("doing", "warnings"), [("in measure", 1), (watchdog._WAITING, 0)])
def test_a_hung_rank_0_says_why_before_its_process_is_ended(monkeypatch, doing, warnings):
    monkeypatch.setattr(desk, "logger", logger := Mock())
    own = desk.Desk(ClusterConfig(timeout="10 seconds"), print, Mock(), in_rank_0=True)
    for idle in (9, 10.5, 11):
        own.hear(watchdog.Pulse(0, idle, doing=doing))
    said = [call.args[1] for call in logger.warning.call_args_list]
    assert ["timeout, 10 seconds: rank 0 was in measure" in each for each in said] == [1] * warnings
