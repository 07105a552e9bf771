import pytest

from distsess.engine.rehearsal import Findings


@pytest.fixture(autouse=True)
def _no_rehearsal(monkeypatch):
    """Its fork would take longer than most of these runs. `--dry-run` still rehearses."""
    monkeypatch.setattr("distsess.worker.assembly.rehearse_task", lambda *_: Findings())
