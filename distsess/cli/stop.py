"""`distsess stop`."""

import sys

from distsess.cli.options import Run


def stop(run: Run) -> None:
    """Ask a live run to save and exit."""
    from distsess.store.folder import Folder
    from distsess.store.lease import ask_to_stop, read_holder
    from distsess.store.record import read_run

    folder = Folder(run)
    holder = read_holder(folder)
    if holder and not holder.released:  # even if it seems dead, since that may be a guess
        ask_to_stop(folder, holder)
    if holder and holder.seems_alive(folder):
        print("Asked the run to save and exit.", file=sys.stderr)
    else:
        print(f"Nothing to stop: the run is {read_run(run).result.state}.", file=sys.stderr)
