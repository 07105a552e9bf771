"""Rank 0 as the driver of the processes that were started beside it.

It cannot replace one. After a loss the others commit and all fail, so that whatever started them
can start them again.
"""

import logging
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from distsess.children import GoneError, Line
from distsess.config.keys import Config
from distsess.control.account import News
from distsess.control.result import Result
from distsess.control.roster import Alarm, Farewell, Roster
from distsess.engine.devices import local_gpus
from distsess.errors import InputError, RunError, one_line
from distsess.launch.desk import Desk, WorkerDiedError
from distsess.launch.environment.gathering import LOOPBACK, Caller, gather, is_loopback
from distsess.launch.environment.place import Place
from distsess.launch.environment.worker import (
    Greeting,
    Orders,
    Outcome,
    Receiver,
    follow,
    greeting,
    own_process_group,
)
from distsess.launch.interrupts import Interrupts
from distsess.launch.remote import pack
from distsess.launch.seat import LAST_ALARM
from distsess.launch.switchboard import Switchboard
from distsess.worker.assembly import work
from distsess.worker.job import Job

logger = logging.getLogger("distsess")
_SECONDS_TO_PART = 5.0


def train_together(
    place: Place, config: Config, drive: Callable[["Gathered"], Result]
) -> Result | None:
    """Every rank calls it, and all end as rank 0's `drive` does. None if each is on its own."""
    if place.rank:
        return follow(place, config)
    gathered = Gathered(place, config)
    try:
        result = None if gathered.are_separate_runs() else drive(gathered)
    except BaseException as error:
        gathered.conclude(error)
        raise
    gathered.conclude(result)
    return result


class Gathered:
    """The launcher. Making one waits for the other ranks, which then wait for `conclude`."""

    def __init__(self, place: Place, config: Config) -> None:
        self._place = place
        self._callers: list[Caller] = gather(place, config.cluster.timeout.amount)
        self._greetings: list[Greeting] = [greeting(place, config)]
        self._greetings += [caller.greeting for caller in self._callers]

    @property
    def repeaters(self) -> dict[str, str]:
        """Every rank's, since a restart may move rank 0 to another torchrun."""
        return {name: word for each in self._greetings for name, word in each.repeaters.items()}

    def are_separate_runs(self) -> bool:
        """People also use torchrun to start a run in each process, or to train in rank 0 alone."""
        if not self._callers:
            logger.warning(
                "No other process of torchrun has joined, so rank 0 trains without them. "
                "With cluster.launcher: none, it would not wait for them first."
            )
            return True
        folders = list(dict.fromkeys(each.run_dir for each in self._greetings))
        if 1 < len(folders) < self._place.size:
            raise InputError(f"run_dir: the ranks disagree: {folders[0]!r} and {folders[1]!r}")
        if len(folders) > 1:
            logger.warning(
                "Each rank has another run_dir, so these are %d separate runs. "
                "To train one together, give them all the same.",
                len(folders),
            )
        return len(folders) > 1

    def check(self, job: Job) -> None:
        local_gpus(job.plan.config.cluster.device)
        pack(job)

    def run(self, job: Job, show: Callable[[News], None], interrupts: Interrupts) -> None:
        cluster, place = job.plan.config.cluster, self._place
        logger.info("Training on the %d processes of %s", place.size, place.starter)
        desk = Desk(cluster, show, interrupts, in_rank_0=True)
        board = Switchboard(Roster(place.size, max_restarts=0), desk, interrupts)
        drivers_end, workers_end = map(Line, multiprocessing.Pipe())
        board.connect(0, drivers_end)
        orders = self._give_orders(job, board)
        with (
            desk.watching(),
            own_process_group(),
            ThreadPoolExecutor(1, "distsess-switchboard") as thread,
        ):
            operator = thread.submit(self._operate, board, desk, drivers_end)
            with (
                Receiver(workers_end, 0) as receiver,
                (host := receiver.host_for(orders)).reporting(),
            ):
                host.seat.site = site = orders.site(place)
                # With no restart, the job is needed once, so rank 0 may have the caller's own.
                work(lambda: host.adopt(job), host, host.seat, site.device, site.threads)
            operator.result()

    def _give_orders(self, job: Job, board: Switchboard) -> Orders:
        """Returns rank 0's. Ranks on its machine may have come by loopback, which gloo must not."""
        outward = (caller.reached for caller in self._callers if not is_loopback(caller.address))
        gpus = {each.gpu for each in self._greetings} - {None}
        own_gpus = len(gpus) == self._place.size
        orders = Orders(pack(job), job.plan.config.cluster, next(outward, LOOPBACK), own_gpus)
        for rank, caller in enumerate(self._callers, 1):
            is_here = is_loopback(caller.address)
            caller.line.send(orders if is_here else replace(orders, address=caller.address))
            board.connect(rank, caller.line)
        return orders

    def _operate(self, board: Switchboard, desk: Desk, own_line: Line) -> None:
        last_words: list[Alarm | Farewell] = [LAST_ALARM, Farewell()]
        try:
            for rank, _ in board.departures():
                if rank == 0:
                    raise WorkerDiedError("rank 0 does not answer")
                board.lose(rank, "its process has ended, or cannot be reached")
            last_words.remove(LAST_ALARM)
        except WorkerDiedError as error:
            raise RunError(
                f"a worker was lost ({desk.last_loss or error}). Start again to resume, as "
                "torchrun does with --max-restarts."
            ) from None
        finally:
            for line in (own_line, *(caller.line for caller in self._callers)):
                for message in last_words:
                    line.send(message)
            own_line.hang_up()

    def close(self) -> None:
        """The processes are not ours to end."""

    def conclude(self, ending: Result | BaseException | None) -> None:
        if isinstance(ending, BaseException) and not isinstance(ending, KeyboardInterrupt):
            kind = InputError if isinstance(ending, InputError) else RunError
            ending = kind(f"rank 0 says: {one_line(ending)}")
        for caller in self._callers:
            caller.line.send(Outcome(ending))
        deadline = time.monotonic() + _SECONDS_TO_PART
        for caller in self._callers:
            with suppress(GoneError, TimeoutError):  # closing with news unread could lose ours
                while (left := deadline - time.monotonic()) > 0:
                    caller.line.receive(left)
            caller.line.hang_up()
