"""Connects the trackers' mirrors to a run folder."""

import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from distsess.control.account import Account
from distsess.control.events import Event, Finished
from distsess.errors import ExplainedError
from distsess.redaction import redact
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest, list_commits, read_manifest
from distsess.store.record import RunRecord, read_run
from distsess.store.tracking_note import TrackingNote, is_copy, read_tracking, write_tracking
from distsess.tracking.destinations import Subject, tensorboard_folder, to_mlflow, to_tensorboard
from distsess.tracking.mirror import BRIEF_WAIT, LONGEST_WAIT, Mirror, close_all
from distsess.worker.job import Job


def open_mirrors(
    job: Job, folder: Folder, manifest: Manifest, history: Sequence[Event], trains: bool = True
) -> list[Mirror]:
    """`trains` is false for a start that only sends what is missing."""
    config, folder, mirrors = job.plan.config, folder.hasty, list[Mirror]()
    tracking = config.tracking
    if not (tracking.enabled or tracking.tensorboard):
        return mirrors
    run_id, began = manifest.run_id, _beginning(folder, manifest)
    if tracking.tensorboard:
        board = tensorboard_folder(tracking.tensorboard, run_id, folder.place)
        account = partial(_account_in, folder)
        mirrors.append(Mirror(to_tensorboard(board, began), history, account=account))
    if tracking.enabled and tracking.uri:
        starters = manifest.first_train, manifest.last_train
        subject = Subject(run_id, config.recorded(), began, manifest.attributes, *starters, trains)
        mirrors += _mlflow_mirror(job, tracking.uri, folder, subject, history)
    return mirrors


def catch_up(job: Job, record: RunRecord) -> None:
    """Sends what the trackers have missed of a run that has no worker any more.

    For a finished run that is the command's only work, so it goes on while they answer.
    """
    mirrors = open_mirrors(job, record.folder, record.manifest, record.history(), trains=False)
    at, result = record.manifest.state.progress, record.result
    for mirror in mirrors:
        mirror(Finished(at.epoch, at.update, result.spent, result.learning_rate, result))
    if result.state == "finished":
        close_all(mirrors, patient=True)
    else:  # rank 0 may have had its own wait just before
        close_all(mirrors, LONGEST_WAIT - BRIEF_WAIT)


def _mlflow_mirror(
    job: Job, uri: str, folder: Folder, subject: Subject, history: Sequence[Event]
) -> list[Mirror]:
    """Empty if there is nothing to send."""
    run_id, tracking = subject.run_id, subject.config["tracking"]
    wanted = {"uri": redact(uri), "experiment": tracking["experiment"], "tags": tracking["tags"]}
    last = read_tracking(folder, run_id) or TrackingNote(run_id, **wanted)
    last = replace(last, experiment=last.experiment or tracking["experiment"])
    if last.complete and last == replace(last, **wanted) and not subject.trains_here:
        return []
    # The original's senders may have gone on since the copy was made.
    senders = [*([] if is_copy(folder, last) else last.senders), uuid.uuid4().hex[:12]]
    note = replace(last, complete=False, senders=senders, place=folder.place, **wanted)
    write_tracking(folder, note)

    def remember(mlflow_run_id: str, complete: bool) -> None:
        write_tracking(folder, replace(note, mlflow_run_id=mlflow_run_id, complete=complete))

    def attach(scratch: Path) -> None:
        from distsess.export.mlflow_model import draft_attachment  # not needed before the end

        draft_attachment(job.plan.config.run_dir, job.task, scratch)

    destination = to_mlflow(uri, senders, subject)
    return [Mirror(destination, history, remember, attach, partial(_account_in, folder))]


def _account_in(folder: Folder) -> Account | None:
    with suppress(ExplainedError):
        return read_run(folder).account
    return None


def _beginning(folder: Folder, manifest: Manifest) -> float:
    """Format 1 did not record it. Its oldest commit that is left has a date, less the training."""
    if manifest.began:
        return datetime.fromisoformat(manifest.began).timestamp()
    with suppress(ExplainedError, IndexError):
        oldest = list_commits(folder)[-1]
        trained = read_manifest(folder, oldest).state.spent.seconds
        return time.time() - (folder.age(oldest.manifest) or 0.0) - trained
    return time.time() - manifest.state.spent.seconds
