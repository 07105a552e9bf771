"""Who trains together: the one authority that seats workers, at the start and after each loss.

It lives beside the driver, so it outlasts any worker, and the two halves of a partition cannot both
be seated. Like the coordinator it is pure: it takes news and the time, and leaves mail to deliver.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

SILENCE_SECONDS = 6.0
"""How long a worker that the others miss may give no sign of life. Silence alone drops nobody,
since native code may hold Python's lock for minutes."""

LossCause = Literal["worker died", "worker hung", "worker cut off", "connection lost", "preempted"]


class Standing(NamedTuple):
    """How far a worker has got with a state that is whole. The greatest is the run's."""

    commands: int
    """How many it has received."""
    changes: int
    """How often the last of those has changed its state."""
    digest: int


# From a worker


@dataclass(frozen=True)
class Report:
    """What a worker brings to the next group. The defaults are a newcomer's."""

    standing: Standing | None = None
    fewest: int | None = None
    """How many may train with it. None is all."""
    trouble: str | None = None
    """The error that took it out of its group."""
    is_saved: bool = False
    """Its group has just committed all its work."""
    may_mislead: bool = False
    """It has aborted NCCL, whose kernels may then pass on what they never received."""


@dataclass(frozen=True)
class Arrival:
    """It is in no group, and waits for a seat."""

    host: str
    door: str
    """Where the others will find it, if it is to be rank 0."""
    report: Report


@dataclass(frozen=True)
class Beat:
    """Its process lives and can be reached, whether or not its work gets anywhere."""


@dataclass(frozen=True)
class Farewell:
    """From rank 0, and then to every worker: the run is over."""


# To a worker


@dataclass(frozen=True)
class Seating:
    generation: int
    rank: int
    hosts: tuple[str, ...]
    """By rank."""
    door: str
    source: int | None = None
    """The rank whose state all go on from. With any doubt, they start over from the last commit."""
    behind: tuple[int, ...] = ()
    """The ranks that must copy it."""
    trains: bool = True
    """Or else they are too few, and only commit."""
    is_short: bool = False
    """They are fewer than the launcher has started."""

    @property
    def size(self) -> int:
        return len(self.hosts)


@dataclass(frozen=True)
class Alarm:
    """This generation has lost a worker, so nothing that waits for one will return."""

    generation: int


@dataclass(frozen=True)
class Summons:
    """For rank 0: commit, and bring everyone back at the end of this leg."""

    generation: int
    to_rest: bool
    """They may be ended next, so the commit must have landed."""


@dataclass(frozen=True)
class Dismissal:
    """The run has gone on without this worker. It must end, and its launcher should see to that."""


# To the driver


@dataclass(frozen=True)
class Lost:
    """Training has broken off. `Started` follows when it goes on."""

    why: str
    cause: LossCause = "worker died"
    rank: int | None = None
    host: str | None = None


@dataclass(frozen=True)
class Waiting:
    """Too few workers are left, and there is nothing more to save."""

    present: int
    needed: int


@dataclass(frozen=True)
class OutOfRestarts:
    """Those who were left have committed what they could."""

    why: str


def member_name(place: int, serial: object) -> str:
    """Newcomers are seated in the order of their names, and so of their launcher's places."""
    return f"{place:06}-{serial}"


