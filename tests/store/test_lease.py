import json
import shutil
import threading
import time
import uuid

import psutil
import pytest

import distsess as ds
from distsess import bookkeeper
from distsess.control.state import State
from distsess.store import lease
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest
from distsess.store.record import read_run
from distsess.tracking.console import Console
from tests.support.racing import race_for
from tests.support.toy import Toy, train
from tests.support.waiting import wait_until

ENDLESS = {"max_epochs": None, "rule": "epoch-count", "max_rollbacks": 10**6}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1.5)
    return Folder(str(tmp_path))


def stop_the_heart(held):
    held._released = True
    held._heart.join()


@pytest.mark.parametrize("step", [-86400, 3, 86400])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_live_holder_keeps_the_folder_whatever_the_clock_does(
    folder, monkeypatch, step, elsewhere
):
    held, now, born = lease.Lease(folder, on_stop=print), time.time, psutil.Process.create_time
    monkeypatch.setattr(time, "time", lambda: now() + step)
    monkeypatch.setattr(psutil.Process, "create_time", lambda process: born(process) + step)
    if elsewhere:
        monkeypatch.setattr(lease, "_this_machine", lambda: "elsewhere")
    with pytest.raises(ds.InputError, match="being trained"):
        lease.Lease(folder, on_stop=print)
    held.release()


def test_a_holder_on_another_machine_is_dead_once_its_heart_stands_still(folder, monkeypatch):
    stop_the_heart(lease.Lease(folder, on_stop=print))
    monkeypatch.setattr(lease, "_this_machine", lambda: "elsewhere")
    assert lease.read_holder(folder).seems_alive(folder)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.1)
    time.sleep(0.2)
    assert not lease.read_holder(folder).seems_alive(folder)
    assert lease.refuse_if_held(folder) == 2


def test_a_holder_of_format_1_is_known_by_its_heart(folder, monkeypatch):
    def beat():
        while not done.wait(0.02):
            folder.write("lease.json", json.dumps(holder | {"beat": time.time()}).encode())

    holder, done = {"session": "a1", "machine": "m", "pid": 7, "born": 1.0}, threading.Event()
    folder.write("attempts/00000001", b"a1")
    (heart := threading.Thread(target=beat)).start()
    wait_until(lambda: folder.holds("lease.json"))
    with pytest.raises(ds.InputError, match="being trained by process 7 on m"):
        lease.refuse_if_held(folder)
    done.set()
    heart.join()
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.1)
    assert lease.refuse_if_held(folder) == 2


def test_a_copy_of_a_live_run_is_free(folder, tmp_path_factory, monkeypatch):
    stop_the_heart(lease.Lease(folder, on_stop=print))
    copy = shutil.copytree(folder.uri, tmp_path_factory.mktemp("copy") / "run")
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 0.1)
    assert lease.refuse_if_held(Folder(str(copy))) == 2
    with pytest.raises(ds.InputError, match="being trained"):
        lease.refuse_if_held(folder)


def test_of_simultaneous_starts_exactly_one_gets_the_folder(tmp_path):
    assert [race_for(str(tmp_path / str(n % 10)), starts=4) for n in range(30)] == [1] * 30


