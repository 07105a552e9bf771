"""A run's parameters and tags in MLflow. A tag whose value is None is to be removed."""

import json
from dataclasses import replace

from mlflow.utils import mlflow_tags as standard

from distsess import __version__
from distsess.config.text import flattened, merged
from distsess.control.events import Event, Finished, Started
from distsess.provenance import Provenance
from distsess.redaction import redact
from distsess.tracking.destinations import Subject
from distsess.tracking.names import Keys

Tags = dict[str, str | None]
_LONGEST_VALUE = 500  # config.yaml has the whole value


def parameters_of(subject: Subject) -> dict[str, str]:
    config, keys = dict(subject.config), Keys()
    config["tracking"] = {key: value for key, value in config["tracking"].items() if key != "tags"}
    if subject.attributes:  # not in config.yaml, which they would make invalid
        config = merged(config, {"task": subject.attributes})
    return {keys[name]: clipped(_as_text(value)) for name, value in flattened(config).items()}


def origin_tags(subject: Subject) -> Tags:
    """MLflow's own tags are the first `train`'s. Like a parameter, a later value is `changed`."""
    first, last = subject.first_train or Provenance(), subject.last_train or Provenance()
    began = {
        standard.MLFLOW_SOURCE_NAME: f"distsess {__version__}",
        standard.MLFLOW_SOURCE_TYPE: "LOCAL",  # JOB is shown as a link into Databricks
        standard.MLFLOW_USER: first.user,
        standard.MLFLOW_GIT_COMMIT: first.commit,
        standard.MLFLOW_GIT_DIRTY: None if first.dirty is None else json.dumps(first.dirty),
        "commit": _briefly(first),
    }
    latest = {
        "job": last.job,
        "changed.user": last.user if last.user != first.user else None,
        "changed.commit": _briefly(last) if last.revision != first.revision else None,
    }
    return {key: value for key, value in began.items() if value} | latest


def users_tags(subject: Subject) -> Tags:
    keys, tags = Keys(), flattened(subject.config["tracking"]["tags"])
    return {keys[name]: None if value is None else _as_text(value) for name, value in tags.items()}


def tags_of(event: Event) -> Tags:
    facts: dict[str, object] = {}
    if isinstance(event, Started):
        facts = {"workers": event.workers, "restarts": event.restarts, "device": event.device}
        facts |= {"parameters": event.parameters, "outcome": "running"}
    if isinstance(event, Finished):
        facts = {"outcome": ": ".join(filter(None, [event.result.state, event.result.reason]))}
    return {name: clipped(redact(str(value))) for name, value in facts.items()}


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _briefly(train: Provenance) -> str | None:
    """MLflow's page hides its own tag for a dirty commit, and would cut a whole hash's end off."""
    return replace(train, commit=train.commit and train.commit[:12]).revision


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."
