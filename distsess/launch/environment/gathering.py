"""How processes that were started side by side each get a line to rank 0.

Rank 0 listens at a door until all have come. Each side shows a key, so that another job, or a
door that an earlier attempt has left behind, is never taken for this one.
"""

import hashlib
import ipaddress
import logging
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist

from distsess.children import GoneError, Line
from distsess.engine.connections import keep_probing
from distsess.errors import RunError, shortened
from distsess.launch.environment.place import Place, slurm_step

logger = logging.getLogger("distsess")

LOOPBACK = "127.0.0.1"
_DOOR = "distsess/door"
_AT_THE_STORE = "-"
"""For a host, which each rank knows by a name of its own."""
_SECONDS_TO_ANSWER, _SECONDS_BETWEEN_KNOCKS = 5.0, 0.1
_SECONDS_BEFORE_ADVICE = 15.0
_SLURM_PORTS = range(20000, 30000)
"""Below those that Linux hands out by itself."""


@dataclass(frozen=True)
class Caller:
    line: Line
    greeting: Any
    address: str
    """Its own."""
    reached: str
    """Rank 0's, as it has found it."""


@dataclass(frozen=True)
class _Door:
    host: str
    port: int
    key: str

    @property
    def visited(self) -> str:
        """A key of torchrun's store, which is there once any rank has set out for this door."""
        return f"{_DOOR}/{self.key}"

    def word(self, side: str) -> bytes:
        return hashlib.sha256(f"{side} {self.key}".encode()).digest()


def gather(place: Place, timeout: float) -> list[Caller]:
    """For rank 0: the others, in their order. Empty if no other process of torchrun trains.

    That is known only once the time is up, since the others may just be slow to start.
    """
    began, callers = time.monotonic(), dict[int, Caller]()
    deadline, advice_at = began + timeout, began + _SECONDS_BEFORE_ADVICE
    may_be_alone = place.starter == "torchrun"  # srun's tasks gather only when asked to
    with ExitStack() as until_all_are_here, ExitStack() as on_failure:
        server, door = _open_door(place, timeout, until_all_are_here)
        while missing := sorted(set(range(1, place.size)) - callers.keys()):
            if (now := time.monotonic()) >= deadline:
                if may_be_alone and not _store(place, timeout).check([door.visited]):
                    return []
                ranks = shortened(", ".join(map(str, missing)))
                raise _too_late(f"rank {ranks} of {place.size} did not join", place, timeout)
            if now >= advice_at:
                advice_at = deadline
                if may_be_alone and not callers:
                    logger.warning(
                        "Rank 0 waits up to cluster.timeout, %g seconds, for torchrun's other "
                        "processes to train. If it is to train alone, set cluster.launcher: none.",
                        timeout,
                    )
            server.settimeout(min(deadline, advice_at) - now)
            with suppress(OSError, GoneError):  # a stranger, or one that will knock again
                rank, callers[rank] = _admit(server.accept()[0], door)
                on_failure.callback(callers[rank].line.hang_up)
        on_failure.pop_all()
    return [callers[rank] for rank in sorted(callers)]


def call_in(place: Place, greeting: object, timeout: float) -> Line:
    """For any other rank."""
    deadline, trouble = time.monotonic() + timeout, "it has not said where it is"
    while time.monotonic() < deadline:
        if door := _find_door(place, timeout):
            try:
                line = _knock(door)
            except OSError as error:
                trouble = f"{door.host}, port {door.port}: {error.strerror or error}"
            else:
                line.send((place.rank, greeting))
                return line
        time.sleep(_SECONDS_BETWEEN_KNOCKS)
    raise _too_late(f"rank {place.rank} did not find rank 0 ({trouble})", place, timeout)


def _too_late(what: str, place: Place, timeout: float) -> RunError:
    return RunError(
        f"{what} within cluster.timeout, {timeout:g} seconds. Every process of {place.starter} "
        "must train, and reach the others. For one to train alone, set cluster.launcher: none."
    )


def _open_door(place: Place, timeout: float, held: ExitStack) -> tuple[socket.socket, _Door]:
    if place.starter == "srun":
        door = _slurm_door(place)
        return held.enter_context(_listen(place, door.port)), door
    server, store = held.enter_context(_listen(place, 0)), _store(place, timeout)
    door = _Door(_own_host(place), server.getsockname()[1], secrets.token_hex(16))
    store.set(_DOOR, f"{door.host} {door.port} {door.key}")
    return server, door


def _find_door(place: Place, timeout: float) -> _Door | None:
    if place.starter == "srun":
        return _slurm_door(place)
    if not (store := _store(place, timeout)).check([_DOOR]):
        return None
    host, port, key = store.get(_DOOR).decode().split()
    door = _Door(place.master if host == _AT_THE_STORE else host, int(port), key)
    store.set(door.visited, "yes")
    return door


def _slurm_door(place: Place) -> _Door:
    """Slurm offers no store, so every task works out the same port."""
    step = slurm_step()
    port = _SLURM_PORTS[int.from_bytes(hashlib.sha256(step.encode()).digest()) % len(_SLURM_PORTS)]
    return _Door(LOOPBACK if place.is_one_machine else place.master, port, step)


@cache
def _store(place: Place, timeout: float) -> dist.Store:
    """torchrun's, which outlasts a restart. If it shares none, rank 0 keeps one as torch would."""
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    port, wait = int(os.environ["MASTER_PORT"]), timedelta(seconds=timeout)
    return dist.TCPStore(place.master, port, None, serves, wait, False, multi_tenant=True)


def _own_host(place: Place) -> str:
    """As the others can reach it. The master may know itself as localhost, or resolve to it."""
    if place.is_one_machine:
        return LOOPBACK
    with socket.create_connection((place.master, int(os.environ["MASTER_PORT"]))) as probe:
        address: str = probe.getsockname()[0]
    return _AT_THE_STORE if is_loopback(address) else address


def _listen(place: Place, port: int) -> socket.socket:
    both = not place.is_one_machine and socket.has_dualstack_ipv6()
    address = LOOPBACK if place.is_one_machine else "", port
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=place.size, dualstack_ipv6=both)
    except OSError as error:
        raise RunError(
            f"rank 0 cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "The next start takes another."
        ) from None


def _admit(link: socket.socket, door: _Door) -> tuple[int, Caller]:
    with link:
        link.settimeout(_SECONDS_TO_ANSWER)
        _expect(link, door.word("caller"))
        link.sendall(door.word("rank 0"))
        addresses = _plain(link.getpeername()[0]), _plain(link.getsockname()[0])
        line = _as_line(link)
    rank, greeting = line.receive(_SECONDS_TO_ANSWER)
    return rank, Caller(line, greeting, *addresses)


def _knock(door: _Door) -> Line:
    with socket.create_connection((door.host, door.port), _SECONDS_TO_ANSWER) as link:
        link.sendall(door.word("caller"))
        _expect(link, door.word("rank 0"))
        return _as_line(link)


def _expect(link: socket.socket, word: bytes) -> None:
    if not secrets.compare_digest(link.recv(len(word)), word):
        raise ConnectionError("something else answers there")


def _as_line(link: socket.socket) -> Line:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    keep_probing(link)
    return Line(Connection(link.detach()))


def _plain(address: str) -> str:
    """A socket for both families writes IPv4 addresses as IPv6 ones."""
    return address.removeprefix("::ffff:")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
