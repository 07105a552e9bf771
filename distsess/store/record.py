"""A run folder as readers see it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distsess.control.events import Event
from distsess.control.result import Candidate, Result, RunState, Tracking
from distsess.errors import InputError
from distsess.store.aside import unfinished_move
from distsess.store.folder import Folder
from distsess.store.history import decode_events
from distsess.store.lease import read_holder
from distsess.store.manifest import DamageError, Manifest
from distsess.store.recovery import read_history, recover, verified
from distsess.store.tracking_note import read_tracking

WAITING = "waiting for workers"


@dataclass(frozen=True)
class RunRecord:
    folder: Folder
    manifest: Manifest
    result: Result
    problems: list[str]

    @property
    def config(self) -> dict[str, Any]:
        return self.manifest.config

    @property
    def run_id(self) -> str:
        return self.manifest.run_id

    def history(self) -> list[Event]:
        try:
            return decode_events(read_history(self.folder, self.manifest))
        except DamageError:
            newer = read_run(self.folder)  # a live run may have replaced this commit
            if newer.manifest.history == self.manifest.history:
                raise
            return newer.history()


def read_run(run: str | Folder, verify: tuple[str, ...] = ()) -> RunRecord:
    """The newest commit that can be read, with the snapshots in `verify` checked."""
    folder = Folder(run) if isinstance(run, str) else run
    if target := unfinished_move(folder):
        raise InputError(
            f"the run in {folder.display()} is on its way to {target}, since --fresh set it aside. "
            "If that was cut short, `distsess train` finishes the move."
        )
    holder = read_holder(folder)
    alive = holder is not None and holder.seems_alive(folder)  # first: it may end while we read
    last = recover(folder, verify)
    if last is None:
        failure = f"; its start failed: {holder.failure}" if holder and holder.failure else ""
        raise InputError(f"{folder.display()} holds no run{failure}")
    state, reason = last.manifest.status, last.manifest.reason
    if holder and holder.failure and state != "finished":
        state, reason = "failed", holder.failure
    elif holder and alive and state != "finished":
        state, reason = "running", WAITING if holder.waiting else None
    elif state == "running":
        state, reason = "interrupted", "stopped" if holder and holder.released else "killed"
    result = result_of(folder, last.manifest, state, reason)
    return RunRecord(folder, last.manifest, result, last.problems)


@contextmanager
def candidate_file(run: str | Folder) -> Iterator[tuple[RunRecord, Path]]:
    """The run, and a local path to its candidate's verified snapshot."""
    record = read_run(run, verify=("candidate",))
    for problem in record.problems:
        logging.getLogger("distsess").warning("Using an older commit: %s", problem)
    if "candidate" not in record.manifest.snapshots:
        raise InputError(f"{record.folder.display()} has no candidate yet")
    with verified(record.folder, record.manifest.snapshots["candidate"].files[0]) as path:
        yield record, path


@contextmanager
def starting_point(run: str) -> Iterator[tuple[str, Path]]:
    """For `init_from`: the hash and the file of the candidate, or else of the newest state."""
    record = read_run(run, verify=("candidate",))
    problems = record.problems
    if (role := "candidate") not in record.manifest.snapshots:
        record = read_run(run, verify=(role := "current",))
    for problem in dict.fromkeys([*problems, *record.problems]):
        logging.getLogger("distsess").warning("init_from: passing over a commit: %s", problem)
    if not (snapshot := record.manifest.snapshots.get(role)):
        raise InputError(f"init_from: {record.folder.display()} has committed no update yet")
    with verified(record.folder, snapshot.files[0]) as path:
        yield snapshot.weights_sha256, path


def result_of(folder: Folder, manifest: Manifest, status: RunState, reason: str | None) -> Result:
    state, candidate, tracking = manifest.state, None, None
    if best := state.candidate:
        path = folder.display(manifest.snapshots["candidate"].files[0].name)
        candidate = Candidate(path, best.progress.epoch, best.progress.update, best.value)
    if note := read_tracking(folder, manifest.run_id):
        tracking = Tracking(note.uri, note.mlflow_run_id)
    current = manifest.snapshots.get("current")
    return Result(
        state=status,
        reason=reason,
        spent=state.spent,
        learning_rate=state.learning_rate,
        validations=list(state.validations),
        rollbacks=list(state.rollbacks),
        candidate=candidate,
        test=state.test,
        weights_sha256=current.weights_sha256 if current else None,
        tracking=tracking,
        skipped=list(state.skipped),
    )
