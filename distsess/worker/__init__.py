"""One rank, wherever it was started: how it is put together, its loop, and rank 0's duties."""
