"""Processes, threads and time, all made of greenlets, so that one seed decides every order."""

import heapq
import math
import random
from collections import deque
from itertools import count

from greenlet import GreenletExit, getcurrent, greenlet


class Scheduler:
    def __init__(self, seed):
        self.random, self.now = random.Random(seed), 0.0
        self.process = None
        """Whose code is running."""
        self._agenda, self._serials = [], count()
        self._main, self._threads, self._is_closed = getcurrent(), [], False

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._serials), action, arguments))

    def about(self, seconds):
        """Mostly less, and now and then far more."""
        chance = self.random.random()
        return seconds * (chance + 0.1 if chance < 0.97 else 1000 * (chance - 0.969))

    def run_until(self, is_done, seconds):
        """Returns whether it was done in time."""
        agenda, end = self._agenda, self.now + seconds
        while not is_done():
            if self.now > end:
                return False
            self.now, _, action, arguments = heapq.heappop(agenda)
            action(*arguments)
        return True

    def close(self):
        self._is_closed = True
        for process, thread in self._threads:
            self.process = process
            thread.throw()
        self._agenda.clear()

    def _new_thread(self, process, work):
        self._threads.append((process, thread := greenlet(work, self._main)))
        return thread

    def _give_way(self):
        if self._is_closed:
            raise GreenletExit
        self._main.switch()


class Process:
    """A killed one never runs again, not even its `finally` blocks."""

    def __init__(self, scheduler, at_step):
        self._scheduler, self._at_step = scheduler, at_step
        self.is_alive, self.is_frozen = True, False
        self._waiting, self._held_up = [], []

    def spawn(self, work):
        self._scheduler.after(0, self._resume, self._scheduler._new_thread(self, work))

    def step(self):
        """Beside each act that others could notice. A fault may strike here."""
        if not self._scheduler._is_closed:
            self._at_step(self)
        if self.is_frozen or not self.is_alive:
            self.sleep(0)

    def sleep(self, seconds):
        self._scheduler.after(seconds, self._resume, getcurrent())
        self._scheduler._give_way()

    def wait(self, is_ready, seconds=math.inf):
        """Asks again at each `wake`. Returns whether it was ready in time."""
        scheduler = self._scheduler
        end = scheduler.now + seconds
        while not is_ready():
            if scheduler.now >= end:
                return False
            self._waiting.append(getcurrent())
            scheduler._give_way()
        return True

    def wake(self):
        """Not for its own threads to call."""
        waiting, self._waiting = self._waiting, []
        for thread in waiting:
            self._resume(thread)

    def wake_soon(self):
        self._scheduler.after(0, self.wake)

    def thaw(self):
        self.is_frozen = False
        while self._held_up:
            self._scheduler.after(0, self._resume, self._held_up.pop(0))

    def _resume(self, thread):
        if self.is_frozen:
            self._held_up.append(thread)
        elif self.is_alive:
            self._scheduler.process = self
            thread.switch()


class Line:
    """Delivers in order, late, and only while it `is_open`."""

    def __init__(self, scheduler, lag, is_open, deliver):
        self._scheduler, self._lag, self._is_open, self._deliver = scheduler, lag, is_open, deliver
        self._under_way = deque()

    def send(self, message):
        self._under_way.append(message)
        self._scheduler.after(self._scheduler.about(self._lag), self._arrive)

    def lose_all(self):
        self._under_way.clear()

    def lose_some(self):
        """As when its sender's socket is closed: a send that has returned may never arrive."""
        for _ in range(self._scheduler.random.randint(0, len(self._under_way))):
            self._under_way.pop()

    def _arrive(self):
        if not self._under_way:
            return
        if self._is_open():
            self._deliver(self._under_way.popleft())
        else:
            self._scheduler.after(0.5, self._arrive)


class Executor:
    """In place of a `ThreadPoolExecutor` with one thread."""

    def __init__(self, process):
        self._process, self._queue = process, deque()

    def submit(self, work, *arguments):
        self._queue.append(future := Future(self._process, work, arguments))
        if len(self._queue) == 1:
            self._process.spawn(self._work)
        return future

    def shutdown(self, wait):
        self._process.wait(lambda: not (wait and self._queue))

    def _work(self):
        while self._queue:
            self._queue[0].run()
            self._queue.popleft()
            self._process.wake_soon()


class Future:
    def __init__(self, process, work, arguments):
        self._process, self._work, self._arguments = process, work, arguments
        self._is_done, self._result, self._error = False, None, None

    def run(self):
        try:
            self._result = self._work(*self._arguments)
        except Exception as error:
            self._error = error
        self._is_done = True

    def done(self):
        return self._is_done

    def result(self):
        self._process.wait(self.done)
        if self._error:
            raise self._error
        return self._result
