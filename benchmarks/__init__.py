"""Measurements, not tests. docs/performance.md has their results and how to run them."""
