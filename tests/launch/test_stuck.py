"""Workers that make no progress: what the timeout and a request to stop do about them."""

import _thread
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
import torch

import distsess as ds
from distsess.config.keys import ClusterConfig
from distsess.launch import interrupts, watchdog
from distsess.launch.interrupts import Interrupts, patience
from distsess.launch.watchdog import Pacer, Pulse, Pulses
from distsess.store import pieces, writer
from distsess.store.folder import Folder
from distsess.store.lease import ask_to_stop, read_holder
from tests.support.command import finish, start, write_config
from tests.support.odd_tasks import Hanging
from tests.support.toy import Toy, essence, settings, train, train_on
from tests.support.waiting import wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return essence(train(tmp_path_factory.mktemp("unbroken"), reproducible=True))


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def once_hanging(folder, act):
    def wait():
        wait_until((folder / "hanging").exists)
        act()

    threading.Thread(target=wait, daemon=True).start()


@pytest.mark.parametrize(
    ("place", "how", "said"),
    [
        ("unpickling", "sleep", r"in hang \(odd_tasks.py:\d+\)"),
        ("dataset", "native with the lock", "silent, in native code"),
        ("model", "native", "in hang"),
        ("step", "python", "in hang"),
    ],
)
def test_the_timeout_ends_a_worker_wherever_it_hangs(tmp_path, place, how, said):
    task = Hanging(place, how, spared=os.getpid(), always=True)
    with pytest.raises(ds.RunError, match=rf"cluster\.timeout, 1.5 seconds: rank 0 was {said}"):
        train_on(1, tmp_path / "run", task, cluster={"timeout": "1.5 seconds"})


def test_a_rehearsal_that_hangs_does_not_use_up_the_timeout(tmp_path):
    task = Hanging("model", spared=os.getpid())
    changes = {"cluster": {"timeout": "2.4 seconds"}, "stop": {"max_updates": 1}}
    assert train_on(1, tmp_path / "run", task, **changes).state == "finished"
    assert (tmp_path / "hanging").exists()


def test_a_save_that_outlasts_the_timeout_is_named_and_a_longer_timeout_allows_it(tmp_path):
    def slow_down_one_upload(event):
        def publish(*arguments):
            writer.Writer._write_snapshot = quick
            time.sleep(3)
            return quick(*arguments)

        if isinstance(event, ds.Started):
            quick, writer.Writer._write_snapshot = writer.Writer._write_snapshot, publish

    def run(timeout):
        changes = {"cluster": {"timeout": timeout}, "stop": {"max_updates": 2}}
        return train_on(2, tmp_path / "run", Toy(), [slow_down_one_upload], **changes)

    with pytest.raises(
        ds.RunError, match=r"timeout.*: rank 0 was waiting for the run folder.*raise"
    ):
        run("2 seconds")
    assert run("1 minutes").state == "finished"


def test_a_loss_is_put_down_to_the_timeout_only_once_that_has_run_out(monkeypatch):
    now, pulses = 0.0, Pulses(timeout=100)
    monkeypatch.setattr(watchdog, "time", type("Clock", (), {"monotonic": lambda: now}))
    pulses.hear(Pulse(0, idle=90, doing="waiting for the other workers"))
    for rank in (1, 2):
        pulses.hear(Pulse(rank, idle=90, doing="in model (mine.py:3)"))
    assert pulses.stall() is None
    now = 11.0
    assert "100 seconds: rank 1 was in model (mine.py:3); raise it" in pulses.stall()


@pytest.mark.parametrize("collecting", [True, False])
def test_no_garbage_is_collected_while_stacks_are_taken(monkeypatch, collecting):
    seen = []

    def frames():
        for _ in range(2):
            time.sleep(0.02)
            seen.append(gc.isenabled())
        return {}

    monkeypatch.setattr(sys, "_current_frames", frames)
    threads = [threading.Thread(target=Pacer().pulse, args=[-1]) for _ in range(2)]
    (gc.enable if collecting else gc.disable)()
    try:
        for thread in threads:
            thread.start()
            time.sleep(0.03)
        for thread in threads:
            thread.join()
        assert seen == [False] * 4 and gc.isenabled() == collecting
    finally:
        gc.enable()


