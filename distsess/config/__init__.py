"""The configuration: its keys, their values and how they are read."""
