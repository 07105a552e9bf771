"""gloo's sockets, which it offers no way to abort and does not probe.

Shutting one down fails whatever waits on it, here and at its other end. That reaches what no call
of ours could: a transfer under way, a task's own collectives, and other threads.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress

import psutil

Address = tuple[str, int]
UNANSWERED_SECONDS = 8
"""After which a connection fails. The kernel answers, so a worker that is only busy is safe."""
_PROBING = {
    "TCP_KEEPIDLE": 2,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": UNANSWERED_SECONDS - 2,
    "TCP_USER_TIMEOUT": UNANSWERED_SECONDS * 1000,
}


def listeners() -> set[Address]:
    """This process's."""
    found = psutil.Process().net_connections("tcp")
    return {(each.laddr.ip, each.laddr.port) for each in found if each.status == psutil.CONN_LISTEN}


def probe(ends: set[Address]) -> None:
    for connection in _connections(ends):
        keep_probing(connection)


def keep_probing(connection: socket.socket) -> None:
    """A dead node closes nothing, so a connection to it would wait for the whole timeout."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in filter(vars(socket).__contains__, _PROBING):  # macOS lacks two
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _PROBING[name])


def cut(ends: set[Address]) -> None:
    for connection in _connections(ends):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def _connections(ends: set[Address]) -> Iterator[socket.socket]:
    """This process's, to or from one of these listeners."""
    for found in psutil.Process().net_connections("tcp") if ends else ():
        if not (found.raddr and ends & {found.laddr, found.raddr}):
            continue
        with suppress(OSError), socket.socket(fileno=os.dup(found.fd)) as connection:
            # Its number may have passed to another socket since it was listed.
            if connection.getsockname()[1] == found.laddr.port:
                yield connection
