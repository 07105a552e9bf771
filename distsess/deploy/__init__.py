"""Turns a configuration into a job for a Ray cluster or Kubernetes. Opens no data and no run."""
