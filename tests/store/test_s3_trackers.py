"""Trackers that keep their files on a real S3 server."""

import subprocess
import sys

import pytest

import distsess as ds
from distsess.control.logs import logged
from distsess.tracking.destinations import tensorboard_folder
from tests.support.s3 import SECRET, Cut, Refuse
from tests.tracking import story
from tests.tracking.story import BEGAN, STORY, finished, trained

pytestmark = pytest.mark.cluster

READ_BACK = """
import sys
from tests.tracking.board import shown_in
shown = shown_in(sys.argv[1])
print(shown.name[:-6], [step for step, _ in shown.numbers["train/loss"]])
"""


@pytest.fixture
def variables(server, monkeypatch):
    for name in ("MLFLOW_S3_ENDPOINT_URL", "S3_ENDPOINT"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


def test_tensorboard_reads_what_two_starts_wrote_through_faults(proxy, variables, monkeypatch):
    from distsess.tracking import event_files
    from distsess.tracking.tensorboard_run import TensorboardRun

    def send(run, events):
        run.add(events)
        run.open()
        run.send()

    monkeypatch.setattr(event_files, "_FULL_ON_S3", 800)
    monkeypatch.setattr("distsess.s3.BRIEF_SECONDS", 0.1)
    folder = tensorboard_folder(proxy.uri("bucket/board"), "id", "/runs/a b?#")
    first = TensorboardRun(folder, BEGAN)
    for event in STORY[:5]:
        send(first, [event])
    proxy.fault = lambda request: Refuse() if request.kind == "PutObject" else None
    with pytest.raises(OSError):
        send(first, STORY[5:7])
    cuts = [Cut("answer")]
    proxy.fault = lambda request: cuts.pop() if cuts and request.kind == "PutObject" else None
    send(first, [])
    send(TensorboardRun(folder, BEGAN), STORY)
    # In a process of its own, since TensorBoard takes its endpoint when it is imported.
    command = [sys.executable, "-c", READ_BACK, "s3://bucket/board"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "a_b__- [10, 20, 30, 40]\n", done.stderr


def test_an_experiment_keeps_its_artifacts_on_s3(server, variables, tmp_path):
    from tests.tracking.mirrored import Mirrored

    mirrored = Mirrored(f"sqlite:///{tmp_path}/mlflow.db")
    mirrored.client.create_experiment("on S3", artifact_location="s3://bucket/artifacts")
    config = story.config(tracking={"experiment": "on S3"})
    events = [*STORY, logged(ds.Log("note", "größe"), trained(40)), finished()]
    assert mirrored.start(events, config=config).close(120)
    root = f"bucket/artifacts/{mirrored.run.info.run_id}/artifacts"
    assert server.files.open_input_file(f"{root}/logs/note/00000040.txt").read().decode() == "größe"
    assert server.files.open_input_file(f"{root}/report.png").read(4) == b"\x89PNG"
