"""Every decision of a run, as plain data and pure functions: no torch, I/O or clock."""
