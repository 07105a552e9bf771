import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty one, and the test's folder as the current one."""
    monkeypatch.setenv("DISTSESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "readings.log"


@pytest.fixture
def in_parallel(monkeypatch):
    monkeypatch.setattr("distsess.formats.parallel.BYTES_WORTH_PROCESSES", 0)
    monkeypatch.setattr("distsess.formats.parallel.local_cores", lambda: 2)
