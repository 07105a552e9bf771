"""Which launcher a configuration gets."""

from distsess.control.config import ClusterConfig
from distsess.launch.in_process import InProcess
from distsess.launch.job import Launcher
from distsess.launch.ray_launcher import RayLauncher


def launcher_for(cluster: ClusterConfig, verbose: bool = False) -> Launcher:
    return InProcess() if cluster.most == 1 and not cluster.address else RayLauncher(verbose)
