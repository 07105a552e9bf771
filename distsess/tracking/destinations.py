"""Where a mirror can send a run. The trackers are only named here, since they import much."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distsess.files import is_remote
from distsess.provenance import Provenance
from distsess.tracking.names import run_name

_SECONDS_BETWEEN_UPLOADS = 30.0  # each one is a whole file


@dataclass(frozen=True)
class Subject:
    """What a tracker shows of a run beside its events."""

    run_id: str
    config: Mapping[str, Any]
    """As it is recorded, with no secrets."""
    began: float
    attributes: Mapping[str, Any] = field(default_factory=dict)
    first_train: Provenance | None = None
    last_train: Provenance | None = None
    trains_here: bool = False


@dataclass(frozen=True)
class Destination:
    name: str
    """In lower case, also the package that it needs."""
    place: str
    tracker: str
    """As `module:Class`."""
    arguments: tuple[Any, ...]
    seconds_between_sends: float = 2.0


def to_mlflow(uri: str, senders: Sequence[str], subject: Subject) -> Destination:
    """`senders` names the starts that have sent from this run folder, with this one last."""
    tracker = "distsess.tracking.mlflow_run:MlflowRun"
    return Destination("MLflow", uri, tracker, (uri, list(senders), subject))


def to_tensorboard(folder: str, began: float) -> Destination:
    tracker = "distsess.tracking.tensorboard_run:TensorboardRun"
    pace = [_SECONDS_BETWEEN_UPLOADS] if is_remote(folder) else []
    return Destination("TensorBoard", folder, tracker, (folder, began), *pace)


def tensorboard_folder(root: str, run_id: str, place: str) -> str:
    """Runs of one name differ in their id, and copies of one run in the `place` of their folder."""
    mark = hashlib.sha256(f"{run_id} {place}".encode(errors="replace")).hexdigest()[:6]
    name = re.sub(r"[^\w.-]", "_", run_name(place))[:60]  # on S3, TensorBoard takes it for a glob
    path, question_mark, options = root.partition("?") if is_remote(root) else (root, "", "")
    return f"{path.rstrip('/')}/{name}-{mark}{question_mark}{options}"
