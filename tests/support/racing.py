"""Starts that reach for one run folder at the same moment."""

import threading
from concurrent.futures import ThreadPoolExecutor

import distsess as ds
from distsess.store.folder import Folder
from distsess.store.lease import Attempt, Lease


def race_for(uri, starts):
    """How many get it, and can then go on to train."""
    gun = threading.Barrier(starts)

    def start(folder):
        folder.check_usable()
        gun.wait()
        try:
            lease = Lease(folder, on_stop=print)
        except ds.InputError as error:
            assert "being trained" in str(error)
            return None
        return lease, Attempt.within(folder, lease.session)

    with ThreadPoolExecutor(starts) as pool:
        winners = list(filter(None, pool.map(start, [Folder(uri) for _ in range(starts)])))
    for lease, attempt in winners:
        attempt.check()
        lease.release()
    return len(winners)
