"""Connects the MLflow mirror to a run folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from distsess.control.events import Event, Finished
from distsess.launch.job import Job
from distsess.store.folder import Folder
from distsess.store.record import RunRecord
from distsess.store.tracking_note import read_tracking, write_tracking
from distsess.tracking.mirror import BRIEF_WAIT, LONGEST_WAIT, Mirror


def open_mirror(job: Job, folder: Folder, run_id: str, history: Sequence[Event]) -> Mirror | None:
    config = job.plan.config
    if not (config.tracking.enabled and config.tracking.uri):
        return None
    remember = partial(write_tracking, folder, run_id, config.tracking.uri)
    remember((read_tracking(folder, run_id) or {}).get("mlflow_run_id"), False)

    def attach(scratch: Path) -> None:
        from distsess.export.attachments import write_attachments  # not needed before the end

        write_attachments(config.run_dir, job.task, scratch)

    return Mirror(config.tracking.uri, run_id, config.recorded(), history, remember, attach)


def catch_up(job: Job, record: RunRecord) -> None:
    """Sends what MLflow has missed of a run that has no worker any more.

    For a finished run that is the command's only work, so it goes on while the server answers.
    """
    note = read_tracking(record.folder, record.run_id)
    if note and note["complete"] and note["uri"] == job.plan.config.recorded()["tracking"]["uri"]:
        return
    if mirror := open_mirror(job, record.folder, record.run_id, record.history()):
        at, result = record.manifest.state.progress, record.result
        mirror(Finished(at.epoch, at.update, result.spent, result.learning_rate, result))
        if result.state == "finished":
            mirror.close(patient=True)
        else:  # rank 0 may have had its own wait just before
            mirror.close(LONGEST_WAIT - BRIEF_WAIT)
