"""Samples this machine with MLflow's own monitors, on a thread of the mirror's child process.

MLflow's thread for them ends at the server's first failure, and would send beside our requests.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from mlflow.environment_variables import (
    MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING,
    MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL,
)
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.disk_monitor import DiskMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor
from mlflow.system_metrics.metrics.network_monitor import NetworkMonitor

SYSTEM = "system/"
_SECONDS_APART, _LEAST_APART, _SECONDS_TO_THE_FIRST = 10.0, 0.1, 1.0
_MOST_KEPT = 8640  # a day's outage

Measurement = tuple[int, dict[str, float]]
"""Unix time in milliseconds, and the values."""


class Sampler:
    def __init__(self) -> None:
        self._samples: deque[Measurement] = deque(maxlen=_MOST_KEPT)
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._work, name="distsess-system", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def take(self) -> list[Measurement]:
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def _work(self) -> None:
        switch = MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING
        if switch.defined and not switch.get():
            return
        apart = max(MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL.get() or _SECONDS_APART, _LEAST_APART)
        monitors = []
        for kind in (CPUMonitor, DiskMonitor, NetworkMonitor, GPUMonitor):
            with suppress(Exception):  # such as for want of a GPU
                monitors.append(kind())
        _measure(monitors)  # the CPU's use is that since the last call
        pause = min(apart, _SECONDS_TO_THE_FIRST)
        while not self._stopped.wait(pause):
            self._samples.append((int(1000 * time.time()), _measure(monitors)))
            pause = apart


def _measure(monitors: list[Any]) -> dict[str, float]:
    values: dict[str, float] = {}
    for monitor in monitors:
        with suppress(Exception):  # one that fails must not end the others
            monitor.clear_metrics()
            monitor.collect_metrics()
            values |= monitor.aggregate_metrics()
    return {SYSTEM + name: value for name, value in values.items()}
