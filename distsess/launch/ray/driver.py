"""The child process that drives Ray. It lives only as long as its link to the session."""

import os
import secrets
import site
from pathlib import Path

from distsess.children import Parent, importing
from distsess.errors import ExplainedError, InputError, RunError
from distsess.launch.messages import Ended
from distsess.launch.ray.relay import RayRequest

OLDEST, NEWEST = (2, 59), (2, 61)
"""The minor versions of Ray on which `make test-ray` has passed."""
_TUNING = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # prints reach the user through the relay
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# An embedded Ray has no dashboard, and gathering for one would take CPU time from the workers.
_UNWATCHED = {
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_metrics_report_interval_ms": "600000",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",  # looks for new logs less often
    "RAY_event_stats": "0",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_ray_events_report_interval_ms": "0",
}
# Chores for other nodes, an autoscaler and a busy object store. None of them finds a dead worker.
_SELDOM = {
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_object_manager_timer_freq_ms": "10000",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_kill_idle_workers_interval_ms": "2000",
}


def main(parent: Parent) -> None:
    request: RayRequest = parent.receive()
    home = os.environ.get("HOME")
    _set_environment(request)
    try:
        with importing():
            import ray  # only now, since it reads the environment on import

        check_version(ray.__version__)
        if request.trains:
            with importing():
                from distsess.launch.ray.training import train

            train(request, home, parent)
        else:
            from distsess.launch.ray.calls import run_calls

            run_calls(request, parent)
    except Exception as error:
        explained = error if isinstance(error, ExplainedError) else RunError(f"Ray failed: {error}")
        parent.send(Ended(explained))
        parent.await_end()


def check_version(version: str) -> None:
    """On another, the hooks in `internals` may do harm. A cluster's image need not heed pip."""
    if not OLDEST <= tuple(map(int, version.split(".")[:2])) <= NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise InputError(
            f"this distsess works with Ray {oldest} to {newest}, and Ray {version} is installed. "
            f"Install one of those on every node, as with `pip install 'ray=={newest}.*'`. "
            "One worker with no cluster.address needs no Ray"
        )


def _set_environment(request: RayRequest) -> None:
    for name, value in _TUNING.items():
        os.environ.setdefault(name, value)
    os.environ["RAY_TRAIN_V2_ENABLED"] = "1"  # which decides what `ray.train` exports
    if request.fewest != request.most:
        # Ray still counts a dead node at first, and waits this long for the old size.
        os.environ.setdefault("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "2")
    if request.address:
        return
    # A head asks the cloud metadata addresses where it runs, unless this file is in its home.
    Path(request.scratch, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        _UNWATCHED | _SELDOM,
        PYTHONUSERBASE=site.getuserbase(),
        HOME=request.scratch,
        RAY_TMPDIR=request.scratch,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this binds everything to loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",  # at Ray's 15, any other busy program starves the workers
    )
    for name in ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_AUTH_TOKEN_PATH"):
        os.environ.pop(name, None)
