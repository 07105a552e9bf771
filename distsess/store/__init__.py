"""The run folder: snapshots, manifests, retention and the lease. No torch."""
