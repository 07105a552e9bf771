import fcntl
import os
import pty
import signal
import termios
import threading
import time
from contextlib import suppress

import pytest

from distsess.store.record import read_run
from tests.support.command import committed_updates, distsess, finish, start, write_config
from tests.support.odd_tasks import Slow
from tests.support.toy import essence, train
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


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    process, keyboard, _ = on_a_terminal(tmp_path, 600)
    wait_until((tmp_path / "pausing").exists)
    os.write(keyboard, b"\x03")
    time.sleep(1)
    assert process.poll() is None
    os.write(keyboard, b"\x03")
    assert process.wait(5) == 130
    assert read_run(str(tmp_path / "run")).result.state == "interrupted"