@pytest.mark.slow
def test_a_second_start_follows_the_advice_to_stop_the_first(folder):
    def intrude(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 1:
            with pytest.raises(ds.InputError, match="Use `distsess stop`"):
                train(folder.uri)
            lease.ask_to_stop(folder, lease.read_holder(folder))

    assert train(folder.uri, callbacks=[intrude], stop=ENDLESS).reason == "distsess stop"
    assert train(folder.uri, stop={"max_epochs": 1}).state == "finished"


def test_status_tells_waiting_training_and_failed_apart(folder):
    def now():
        result = read_run(folder).result
        return result.state, result.reason

    class Watched(Toy):
        def model(self):
            seen.append(now())
            return super().model()

        def measure(self, model, batch):
            wait_until(lambda: now() == ("running", None), seconds=10)
            raise KeyError("mine")

    seen = []
    with pytest.raises(KeyError):
        train(folder.uri, Watched())
    assert [*seen, now()] == [("running", "waiting for workers"), ("failed", "KeyError: 'mine'")]


def test_a_stop_request_reaches_only_the_session_that_it_names(folder):
    old = lease.Lease(folder, on_stop=print)
    holder = lease.read_holder(folder)
    old.release()
    lease.ask_to_stop(folder, holder)
    asked = threading.Event()
    new = lease.Lease(folder, on_stop=lambda reason: asked.set())
    assert not asked.wait(0.3)
    lease.ask_to_stop(folder, lease.read_holder(folder))
    assert asked.wait(10)
    new.release()


@pytest.mark.parametrize("workers", ["none yet", "well", "too stuck to look"])
def test_a_stop_request_is_found_whatever_the_workers_do(folder, monkeypatch, workers):
    if workers != "too stuck to look":
        monkeypatch.setattr(lease, "BEAT_SECONDS", 600)
    found = []
    held = lease.Lease(folder, on_stop=lambda reason: found.append("the lease"))
    listener = lease.StopListener(folder, held.session, lambda reason: found.append("rank 0"))
    held.set_waiting(workers == "none yet")
    wait_until(lambda: lease.read_holder(folder).waiting == (workers == "none yet"))
    if workers == "well":
        listener.start()
    lease.ask_to_stop(folder, lease.read_holder(folder))
    wait_until(lambda: found, seconds=10)
    held.release()
    assert set(found) == {"rank 0" if workers == "well" else "the lease"}


@pytest.mark.cluster
def test_the_lease_the_log_and_rank_0_together_cost_a_request_a_second(proxy, monkeypatch):
    speed_up, folder = 10, Folder(proxy.uri(f"bucket/{uuid.uuid4().hex}"))
    for name in ("BEAT_SECONDS", "POLL_SECONDS"):
        monkeypatch.setattr(lease, name, getattr(lease, name) / speed_up)
    held, asked = lease.Lease(folder, on_stop=print), threading.Event()
    held.set_waiting(False)
    wait_until(lambda: not lease.read_holder(folder).waiting)
    (listener := lease.StopListener(folder, held.session, lambda reason: asked.set())).start()
    monkeypatch.setattr(bookkeeper, "S3_SECONDS", bookkeeper.S3_SECONDS / speed_up)
    with bookkeeper.Bookkeeper(folder, console := Console()) as books:
        books.open(held, Manifest("id", "running", None, {}, {}, State()), damaged=False)
        proxy.log.clear()
        began = time.monotonic()
        console.transcript.add("progress")
        time.sleep(3.5)
        assert len(proxy.log) <= (time.monotonic() - began) * speed_up
        assert b"progress" in wait_until(lambda: folder.read("trains/0001.log"))
    lease.ask_to_stop(folder, lease.read_holder(folder))
    assert asked.wait(10)
    listener.close()
    held.release()


def test_a_stale_driver_cannot_start_another_attempt(folder, monkeypatch):
    stale = lease.Lease(folder, on_stop=print)
    monkeypatch.setattr(lease.Holder, "is_alive", lambda *_: False)
    lease.Lease(folder, on_stop=print).release()
    with pytest.raises(lease.FencedError):
        lease.Attempt.within(folder, stale.session)
    stale.release(failure="fenced")
    assert lease.read_holder(folder).failure is None


def test_a_dropped_rank_0_cannot_fence_its_successor(folder):
    held = lease.Lease(folder, on_stop=print)
    successor = lease.Attempt.within(folder, held.session, generation=3)
    with pytest.raises(lease.FencedError):
        lease.Attempt.within(folder, held.session, generation=2)
    successor.check()
    held.release()


def test_a_claim_that_a_killed_rank_0_left_empty_does_not_stop_its_heir(folder, monkeypatch):
    monkeypatch.setattr(lease, "_SECONDS_TO_FILL_A_CLAIM", 0)
    held = lease.Lease(folder, on_stop=print)
    folder.create(f"attempts/{held.attempt.number + 1:08d}", b"")
    assert lease.Attempt.within(folder, held.session).number == held.attempt.number + 2
    held.release()


def test_a_worker_that_sees_another_folder_names_the_key(folder, tmp_path):
    held = lease.Lease(folder, on_stop=print)
    lease.prove_access(folder, held.session, rank=1)
    with pytest.raises(ds.InputError, match=r"run_dir: .* every node shares"):
        lease.prove_access(Folder(str(tmp_path / "on-another-node")), held.session, rank=1)
    held.release()
