import fcntl
import os
import pty
import re
import signal
import termios
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import distsess as ds
from distsess.launch import interrupts
from distsess.store import lease
from distsess.store.folder import Folder
from distsess.store.record import read_run
from tests.support.command import committed_updates, distsess, finish, start, write_config
from tests.support.odd_tasks import Slow, once
from tests.support.toy import Toy, essence, train, train_on
from tests.support.waiting import wait_until

pytestmark = pytest.mark.cluster


def begin(folder, pause, *overrides, **options):
    (folder / "pause").write_text(str(pause))
    config = write_config(folder, task="tests.support.odd_tasks:Slow", reproducible=True)
    return start("train", config, "--json", *overrides, cwd=folder, **options)


def on_a_terminal(folder, pause, *overrides):
    """Returns the process, the keyboard and what the screen has shown."""
    keyboard, terminal = pty.openpty()
    process = begin(
        folder,
        pause,
        *overrides,
        stdin=terminal,
        stderr=terminal,
        env={"TERM": "xterm", "COLUMNS": "100"},
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(terminal)
    screen = bytearray()

    def watch():
        with suppress(OSError):
            while data := os.read(keyboard, 4096):
                screen.extend(data)

    threading.Thread(target=watch, daemon=True).start()
    return process, keyboard, screen


@pytest.mark.parametrize(
    ("how", "overrides"),
    [
        ("SIGINT", ["cluster.workers=2"]),
        ("SIGTERM", ["batch.loader_workers=1"]),
        ("distsess stop", []),
    ],
)
def test_a_stop_saves_and_exits_75(tmp_path, how, overrides):
    """SIGTERM to a run on Ray is how a submitted job stops; tests/deploy/test_submit.py has it."""
    process, keyboard, screen = on_a_terminal(tmp_path, 0.05, *overrides)
    wait_until(lambda: committed_updates(tmp_path / "run") >= 5)  # the first window begins here
    asked = time.monotonic()
    if how == "SIGINT":
        os.write(keyboard, b"\x03")
    elif how == "SIGTERM":
        os.killpg(process.pid, signal.SIGTERM)
    else:
        distsess("stop", tmp_path / "run")
    result, _ = finish(process, 75)
    assert time.monotonic() - asked < 10
    assert (result["state"], result["reason"]) == ("interrupted", how)
    assert b"samples/s" in screen and b"again to resume" in screen
    assert b"Traceback" not in screen
    resumed = train(tmp_path / "run", Slow(), reproducible=True)
    assert essence(resumed) == essence(train(tmp_path / "unbroken", reproducible=True))


@pytest.mark.parametrize("stuck", [False, True])
def test_rank_0_finds_a_request_to_stop_by_itself(tmp_path, monkeypatch, capsys, stuck):
    def ask(event):
        if isinstance(event, ds.Trained) and event.spent.updates == 2:
            folder = Folder(str(tmp_path))
            wait_until(lambda: not lease.read_holder(folder).waiting)
            lease.ask_to_stop(folder, lease.read_holder(folder))
            time.sleep(600 if stuck else 1)

    monkeypatch.setattr(lease, "BEAT_SECONDS", 600)  # so the session does not look
    monkeypatch.setattr(interrupts, "patience", lambda *_: 1 if stuck else 600)
    endless = {"max_epochs": None, "rule": "epoch-count", "max_rollbacks": 10**6}
    result = train_on(2, tmp_path, callbacks=[ask], stop=endless)
    assert (result.state, result.reason) == ("interrupted", "stopped" if stuck else "distsess stop")
    assert ("distsess stop: gave up on rank 0" in capsys.readouterr().err) == stuck


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    process, keyboard, _ = on_a_terminal(tmp_path, 600)
    wait_until((tmp_path / "pausing").exists)
    os.write(keyboard, b"\x03")
    time.sleep(1)
    assert process.poll() is None
    os.write(keyboard, b"\x03")
    assert process.wait(5) == 130
    assert read_run(str(tmp_path / "run")).result.state == "interrupted"


class Signalled(Toy):
    """Each rank in turn signals itself alone, in training and then in validation."""

    sent, calls = frozenset(), 0

    def measure(self, model, batch):
        if model.training not in self.sent and (dist.get_rank() == 0 or self.calls > 30):
            self.sent |= {model.training}
            for number in (signal.SIGTERM, signal.SIGINT):
                os.kill(os.getpid(), number)
            print(f"rank {dist.get_rank()} signalled, training {model.training}")
        self.calls += 1
        return super().measure(model, batch)


def test_a_signal_to_one_rank_alone_loses_nothing(tmp_path, capsys):
    """Only the driver stops a run. tests/launch/test_embedded_ray.py has a rank on Ray."""
    result = train_on(2, tmp_path / "run", Signalled(), reproducible=True)
    assert len(set(re.findall("rank . signalled.*", capsys.readouterr().out))) == 4
    assert essence(result) == essence(train(tmp_path / "unbroken", reproducible=True))


def test_a_signal_during_validation_stops_every_rank_at_one_update(tmp_path):
    driver = os.getpid()

    class Counting(Toy):
        steps = 0

        def measure(self, model, batch):
            self.steps += model.training
            (tmp_path / f"steps of {dist.get_rank()}").write_text(str(self.steps))
            if not model.training and dist.get_rank() == 1 and not (tmp_path / "sent").exists():
                (tmp_path / "sent").write_text(str(self.steps))
                os.kill(driver, signal.SIGTERM)
                time.sleep(0.5)
            return super().measure(model, batch)

    result = train_on(2, tmp_path / "run", Counting())
    assert (result.state, result.reason) == ("interrupted", "SIGTERM")
    counts = {(tmp_path / name).read_text() for name in ("steps of 0", "steps of 1", "sent")}
    assert counts == {str(result.spent.updates)}
    resumed = train_on(2, tmp_path / "run", type("Counting", (Toy,), {})())
    assert essence(resumed) == essence(train_on(2, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("updates", "place"),
    [  # 41 samples in batches of 4 make 11 updates
        (3, "epoch 1, update 3, 12 samples"),
        (11, "epoch 1, update 11, 41 samples"),
        (13, "epoch 2, update 2, 8 samples"),
    ],
)
def test_a_resume_prints_where_it_goes_on(tmp_path, capsys, updates, place):
    class Stopping(Toy):
        steps = 0

        def measure(self, model, batch):
            self.steps += torch.is_grad_enabled()  # which it is not in the rehearsal
            if self.steps == updates and once(tmp_path / "stopped"):
                signal.raise_signal(signal.SIGTERM)
            return super().measure(model, batch)

    train(tmp_path / "run", Stopping())
    assert "Resuming" not in capsys.readouterr().err
    train(tmp_path / "run", Stopping(), stop={"max_updates": 15})
    assert f"Resuming on 1 worker (cpu) at {place} into the epoch" in capsys.readouterr().err
