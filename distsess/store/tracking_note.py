"""Which MLflow run mirrors this one, and whether all has been sent. It is part of no commit."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import ConfigDict, with_config

from distsess.store.decoding import decoded
from distsess.store.folder import Folder, StorageError

TRACKING_NOTE = "tracking.json"


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class TrackingNote:
    run_id: str
    uri: str
    mlflow_run_id: str | None = None
    complete: bool = False
    senders: list[str] = field(default_factory=lambda: [""])
    """Each start that has sent from this folder. Those of format 1 have no name."""
    place: str | None = None
    """Where the folder lay when the last of them began."""
    experiment: str | None = None
    tags: dict[str, Any] = field(default_factory=dict)
    """These two are as that start had them."""


def read_tracking(folder: Folder, run_id: str) -> TrackingNote | None:
    with suppress(StorageError):
        note = decoded(TrackingNote, folder.read(TRACKING_NOTE))
        return note if note and note.run_id == run_id else None
    return None


def write_tracking(folder: Folder, note: TrackingNote) -> None:
    with suppress(StorageError):  # MLflow finds the run by its tag, and its points settle a doubt
        folder.write(TRACKING_NOTE, json.dumps(asdict(note)).encode())


def is_copy(folder: Folder, note: TrackingNote) -> bool:
    """Whether the run also still lies where it was last sent from. A moved one does not."""
    with suppress(RuntimeError, ValueError):  # ours, and those for a place that is no path
        if note.place and note.place != folder.place and (other := folder.sibling(note.place)):
            return read_tracking(other, note.run_id) is not None
    return False
