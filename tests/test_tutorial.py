"""The first tutorial, cell by cell in a real Jupyter kernel."""

import queue
import re
import shlex
import signal
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from mlflow import MlflowClient
from rich.text import Text

from distsess.store.record import read_run
from tests.support.command import distsess
from tests.support.outside import ROOT
from tests.test_docs import blocks
from tests.tracking.mirrored import live_runs, series_of

PAGE = ROOT / "docs/tutorial.md"


class Notebook:
    def __init__(self):
        self.kernel, self.client = start_new_kernel(startup_timeout=120)
        self.shown = ""
        # On a busy machine, MLflow takes longer to start than `train()` waits for it.
        self.run("import distsess.tracking.mirror; distsess.tracking.mirror.LONGEST_WAIT = 120")

    def run(self, cell):
        """Returns when the cell has ended, or the kernel has."""
        request = self.client.execute(cell)
        while self.kernel.is_alive():
            try:
                message = self.client.get_iopub_msg(timeout=0.1)
            except queue.Empty:
                continue
            content = message["content"]
            assert message["msg_type"] != "error", "\n".join(content["traceback"])
            self.shown += content.get("text") or content.get("data", {}).get("text/plain", "")
            is_idle = content.get("execution_state") == "idle"
            if is_idle and message["parent_header"].get("msg_id") == request:
                return

    def close(self):
        self.client.stop_channels()
        self.kernel.shutdown_kernel(now=True)


@pytest.fixture
def open_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    opened = []
    yield lambda: opened.append(Notebook()) or opened[-1]
    for notebook in opened:
        notebook.close()


def without_figures(text):
    return set(re.sub(r"\d[\d.,:]*", "0", Text.from_ansi(text).plain).splitlines())


@pytest.mark.cluster
def test_a_notebooks_run_is_killed_and_ends_on_two_workers_with_the_same_weights(open_notebook):
    loop, task, train, kill, resume, load = blocks(PAGE, "python")
    status, ui, _ = map(shlex.split, blocks(PAGE, "sh"))

    first = open_notebook()
    for cell in (loop, task, train, kill):
        first.run(cell)
    assert first.kernel.provisioner.process.returncode == -signal.SIGKILL, first.shown
    said, _ = distsess(*status[1:])
    calm, killed = read_run("runs/calm").result, read_run("runs/bumpy").result
    assert calm.rollbacks and calm.test["accuracy"] > 0.9
    assert 0 < killed.spent.updates < calm.spent.updates

    second = open_notebook()
    for cell in (task, train, resume, load):
        second.run(cell)
    assert read_run("runs/bumpy").result.weights_sha256 == calm.weights_sha256
    assert not Path("digits.py").exists()  # so the workers got the class from the cell

    quoted = without_figures("".join(blocks(PAGE, "text"))) - {"..."}
    assert quoted <= without_figures(first.shown + said + second.shown)

    second.run(resume)  # which sends what a worker had no time for, as the page says
    client = MlflowClient(ui[-1].replace(":///", f":///{Path.cwd()}/"))
    runs = sorted(live_runs(client), key=lambda run: run.info.run_name)
    assert [run.info.run_name for run in runs] == ["bumpy", "calm"]
    for run in runs:
        artifacts = {each.path for each in client.list_artifacts(run.info.run_id)}
        assert run.info.status == "FINISHED" and {"config.yaml", "report.png", "model"} <= artifacts
    bumpy, unbroken = (series_of(client, run) for run in runs)
    assert bumpy["validation/accuracy"] == unbroken["validation/accuracy"]
    assert {count for _, count in bumpy["workers/count"]} == {1, 2}
