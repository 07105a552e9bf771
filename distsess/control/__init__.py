"""Every decision of a run, as plain data and pure functions: no torch, store or clock."""
