"""What `ray start` needs in its environment for a run to recover quickly and stop cleanly."""

GRACE_SECONDS = 120
"""From SIGTERM to SIGKILL, where we choose: time to notice, finish an update and upload."""

STOP = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}
"""Ray kills a stopped job after 3 s, which is too soon for a save."""

HEAD = {
    # With Ray's 3 s, 10 s and 5, a node that is cut off counts as alive for a minute.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
}


def for_worker(grace_seconds: int) -> dict[str, str]:
    """The drain leaves the end of the grace period for Ray to shut down in."""
    drain = max(grace_seconds - 30, grace_seconds * 3 // 4)
    return {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(drain)}


def for_head(grace_seconds: int) -> dict[str, str]:
    """Deleting a RayJob stops the job and ends the head at once, so both must wait for the save."""
    draining = for_worker(grace_seconds)
    (drain,) = draining.values()
    return HEAD | draining | dict.fromkeys(STOP, drain)
