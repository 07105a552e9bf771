"""The one channel to child processes, in each way of starting one."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from distsess.children import Child, GoneError
from distsess.tracking.sidecar import Attachment
from tests.support import child as served
from tests.support.outside import ROOT
from tests.support.waiting import alive, wait_until

WAYS = ["spawn", "preloaded", "fork"]


@pytest.mark.parametrize("way", WAYS)
def test_a_child_answers_through_noise_and_signals_and_ends_with_its_descendants(way):
    child = served.start(way)
    family = [psutil.Process(pid) for pid in (child.pid, child.receive(60))]
    assert os.getsid(child.pid) == child.pid
    for number in (signal.SIGINT, signal.SIGTERM):
        os.kill(child.pid, number)
    child.send(large := os.urandom(3_000_000))
    assert child.receive(60) == large
    with pytest.raises(TimeoutError):
        child.receive(0.01)
    child.kill()
    with pytest.raises(GoneError, match="got signal 9"):
        child.receive(60)
    child.send("to nobody")
    child.close()
    wait_until(lambda: not alive(family))


@pytest.mark.parametrize("way", WAYS)
def test_a_killed_parent_leaves_nothing_though_a_fork_of_it_lives(way, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", served.__name__, way, scratch]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as parent:
        line = next(line for line in parent.stdout if line.startswith("ids"))
        fork, *family = (psutil.Process(int(pid)) for pid in line.split()[1:])
        try:
            parent.kill()
            wait_until(lambda: not alive(family))
        finally:
            fork.kill()
    assert scratch.exists() == (way == "preloaded")  # which is given none


def test_closing_wakes_a_thread_that_waits():
    child = Child.fork(lambda parent: parent.await_end())
    (closer := threading.Timer(0.1, child.close)).start()
    with pytest.raises(GoneError):
        child.receive()
    closer.join()
    assert not psutil.pid_exists(child.pid)


def test_an_attachment_needs_no_pickle_and_none_of_the_trainers_threads():
    def write(folder):
        with unpicklable:
            (folder / "sum").write_text(str((ones @ ones).exp().log().sum().item()))

    unpicklable, ones, threads = threading.Lock(), torch.eye(600), torch.get_num_threads()
    torch.set_num_threads(2)
    (ones @ ones).exp()
    attachment = Attachment(write)
    torch.set_num_threads(threads)
    assert attachment.wait() is None
    assert float((attachment.folder / "sum").read_text()) == pytest.approx(600)
    attachment.discard(5)
    assert not attachment.folder.parent.exists()


def test_an_attachment_that_crashes_or_hangs_in_native_code_is_only_lost():
    crashed = Attachment(lambda folder: os.kill(os.getpid(), signal.SIGKILL))
    assert crashed.wait() == "its helper process got signal 9"
    hung = Attachment(lambda folder: ((folder / "begun").touch(), sum(range(10**15))))
    wait_until((hung.folder / "begun").exists)
    began = time.monotonic()
    for attachment in (crashed, hung):
        attachment.discard(5)
        assert not attachment.folder.parent.exists()
    assert time.monotonic() - began < 4 and hung.wait()


LEAVES_A_FILE_OPEN = """
from typing import Optional

log = open("log", "w")
log.write("last words")

class Task:
    def method(self): ...

Optional[Task]  # which typing keeps, and with it all of this module
"""
IMPORTS_IT = """
import gc
from distsess.children import importing

before = gc.get_threshold()
with importing():
    import json
assert gc.get_threshold() == before and gc.get_freeze_count()
import mine
"""


def test_quick_imports_leave_the_collector_and_the_exit_as_they_were(tmp_path):
    (tmp_path / "mine.py").write_text(LEAVES_A_FILE_OPEN)
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}  # with -S, since CI tunes the collector too
    command = [sys.executable, "-Sc", IMPORTS_IT]
    subprocess.run(command, cwd=tmp_path, env=os.environ | paths, check=True)
    assert (tmp_path / "log").read_text() == "last words"
