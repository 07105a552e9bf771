"""One worker: the product's own code from `work` down, on simulated parts."""

import math
from collections import deque
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from distsess.config.durations import Duration
from distsess.control.roster import Dismissal, Farewell
from distsess.launch.remote import RemoteHost
from distsess.launch.seat import Site
from distsess.launch.watchdog import MARGIN
from distsess.worker.assembly import work
from tests.simulation.network import Group, copied
from tests.simulation.replica import Replica
from tests.simulation.runs import TIMEOUT, Counting
from tests.simulation.scheduler import Executor, Line, Process
from tests.simulation.storage import Storage, write_pieces

_SECONDS_TO_COME_BACK = 20.0


class Worker(Process):
    def __init__(self, cluster, name, place, is_late):
        super().__init__(cluster.scheduler, cluster.at_step)
        self.scheduler, self.run, self.referee = cluster.scheduler, cluster.run, cluster.referee
        self.name, self.place, self._cluster = name, place, cluster
        self.rank = None if is_late else place
        """As the roster has it, which may be news to the worker."""
        self.sockets, self.is_halted, self.side, self.is_cut_off = None, False, None, False
        self.deadline = math.inf
        self.scheduler.process = self
        self.to_driver = Line(
            self.scheduler,
            cluster.case.mail,
            lambda: not self.is_cut_off,
            lambda message: cluster.hear(self, message),
        )
        self.from_driver = Line(
            self.scheduler,
            cluster.case.mail,
            lambda: not (self.is_cut_off or self.is_frozen),
            self._hear,
        )
        self._host = RemoteHost(self._send, place, TIMEOUT, is_late)
        self.spawn(self._main)

    @property
    def seating(self):
        return self._host.seat.seating

    def reaches(self, other):
        return self.side == other.side

    def die(self, is_noticed=True):
        self.is_alive = self.is_frozen = False
        self.to_driver.lose_some()
        if self.sockets:
            self.sockets.close(is_noticed)

    def storage(self):
        cluster = self._cluster
        return Storage(
            cluster.files,
            self,
            lambda: self.scheduler.about(cluster.case.storage),
            lambda name: self.referee.see_change(self, name),
        )

    def _main(self):
        host, rooms = self._host, self._cluster.rooms
        meeting = SimpleNamespace(
            address="", open_door=lambda: "", store=lambda seating, _: rooms[seating.generation]
        )
        host.seat.site = Site(None, 1, False, meeting)
        try:
            work(self.run.job, host, host.seat, None, 1)
        except Exception as error:
            self.to_driver.send(error)
        else:
            if host._speaks:
                self._send(Farewell())
        self.deadline = math.inf

    def _send(self, message):
        if self._cluster.listens_to(message):
            self.step()
            self.to_driver.send(message)
            self.step()

    def _hear(self, message):
        if isinstance(message, Dismissal):
            self.die()
        elif self.is_alive:
            self._host.hear(message)
            self.wake()


class _Watchdog:
    """It only sets the worker's deadline, which the cluster enforces."""

    def __init__(self, worker, rank):
        self._worker, self.rank = worker, rank

    def begin_stage(self, timeouts=1):
        self._worker.deadline = self._worker.scheduler.now + TIMEOUT * timeouts * MARGIN

    begin_command = begin_stage

    def hurry(self, is_connecting):
        worker = self._worker
        worker.deadline = min(worker.deadline, worker.scheduler.now + _SECONDS_TO_COME_BACK)

    @contextmanager
    def resting(self):
        self._worker.deadline = math.inf
        yield
        self.begin_stage()


class _Queue:
    def __init__(self, worker):
        self._worker, self._items = worker, deque()
        self.put = self._items.append

    def get(self):
        self._worker.wait(lambda: self._items)
        return self._items.popleft()


@contextmanager
def simulated_parts(me):
    """All that is not the product's own. `me` gives the worker whose code is running."""

    def nothing(*_):
        pass

    parts = {
        "worker.assembly.Group": lambda: Group(me()),
        "worker.assembly.Replica": lambda plan, task, data, group, *_: Replica(me(), plan, group),
        "worker.assembly.Folder": lambda *_, **__: me().storage(),
        "worker.assembly.prove_access": nothing,
        "worker.assembly.torch_settings": lambda *_: nullcontext(),
        "worker.assembly.gc": SimpleNamespace(collect=nothing),
        "worker.loop.time": SimpleNamespace(perf_counter=lambda: me().scheduler.now),
        "worker.vault.Group": lambda: Group(me()),
        "worker.vault.ThreadPoolExecutor": lambda *_: Executor(me()),
        "store.writer.ThreadPoolExecutor": lambda *_: Executor(me()),
        "store.pieces.write_pieces": write_pieces,
        "launch.remote.Watchdog": lambda rank, *_: _Watchdog(me(), rank),
        "launch.seat.queue": SimpleNamespace(SimpleQueue=lambda: _Queue(me())),
        "launch.seat.announce_local_rank": nothing,
        "launch.seat.use_interface_of": nothing,
        # These only save time.
        "worker.office.LIVE": Duration.parse(Counting.every),
        "worker.office.history_csv": lambda _: b"",
        "store.writer.copy": SimpleNamespace(deepcopy=copied),
    }
    with ExitStack() as patches:
        for name, part in parts.items():
            patches.enter_context(patch(f"distsess.{name}", part))
        yield
