"""Settles where a run is tracked. It stays in the experiment that it began in."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from distsess import files
from distsess.config.keys import Config
from distsess.redaction import redact
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest
from distsess.store.tracking_note import TrackingNote, read_tracking

_NETWORK_FILE_SYSTEMS = (
    *("9p", "beegfs", "ceph", "cifs", "glusterfs", "gpfs", "lustre", "nfs", "nfs4", "smb3"),
    *("gcsfuse", "juicefs", "s3fs", "sshfs", "wekafs"),
)


def with_trackers(
    config: Config, folder: Folder, last: Manifest | None
) -> tuple[Config, list[str]]:
    """Also returns warnings. `last` is the commit that the run goes on from."""
    tracking, warnings = config.tracking, list[str]()
    note = read_tracking(folder, last.run_id) if last else None
    if not (uri := tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")):
        beside = Path.cwd() if folder.remote else Path(config.run_dir).parent
        uri = "sqlite:///" + str(beside / "mlflow.db").replace("%", "%25").replace("?", "%3F")
        warnings += _default_database_warnings(beside, note)
    found = {"uri": uri}
    if "experiment" not in tracking.model_fields_set:
        named, earlier = os.environ.get("MLFLOW_EXPERIMENT_NAME"), _experiment_of(last, note)
        found["experiment"] = earlier or named or tracking.experiment
        if named and earlier and named != earlier:
            warnings.append(
                f"MLFLOW_EXPERIMENT_NAME is passed over, so that this stays one MLflow run in "
                f"{earlier!r}. Set tracking.experiment for a second one, with the whole history."
            )
    if tracking.tensorboard:
        found["tensorboard"] = files.absolute(tracking.tensorboard)
        if files.is_remote(tracking.tensorboard):
            files.bucket_of(tracking.tensorboard)  # refuses a faulty URI, with no request
    return config.updated({"tracking": found}), warnings if tracking.enabled else []


def _experiment_of(last: Manifest | None, note: TrackingNote | None) -> str | None:
    if note and note.experiment:
        return note.experiment
    if last and (note or last.config["tracking"]["enabled"]):
        return str(last.config["tracking"]["experiment"])
    return None


def _default_database_warnings(beside: Path, note: TrackingNote | None) -> Iterator[str]:
    # The stored URI is not simply taken: whoever wrote the folder would get this user's token.
    if note and note.mlflow_run_id and not note.uri.startswith("sqlite:"):
        yield (
            f"This run was tracked at {redact(note.uri)}, and now goes to {beside / 'mlflow.db'}. "
            "Set tracking.uri or MLFLOW_TRACKING_URI, and `train` sends the server what it missed."
        )
    if (kind := _file_system_of(beside)) in _NETWORK_FILE_SYSTEMS:
        yield (
            f"{beside / 'mlflow.db'} is on a network file system ({kind}), where two machines "
            "that write at once can damage SQLite. Set tracking.uri to an MLflow server, or to "
            "a file that only one machine uses."
        )


def _file_system_of(folder: Path) -> str | None:
    place = Path(os.path.realpath(folder))
    # Of two mounts at one point, as with autofs, the later one is in force.
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    nearest = next((path for path in (place, *place.parents) if path in kinds), None)
    return kinds[nearest].removeprefix("fuse.") if nearest else None
