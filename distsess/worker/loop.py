"""Every rank's whole life: take a command from rank 0, carry it out, report."""

import time
from collections.abc import Callable

from distsess.control.commands import (
    Capture,
    Commit,
    Diagnose,
    Evaluate,
    Finish,
    Omit,
    Restore,
    Train,
)
from distsess.engine.replica import Replica
from distsess.worker.leader import Leader
from distsess.worker.vault import Vault


def run(
    replica: Replica, vault: Vault, leader: Leader | None, still_alive: Callable[[], None]
) -> None:
    """`leader` is None on every rank but 0."""
    group = replica.group
    while True:
        still_alive()
        began = time.perf_counter()
        command = group.broadcast(leader.next_command() if leader else None)
        outcome: object = None
        match command:
            case Train():
                outcome = replica.train(command)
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
            case Finish():
                return
        if leader:
            leader.record(command, outcome, time.perf_counter() - began)
