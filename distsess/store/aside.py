"""`--fresh`: makes room for a new run and deletes nothing."""

import time

from distsess.store.folder import Folder
from distsess.store.history import HISTORY_TABLE
from distsess.store.manifest import Stamp
from distsess.store.tracking_note import TRACKING_NOTE


def set_aside(folder: Folder) -> str | None:
    """Moves a run into `old/TIME/` within its folder, and returns where."""
    parts = ("commits", "snapshots", "history")
    names = [name for part in parts for name in folder.names(part) if Stamp.of(name)]
    if not names:
        return None
    names += [name for name in (TRACKING_NOTE, HISTORY_TABLE) if folder.read(name) is not None]
    target = stem = time.strftime("old/%Y%m%d-%H%M%S")
    copies = 1
    while folder.names(target):
        target = f"{stem}-{(copies := copies + 1)}"
    for name in names:
        folder.move(name, f"{target}/{name}")
    return folder.display(target)
