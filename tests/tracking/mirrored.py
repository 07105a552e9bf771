"""Drives a Mirror, and reads back what MLflow holds."""

import json
import uuid

import numpy as np
from mlflow import MlflowClient
from mlflow.entities import ViewType
from PIL import Image

from distsess.tracking.destinations import Subject, to_mlflow
from distsess.tracking.mirror import Mirror
from tests.support.waiting import wait_until
from tests.tracking import story


class Mirrored:
    """One run, over any number of starts."""

    def __init__(self, uri, reading_uri=None):
        self.uri, self.id, self.remembered = uri, uuid.uuid4().hex, []
        self._reading_uri, self.senders = reading_uri or uri, []

    def start(self, events=(), history=(), config=None, attach=None):
        def remember(*known):
            self.remembered.append(known)

        self.senders.append(uuid.uuid4().hex)
        config = config or story.config()
        subject = Subject(self.id, config, story.BEGAN)
        mirror = Mirror(to_mlflow(self.uri, self.senders, subject), history, remember, attach)
        for event in events:
            mirror(event)
        return mirror

    @property
    def client(self):
        return MlflowClient(self._reading_uri)

    @property
    def run(self):
        (run,) = live_runs(self.client, f"tags.`distsess.run_id` = '{self.id}'")
        return run

    def series(self):
        return series_of(self.client, self.run)

    def wait_for(self, key):
        wait_until(lambda: self.remembered and key in self.run.data.metrics)


def live_runs(client, where=""):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return client.search_runs(experiments, where, ViewType.ACTIVE_ONLY)


def logs_of(client, run, folder):
    """The content of each logged file, and each image's name, step and pixels."""
    folder.mkdir()
    client.download_artifacts(run.info.run_id, "", str(folder))
    files = {}
    for path in filter(lambda path: path.is_file(), (folder / "logs").rglob("*")):
        text = path.read_text(encoding="utf-8")
        name = path.relative_to(folder / "logs").as_posix()
        files[name] = json.loads(text) if path.suffix == ".json" else text
    images = []
    for path in folder.glob("images/*.png"):
        name, _, step, *_ = path.name.split("+")
        images.append((name, int(step), np.asarray(Image.open(path)).tolist()))
    return files, sorted(images)


def series_of(client, run):
    return {
        key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))
        for key in run.data.metrics
    }
