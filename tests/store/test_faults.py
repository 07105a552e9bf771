"""A fault at every operation of the store leaves the old commit or the new one."""

import errno
import fcntl
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import distsess as ds
from distsess import cache
from distsess.store.folder import Folder
from distsess.store.lease import FencedError, Holder, Lease
from distsess.store.manifest import list_commits, read_manifest
from distsess.store.record import read_run
from distsess.store.recovery import recover
from tests.support.toy import Toy, contents, essence, settings, train

SHORT = {
    "validation": {"every": "3 updates", "readings": 3, "min_improvement": 9},
    "stop": {"max_updates": 7},
    "checkpoint": {"every": "5 updates"},
}


class PowerCut(BaseException):
    pass


def cut_power_at(monkeypatch, number):
    """From the store's `number`th step on, nothing more reaches the disk: not even clean-up."""
    counter, done = itertools.count(1), []

    def guard(owner, name):
        original = getattr(owner, name)

        def guarded(*arguments, **keywords):
            if threading.current_thread().name in ("distsess-lease", "distsess-books"):
                return None  # these write by the clock, and would shift the count
            if done or next(counter) == number:
                done.append(name)
                raise PowerCut
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, guarded)

    for owner, name in (
        (Folder, "create"),
        (Folder, "delete"),
        (Folder, "hand_over"),
        (Folder, "publish"),
        (cache, "sync"),
    ):
        guard(owner, name)
    unlink = Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda *a, **k: None if done else unlink(*a, **k))
    return done


@pytest.mark.slow
def test_a_power_cut_at_every_step(tmp_path, monkeypatch):
    unbroken, reached = train(tmp_path / "unbroken", **SHORT), []
    assert unbroken.rollbacks
    for number in itertools.count(1):
        run = tmp_path / str(number)
        with monkeypatch.context() as patch:
            cut = cut_power_at(patch, number)
            with suppress(PowerCut):
                train(run, **SHORT)
        if not cut:
            break
        last = recover(Folder(str(run)))
        assert not last or all("cut short" in problem for problem in last.problems)
        reached.append(last.manifest.state.spent.updates if last else 0)
        assert essence(train(run, **SHORT)) == essence(unbroken)
    assert len(reached) > 60
    assert reached == sorted(reached), "a commit that had landed was lost"
    assert set(reached) == {0, 3, 5, 6, 7}


@pytest.mark.slow
def test_a_power_cut_at_every_step_of_fresh(tmp_path, monkeypatch):
    changes = {"stop": {"max_updates": 3}, "validation": {"readings": 3}}
    old = essence(train(tmp_path / "old", **changes))
    new = essence(train(tmp_path / "new", seed=2, **changes))
    outcomes = []
    for number in itertools.count(1):
        run = shutil.copytree(tmp_path / "old", tmp_path / str(number))
        with monkeypatch.context() as patch, suppress(PowerCut):
            cut_power_at(patch, number)
            ds.TrainingSession(settings(run, seed=2, **changes), Toy()).train(fresh=True)
        if (run / "moving").exists():
            outcomes.append("moving")
            with pytest.raises(ds.InputError, match="`distsess train` finishes the move"):
                read_run(str(run))
        elif not (run / "old").exists():
            outcomes.append("untouched")
            assert essence(read_run(str(run), verify=("current", "candidate")).result) == old
            continue
        moved = not (run / "moving").exists()
        assert essence(train(run, seed=2, **changes)) == new
        (aside,) = (run / "old").iterdir()
        assert essence(read_run(str(aside), verify=("current", "candidate")).result) == old
        if moved:
            break
    assert outcomes.count("untouched") > 1 and outcomes.count("moving") > 10


def test_it_needs_no_file_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(fcntl, "lockf", refuse)
    result = train(tmp_path, **SHORT)
    with open(result.candidate.path, "rb") as held:  # noqa: PTH123
        monkeypatch.undo()
        fcntl.flock(held, fcntl.LOCK_EX)  # HDF5's own locking would now fail
        assert ds.load(tmp_path, Toy())


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=2m", "none", disk], check=False
    ).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux")