def test_one_worker_is_not_looked_at_until_a_stop_is_asked(tmp_path, monkeypatch):
    looks = []
    monkeypatch.setattr(watchdog, "_doing", lambda _: looks.append(1) or "busy")

    def linger(event):
        if isinstance(event, ds.Started):
            time.sleep(0.6)

    config = settings(tmp_path / "run", stop={"max_updates": 1})
    assert ds.TrainingSession(config, Toy(), callbacks=[linger]).train().state == "finished"
    assert not looks


@pytest.mark.parametrize(
    ("pulse", "sigterms", "seconds"),
    [
        (Pulse(longest=0.5), 1, 20),
        (Pulse(longest=50), 1, 150),
        (Pulse(saving=True), 1, 600),
        (Pulse(longest=50), 2, 2),
        (Pulse(saving=True), 2, 20),
        (Pulse(), 0, 600),
        (Pulse(longest=400), 0, 1200),
    ],
)
def test_how_long_a_stop_waits(pulse, sigterms, seconds):
    assert patience(pulse, 600, sigterms) == seconds


@pytest.mark.parametrize(("how", "workers"), [("python", 1), ("sleep", 1), ("native", 2)])
def test_after_sigterm_a_caller_gets_the_last_commit_of_a_stuck_run(
    tmp_path, monkeypatch, capsys, unbroken, how, workers
):
    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.3)
    once_hanging(tmp_path, terminate)
    arguments = (tmp_path / "run", Hanging("step", how))
    if workers == 1:
        result = train(*arguments, reproducible=True)
    else:
        result = train_on(workers, *arguments, reproducible=True)
    assert (result.state, result.reason) == ("interrupted", "stopped")
    said = capsys.readouterr().err
    assert "SIGTERM: gave up on rank 0" in said and "The last commit is whole" in said
    assert essence(train(*arguments, reproducible=True)) == unbroken


def test_distsess_stop_ends_a_stuck_run_after_the_timeout(tmp_path, capsys):
    folder = Folder(str(tmp_path / "run"))
    once_hanging(tmp_path, lambda: ask_to_stop(folder, read_holder(folder)))
    result = train(tmp_path / "run", Hanging(), cluster={"timeout": "0.3 seconds"})
    assert result.state == "interrupted"
    assert "distsess stop: gave up on rank 0, which was still in hang" in capsys.readouterr().err


def test_only_a_later_sigterm_counts_as_a_second(tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "_INSISTED_SECONDS", 0)
    sent = []

    def insist():
        for pause in (0, 0.1, interrupts.ECHO_SECONDS + 0.5):
            time.sleep(pause)
            sent.append(time.monotonic())
            terminate()

    once_hanging(tmp_path, insist)
    assert train(tmp_path / "run", Hanging()).reason == "stopped"
    assert len(sent) == 3 and time.monotonic() - sent[-1] < interrupts.GRACE_SECONDS / 2


def test_giving_up_wakes_a_thread_that_was_just_going_to_sleep(monkeypatch):
    def kill(thread, number, really=signal.pthread_kill):
        sent.append(time.monotonic())
        if len(sent) == 1:
            _thread.interrupt_main(number)  # pending, as one that came just too early would be
        else:
            really(thread, number)

    sent, run = [], Interrupts()
    monkeypatch.setattr(signal, "pthread_kill", kill)
    cluster = ClusterConfig(timeout="0.3 seconds")
    with run.from_signals():
        with run.watching(lambda: Pulse(idle=1), cluster):
            run.ask("distsess stop")
            time.sleep(20)
        woken = time.monotonic()
        time.sleep(1)
    assert sent[0] + 0.4 < sent[1] <= sent[-1] < woken < sent[0] + 10


