"""What every way of starting workers offers, and which one a configuration gets."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from distsess.config.keys import ClusterConfig
from distsess.control.account import News
from distsess.formats.parallel import Cluster
from distsess.launch.environment.place import find_place
from distsess.launch.in_process import InProcess
from distsess.launch.interrupts import Interrupts
from distsess.launch.ray.launcher import RayLauncher
from distsess.worker.job import Job


class Launcher(Protocol):
    def check(self, job: Job) -> None:
        """Raises InputError if these workers can never run `job`. Writes nothing."""

    def run(self, job: Job, show: Callable[[News], None], interrupts: Interrupts) -> None:
        """Returns once the run has finished or been interrupted."""

    def close(self) -> None:
        """Leaves no process behind."""


def launcher_for(cluster: ClusterConfig, verbose: bool = False) -> Launcher:
    """For a process that has not been `Gathered` with others."""
    is_alone = find_place(cluster) or (cluster.most == 1 and not cluster.address)
    return InProcess() if is_alone else RayLauncher(verbose)


def cluster_for_shards(cluster: ClusterConfig, verbose: bool = False) -> Cluster | None:
    """Nothing is started or joined until there is work for it."""
    return partial(RayLauncher(verbose).run_calls, cluster) if cluster.address else None
