"""The actor between Ray's workers, its controller and the driver. It holds the roster."""

import asyncio
import pickle
import time
from contextlib import suppress
from typing import Any

import ray

from distsess.control.roster import Beat, Dismissal, Roster
from distsess.launch.messages import CommitNow, Interrupt
from distsess.launch.ray.relay import Berth, Recruit

_TICK_SECONDS = 0.5
_LONGEST_CALL_SECONDS = 1.7
"""Out of step with the workers' beats, so that at some moment a worker has no call at all."""
_SECONDS_BETWEEN_SIGNS = 10.0


class _Tray:
    """Whoever reads from it waits until there is news."""

    def __init__(self) -> None:
        self._messages: list[Any] = []
        self._filled = asyncio.Event()

    def put(self, *messages: Any) -> None:
        self._messages += messages
        self._filled.set()

    async def take(self) -> list[Any]:
        await self._filled.wait()
        self._filled.clear()
        messages, self._messages = self._messages, []
        return messages


class Mailbox:
    def __init__(self, max_restarts: int, seconds_to_rest: float) -> None:
        self._roster, self._seconds_to_rest = Roster(1, max_restarts), seconds_to_rest
        self._for_driver = _Tray()
        self._trays: dict[str, _Tray] = {}
        """Of the members who are still with us."""
        self._slots: dict[int, Recruit] = {}
        self._draining: set[str] = set()
        self._interrupt: Interrupt | None = None
        self._changed = asyncio.Event()
        self._last_sign = time.monotonic()

    # For the driver

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._roster.tick(time.monotonic())
            self._deliver()

    async def collect(self) -> list[bytes]:
        return await self._for_driver.take()

    async def wake(self) -> None:
        self._for_driver.put()

    async def stop(self, reason: str) -> None:
        self._interrupt = Interrupt(reason)
        self._tell_all(self._interrupt)

    async def drain(self, nodes: set[str], with_driver: bool = False) -> None:
        """These nodes have been given notice. The driver's takes the whole run with it."""
        self._draining |= nodes
        doomed = [recruit for recruit in self._slots.values() if recruit.node in nodes]
        if doomed or with_driver:
            self._tell_all(CommitNow())
        for recruit in doomed:
            self._roster.give_notice(recruit.member)

    # For Ray's controller

    async def begin(self, size: int) -> None:
        for member in list(self._trays):
            self._forget(member)
        self._slots = {}
        self._roster.begin(size)

    async def hire(self, recruits: list[Recruit]) -> None:
        for recruit in recruits:
            self._slots[recruit.slot], self._trays[recruit.member] = recruit, _Tray()
            self._roster.hear(recruit.member, Beat(), time.monotonic())
            if recruit.node in self._draining:
                self._roster.give_notice(recruit.member)
            if self._interrupt:
                self._trays[recruit.member].put(self._interrupt)
        self._deliver()

    async def lose(self, member: str, why: str, preempted: bool) -> None:
        if preempted:
            self._roster.give_notice(member)
        self._forget(member)
        self._roster.lose(member, why, time.monotonic())
        self._deliver()

    async def expect(self, size: int) -> None:
        self._roster.expect(size, time.monotonic())
        self._deliver()

    async def rest(self) -> None:
        """Returns once the workers have committed, or have had their time."""
        self._roster.close(time.monotonic())
        self._deliver()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds_to_rest):
                while not self._roster.is_at_rest:
                    await self._changed.wait()
        await self.begin(len(self._slots))  # so that their end is no loss
        self._roster.close(time.monotonic())
        self._deliver()

    # For the workers

    async def berth(self, member: str, slot: int) -> Berth:
        node = self._slots[slot].node
        local = [recruit for _, recruit in sorted(self._slots.items()) if recruit.node == node]
        gpus = tuple(gpu for recruit in local for gpu in recruit.gpus)
        rank = [recruit.member for recruit in local].index(member)
        return Berth(rank, len(local), gpus, self._roster.is_under_way)

    async def post(self, member: str, messages: list[Any]) -> None:
        """What is for the driver comes pickled, since it may need torch."""
        if time.monotonic() - self._last_sign > _SECONDS_BETWEEN_SIGNS:
            self._last_sign = time.monotonic()
            self._for_driver.put(pickle.dumps(None))  # workers that wait say nothing else to it
        for message in messages:
            if not isinstance(message, bytes):
                self._roster.hear(member, message, time.monotonic())
                self._deliver()
            elif member in self._trays:  # one who was dropped has no say, not even an error
                self._for_driver.put(message)

    async def mail(self, member: str) -> list[Any]:
        """It returns now and then, since after SIGTERM Ray keeps a worker until its calls have."""
        if member not in self._trays:
            return [Dismissal()]
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_CALL_SECONDS):
                return await self._trays[member].take()
        return []

    def _deliver(self) -> None:
        for member, message in self._roster.mail():
            if member is None:
                self._for_driver.put(pickle.dumps(message))
            elif member in self._trays:
                self._trays[member].put(message)
                if isinstance(message, Dismissal):  # a frozen one cannot end itself
                    self._forget(member)
                    ray.kill(next(r.actor for r in self._slots.values() if r.member == member))
        self._changed.set()
        self._changed.clear()

    def _tell_all(self, message: Interrupt | CommitNow) -> None:
        for tray in self._trays.values():
            tray.put(message)

    def _forget(self, member: str) -> None:
        if tray := self._trays.pop(member, None):
            tray.put()  # lets go of its call