def test_giving_up_stops_signalling_so_that_native_code_can_time_out(monkeypatch):
    monkeypatch.setattr(interrupts, "_BETWEEN_PRODS", 0)
    sent, run = [], Interrupts()
    monkeypatch.setattr(signal, "pthread_kill", lambda *_: sent.append(1))  # so none is heard
    with (
        run.from_signals(),
        run.watching(lambda: Pulse(idle=1), ClusterConfig(timeout="0.1 seconds")),
    ):
        run.ask("distsess stop")
        wait_until(lambda: len(sent) >= 4)
        time.sleep(0.8)
    assert len(sent) == 4


def test_sigterm_waits_for_a_slow_save_and_for_a_step_like_earlier_ones(tmp_path, monkeypatch):
    class Plodding(Toy):
        steps = 0

        def measure(self, model, batch):
            self.steps += torch.is_grad_enabled()  # which it is not in the rehearsal
            if self.steps == 2:
                monkeypatch.setattr(pieces, "write_pieces", slow_write)
                terminate()
            time.sleep(0.6 if self.steps else 0)
            return super().measure(model, batch)

    def slow_write(*arguments, write=pieces.write_pieces, **options):
        time.sleep(2.5)
        return write(*arguments, **options)

    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_BETWEEN_SAVES", 0.1)
    result = train(tmp_path / "run", Plodding(), checkpoint={"every": "100 updates"})
    assert (result.reason, result.spent.updates) == ("SIGTERM", 2)


def test_after_sigterm_a_slow_step_has_the_timeout_if_one_is_set(tmp_path, monkeypatch, capsys):
    class Slow(Toy):
        def measure(self, model, batch):
            if torch.is_grad_enabled():  # which it is not in the rehearsal
                terminate()
                time.sleep(2)
            return super().measure(model, batch)

    monkeypatch.setattr(interrupts, "GRACE_SECONDS", 0.1)
    assert train(tmp_path / "run", Slow()).spent.updates == 0
    assert "set cluster.timeout higher" in capsys.readouterr().err
    result = train(tmp_path / "run", Slow(), cluster={"timeout": "1 minutes"})
    assert (result.reason, result.spent.updates) == ("SIGTERM", 1)


def test_sigterm_to_a_forked_child_does_not_stop_the_run():
    def nap():
        terminate()
        time.sleep(0.1)

    run = Interrupts()
    with run.from_signals():
        child = multiprocessing.get_context("fork").Process(target=nap)
        child.start()
        child.join()
        time.sleep(0.3)
    assert run.reason is None


def test_sigterm_ends_the_command_wherever_it_hangs(tmp_path, unbroken):
    """Side by side, since each spends its time waiting."""
    cases = {
        ("step", "sleep"): 75,
        ("step", "native"): 75,
        ("dataset", "native"): 75,
        ("step", "native with the lock"): -signal.SIGKILL,
    }
    running = []
    try:
        for number, ((place, how), status) in enumerate(cases.items()):
            (folder := tmp_path / str(number)).mkdir()
            task = {"name": "tests.support.odd_tasks:Hanging", "place": place, "how": how}
            changes = {"cluster": {"timeout": "0.5 seconds"}, "reproducible": True}
            config = write_config(folder, task=task, **changes)
            running.append((folder, start("train", config, cwd=folder), status))
        for folder, process, _ in running:
            wait_until((folder / "hanging").exists)
            process.terminate()
            os.killpg(process.pid, signal.SIGTERM)
        for folder, process, status in running:
            assert "The last commit is whole" in finish(process, status)[1]
            (tmp_path / "hung").touch()
            assert essence(train(folder / "run", Hanging(), reproducible=True)) == unbroken
    finally:
        for _, process, _ in running:
            process.kill()
