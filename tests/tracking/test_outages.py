"""The mirror against a real server that is down, hung or slow."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
from mlflow import MlflowClient

from distsess.tracking.destinations import Subject
from distsess.tracking.mlflow_run import MlflowRun
from tests.support.mlflow_server import Relay
from tests.support.waiting import wait_until
from tests.tracking import story
from tests.tracking.mirrored import Mirrored
from tests.tracking.story import STORY, finished

pytestmark = pytest.mark.cluster
PATIENCE = 120


def test_trouble_at_any_time_delays_nothing_and_loses_nothing(server_port):
    direct = f"http://127.0.0.1:{server_port}"

    def suffer(mode, healthy_events):
        relay = Relay(server_port)
        mirrored = Mirrored(relay.uri, direct)
        mirror = mirrored.start(STORY[:healthy_events])
        if healthy_events:
            mirrored.wait_for("window/value")
        relay.mode = mode
        began = time.monotonic()
        for event in [*STORY[healthy_events:], finished()]:
            mirror(event)
        assert time.monotonic() - began < 1.5  # one slow answer takes 2 s
        if not healthy_events:
            wait_until(lambda: relay.connections)
        began = time.monotonic()
        assert not mirror.close(2, patient=mode == "hung" and not healthy_events)
        assert time.monotonic() - began < 4  # it gives up at 1.5 s, and the rest is for noise
        assert not any(complete for _, complete in mirrored.remembered)

        relay.mode = "up"
        if healthy_events:  # as a request to create the run would, if it came after all
            tags = {"distsess.run_id": mirrored.id, "distsess.sender": mirrored.senders[0]}
            mirrored.client.create_run(mirrored.run.info.experiment_id, tags=tags)
        assert mirrored.start([finished()], history=STORY).close(PATIENCE)
        relay.close()
        assert mirrored.run.info.status == "FINISHED"
        return mirrored.series()

    cases = product(["down", "hung", "slow"], [0, 4, len(STORY)])
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(suffer, *zip(*cases, strict=True))
    assert first["train/loss"] == story.LOSSES
    assert others == [first] * 8


def test_databricks_gets_an_absolute_path_for_its_experiment(relay, monkeypatch):
    """Its client talks to a plain server here, which would also take the bare name."""
    monkeypatch.setenv("DATABRICKS_HOST", relay.uri)
    monkeypatch.setenv("DATABRICKS_TOKEN", "of-this-test")
    monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")
    client = MlflowClient(relay.uri)
    for given, used in [("distsess", "/Shared/distsess"), ("/Users/me/own", "/Users/me/own")]:
        subject = Subject("id", story.config(tracking={"experiment": given}), story.BEGAN)
        run = client.get_run(MlflowRun("databricks", ["me"], subject).open())
        assert client.get_experiment(run.info.experiment_id).name == used
    assert b"Bearer of-this-test" in relay.requests


def test_a_server_that_comes_back_catches_up_and_sees_no_secret(
    relay, server_port, server_folder, caplog, monkeypatch
):
    monkeypatch.setenv("MY_API_KEY", "from-the-environment")
    uri = relay.uri.replace("://", "://me:in-the-uri@")
    task = {"name": "t", "password": "in-the-task", "header": "Bearer from-the-environment"}
    config = story.config(task=task, tracking={"uri": uri})
    mirrored = Mirrored(uri, f"http://127.0.0.1:{server_port}")
    relay.mode = "down"
    mirror = mirrored.start(STORY, config=config)
    wait_until(lambda: caplog.messages)
    relay.mode = "up"
    mirrored.wait_for("epoch/loss")
    assert mirrored.series()["train/loss"] == story.LOSSES
    relay.mode = "slow"
    mirror(finished())
    assert mirror.close(1, patient=True)

    (warning,) = caplog.messages
    assert "Max retries exceeded" not in warning
    assert b"Basic " + base64.b64encode(b"me:in-the-uri") in relay.requests
    stored = b"".join(path.read_bytes() for path in server_folder.rglob("*") if path.is_file())
    assert b"Bearer ***" in stored
    for secret in (b"in-the-uri", b"in-the-task", b"from-the-environment"):
        assert secret not in stored + relay.requests + caplog.text.encode()
