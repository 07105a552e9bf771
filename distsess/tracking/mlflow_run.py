"""Brings one MLflow run up to date. It lives in the mirror's child process."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

import yaml
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME
from mlflow.utils.uri import is_databricks_uri

from distsess.control.account import Account
from distsess.control.events import Event, Finished, Logged
from distsess.control.result import Result
from distsess.errors import RunError
from distsess.redaction import redact
from distsess.tracking.destinations import Subject
from distsess.tracking.mlflow_labels import (
    Tags,
    clipped,
    origin_tags,
    parameters_of,
    tags_of,
    users_tags,
)
from distsess.tracking.mlflow_logs import LogSender
from distsess.tracking.mlflow_model import complete_model, history_entry
from distsess.tracking.names import MODEL_DRAFT, run_name
from distsess.tracking.series import Point
from distsess.tracking.system_metrics import SYSTEM, Measurement, Sampler
from distsess.tracking.tracker import LastSteps, Tracker

ID_TAG = "distsess.run_id"
SENDER_TAG = "distsess.sender"
"""The start that sent last. Copies of a run folder share an id, and this tells them apart."""
STATUS = {"running": "RUNNING", "finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the GenAI view
_IN_NO_HISTORY = ("test/", "time/", SYSTEM, "epoch/")  # format 1 sent more under the last
_PARALLEL_UPLOADS = 16


class MlflowRun(Tracker):
    """Holds no record of what it sent: after a start or a failure it asks the server."""

    def __init__(self, uri: str, senders: list[str], subject: Subject) -> None:
        super().__init__()
        self._uri, self._senders, self._subject = uri, senders, subject
        self._parameters, self._name = parameters_of(subject), run_name(subject.config["run_dir"])
        self._tags = origin_tags(subject)
        self._status = "RUNNING"
        self._remote: _Remote | None = None
        self._sampler = Sampler()
        if subject.trains_here:
            self._sampler.start()

    def add(self, events: Sequence[Event]) -> None:
        super().add(events)
        for event in events:
            self._tags |= tags_of(event)
            if isinstance(event, Finished):
                self._status = STATUS[event.result.state]
                self._sampler.stop()

    def take_account(self, account: Account) -> None:
        super().take_account(account)
        self._tags["time.goodput"] = f"{account.time().goodput:.4f}"
        self._tags["time.incidents"] = str(len(account.incidents))

    def open(self) -> str:
        """The id of the MLflow run, which is created if there is none."""
        with self._connected() as remote:
            # Two copies that start together both find the run free, and one must give way.
            if remote.seen == len(self._points) or self._is_ours(remote.fetch()):
                return remote.id
        self._remote = None
        return self.open()

    def send(self) -> None:
        """Parameters, metrics and the status, and then what takes longer."""
        with self._connected() as remote:
            remote.log(self._parameters, self._all_tags(), self._points, self._totals())
            remote.set_status(self._status, self._events[-1].spent.seconds)
            remote.log_samples(self._sampler.take())
            remote.log_artifacts(self._logs)

    def _all_tags(self) -> Tags:
        identity = {ID_TAG: self._subject.run_id, SENDER_TAG: self._senders[-1]}
        return self._tags | users_tags(self._subject) | identity

    def upload_report(self, result: Result) -> None:
        """The whole configuration, the picture and the incidents."""
        from distsess.tracking.picture import draw  # a second that metrics should not wait for

        text = yaml.safe_dump(dict(self._subject.config), sort_keys=False, allow_unicode=True)
        with tempfile.TemporaryDirectory(prefix="distsess-") as folder:
            Path(folder, "config.yaml").write_text(text, encoding="utf-8")
            if self._account:
                result = self._account.added_to(result)
                fields = {key: result.to_dict()[key] for key in ("time", "goodput", "incidents")}
                Path(folder, "time.json").write_text(json.dumps(fields, indent=2))
            figure = draw(self._name, self._events, result, self._account)
            figure.savefig(Path(folder, "report.png"))
            self.upload(Path(folder))

    def upload(self, folder: Path) -> None:
        for draft in folder.glob(f"*/{MODEL_DRAFT}"):
            complete_model(draft.parent)
        with self._connected() as remote:
            remote.upload(folder)

    @contextmanager
    def _connected(self) -> Iterator["_Remote"]:
        try:
            self._remote = self._remote or self._connect()
            yield self._remote
        except Exception as error:
            self._remote = None
            raise RunError(_in_short(error)) from None

    def _connect(self) -> "_Remote":
        artifact_root = None  # a server chooses its own
        if self._uri.startswith("sqlite:"):
            from distsess.tracking.mlflow_database import prepare_database

            artifact_root = prepare_database(self._uri)
        client = MlflowClient(self._uri)
        return _Remote(client, self._run_in(client, self._experiment_id(client, artifact_root)))

    def _experiment_id(self, client: MlflowClient, artifact_root: str | None) -> str:
        name = self._subject.config["tracking"]["experiment"]
        if is_databricks_uri(self._uri) and not name.startswith("/"):
            name = f"/Shared/{name}"  # there it is a path in the workspace
        found: Experiment | None = client.get_experiment_by_name(name)
        if found is None:
            try:
                return client.create_experiment(name, artifact_root, _TRAINING_VIEW)
            except MlflowException:  # a sibling run may have been quicker
                if (found := client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":
            raise RunError(
                f"the experiment {name!r} is deleted; restore it or name another in "
                "tracking.experiment"
            )
        return str(found.experiment_id)

    def _run_in(self, client: MlflowClient, experiment_id: str) -> Run:
        found = client.search_runs(
            [experiment_id], f"tags.`{ID_TAG}` = '{self._subject.run_id}'", ViewType.ALL
        )
        runs = list(filter(self._sent_last, found)) or list(filter(self._is_ours, found))
        if not runs:
            tags = {key: value for key, value in self._all_tags().items() if value is not None}
            name = tags.pop(MLFLOW_RUN_NAME, None) or self._name
            return client.create_run(experiment_id, int(1000 * self._subject.began), tags, name)
        live = [run for run in runs if run.info.lifecycle_stage != "deleted"]
        if not live:
            raise RunError(f"its run {runs[0].info.run_id} is deleted; restore it to track again")
        run, *twins = sorted(live, key=lambda run: -len(run.data.params))
        for twin in filter(self._sent_last, twins):
            if not twin.data.params:  # from a request that arrived after its sender had given up
                client.delete_run(twin.info.run_id)
        return run

    def _sent_last(self, run: Run) -> bool:
        return run.data.tags.get(SENDER_TAG, "") in self._senders

    def _is_ours(self, run: Run) -> bool:
        """Until another copy of the run folder has sent it a point that this history lacks."""
        if self._sent_last(run):
            return True
        ours = {(point.key, point.step, _comparable(point.value)) for point in self._points}
        return all(
            (last.key, last.step, _comparable(last.value)) in ours
            for last in run.data.to_proto().metrics
            if not last.key.startswith(_IN_NO_HISTORY)
        )


class _Remote:
    """What the server holds, as far as one unbroken series of requests knows."""

    def __init__(self, client: MlflowClient, run: Run) -> None:
        self.id: str = run.info.run_id
        self._client, self._info = client, run.info
        self._params, self._tags = dict(run.data.params), dict(run.data.tags)
        self._status = run.info.status
        self._logs_sent = 0
        self.seen = 0
        """How many of the run's points it has been offered."""
        self._last_steps = LastSteps((last.key, last.step) for last in run.data.to_proto().metrics)
        sampled = (step for key, step in self._last_steps.items() if key.startswith(SYSTEM))
        self._sample_steps = count(max(sampled, default=-1) + 1)

    @cached_property
    def _store(self) -> ArtifactRepository:
        return get_artifact_repository(self._info.artifact_uri, self._client.tracking_uri)

    @cached_property
    def _sender(self) -> LogSender:
        return LogSender(self._client, self.id, self._store)

    def fetch(self) -> Run:
        return self._client.get_run(self.id)

    def log(
        self, params: dict[str, str], tags: Tags, points: list[Point], totals: list[Point]
    ) -> None:
        new_params = {key: value for key, value in params.items() if key not in self._params}
        # A parameter can never be changed, so a tag holds its present value.
        tags = tags | {
            f"changed.{key}": value
            for key, value in params.items()
            if self._params.get(key, value) != value or f"changed.{key}" in self._tags
        }
        changes = {key: value for key, value in tags.items() if self._tags.get(key) != value}
        new_tags = {key: value for key, value in changes.items() if value is not None}
        metrics = [
            Metric(key, value, self._time_after(seconds), step)
            for key, step, value, seconds in self._last_steps.admitted(points[self.seen :] + totals)
        ]
        self._client.log_batch(
            self.id,
            metrics,
            [Param(key, value) for key, value in new_params.items()],
            [RunTag(key, value) for key, value in new_tags.items()],
        )
        self.seen = len(points)
        self._params |= new_params
        self._tags |= new_tags
        for key in changes.keys() - new_tags.keys():
            self._client.delete_tag(self.id, key)
            del self._tags[key]

    def log_samples(self, samples: list[Measurement]) -> None:
        """Numbered as MLflow's own monitor does it, and at the time that they were taken."""
        metrics = [
            Metric(key, value, at, step)
            for (at, values), step in zip(samples, self._sample_steps, strict=False)
            for key, value in values.items()
        ]
        self._client.log_batch(self.id, metrics)

    def log_artifacts(self, logs: list[Logged]) -> None:
        for event in logs[self._logs_sent :]:
            self._sender.send(event, self._time_after(event.spent.seconds))
        self._logs_sent = len(logs)

    def set_status(self, status: str, seconds: float) -> None:
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status, self._time_after(seconds))
        self._status = status

    def upload(self, folder: Path) -> None:
        store = self._store

        def upload_file(path: Path) -> None:
            store.log_artifact(str(path), "/".join(path.relative_to(folder).parts[:-1]) or None)

        with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
            list(pool.map(upload_file, filter(Path.is_file, folder.rglob("*"))))
        if models := [history_entry(path.parent, self.id) for path in folder.glob("*/MLmodel")]:
            self._client.set_tag(self.id, "mlflow.log-model.history", json.dumps(models))

    def _time_after(self, seconds: float) -> int:
        """Training time, not the time of sending: MLflow merges a repeat only if that is equal."""
        return int(self._info.start_time + 1000 * seconds)


def _comparable(value: float) -> float | None:
    """MLflow stores an infinity as the largest number, and NaN equals nothing."""
    return value if abs(value) < 1e308 else None


def _in_short(error: BaseException) -> str:
    """MLflow wraps a plain "Connection refused" in four layers of text."""
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    if any(isinstance(cause, OSError) for cause in chain):
        error = chain[-1]
    return clipped(re.sub(r"\s+", " ", redact(str(error))).strip())
