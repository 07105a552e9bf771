"""Checks a run before anything is written, and settles what the user left open."""
