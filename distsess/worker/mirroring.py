"""Connects the MLflow mirror to a run folder."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from distsess.control.account import Account
from distsess.control.events import Event, Finished
from distsess.errors import ExplainedError
from distsess.redaction import redact
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest
from distsess.store.record import RunRecord, read_run
from distsess.store.tracking_note import TrackingNote, is_copy, read_tracking, write_tracking
from distsess.tracking.mirror import BRIEF_WAIT, LONGEST_WAIT, Mirror
from distsess.worker.job import Job


def open_mirror(
    job: Job, folder: Folder, manifest: Manifest, history: Sequence[Event]
) -> Mirror | None:
    config, folder, run_id = job.plan.config, folder.hasty, manifest.run_id
    if not (config.tracking.enabled and config.tracking.uri):
        return None
    uri = redact(config.tracking.uri)
    last = read_tracking(folder, run_id) or TrackingNote(run_id, uri)
    # The original's senders may have gone on since the copy was made.
    senders = [*([] if is_copy(folder, last) else last.senders), uuid.uuid4().hex[:12]]
    note = TrackingNote(run_id, uri, last.mlflow_run_id, False, senders, folder.place)
    write_tracking(folder, note)

    def remember(mlflow_run_id: str, complete: bool) -> None:
        write_tracking(folder, replace(note, mlflow_run_id=mlflow_run_id, complete=complete))

    def attach(scratch: Path) -> None:
        from distsess.export.mlflow_model import draft_attachment  # not needed before the end

        draft_attachment(config.run_dir, job.task, scratch)

    def account() -> Account | None:
        with suppress(ExplainedError):
            return read_run(folder).account
        return None

    recorded, attributes = config.recorded(), manifest.attributes
    return Mirror(
        config.tracking.uri,
        run_id,
        senders,
        recorded,
        history,
        remember,
        attach,
        attributes,
        account,
    )


def catch_up(job: Job, record: RunRecord) -> None:
    """Sends what MLflow has missed of a run that has no worker any more.

    For a finished run that is the command's only work, so it goes on while the server answers.
    """
    note = read_tracking(record.folder, record.run_id)
    if note and note.complete and note.uri == redact(job.plan.config.tracking.uri or ""):
        return
    if mirror := open_mirror(job, record.folder, record.manifest, record.history()):
        at, result = record.manifest.state.progress, record.result
        mirror(Finished(at.epoch, at.update, result.spent, result.learning_rate, result))
        if result.state == "finished":
            mirror.close(patient=True)
        else:  # rank 0 may have had its own wait just before
            mirror.close(LONGEST_WAIT - BRIEF_WAIT)
