"""Where a run's wall-clock time went, over every `train`. It takes news and the time.

The driver's clock says how long each phase lasted. Rank 0's own timings only divide the time at
work, so news that comes late or twice cannot make a second count twice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import Literal

from distsess.control.events import LIVE, Committed, Event, Started, Trained
from distsess.control.result import Incident, Result, RunState, Spent, Time
from distsess.control.roster import Lost, Waiting
from distsess.control.state import State
from distsess.control.stragglers import Straggler

MOST_SPANS, MOST_INCIDENTS, MOST_STRAGGLERS = 400, 1000, 20
_SHORTEST_SPAN = 1.0
_PHASES = ("starting", "working", "recovering", "idle")
_PARTS_OF_WORK = ("validating", "saving", "repeated")

News = Event | Lost | Waiting | Straggler
Ending = Literal["killed", "failed", "stopped", "commit damaged"]


@dataclass
class Span:
    """A stretch of the wall clock, for the report."""

    seconds: float
    workers: int | None
    """None between one `train` and the next."""
    samples: int = 0
    busy: float = 0.0
    """The seconds that those samples took."""


@dataclass
class Account:
    """A place on the wall clock is the seconds since the first `train` began."""

    run_id: str
    session: str
    zero: float
    """Place 0 as Unix time, by the clock of the machine that runs this `train`."""
    wall: float = 0.0
    settled: float = 0.0
    """The place up to which `seconds` goes. What the rest was depends on the next news."""
    phase: Literal["starting", "working", "recovering"] = "starting"
    workers: int = 0
    ending: Ending = "killed"
    """What the end of this `train` is called, should it prove to have lost anything."""
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys((*_PHASES, *_PARTS_OF_WORK), 0.0)
    )
    reached: Spent = field(default_factory=Spent)
    summarized: Spent = field(default_factory=Spent)
    most_updates: int = 0
    """The most that were reached before any return to a commit."""
    incidents: list[tuple[float, Incident]] = field(default_factory=list)
    unpaid: int = 0
    """How many of the last incidents are not over. The first of them bears the whole cost."""
    unproven: int = 0
    """How many were taken to be over at a start that no update has followed yet."""
    stragglers: list[tuple[float, Straggler]] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)

    def resume(self, session: str, began: float) -> None:
        """After `close`, for a `train` that began at this Unix time."""
        idle = max(0.0, began - self.zero - self.wall)  # another machine's clock may be behind
        self.wall += idle
        self._settle("idle", self.wall)
        self.session, self.zero = session, began - self.wall
        self.phase, self.ending, self.unproven = "starting", "killed", 0

    def hear(self, news: News | None, place: float) -> None:
        """None only says that time has passed."""
        self.wall = max(self.wall, place)
        match news:
            case Started():
                self._go_on(news)
            case Event():
                # A commit lands at any time, so its coming is no sign that work went on till now.
                self._advance(news.spent, self.phase == "working" and type(news) is not Committed)
                if isinstance(news, Trained) and news.every == str(LIVE):
                    self._divide(news.spent, news.seconds)
            case Lost():
                if self.phase == "starting":
                    self._settle("starting", self.wall)
                self.phase = "recovering"
                self._note(news.cause, news.rank, news.host)
            case Waiting() if self.phase == "working":
                self._pause()
            case Straggler():
                self.stragglers = [*self.stragglers, (self.wall, news)][-MOST_STRAGGLERS:]

    def close(self, committed: State, status: RunState) -> None:
        """Once the `train` is over, by the commit that it left. A killed one could not do it."""
        spent = committed.spent
        if spent.seconds > self.reached.seconds:  # it got further than it had time to write down
            self.wall = max(self.wall, self.settled + spent.seconds - self.reached.seconds)
            self._advance(spent)
        if spent.updates >= self.summarized.updates and (tally := committed.tallies.get(str(LIVE))):
            self._divide(spent, tally.seconds, is_last=True)
        is_saved = status in ("finished", "interrupted")
        if spent.updates < self.reached.updates or not (is_saved or self.ending == "stopped"):
            # A run that ends for want of workers has had its incident already.
            if self.unpaid and self.ending == "killed":
                self._pay(self.reached)
            if not self.unpaid:
                self._note(self.ending)
        elif is_saved and self.phase == "working":
            self.seconds["saving"] += self.wall - self.settled
            self._settle("working", self.wall)
        self._pay(spent)

    def time(self) -> Time:
        seconds = dict(self.seconds)
        seconds[self.phase] += self.wall - self.settled
        work = seconds.pop("working")
        # Rank 0's clock is not the driver's, and may claim a little more than there was.
        scale = min(1.0, work / (sum(seconds[part] for part in _PARTS_OF_WORK) or 1.0))
        seconds |= {part: scale * seconds[part] for part in _PARTS_OF_WORK}
        seconds["training"] = max(0.0, work - sum(seconds[part] for part in _PARTS_OF_WORK))
        parts = {name: round(part, 3) for name, part in seconds.items()}
        return Time(wall=round(sum(parts.values()), 3), **parts)

    def added_to(self, result: Result) -> Result:
        time, incidents = self.time(), [incident for _, incident in self.incidents]
        return replace(result, time=time, goodput=time.goodput, incidents=incidents)

    def _go_on(self, started: Started) -> None:
        if self.phase != "starting":
            self._advance(started.spent)
            self._pause()
            if started.spent.updates < self.reached.updates and not self.unpaid:
                self._note("restarted")
        self.unproven = self.unpaid
        self._pay(started.spent)
        self.phase, self.workers = "working", started.workers

    def _pause(self) -> None:
        """Too few survivors may have started only to commit, and then their incident goes on."""
        self.phase, self.unpaid = "recovering", self.unpaid or self.unproven

    def _advance(self, spent: Spent, until_now: bool = False) -> None:
        more = spent.seconds - self.reached.seconds
        if (spent.updates, spent.seconds) > (self.reached.updates, self.reached.seconds):
            until = self.wall if until_now else min(self.wall, self.settled + max(0.0, more))
            self._settle("working", until)
            self.unproven *= spent.updates == self.reached.updates
            self.reached = spent

    def _divide(self, spent: Spent, seconds: Mapping[str, float], is_last: bool = False) -> None:
        """`seconds` are those of a summary that ends at `spent`."""
        before = self.summarized
        updates = spent.updates - before.updates
        if updates <= 0 and not is_last:
            return  # a new rank 0 may say it again
        # The first summary after a return to a commit also holds time from before that commit.
        stale = max(0.0, sum(seconds.values()) - max(0.0, spent.seconds - before.seconds))
        fresh = {}
        for activity in ("validation", "saving", "data", "step"):
            fresh[activity] = max(0.0, seconds.get(activity, 0.0) - stale)
            stale -= seconds.get(activity, 0.0) - fresh[activity]
        again = min(spent.updates, self.most_updates) - before.updates
        busy = fresh["data"] + fresh["step"]
        self.seconds["repeated"] += busy * again / updates if again > 0 else 0.0
        self.seconds["repeated" if again > 0 else "validating"] += fresh["validation"]
        self.seconds["saving"] += fresh["saving"]
        self.summarized = spent
        if self.spans and self.spans[-1].workers and updates and not is_last:
            self.spans[-1].samples += spent.samples - before.samples
            self.spans[-1].busy = round(self.spans[-1].busy + busy, 6)

    def _note(self, cause: str, rank: int | None = None, host: str | None = None) -> None:
        at = datetime.fromtimestamp(self.zero + self.wall, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.incidents.append((self.wall, Incident(at, cause, rank, host)))
        del self.incidents[:-MOST_INCIDENTS]
        self.unpaid = min(self.unpaid + 1, MOST_INCIDENTS)

    def _pay(self, spent: Spent) -> None:
        """Ends a pause, after which the run goes on from `spent`."""
        updates = max(0, self.reached.updates - spent.updates)
        undone = max(0.0, self.reached.seconds - spent.seconds)
        if self.unpaid:
            place, incident = self.incidents[-self.unpaid]
            pause = 0.0 if self.phase == "starting" else self.wall - self.settled
            seconds = round(incident.seconds_lost + pause + undone, 3)
            lost = incident.updates_lost + updates
            paid = replace(incident, seconds_lost=seconds, updates_lost=lost)
            self.incidents[-self.unpaid], self.unpaid = (place, paid), 0
        self._settle("starting" if self.phase == "starting" else "recovering", self.wall)
        if updates or undone or self.phase == "starting":
            self.most_updates = max(self.most_updates, self.reached.updates)
            self.summarized = spent
        self.reached = spent

    def _settle(self, phase: str, place: float) -> None:
        seconds, self.settled = place - self.settled, place
        if seconds <= 0:
            return
        self.seconds[phase] += seconds
        workers = {"working": self.workers, "idle": None}.get(phase, 0)
        last = self.spans[-1] if self.spans else None
        if last and last.workers == workers and last.seconds < self._resolution():
            last.seconds += seconds
        else:
            self.spans.append(Span(seconds, workers))
        if len(self.spans) > MOST_SPANS:
            self._merge_two_spans()

    def _resolution(self) -> float:
        return max(_SHORTEST_SPAN, self.seconds["working"] / MOST_SPANS)

    def _merge_two_spans(self) -> None:
        """The shortest neighbours, though a change in the number of workers is worth keeping."""
        costs = [
            (one.seconds + other.seconds) * (1 if one.workers == other.workers else 50)
            for one, other in pairwise(self.spans[:-1])
        ]
        at = costs.index(min(costs))
        one, other = self.spans[at : at + 2]
        workers = (one if one.seconds > other.seconds else other).workers
        samples, busy = one.samples + other.samples, one.busy + other.busy
        self.spans[at : at + 2] = [Span(one.seconds + other.seconds, workers, samples, busy)]
