"""How long trackers may delay an exit."""

import threading

import pytest

from distsess.tracking import mirror
from distsess.tracking.destinations import Destination, to_tensorboard
from tests.tracking import story


@pytest.mark.parametrize(
    ("states", "seconds"),
    [([], 0), (["finished"], 9), (["interrupted"], 3), (["finished", "failed"], 3)],
)
def test_how_the_run_ended_decides_the_wait(states, seconds, monkeypatch):
    hung, waits = threading.Event(), []
    monkeypatch.setattr(mirror.Mirror, "_work", lambda self: hung.wait())
    mirrored = mirror.Mirror(to_tensorboard("nowhere", 0.0), [])
    monkeypatch.setattr(mirrored._thread, "join", waits.append)
    for state in states:
        mirrored(story.finished(state))
    assert not mirrored.close()
    hung.set()
    assert waits == [max(0, seconds - mirror.SECONDS_TO_LET_GO)]


def test_two_hung_trackers_share_one_wait(monkeypatch):
    hung = threading.Event()
    monkeypatch.setattr(mirror.Mirror, "_work", lambda self: hung.wait())
    first, second = (mirror.Mirror(to_tensorboard("nowhere", 0.0), []) for _ in range(2))
    monkeypatch.setattr(second._thread, "join", (waits := []).append)
    mirror.close_all([first, second], 0.4)
    hung.set()
    assert waits[0] <= 0.1


SLOW_TO_IMPORT = """
import time

time.sleep(2)


class Tracker:
    def __getattr__(self, method):
        return lambda *arguments: "its name"
"""


def test_a_slow_import_is_not_taken_for_a_silent_tracker(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text(SLOW_TO_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    destination, noted = Destination("TensorBoard", "here", "slow_to_import:Tracker", ()), []
    late = mirror.Mirror(destination, [], lambda *note: noted.append(note))
    late(story.finished())
    mirror.close_all([late], 2, patient=True)
    assert noted[-1] == ("its name", True)
