"""`Group`, over simulated sockets.

A send returns at once, so a broadcast's source and a gather's senders run ahead. What is under way
when a socket closes may be lost, so a collective can return on some ranks and fail on others.
"""

import pickle
from collections import defaultdict, deque
from functools import partial

from distsess.engine.transport import LostPeerError
from distsess.worker.notes import Notes
from tests.simulation.referee import require
from tests.simulation.scheduler import Line

_LAG = 0.002
_CLOSED = object()


def copied(value):
    return pickle.loads(pickle.dumps(value))


class Sockets:
    """One rank's, in one seating. `room` has those of every rank that has come so far."""

    def __init__(self, worker, room, rank, size, timeout):
        self.worker, self._room, self._rank, self._timeout = worker, room, rank, timeout
        self._inbox, self._closed_peers, self.is_closed = defaultdict(deque), set(), False
        self._lines = {peer: self._line_to(peer) for peer in range(size) if peer != rank}
        room[rank] = self

    def _line_to(self, peer):
        def is_open():
            return self.worker.reaches(self._room[peer].worker)

        return Line(self.worker.scheduler, _LAG, is_open, partial(self._deliver, peer))

    def _deliver(self, peer, message):
        other = self._room[peer]
        if message is _CLOSED:
            other._closed_peers.add(self._rank)
        else:
            other._inbox[self._rank, message[0]].append(message[1:])
        other.worker.wake()

    def send(self, peer, channel, kind, value):
        if self.is_closed or peer in self._closed_peers:
            raise LostPeerError("Connection reset by peer")
        self._lines[peer].send((channel, kind, value))

    def receive(self, peer, channel, kind):
        inbox = self._inbox[peer, channel]
        if not self.worker.wait(
            lambda: inbox or self.is_closed or peer in self._closed_peers, self._timeout
        ):
            raise LostPeerError("Timed out")
        if self.is_closed or not inbox:
            raise LostPeerError("Connection closed by peer")
        sent, value = inbox.popleft()
        require(sent == kind, f"the ranks are out of step: {sent} has met {kind}")
        return value

    def close(self, is_noticed=True):
        if not self.is_closed:
            self.is_closed = True
            for line in self._lines.values():
                line.lose_some()
                if is_noticed:
                    line.send(_CLOSED)
            self.worker.wake_soon()


class Group:
    has_other_users = has_aborted = False

    def __init__(self, worker, channel=0):
        self._worker, self._channel, self._sockets = worker, channel, None
        self.rank, self.size, self.is_cut, self.has_gathered = 0, 1, False, False

    def join(self, room, rank, size, own_gpus, timeout):
        """As with torch's store, no alarm ends this wait."""
        worker, seconds = self._worker, timeout.total_seconds()
        self.is_cut = False
        worker.step()
        sockets = Sockets(worker, room, rank, size, seconds)
        for other in room.values():
            other.worker.wake_soon()
        if not worker.wait(
            lambda: len(room) == size and all(worker.reaches(s.worker) for s in room.values()),
            seconds,
        ):
            raise LostPeerError("Timed out waiting for clients")
        self._sockets = worker.sockets = sockets
        self.rank, self.size = rank, size
        self.broadcast(self.gather(None))

    def twin(self):
        self.each_ranks(0)
        twin = Group(self._worker, self._channel + 1)
        twin._sockets, twin.rank, twin.size = self._sockets, self.rank, self.size
        return twin

    def cut(self):
        self.is_cut = True
        if self._sockets:
            self._sockets.close()

    def check(self):
        if self.is_cut:
            raise LostPeerError("a worker was lost")

    def leave(self):
        self.cut()
        self._sockets, self.rank, self.size, self.is_cut = None, 0, 1, False

    def close(self):
        pass

    def broadcast(self, value, source=0):
        if self.size == 1:
            return value
        # Nothing else that is sent is changed afterwards, and pickling it all costs a tenth.
        sent = self._spread(
            "broadcast", copied(value) if isinstance(value, Notes) else value, source
        )
        return copied(sent) if isinstance(sent, Notes) else sent

    def broadcast_tensors(self, tensors, source=0):
        if self.size > 1:
            arrays = [tensor.numpy() for tensor in tensors]
            sent = self._spread("tensors", [array.copy() for array in arrays], source)
            for array, data in zip(arrays, sent, strict=True):
                array[...] = data

    def gather(self, value):
        if self.size == 1:
            return [value]
        if self.rank:
            return self._exchange("gather", value, [0], [])
        return [value, *self._exchange("gather", None, [], self._others)]

    def each_ranks(self, value):
        others = self._exchange("each", value, self._others, self._others) if self.size > 1 else []
        return [*others[: self.rank], value, *others[self.rank :]]

    @property
    def _others(self):
        return [rank for rank in range(self.size) if rank != self.rank]

    def _spread(self, kind, value, source):
        if self.rank != source:
            return self._exchange(kind, None, [], [source])[0]
        self._exchange(kind, value, self._others, [])
        return value

    def _exchange(self, kind, value, receivers, senders):
        self.check()
        for peer in receivers:
            self._sockets.send(peer, self._channel, kind, value)
        self._worker.step()
        return [self._sockets.receive(peer, self._channel, kind) for peer in senders]
