"""What every rank does in a group: take a command from rank 0, carry it out, report."""

import time
from collections.abc import Callable

from distsess.control.commands import (
    Capture,
    Commit,
    Diagnose,
    Evaluate,
    Finish,
    Omit,
    Regroup,
    Restore,
    Train,
)
from distsess.engine.replica import Replica
from distsess.worker.leader import Leader
from distsess.worker.notes import Notes
from distsess.worker.vault import Vault


def run(
    replica: Replica,
    vault: Vault,
    leader: Leader | None,
    notes: Notes,
    still_alive: Callable[[], None],
) -> None:
    """Until the run or this group ends. `leader` is None on every rank but 0."""
    group = replica.group
    while True:
        still_alive()
        began = time.perf_counter()
        command, handover = group.broadcast(leader.next_command() if leader else None)
        notes.begin(command, handover)
        outcome: object = None
        match command:
            case Train():
                outcome = replica.train(command)
                vault.prepare()
            case Diagnose():
                outcome = replica.diagnose(command, still_alive)
            case Evaluate():
                outcome = replica.evaluate(command)
            case Omit():
                replica.omit(command)
            case Capture(key):
                replica.agreement.check()
                outcome = vault.capture(key, leader.snapshot_of if leader else None)
            case Restore(key, amended):
                vault.restore(key, amended)
            case Commit() if leader:
                leader.commit(command)
            case Regroup() | Finish():
                notes.end(None, 0.0)
                return
        notes.end(outcome, time.perf_counter() - began)
        if leader:
            leader.record(notes, outcome)
