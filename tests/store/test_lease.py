import threading

import pytest

import distsess as ds
from distsess.store import lease
from distsess.store.folder import Folder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "SILENCE_SECONDS", 1.5)
    return Folder(str(tmp_path))


def test_a_holder_on_another_machine_is_alive_while_its_heart_beats(folder, monkeypatch):
    held = lease.Lease(folder, on_stop=print)
    monkeypatch.setattr(lease, "_this_machine", lambda: "elsewhere")
    with pytest.raises(ds.InputError, match="being trained"):
        lease.refuse_if_held(folder)
    held._released.set()
    held._heart.join()
    assert lease.refuse_if_held(folder) is None


def test_a_stop_request_reaches_only_the_session_that_it_names(folder):
    old = lease.Lease(folder, on_stop=print)
    holder = lease.read_holder(folder)
    old.release()
    lease.ask_to_stop(folder, holder)
    asked = threading.Event()
    new = lease.Lease(folder, on_stop=asked.set)
    assert not asked.wait(0.3)
    lease.ask_to_stop(folder, lease.read_holder(folder))
    assert asked.wait(10)
    new.release()


def test_a_stale_driver_cannot_start_another_attempt(folder):
    stale = lease.Lease(folder, on_stop=print)
    lease.Lease(folder, on_stop=print).release()
    with pytest.raises(lease.FencedError):
        lease.Attempt(folder, stale.session)
    stale.release(failure="fenced")
    assert lease.read_holder(folder).failure is None


def test_a_worker_that_sees_another_folder_names_the_key(folder, tmp_path):
    held = lease.Lease(folder, on_stop=print)
    lease.prove_access(folder, held.session, rank=1)
    with pytest.raises(ds.InputError, match=r"run_dir: .* every node shares"):
        lease.prove_access(Folder(str(tmp_path / "on-another-node")), held.session, rank=1)
    held.release()
