"""The launcher of one case: it starts workers, serves the roster, and lets the faults strike."""

from collections import Counter, defaultdict, deque
from itertools import chain, count

from distsess.control.roster import (
    Arrival,
    Beat,
    Dismissal,
    Farewell,
    OutOfRestarts,
    Roster,
    Seating,
    Waiting,
)
from distsess.control.state import State
from distsess.launch.messages import CommitNow, Interrupt
from distsess.store.lease import Attempt, Holder
from distsess.store.manifest import Manifest, Stamp, encode_manifest
from tests.simulation.faults import HEIR
from tests.simulation.referee import BrokenError, Referee, require
from tests.simulation.runs import SESSION
from tests.simulation.scheduler import Scheduler
from tests.simulation.storage import Storage
from tests.simulation.worker import Worker

_TICK = 0.5
_NODE_SECONDS = 10.0
"""Until a launcher misses one."""
_LONGEST_RUN = 2000.0


class Cluster:
    def __init__(self, case, run, unbroken):
        self.case, self.run, self.size = case, run, run.workers
        self.scheduler, self.files, self.rooms = Scheduler(case.seed), {}, defaultdict(dict)
        self.referee = Referee(self, unbroken)
        self.steps, self.struck = Counter(), []
        """Each rank's steps since the last fault, and the faults that have come about."""
        self.log = []
        self.members = {}
        """By name: those whom the launcher has not given up."""
        self._faults, self._countdown = deque(case.faults), case.faults and case.faults[0].step
        self._roster = Roster(self.size, max_restarts=sum(map(_cost, case.faults)))
        self._workers, self._serials, self._vacancies, self._sleepers = [], count(), [], []
        self._epoch, self._next_size = 0, None
        self._is_stopping = self._is_waiting = self._is_over = False

    def play(self):
        scheduler, folder = self.scheduler, Storage(self.files)
        Attempt.claim(folder, 1, Holder(SESSION, "driver", 1))
        first = Manifest("run", "running", None, self.run.plan.config.recorded(), {}, State())
        folder.write(Stamp(1, 0).manifest, encode_manifest(first))
        self._start_all()
        self._tick()
        require(scheduler.run_until(lambda: self._is_over, _LONGEST_RUN), "the run never ends")
        # Those who were given up may wake only now, and must do no harm then either.
        scheduler.run_until(lambda: not any(w.is_alive for w in self._workers), _LONGEST_RUN)

    def note(self, *what):
        self.log.append((self.scheduler.now, *what))

    # The launcher

    def _start_all(self):
        self.fewest_expected = self.size
        for place in range(self.size):
            self._start(place, self._epoch)

    def _start(self, place, epoch):
        if epoch == self._epoch and not self._is_over:
            name = f"{place}-{next(self._serials)}"
            worker = self.members[name] = Worker(self, name, place, self._roster.is_under_way)
            self._workers.append(worker)
            if self._is_stopping:
                worker.from_driver.send(Interrupt("stop"))

    def _replace(self, worker):
        del self.members[worker.name]
        if worker in self._sleepers:
            seconds = self.scheduler.random.expovariate(1 / (10 * self.case.storage + 0.02))
            self.scheduler.after(seconds, self._wake_unaware, worker)
        if self.case.replacement is None:
            self._vacancies.append(worker.place)
            if self.case.seed % 2 and len(self.members) in self.run.sizes:  # it sees no room
                self.fewest_expected = min(self.fewest_expected, len(self.members))
                self._roster.expect(len(self.members), self.scheduler.now)
        else:
            self.scheduler.after(self.case.replacement, self._start, worker.place, self._epoch)

    def _lose(self, worker):
        if worker.name in self.members:
            self.note("lost", worker.name)
            self._roster.lose(worker.name, "it ended", self.scheduler.now)
            self._replace(worker)
            self._deliver_mail()
            worker.from_driver.send(Dismissal())

    def listens_to(self, message):
        return isinstance(message, Arrival | Farewell)

    def hear(self, worker, message):
        self.note("from", worker.name, message)
        if isinstance(message, Exception):
            if worker.name in self.members:
                raise BrokenError(f"{worker.name} has failed the run: {message!r}") from message
            worker.die()
        elif isinstance(message, Farewell) and worker.name in self.members:
            self._roster.hear(worker.name, message, self.scheduler.now)
            self._end_all()
            if self.referee.newest["status"] == "finished":
                self._is_over = True
            else:
                require(self._is_stopping, "the run has ended before its end")
                self._resume()
        else:
            self.referee.see_return(worker)
            self._roster.hear(worker.name, message, self.scheduler.now)
            self._deliver_mail()

    def _tick(self):
        now, roster = self.scheduler.now, self._roster
        for worker in self._workers:
            if worker.is_alive and not worker.is_frozen:
                if now > worker.deadline:
                    self.note("watchdog", worker.name)
                    self._kill(worker)
                elif not worker.is_cut_off:
                    roster.hear(worker.name, Beat(), now)
                worker.wake()  # for its timeouts
        roster.tick(now)
        self._deliver_mail()
        if self._is_waiting or not roster.is_under_way:
            while self._vacancies:
                roster.expect(self.size, now)
                self._start(self._vacancies.pop(), self._epoch)
        self.scheduler.after(_TICK, self._tick)

    def _deliver_mail(self):
        for name, message in chain.from_iterable(iter(self._roster.mail, [])):
            self.note("to", name, message)
            require(not isinstance(message, OutOfRestarts), "a fault has cost too many restarts")
            worker = next((each for each in self._workers if each.name == name), None)
            if worker:
                worker.from_driver.send(message)
            if isinstance(message, Dismissal) and name in self.members:
                self._replace(worker)
            elif isinstance(message, Waiting):
                self._is_waiting = True
            elif isinstance(message, Seating):
                worker.rank, self._is_waiting = message.rank, False
                self.referee.see_seating(worker, message)
        if self._next_size and self._roster.is_at_rest and not self._is_over:
            self._end_all()
            self.size, self._next_size = self._next_size, None
            self._roster.begin(self.size)
            self._start_all()

    def _end_all(self):
        self.note("ends all")
        for worker in self.members.values():
            worker.die()
            worker.to_driver.lose_all()
        self.members, self._vacancies, self._epoch = {}, [], self._epoch + 1

    def _resume(self):
        """As another `train` would, but under the same lease."""
        old, self._is_stopping = self._roster, False
        self.size, self._next_size = self._next_size or self.size, None
        old.begin(self.size)
        self._roster = Roster(self.size, old._max_restarts - old._restarts)
        self._roster._gone, self._roster._generation = old._gone, old._generation
        self._start_all()

    # The faults

    def at_step(self, worker):
        if worker.name not in self.members:
            return
        self.steps[worker.rank] += 1
        if self._faults and self._is_at(self._faults[0].rank, worker):
            self._countdown -= 1
            while self._faults and self._countdown <= 0:
                fault = self._faults.popleft()
                self._countdown = self._faults and self._faults[0].step
                if victim := self._at(fault.rank):
                    self.note("fault", victim.name, fault)
                    self.struck.append(fault)
                    self.steps.clear()
                    self._strike(fault, victim)

    def _is_at(self, rank, worker):
        return worker is self._at(rank) if rank == HEIR else worker.rank == rank

    def _at(self, rank):
        living = [worker for worker in self.members.values() if worker.is_alive]
        if rank == HEIR:
            rank = max((worker.rank or 0 for worker in living), default=0)
        return next((worker for worker in living if worker.rank == rank), None)

    def _strike(self, fault, victim):
        after = self.scheduler.after
        match fault.kind:
            case "kill" | "vanish":
                self.referee.see_harm([victim])
                self._kill(victim, is_noticed=fault.kind == "kill")
            case "preempt":
                self._roster.give_notice(victim.name)
                for worker in self.members.values():
                    worker.from_driver.send(CommitNow())
                after(self.scheduler.about(0.5), self._take_back, victim)
            case "freeze":
                self.referee.see_harm([victim])
                victim.is_frozen = True
                if fault.seconds:
                    after(fault.seconds, victim.thaw)
                else:
                    self._sleepers.append(victim)
                    after(self.scheduler.random.choice([1, 4]) * _NODE_SECONDS, self._lose, victim)
            case "partition" | "split":
                everyone = list(self.members.values())
                cut = (2 * everyone)[everyone.index(victim) :][: fault.workers]
                self.referee.see_harm(cut if fault.kind == "partition" else [])
                for worker in cut:
                    worker.side = len(self.struck)
                    worker.is_cut_off |= fault.kind == "partition"
                    after(fault.seconds, self._heal, worker, worker.side)
            case "stop":
                self._is_stopping = True
                for worker in self.members.values():
                    worker.from_driver.send(Interrupt("stop"))
            case "resize":
                after(0, self._close, fault.workers)

    def _kill(self, worker, is_noticed=True):
        worker.die(is_noticed)
        seconds = self.scheduler.about(self.case.mail) if is_noticed else _NODE_SECONDS
        self.scheduler.after(seconds, self._lose, worker)

    def _take_back(self, worker):
        if worker.is_alive:
            self.referee.see_harm([worker])
            self._kill(worker)

    def _wake_unaware(self, worker):
        self.note("wakes", worker.name)
        worker.thaw()
        worker.is_cut_off = True
        self.scheduler.after(3, setattr, worker, "is_cut_off", False)

    def _heal(self, worker, side):
        if worker.side == side:
            worker.side, worker.is_cut_off = None, False

    def _close(self, size):
        self._next_size = size
        self._roster.close(self.scheduler.now)
        self._deliver_mail()


def _cost(fault):
    """The restarts that it may use up."""
    return int(fault.kind not in ("preempt", "stop", "resize"))
