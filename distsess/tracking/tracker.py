"""What MLflow and TensorBoard have in common, in a mirror's child process."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from distsess.control.account import Account
from distsess.control.events import Event, Finished, Logged
from distsess.control.result import Result
from distsess.tracking.series import Point, Series, time_points


class Tracker(ABC):
    """Is given the whole history at each start, and asks the destination what it has already."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._series = Series()
        self._points: list[Point] = []
        self._logs: list[Logged] = []
        """All but numbers, which are points."""
        self._account: Account | None = None

    def add(self, events: Sequence[Event]) -> None:
        for event in events:
            self._events.append(event)
            self._points += self._series.points(event)
            if isinstance(event, Logged) and event.kind != "number":
                self._logs.append(event)

    def take_account(self, account: Account) -> None:
        self._account = account

    @abstractmethod
    def open(self) -> str:
        """The run's name at the destination. It shows that the destination answers."""

    @abstractmethod
    def send(self) -> None:
        """All that has been added and is not there."""

    def upload_report(self, result: Result) -> None:  # noqa: B027
        """At the end of a `train`, if the destination has a place for files."""

    def _totals(self) -> list[Point]:
        """At the end of a `train`. A name that a callback has logged stays the callback's."""
        end = self._events[-1]
        if not (self._account and isinstance(end, Finished)):
            return []
        taken = {point.key for point in self._points}
        return [point for point in time_points(self._account, end) if point.key not in taken]


class LastSteps(dict[str, int]):
    """Of each name at a destination. Each is sent in order of step, so this tells all it has."""

    def admits(self, name: str, step: int) -> bool:
        """Whether the step is new, which it then no longer is. A replayed one keeps its value."""
        if is_new := step > self.get(name, -1):
            self[name] = step
        return is_new

    def admitted(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in points if self.admits(point.key, point.step)]
