"""The roster in the driver's own process, with a line to each worker."""

import time
from collections.abc import Iterator
from itertools import count

from distsess.children import GoneError, Line
from distsess.control.roster import Arrival, Beat, Dismissal, Farewell, Roster, member_name
from distsess.launch.desk import Desk
from distsess.launch.interrupts import Interrupts
from distsess.launch.messages import Interrupt

_SECONDS_BETWEEN_TICKS = 0.5


class Switchboard:
    """A worker's place is its launcher's number for it, which a replacement inherits."""

    def __init__(self, roster: Roster, desk: Desk, interrupts: Interrupts) -> None:
        self.roster, self._desk, self._interrupts = roster, desk, interrupts
        self._names: dict[int, str] = {}
        self._lines: dict[str, Line] = {}
        self._serials = count()
        self._told: Interrupt | None = None

    def connect(self, place: int, line: Line) -> None:
        self._names[place] = name = member_name(place, next(self._serials))
        self._lines[name] = line
        if self._told:
            line.send(self._told)

    def departures(self) -> Iterator[tuple[int, GoneError]]:
        """Carries messages until the run ends, and stops at each worker whose line goes dead."""
        while True:
            if self._interrupts.reason and not self._told:
                self._told = Interrupt(self._interrupts.reason)
                for line in self._lines.values():
                    line.send(self._told)
            ready = self._interrupts.wait(list(self._lines.values()), _SECONDS_BETWEEN_TICKS)
            for place, name in list(self._names.items()):
                if self._lines.get(name) not in ready:
                    continue
                try:
                    message = self._lines[name].receive()
                except GoneError as gone:
                    del self._lines[name]
                    yield place, gone
                    continue
                if isinstance(message, Arrival | Beat | Farewell):
                    self.roster.hear(name, message, time.monotonic())
                elif self._desk.hear(message):
                    return
            self.roster.tick(time.monotonic())
            self._deliver_mail()

    def lose(self, place: int, why: str) -> None:
        self.roster.lose(self._names[place], why, time.monotonic())
        self._deliver_mail()

    def _deliver_mail(self) -> None:
        for name, message in self.roster.mail():
            if name is None:
                self._desk.hear(message)
            elif line := self._lines.get(name):
                line.kill() if isinstance(message, Dismissal) else line.send(message)
