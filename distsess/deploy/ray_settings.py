"""What `ray start` needs in its environment for a run to recover quickly and stop cleanly."""

DRAIN_SECONDS = 90
"""From SIGTERM to a node's end: time to notice, finish an update and upload a snapshot."""

STOP = {"RAY_JOB_STOP_WAIT_TIME_S": "60"}
"""Ray kills a stopped job after 3 s, which is too soon for a save."""

HEAD = {
    # With Ray's 3 s, 10 s and 5, a node that is cut off counts as alive for a minute.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "3",
}

WORKER = {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": str(DRAIN_SECONDS)}
