"""How long MLflow may delay an exit."""

import threading

import pytest

from distsess.tracking import mirror
from tests.tracking import story


@pytest.mark.parametrize(
    ("states", "seconds"),
    [([], 0), (["finished"], 9), (["interrupted"], 3), (["finished", "failed"], 3)],
)
def test_how_the_run_ended_decides_the_wait(states, seconds, monkeypatch):
    hung, waits = threading.Event(), []
    monkeypatch.setattr(mirror.Mirror, "_work", lambda self: hung.wait())
    mirrored = mirror.Mirror("http://127.0.0.1:9", "id", ["me"], story.config(), [], print)
    monkeypatch.setattr(mirrored._thread, "join", waits.append)
    for state in states:
        mirrored(story.finished(state))
    assert not mirrored.close()
    hung.set()
    assert waits == [max(0, seconds - mirror.SECONDS_TO_LET_GO)]
