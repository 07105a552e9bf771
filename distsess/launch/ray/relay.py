"""What passes between the session, the process that drives Ray, and the workers.

It imports neither Ray nor torch, since the session and the mailbox's actor both load it.
"""

import asyncio
from dataclasses import dataclass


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
class Orders:
    """All that rank 0 has been asked so far."""

    stop: str | None = None
    commits: int = 0


class Mailbox:
    """The actor between workers and the driver. Whoever reads from it waits until there is news."""

    def __init__(self) -> None:
        self._messages: list[bytes] = []
        self._orders = Orders()
        self._posted, self._ordered = asyncio.Event(), asyncio.Event()

    async def post(self, messages: list[bytes]) -> None:
        """Wakes `collect`, even with no message."""
        self._messages += messages
        self._posted.set()

    async def collect(self) -> list[bytes]:
        await self._posted.wait()
        self._posted.clear()
        messages, self._messages = self._messages, []
        return messages

    async def order(self, stop: str | None = None, commits: int = 0) -> Orders:
        """Wakes every reader. A new rank 0 orders nothing, which lets go of the last one's call."""
        self._orders = Orders(self._orders.stop or stop, self._orders.commits + commits)
        self._ordered.set()
        self._ordered.clear()
        return self._orders

    async def orders(self, known: Orders) -> Orders:
        if self._orders == known:
            await self._ordered.wait()
        return self._orders
