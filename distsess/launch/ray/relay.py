"""What passes between the session, the process that drives Ray, and the workers.

It imports neither Ray nor torch, since the session and the mailbox's actor both load it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distsess.config.keys import ClusterConfig


@dataclass(frozen=True)
class RayRequest:
    """What the session asks of the process that drives Ray."""

    address: str | None
    fewest: int
    most: int
    threads: int
    device: str
    local_gpus: int
    max_restarts: int
    timeout: float
    scratch: str
    verbose: bool
    trains: bool = True
    """Or else it runs some calls as tasks."""


@dataclass(frozen=True)
class Failed:
    """One of the calls that are run as tasks."""

    index: int
    why: str


@dataclass(frozen=True)
class Placement:
    """What each worker needs to know beyond its job."""

    threads: int
    gpu_share: float
    timeout: float
    scratch: str | None
    home: str | None
    """These two are set for embedded Ray only."""


@dataclass(frozen=True)
class Recruit:
    """A worker that Ray has just started."""

    member: str
    slot: int
    """Ray's world rank, which a replacement inherits. The roster gives the rank that counts."""
    node: str
    gpus: tuple[str, ...]
    actor: Any


@dataclass(frozen=True)
class Berth:
    """A worker's place on its node. With replica groups, Ray tells each that it is alone there."""

    local_rank: int
    local_size: int
    gpus: tuple[str, ...]
    """Of the run's workers there, by local rank."""
    is_late: bool


def threads_of(cluster: "ClusterConfig") -> int:
    """The CPUs that one worker asks of a cluster that it joins."""
    return 1 if cluster.threads == "auto" else cluster.threads
