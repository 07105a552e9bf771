"""`--fresh`: makes room for a new run and loses nothing, wherever it is cut short.

Until a note names the new place, the run is whole where it was. From then on, any `train` finishes
the move before it does anything else.
"""

import re
import time

from distsess.store.folder import Folder
from distsess.store.history import HISTORY_TABLE
from distsess.store.lease import Attempt
from distsess.store.manifest import Stamp
from distsess.store.tracking_note import TRACKING_NOTE
from distsess.store.trains import TRAINS

_NOTE = "moving"


def unfinished_move(folder: Folder) -> str | None:
    """Where the folder's run was going when `--fresh` was cut short."""
    target = (folder.read(_NOTE) or b"").decode(errors="replace")
    return target if re.fullmatch(r"old/[\d-]+", target) else None


def set_aside(folder: Folder, attempt: Attempt) -> str | None:
    """Moves a run into `old/TIME/` within its folder, and returns where."""
    parts = ("snapshots", "history", "commits")  # so that a manifest never lacks its files there
    names = [name for part in parts for name in folder.names(part) if Stamp.of(name)]
    target = unfinished_move(folder)
    if not (names or target):
        return None
    names += [*filter(folder.holds, (TRACKING_NOTE, HISTORY_TABLE)), *folder.names(TRAINS)]
    if not target:
        target = _free_place(folder)
        # Copying is slow and may be refused, so it comes while the run can still go on.
        for name in names if folder.remote else ():
            folder.hand_over(name, f"{target}/{name}")
        attempt.check()
        folder.write(_NOTE, target.encode())
    arrived = set(folder.names(target))
    for name in names:
        attempt.check()
        if f"{target}/{name}" not in arrived:
            folder.hand_over(name, f"{target}/{name}")
        folder.delete(name)
    folder.delete(_NOTE)
    return folder.display(target)


def _free_place(folder: Folder) -> str:
    target = stem = time.strftime("old/%Y%m%d-%H%M%S")
    copies = 1
    while folder.names(target):
        target = f"{stem}-{(copies := copies + 1)}"
    return target
