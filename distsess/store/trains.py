"""What each `train` leaves of itself: its log, and the account of the run's time up to its end.

Both bear its attempt's number, so one that was fenced cannot write over its successor's.
"""

import re
from typing import Any

from distsess.control.account import Account
from distsess.store.decoding import adapter_of, decoded
from distsess.store.folder import Folder

TRAINS = "trains"
KEPT_LOGS, _KEPT_ACCOUNTS = 20, 2
_MOST_SECONDS = 1e10  # three centuries, so that any sum of a few is still a date
_NAME = re.compile(rf"{TRAINS}/(\d+)\.(json|log)(\..*)?")


def account_name(attempt: int) -> str:
    return f"{TRAINS}/{attempt:04d}.json"


def log_name(attempt: int) -> str:
    return f"{TRAINS}/{attempt:04d}.log"


def encode_account(account: Account) -> bytes:
    return adapter_of(Account).dump_json(account)


def read_account(folder: Folder, run_id: str) -> Account | None:
    """The newest that is intact."""
    for name in reversed(_of_kind(folder.names(TRAINS), "json")):
        account = decoded(Account, folder.read(name))
        if account and account.run_id == run_id and _could_be_true(account):
            return account
    return None


def newest_log(folder: Folder) -> str | None:
    return next(reversed(_of_kind(folder.names(TRAINS), "log")), None)


def prune(folder: Folder) -> None:
    """Keeps the first log too, which tells how the run began."""
    names = folder.names(TRAINS)
    logs, accounts = _of_kind(names, "log"), _of_kind(names, "json")
    kept = {*logs[:1], *logs[1 - KEPT_LOGS :], *accounts[-_KEPT_ACCOUNTS:]}
    for name in names:
        if _NAME.fullmatch(name) and name not in kept:
            folder.delete(name)


def _of_kind(names: list[str], kind: str) -> list[str]:
    """Oldest first."""
    matches = filter(None, map(_NAME.fullmatch, names))
    found = {int(match[1]): match[0] for match in matches if match[2] == kind and not match[3]}
    return [found[number] for number in sorted(found)]


def _could_be_true(account: Account) -> bool:
    """It has no checksum, and a changed digit or letter must not keep the run from resuming."""
    return (
        account.seconds.keys() == Account("", "", 0.0).seconds.keys()
        and min(*account.seconds.values(), account.unpaid, account.unproven) >= 0
        and max(account.unpaid, account.unproven) <= len(account.incidents)
        and account.settled <= account.wall
        and _is_in_range(adapter_of(Account).dump_python(account))
    )


def _is_in_range(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_in_range, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return abs(value) < _MOST_SECONDS
    return not isinstance(value, int) or abs(value) < 2**63
