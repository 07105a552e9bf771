"""What the session asks of the process that drives Ray."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RayRequest:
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


@dataclass(frozen=True)
class Placement:
    """What each worker needs to know beyond its job."""

    threads: int
    gpu_share: float
    timeout: float
    scratch: str | None
    home: str | None
    """These two are set for embedded Ray only."""
