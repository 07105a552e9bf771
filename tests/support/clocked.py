"""An account that is told a script, with the time of each piece of news."""

from distsess.config.durations import Clock
from distsess.control.account import Account
from distsess.control.events import LIVE, Committed, Started, Trained
from distsess.control.result import Spent
from distsess.control.state import State, Tally

NOON = 1_798_372_800.0
"""2026-12-27T12:00:00Z"""


class Script:
    """An update has 8 samples, and takes a second unless it is told otherwise."""

    def __init__(self):
        self.account, self.now, self.spent = Account("run", "first", NOON), 0.0, Spent()

    def after(self, seconds, news=None):
        self.now += seconds
        self.account.hear(news, self.now)
        return news

    def start(self, seconds, workers=3, at=None):
        self.spent = at or self.spent
        self.after(seconds, Started(1, 0, self.spent, 0.1, 0, workers, "cpu", 9, 0))

    def spend(self, seconds, updates=0):
        total = self.spent.updates + updates
        self.spent = Spent(total, 8 * total, self.spent.seconds + seconds)

    def summary(self, step=1.0, **others):
        seconds = {"data": 0.0, "step": step, "validation": 0.0, "saving": 0.0} | others
        self.spend(sum(seconds.values()), updates=1)
        return Trained(1, 0, self.spent, 0.1, 0, {}, 1.0, 1, 8, 8, seconds, None, None, str(LIVE))

    def train(self, updates, step=1.0, **others):
        for _ in range(updates):
            last = self.after(step + sum(others.values()), self.summary(step, **others))
        return last

    def land(self, seconds, spent=None):
        self.after(seconds, Committed(1, 0, spent or self.spent, 0.1, "path"))

    def close(self, status, ending="stopped", at=None, **unreported):
        self.spent, self.account.ending = at or self.spent, ending
        tallies = {str(LIVE): Tally(Clock(0, 0, 0, 0.0), seconds=unreported)}
        self.account.close(State(spent=self.spent, tallies=tallies), status)

    def resume(self, idle):
        """`idle` is as the two machines' clocks have it."""
        self.account.resume("next", self.account.zero + self.account.wall + idle)
        self.now = self.account.wall
