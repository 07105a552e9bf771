"""Brings one MLflow run up to date. It lives in the mirror's child process."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Experiment, Metric, Param, Run, RunTag, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from distsess import __version__
from distsess.config.text import flattened, merged
from distsess.control.account import Account
from distsess.control.events import Event, Finished, Logged, Started
from distsess.control.result import Result
from distsess.errors import RunError
from distsess.redaction import redact
from distsess.tracking.mlflow_logs import LogSender
from distsess.tracking.mlflow_model import complete_model, history_entry
from distsess.tracking.names import MODEL_DRAFT, Keys, run_name
from distsess.tracking.series import Point, Series, time_points

ID_TAG = "distsess.run_id"
SENDER_TAG = "distsess.sender"
"""The start that sent last. Copies of a run folder share an id, and this tells them apart."""
STATUS = {"running": "RUNNING", "finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}  # not the GenAI view
_LONGEST_VALUE = 500  # config.yaml has the whole value
_PARALLEL_UPLOADS = 16


class MlflowRun:
    """Holds no record of what it sent: after a start or a failure it asks the server."""

    def __init__(
        self,
        uri: str,
        run_id: str,
        senders: list[str],
        config: Mapping[str, Any],
        began: float,
        attributes: Mapping[str, Any],
    ) -> None:
        self._uri, self._run_id, self._config, self._began = uri, run_id, config, began
        self._senders = senders
        # Not in config.yaml, which they would make invalid.
        self._parameters = _parameters(
            merged(config, {"task": attributes}) if attributes else config
        )
        self._name = run_name(config["run_dir"])
        self._events: list[Event] = []
        self._series = Series()
        self._points: list[Point] = []
        self._logs: list[Logged] = []
        self._tags = {SENDER_TAG: senders[-1]}
        self._status = "RUNNING"
        self._remote: _Remote | None = None
        self._account: Account | None = None

    def add(self, events: Sequence[Event]) -> None:
        for event in events:
            self._events.append(event)
            self._points += self._series.points(event)
            self._tags |= _tags_of(event)
            if isinstance(event, Logged) and event.kind != "number":
                self._logs.append(event)
            if isinstance(event, Finished):
                self._status = STATUS[event.result.state]

    def take_account(self, account: Account) -> None:
        self._account = account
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
            remote.log(self._parameters, self._tags, self._points, self._totals())
            remote.set_status(self._status, self._events[-1].spent.seconds)
            remote.log_artifacts(self._logs)

    def _totals(self) -> list[Point]:
        """At the end of a `train`. A name that a callback has logged stays the callback's."""
        end = self._events[-1]
        if not (self._account and isinstance(end, Finished)):
            return []
        taken = {point.key for point in self._points}
        return [point for point in time_points(self._account, end) if point.key not in taken]

    def upload_report(self, result: Result) -> None:
        """The whole configuration, the picture and the incidents."""
        from distsess.tracking.picture import draw  # a second that metrics should not wait for

        text = yaml.safe_dump(dict(self._config), sort_keys=False, allow_unicode=True)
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
        name = self._config["tracking"]["experiment"]
        found: Experiment | None = client.get_experiment_by_name(name)
        if found is None:
            try:
                return client.create_experiment(name, artifact_root, _TRAINING_VIEW)
            except MlflowException:  # a sibling run may have been quicker
                if (found := client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage == "deleted":
            raise RunError(f"the experiment {name!r} is deleted; restore it or name another")
        return str(found.experiment_id)

    def _run_in(self, client: MlflowClient, experiment_id: str) -> Run:
        found = client.search_runs(
            [experiment_id], f"tags.`{ID_TAG}` = '{self._run_id}'", ViewType.ALL
        )
        runs = list(filter(self._sent_last, found)) or list(filter(self._is_ours, found))
        if not runs:
            tags = {ID_TAG: self._run_id, "mlflow.source.name": f"distsess {__version__}"}
            tags[SENDER_TAG] = self._senders[-1]
            return client.create_run(experiment_id, int(1000 * self._began), tags, self._name)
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
            if not last.key.startswith(("test/", "time/"))  # no history holds these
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
        # Each metric is sent in order of step, so its last step tells all that has arrived.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    @cached_property
    def _store(self) -> ArtifactRepository:
        return get_artifact_repository(self._info.artifact_uri, self._client.tracking_uri)

    @cached_property
    def _sender(self) -> LogSender:
        return LogSender(self._client, self.id, self._store)

    def fetch(self) -> Run:
        return self._client.get_run(self.id)

    def log(
        self, params: dict[str, str], tags: dict[str, str], points: list[Point], totals: list[Point]
    ) -> None:
        new_params = {key: value for key, value in params.items() if key not in self._params}
        # A parameter can never be changed, so a tag holds its present value.
        tags = tags | {
            f"changed.{key}": value
            for key, value in params.items()
            if self._params.get(key, value) != value or f"changed.{key}" in self._tags
        }
        new_tags = {key: value for key, value in tags.items() if self._tags.get(key) != value}
        metrics = []
        for key, step, value, seconds in [*points[self.seen :], *totals]:
            if step > self._last_steps.get(key, -1):
                self._last_steps[key] = step
                metrics.append(Metric(key, value, self._time_after(seconds), step))
        self._client.log_batch(
            self.id,
            metrics,
            [Param(key, value) for key, value in new_params.items()],
            [RunTag(key, value) for key, value in new_tags.items()],
        )
        self.seen = len(points)
        self._params |= new_params
        self._tags |= new_tags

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


def _tags_of(event: Event) -> dict[str, str]:
    facts: dict[str, object] = {}
    if isinstance(event, Started):
        facts = {"workers": event.workers, "restarts": event.restarts, "device": event.device}
        facts |= {"parameters": event.parameters, "outcome": "running"}
    if isinstance(event, Finished):
        facts = {"outcome": ": ".join(filter(None, [event.result.state, event.result.reason]))}
    return {name: _shortened(redact(str(value))) for name, value in facts.items()}


def _parameters(config: Mapping[str, Any]) -> dict[str, str]:
    keys = Keys()
    return {
        keys[name]: _shortened(value if isinstance(value, str) else json.dumps(value))
        for name, value in flattened(config).items()
    }


def _comparable(value: float) -> float | None:
    """MLflow stores an infinity as the largest number, and NaN equals nothing."""
    return value if abs(value) < 1e308 else None


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def _in_short(error: BaseException) -> str:
    """MLflow wraps a plain "Connection refused" in four layers of text."""
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    if any(isinstance(cause, OSError) for cause in chain):
        error = chain[-1]
    return _shortened(re.sub(r"\s+", " ", redact(str(error))).strip())
