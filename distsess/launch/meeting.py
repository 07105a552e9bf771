"""Where the workers of one seating find each other. Each seating has a new store, at rank 0's."""

import socket
import uuid
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import torch.distributed as dist

from distsess.control.roster import Seating


class Meeting(Protocol):
    address: str
    """This worker's, on the network that they share."""

    def open_door(self) -> str:
        """In case this worker is to be rank 0."""

    def store(self, seating: Seating, wait: timedelta) -> dist.Store: ...


class FileMeeting:
    """On one machine a file does, with no port and no name look-up."""

    address = "127.0.0.1"

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def open_door(self) -> str:
        return str(Path(self._folder, uuid.uuid4().hex))

    def store(self, seating: Seating, wait: timedelta) -> dist.Store:
        return dist.FileStore(seating.door, seating.size)


class SocketMeeting:
    """On one address: left to itself, torch's store listens on every interface."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._server: socket.socket | None = None

    def open_door(self) -> str:
        if not self._server:
            family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
            self._server = socket.create_server((self.address, 0), family=family)
        return f"{self.address} {self._server.getsockname()[1]}"

    def store(self, seating: Seating, wait: timedelta) -> dist.Store:
        address, port = seating.door.split()
        listener = None
        if seating.rank == 0 and self._server:
            listener, self._server = self._server.detach(), None
        return dist.TCPStore(
            address,
            int(port),
            seating.size,
            seating.rank == 0,
            wait,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
