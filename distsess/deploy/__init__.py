"""Turns a configuration into a job for a Ray cluster or Kubernetes, and sees a RayJob through."""