@pytest.mark.parametrize("room", [0, 12_000])
def test_a_full_disk_keeps_the_last_commit(tmp_path, small_disk, room):
    def fill(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 14:
            with (small_disk / "filler").open("wb", buffering=0) as filler:
                filler.truncate(max(0, filler.write(bytes(2**22)) - room))

    with pytest.raises(ds.RunError, match=r"No space left on device\. The last commit is whole"):
        train(small_disk / "run", callbacks=[fill])
    assert read_run(str(small_disk / "run")).result.state == "failed"
    assert recover(Folder(str(small_disk / "run"))).manifest.state.spent.updates >= 12
    (small_disk / "filler").unlink()
    assert essence(train(small_disk / "run")) == essence(train(tmp_path / "unbroken"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux")
def test_a_full_cache_disk_is_named_and_left_as_it_was(tmp_path, small_disk, monkeypatch):
    (tmp_path / "text.txt").write_text("a b c d e f g h\n" * 150_000)
    task = {"name": "language_model", "train": str(tmp_path / "text.txt")}
    task["model"] = {"embedding": 2, "hidden": 2}
    session = ds.TrainingSession(settings(tmp_path / "run", task=task, stop={"max_updates": 1}))
    monkeypatch.setenv("DISTSESS_CACHE", str(small_disk))
    with pytest.raises(ds.InputError, match=r"No space left on device.*set DISTSESS_CACHE"):
        session.train()
    assert shutil.disk_usage(small_disk).used < 100_000
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "cache"))
    assert session.train().state == "finished"


@pytest.mark.cluster
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux")
def test_a_full_disk_on_the_way_to_s3_is_named(tmp_path, small_disk, server, monkeypatch):
    folder, data = Folder(server.uri("bucket/scratch")), bytes(2**22)
    monkeypatch.setattr(tempfile, "tempdir", None)  # where it remembers the variable
    monkeypatch.setenv("TMPDIR", str(small_disk))
    with pytest.raises(ds.RunError, match=f"No space left on device in {small_disk}, which TMPDIR"):
        folder.write("file", data)
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    folder.write("file", data)
    assert folder.read("file") == data


def test_a_second_writer_is_refused(tmp_path):
    def intrude(event):
        if isinstance(event, ds.Validated):
            assert read_run(str(tmp_path)).result.state == "running"
            with pytest.raises(ds.InputError, match=f"being trained by process {os.getpid()}"):
                train(tmp_path, **SHORT)
            refused.append(True)

    refused = []
    assert train(tmp_path, callbacks=[intrude], **SHORT).state == "finished"
    assert refused


def take_the_folder(folder, monkeypatch):
    """As one does that wrongly thinks the holder dead."""
    with monkeypatch.context() as patch:
        patch.setattr(Holder, "is_alive", lambda *_: False)
        Lease(Folder(str(folder)), on_stop=print).release()


def test_a_stale_writer_is_fenced(tmp_path, monkeypatch):
    def take_over(event):
        if isinstance(event, ds.Validated) and not after:  # just before a commit, and in none
            take_the_folder(tmp_path, monkeypatch)
            after.update(contents(tmp_path))

    after = {}
    with pytest.raises(FencedError):
        train(tmp_path, callbacks=[take_over], checkpoint={"every": None})
    # A snapshot that was on its way may still arrive, and nothing names it.
    assert contents(tmp_path / "commits").items() <= after.items()
    kept = {path for path in after if path.suffix != ".partial"}
    assert kept <= contents(tmp_path).keys()
    assert b"taken over" not in (tmp_path / "trains/0001.log").read_bytes()


def during_the_first_snapshot(monkeypatch, action):
    publish, actions = Folder.publish, [action]

    def publishing(folder, name, fill):
        if name.startswith("snapshots/") and actions:
            actions.pop()()
        return publish(folder, name, fill)

    monkeypatch.setattr(Folder, "publish", publishing)


def test_a_writer_fenced_in_mid_commit_writes_no_manifest(tmp_path, monkeypatch):
    def take_over():
        take_the_folder(tmp_path, monkeypatch)
        manifests.update(contents(tmp_path / "commits"))

    manifests = {}
    during_the_first_snapshot(monkeypatch, take_over)
    with pytest.raises(FencedError):
        train(tmp_path)
    assert contents(tmp_path / "commits") == manifests


def test_a_slow_commit_holds_the_state_at_which_it_was_asked_for(tmp_path, monkeypatch):
    def go_on(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 4:
            moved_on.set()

    moved_on = threading.Event()
    during_the_first_snapshot(monkeypatch, moved_on.wait)
    changes = {"checkpoint": {"every": "3 updates", "keep": "all"}, "stop": {"max_updates": 5}}
    train(tmp_path, Toy(validation=0), [go_on], **changes)
    folder = Folder(str(tmp_path))
    stored = {read_manifest(folder, stamp).state.spent.updates for stamp in list_commits(folder)}
    assert stored == {0, 3, 5}


def test_a_file_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    def sync(path):
        synced.append((path.is_dir(), (tmp_path / "file").exists()))

    synced = []
    monkeypatch.setattr(cache, "sync", sync)
    Folder(str(tmp_path)).write("file", b"data")
    assert synced == [(False, False), (True, True)]
