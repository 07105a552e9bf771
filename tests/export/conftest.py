import pytest


@pytest.fixture
def work(tmp_path):
    """Holds the data and the run, and is gone when the export is loaded."""
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "exports" / "model"
