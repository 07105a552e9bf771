"""The run folder: snapshots, manifests, retention and the lease. No torch."""

import threading

SAVING = threading.Event()
"""Set while this process stores a commit, which a request to stop gives more time."""
