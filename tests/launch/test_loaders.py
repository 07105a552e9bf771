"""Loader processes that die, fail or hang."""

import multiprocessing
import os
import signal
import threading
import time
from contextlib import closing

import pytest
from torch.utils.data import get_worker_info

import distsess as ds
from distsess.feed.loader_pool import LoaderDiedError, LoaderPool
from distsess.launch.desk import WorkerDiedError
from tests.support.odd_tasks import StuckLoader, hang
from tests.support.toy import Toy, essence, train, train_on
from tests.support.waiting import is_gone, wait_until

pytestmark = pytest.mark.cluster
LOADERS = {"batch": {"loader_workers": 2}}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaders():
    return multiprocessing.active_children()


def test_loaders_killed_in_the_middle_of_steps_change_no_bit(tmp_path, capsys):
    class Killing(Toy):
        steps = 0

        def measure(self, model, batch):
            self.steps += model.training
            if model.training and self.steps in (1, 13, 14, 30):
                loaders()[0].kill()
                time.sleep(0.05)  # the news arrives in this step
            return super().measure(model, batch)

    result = train(tmp_path / "run", Killing(), **LOADERS)
    assert "Restarting the loaders: a loader process got signal 9." in capsys.readouterr().err
    assert essence(result) == essence(train(tmp_path / "unbroken"))
    assert loaders() == []


class Halting:
    """Stops in the middle of sending item 3, which no pipe can hold."""

    def __getitem__(self, key):
        if key == 3:
            write = os.write
            multiprocessing.connection.Connection._send = lambda link, data: (
                write(link.fileno(), data[:1000]),
                len(data) > 1000 and os.kill(os.getpid(), signal.SIGKILL),
            )
        return bytes([key]) * 1_000_000


def test_half_a_message_does_not_block_the_trainer():
    with closing(LoaderPool(Halting(), 2, pin=False)) as pool:
        stream = pool.read(range(9))
        assert [next(stream)[0] for _ in range(3)] == [0, 1, 2]
        with pytest.raises(LoaderDiedError, match="signal 9"):
            next(stream)


def test_loaders_that_keep_dying_fail_the_run_and_fewer_finish_it(tmp_path, capsys):
    class Greedy(Toy):
        def collate(self, samples):
            if (loader := get_worker_info()) and loader.id == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().collate(samples)

    with pytest.raises(ds.RunError, match=r"max_restarts \(10\).*lower batch\.loader_workers"):
        train(tmp_path / "run", Greedy(), **LOADERS)
    assert capsys.readouterr().err.count("Restarting the loaders") == 10
    resumed = train(tmp_path / "run", Greedy(), batch={"loader_workers": 1})
    assert essence(resumed) == essence(train(tmp_path / "unbroken"))


@pytest.mark.parametrize("kind", [ZeroDivisionError, EOFError, ConnectionResetError])
def test_a_data_sets_own_error_is_shown_and_not_retried(tmp_path, capsys, kind):
    class Faulty(Toy):
        def collate(self, samples):
            if get_worker_info():
                raise kind("my own mistake")
            return super().collate(samples)

    with pytest.raises(kind, match=r"(?s)in collate.*my own mistake"):
        train(tmp_path / "run", Faulty(), **LOADERS)
    assert "Restarting" not in capsys.readouterr().err
    assert loaders() == []


def test_closing_ends_a_loader_that_is_stuck_in_a_read(tmp_path):
    class Stuck:
        def __getitem__(self, key):
            return hang("native with the lock") if key else "first"

    with closing(LoaderPool(Stuck(), 1, pin=False)) as pool:
        assert next(pool.read(range(3))) == "first"
        wait_until((tmp_path / "hanging").exists)
    assert is_gone(int((tmp_path / "hanging").read_text()))


def test_a_stuck_loader_dies_with_a_trainer_that_gets_sigkill(tmp_path):
    """tests/launch/test_embedded_ray.py has the trainer that is a thread of a Ray worker."""

    def kill():
        wait_until((tmp_path / "hanging").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(event):
        threading.Thread(target=kill, daemon=True).start()

    with pytest.raises(WorkerDiedError):
        train_on(1, tmp_path / "run", StuckLoader(), [arm], batch={"loader_workers": 1})
    wait_until(lambda: is_gone(int((tmp_path / "hanging").read_text())), seconds=10)
