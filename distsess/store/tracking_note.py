"""Which MLflow run mirrors this one, and whether all has been sent. It is part of no commit."""

import json
from contextlib import suppress
from typing import Any

from distsess.redaction import redact
from distsess.store.folder import Folder, StorageError

TRACKING_NOTE = "tracking.json"


def read_tracking(folder: Folder, run_id: str) -> dict[str, Any] | None:
    with suppress(ValueError, StorageError):
        note: dict[str, Any] = json.loads(folder.read(TRACKING_NOTE) or b"")
        return note if note.get("run_id") == run_id else None
    return None


def write_tracking(
    folder: Folder, run_id: str, uri: str, mlflow_run_id: str | None, complete: bool
) -> None:
    note = {"run_id": run_id, "uri": redact(uri), "mlflow_run_id": mlflow_run_id}
    with suppress(StorageError):  # MLflow finds the run by its tag; this only saves asking
        folder.write(TRACKING_NOTE, json.dumps({**note, "complete": complete}).encode())