class Roster:
    """Members are known by any name that is never used again. Mail to None is for the driver."""

    def __init__(self, size: int, max_restarts: int) -> None:
        self._max_restarts, self._restarts = max_restarts, 0
        self._generation, self._is_over = 0, False
        self._last_straw: str | None = None
        """The loss that was one too many. Whoever is left then only commits."""
        self._has_given_up = False
        self._mail: list[tuple[str | None, Any]] = []
        self._gone: set[str] = set()
        self._on_notice: set[str] = set()
        self._paid_for: set[str] = set()
        """Those who were starting beside one whose loss has been counted."""
        self._heard: dict[str, float] = {}
        self._seated: dict[str, tuple[int, str]] = {}
        """Those who are left of this generation, in their order, with their ranks and hosts."""
        self._arrived: dict[str, Arrival] = {}
        self.begin(size)

    def begin(self, size: int) -> None:
        """The launcher has ended every worker, and starts this many new ones."""
        if self._seated and not self._is_over:
            self._wait(0, size)
        self._gone |= self._heard.keys()
        self._heard, self._seated, self._arrived = {}, {}, {}
        self._size = size
        self._closing = self._is_broken = self._has_culprit = self._is_waiting = False
        self._trains_short = False
        self._summons: Summons | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether a new worker would find others there before it."""
        return bool(self._seated)

    @property
    def is_at_rest(self) -> bool:
        """After `close`: every worker may now be ended, and no work is lost that could be saved."""
        return self._is_over or (self._closing and self._seated.keys() <= self._arrived.keys())

    def hear(self, member: str, message: Arrival | Beat | Farewell, now: float) -> None:
        if member in self._gone or self._is_over:
            self._mail.append((member, Farewell() if self._is_over else Dismissal()))
            return
        self._heard[member] = now
        if isinstance(message, Farewell):
            self._is_over = True
            self._mail += [(each, message) for each in self._heard]
        elif isinstance(message, Arrival):
            self._arrived[member] = message
            if member in self._seated and message.report.trouble:
                self._break()
        self.tick(now)

    def lose(self, member: str, why: str, now: float) -> None:
        """The launcher knows that it has ended."""
        self._remove(member, why, "worker died")
        self.tick(now)

    def give_notice(self, member: str) -> None:
        """Its node is about to be taken back, so its loss is a preemption, however it is seen."""
        self._on_notice.add(member)

    def expect(self, size: int, now: float) -> None:
        """The launcher has room for this many for now, so nobody should wait for more."""
        self._size = size
        self.tick(now)

    def close(self, now: float) -> None:
        """The launcher means to end every worker, as it must to change their number."""
        self._closing = True
        self.tick(now)

    def tick(self, now: float) -> None:
        """To be called every half second or so, too."""
        if self._is_broken:
            self._drop_the_missing(now)
        if self._is_over or self._has_given_up:
            return
        if self._seated.keys() <= self._arrived.keys():
            self._seat_those_here()
        elif not self._is_broken and (
            self._must_rest or self._arrived.keys() - self._seated.keys()
        ):
            self._summon()

    def mail(self) -> list[tuple[str | None, Any]]:
        mail, self._mail = self._mail, []
        return mail

    @property
    def _must_rest(self) -> bool:
        return self._closing or self._last_straw is not None

    def _break(self) -> None:
        if not self._is_broken:
            self._is_broken = True
            self._mail += [(member, Alarm(self._generation)) for member in self._seated]

    def _drop_the_missing(self, now: float) -> None:
        """One that is stuck but can hear the alarm ends itself."""
        missing = [member for member in self._seated if member not in self._arrived]
        for member in missing if len(missing) < len(self._seated) else ():
            if now - self._heard[member] > SILENCE_SECONDS:
                self._mail.append((member, Dismissal()))
                self._remove(member, "it does not answer", "worker cut off")

    def _remove(self, member: str, why: str, cause: LossCause) -> None:
        if member in self._gone or self._is_over:
            return
        self._gone.add(member)
        cause = "preempted" if member in self._on_notice else cause
        self._arrived.pop(member, None)
        self._heard.pop(member, None)
        if member in self._seated:
            rank, host = self._seated.pop(member)
            self._break()
            self._report(Lost(why, cause, rank, host), counts=not self._has_culprit)
            self._has_culprit = True
            if not self._seated:
                self._wait(len(self._arrived), self._size)
        elif self._seated:
            self._count(Lost(f"a replacement that had not yet joined: {why}", cause))
        else:
            if counts := member not in self._paid_for:
                self._paid_for = set(self._heard)
            self._report(Lost(why, cause), counts)

    def _report(self, loss: Lost, counts: bool) -> None:
        """Workers that are lost together, as with their node, cost one restart."""
        self._mail.append((None, loss))
        if counts:
            self._count(loss)

    def _count(self, loss: Lost) -> None:
        self._restarts += loss.cause != "preempted"
        if self._last_straw is not None:  # committing may be the very thing that kills them
            self._give_up(loss.why)
        elif self._restarts > self._max_restarts:
            self._last_straw = loss.why

    def _give_up(self, why: str) -> None:
        self._has_given_up = True
        self._mail.append((None, OutOfRestarts(why)))

    def _summon(self) -> None:
        summons = Summons(self._generation, to_rest=self._must_rest)
        if self._summons != summons:
            self._summons = summons
            self._mail.append((next(iter(self._seated)), summons))

    def _seat_those_here(self) -> None:
        veterans = [self._arrived[member].report for member in self._seated]
        needed = max((each.fewest or self._size for each in veterans), default=self._size)
        # They break off themselves on finding that they are too few, as at the first `ds.gather`.
        self._has_culprit |= self._is_broken and self._trains_short and len(veterans) < needed
        if self._is_broken and not self._has_culprit:
            self._has_culprit = True
            trouble = next(each.trouble for each in veterans if each.trouble)
            self._report(Lost(trouble, "connection lost"), counts=True)
            if self._has_given_up:
                return
        trains = len(self._arrived) >= min(needed, self._size) and not self._must_rest
        is_whole = _agree(veterans)
        if trains or (is_whole and not any(each.is_saved for each in veterans)):
            self._seat(trains, is_whole)
        elif self._last_straw is not None:
            self._give_up(self._last_straw)
        elif veterans:
            self._wait(len(self._arrived), needed)

    def _wait(self, present: int, needed: int) -> None:
        if not self._is_waiting and self._last_straw is None:
            self._is_waiting = True
            self._mail.append((None, Waiting(present, needed)))

    def _seat(self, trains: bool, is_whole: bool) -> None:
        """Rank 0 keeps its place. Its heir is the last rank, which is likeliest to be elsewhere."""
        members = list(self._seated)
        if members and self._seated[members[0]][0] != 0:
            members.insert(0, members.pop())
        members += sorted(self._arrived.keys() - self._seated.keys())
        arrivals = [self._arrived[member] for member in members]
        standings = [arrival.report.standing for arrival in arrivals]
        self._generation += 1
        hosts = tuple(arrival.host for arrival in arrivals)
        door, is_short = arrivals[0].door, len(members) < self._size
        seating = Seating(self._generation, 0, hosts, door, trains=trains, is_short=is_short)
        if is_whole:
            best = max(filter(None, standings))
            behind = [r for r, at in enumerate(standings) if not at or at.digest != best.digest]
            seating = replace(seating, source=standings.index(best), behind=tuple(behind))
        self._mail += [(member, replace(seating, rank=r)) for r, member in enumerate(members)]
        self._seated = {member: (rank, hosts[rank]) for rank, member in enumerate(members)}
        self._arrived, self._summons, self._trains_short = {}, None, trains and is_short
        self._is_broken = self._has_culprit = self._is_waiting = False


def _agree(reports: list[Report]) -> bool:
    """Replicas that have got as far and yet differ have drifted, and either may be the bad one."""
    standings = [report.standing for report in reports]
    known = {*filter(None, standings)}
    places = {(each.commands, each.changes) for each in known}
    if len(places) > 1 and any(report.may_mislead for report in reports):
        return False  # whoever got further than one that aborted may have stepped on its leavings
    return bool(standings) and all(standings) and len(places) == len(known)
