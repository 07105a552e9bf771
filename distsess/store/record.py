"""A run folder as readers see it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from distsess.control.account import Account
from distsess.control.events import Event, Validated
from distsess.control.result import Candidate, Result, RunState, Tracking, Validation
from distsess.control.weights import Lender, Share, new_memory
from distsess.errors import InputError
from distsess.store.aside import unfinished_move
from distsess.store.folder import Folder, StorageError
from distsess.store.history import decode_events
from distsess.store.lease import Holder, read_holder
from distsess.store.manifest import DamageError, Manifest, StoredSnapshot, list_commits
from distsess.store.reader import Reader
from distsess.store.recovery import Examine, recover
from distsess.store.snapshot import Snapshot
from distsess.store.tracking_note import read_tracking
from distsess.store.trains import read_account

T = TypeVar("T")
WAITING = "waiting for workers"


@dataclass(frozen=True)
class RunRecord:
    folder: Folder
    manifest: Manifest
    result: Result
    problems: list[str]
    account: Account | None = None

    @property
    def config(self) -> dict[str, Any]:
        return self.manifest.config

    @property
    def run_id(self) -> str:
        return self.manifest.run_id

    def history(self) -> list[Event]:
        try:
            return decode_events(b"".join(map(Reader(self.folder).whole, self.manifest.history)))
        except DamageError:
            newer = read_run(self.folder)  # a live run may have replaced this commit
            if newer.manifest.history == self.manifest.history:
                raise
            return newer.history()


def read_run(
    run: str | Folder, verify: tuple[str, ...] = (), examine: Examine | None = None
) -> RunRecord:
    """The newest commit that can be read, with the snapshots in `verify` checked."""
    folder = Folder(run) if isinstance(run, str) else run
    if target := unfinished_move(folder):
        raise InputError(
            f"the run in {folder.display()} is on its way to {target}, since --fresh set it aside. "
            "If that was cut short, `distsess train` finishes the move."
        )
    holder = read_holder(folder)
    alive = holder is not None and holder.seems_alive(folder)  # first: it may end while we read
    last = recover(folder, verify, examine)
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
    account = _account_of(folder, last.manifest, holder, alive)
    result = _result(folder, last.manifest, state, reason, account)
    lacks_history = len(result.validations) < last.manifest.state.verdicts
    if lacks_history and last.stamp not in list_commits(folder):  # a live run has replaced it
        return read_run(folder, verify, examine)
    return RunRecord(folder, last.manifest, result, last.problems, account)


def with_candidate(run: str | Folder, use: Callable[[RunRecord, Snapshot], T]) -> T:
    """Calls `use` with the run and its candidate, whose tensors are read as they are asked for.

    If one proves damaged, or a live run deletes it, `use` starts again on the next best commit.
    """
    folder = Folder(run) if isinstance(run, str) else run
    opened: dict[StoredSnapshot, Snapshot] = {}
    lost: dict[StoredSnapshot, DamageError] = {}

    def examine(_: str, stored: StoredSnapshot) -> None:
        if stored in lost:
            raise lost[stored]
        opened[stored] = Reader(folder).stream(stored, ("model",))

    while True:
        record = read_run(folder, ("candidate",), examine)
        if not (stored := record.manifest.snapshots.get("candidate")):
            _warn_of(record.problems)
            raise InputError(f"{record.folder.display()} has no candidate yet")
        try:
            outcome = use(record, opened.pop(stored))
        except DamageError as error:
            lost[stored] = error.with_traceback(None)  # which would keep what was read
        else:
            _warn_of(record.problems)
            return outcome


def _warn_of(problems: list[str]) -> None:
    for problem in problems:
        logging.getLogger("distsess").warning("Using an older commit: %s", problem)


def starting_point(
    run: str, parts: tuple[str, ...], lend: Lender = new_memory, share: Share | None = None
) -> tuple[StoredSnapshot, Snapshot]:
    """For `init_from`: the candidate, or else the newest state."""
    problems: dict[str, None] = {}
    for role in ("candidate", "current"):
        record, snapshot = _read_role(Folder(run), role, parts, lend, share)
        problems |= dict.fromkeys(record.problems)
        if snapshot:
            break
    for problem in problems:
        logging.getLogger("distsess").warning("init_from: passing over a commit: %s", problem)
    if not snapshot:
        raise InputError(f"init_from: {record.folder.display()} has committed no update yet")
    return record.manifest.snapshots[role], snapshot


def _read_role(
    folder: Folder, role: str, parts: tuple[str, ...], lend: Lender, share: Share | None
) -> tuple[RunRecord, Snapshot | None]:
    """Reading is the check, so a live run cannot delete the snapshot between the two."""
    read: dict[StoredSnapshot | None, Snapshot] = {}

    def examine(_: str, stored: StoredSnapshot) -> None:
        read[stored] = Reader(folder).read(stored, parts, lend, share)

    record = read_run(folder, (role,), examine)
    return record, read.get(record.manifest.snapshots.get(role))


def result_of(folder: Folder, manifest: Manifest, status: RunState, reason: str | None) -> Result:
    """For rank 0, whose `train` is still under way."""
    account = _account_of(folder.hasty, manifest, holder=None, alive=True)
    return _result(folder, manifest, status, reason, account)


def _account_of(
    folder: Folder, manifest: Manifest, holder: Holder | None, alive: bool
) -> Account | None:
    try:
        account = read_account(folder, manifest.run_id)
    except StorageError:
        return None
    if not account:
        return None
    if holder and holder.session != account.session:
        alive = False
    elif holder and holder.released:  # a full disk may have kept the account from saying so
        account.ending = "failed" if holder.failure else "stopped"
    if not alive or manifest.status in ("finished", "interrupted"):
        account.close(manifest.state, manifest.status)
    return account


def _result(
    folder: Folder,
    manifest: Manifest,
    status: RunState,
    reason: str | None,
    account: Account | None,
) -> Result:
    state, candidate, tracking = manifest.state, None, None
    if best := state.candidate:
        path = folder.display(manifest.snapshots["candidate"].files[0])
        candidate = Candidate(path, best.progress.epoch, best.progress.update, best.value)
    if note := read_tracking(folder, manifest.run_id):
        tracking = Tracking(note.uri, note.mlflow_run_id)
    current = manifest.snapshots.get("current")
    result = Result(
        state=status,
        reason=reason,
        spent=state.spent,
        learning_rate=state.learning_rate,
        validations=_validations(folder, manifest),
        rollbacks=list(state.rollbacks),
        candidate=candidate,
        test=state.test,
        weights_sha256=current.weights_sha256 if current else None,
        tracking=tracking,
        skipped=list(state.skipped),
        job=manifest.last_train.job if manifest.last_train else None,
    )
    return account.added_to(result) if account else result


def _validations(folder: Folder, manifest: Manifest) -> list[Validation]:
    """Without those of a chunk that is lost, which the next `train` names."""
    lines = []
    for file in manifest.history if manifest.state.verdicts else ():
        with suppress(DamageError):
            chunk = Reader(folder).whole(file)
            lines += [line for line in chunk.splitlines(True) if b'"Validated"' in line]
    return [
        Validation(at.epoch, at.update, at.spent.updates, at.readings, at.value, at.improved)
        for at in decode_events(b"".join(lines))
        if isinstance(at, Validated)
    ]
