"""Rank 0's extra duty: joins the pure coordinator to the store, the callbacks and the outside."""

import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from distsess.control.callbacks import Callbacks
from distsess.control.commands import Capture, Command, Commit, Regroup
from distsess.control.coordinator import Coordinator
from distsess.control.events import Committed, Event, Finished, Save, Started, without_rows
from distsess.control.result import Result
from distsess.control.roster import Seating, Summons
from distsess.control.weights import Weights
from distsess.store.snapshot import Snapshot
from distsess.store.writer import Writer
from distsess.worker.job import Job
from distsess.worker.notes import Handover, Notes


class Host(Protocol):
    """Whatever started this worker."""

    def show(self, event: Event) -> None:
        """Passes an event to the console."""

    def interruption(self) -> str | None:
        """Why the run must save and exit, once it must."""

    def wants_commit(self) -> bool:
        """True once for each warning that workers are about to be lost."""

    def summons(self) -> Summons | None:
        """The roster's, once it wants this group back."""

    def still_alive(self) -> None:
        """Called before each command, on every rank."""


class Leader:
    """It lasts from one group to the next. `model` has `Started`'s fields about that."""

    def __init__(
        self,
        job: Job,
        coordinator: Coordinator,
        writer: Writer,
        callbacks: Callbacks,
        host: Host,
        model: Callable[[], dict[str, Any]],
        conclude: Callable[[], None],
    ) -> None:
        self._coordinator, self._writer, self.conclude = coordinator, writer, conclude
        self._callbacks, self._host, self._model = callbacks, host, model
        self._config, self._recipe = job.plan.config.recorded(), job.recipe
        self._assets = job.task.assets
        self._landing: deque[Event] = deque()
        self._recorded: int | None = None
        """The number of the last command whose outcome the coordinator has."""
        self._callback_states: dict[str, Any] | None = None

    def start(self, seating: Seating, notes: Notes) -> None:
        """`notes` are those of the rank that got furthest, if the group has had another before."""
        coordinator, state = self._coordinator, self._coordinator.state
        is_new = self._recorded is None
        self._seating, self._told = seating, self._writer.committed
        events = []
        if notes.command and notes.changes and notes.commands != self._recorded:
            events = coordinator.record(notes.command, notes.outcome, notes.seconds)
        self._recorded = notes.commands
        coordinator.regroup(None)
        # Committing at once records this start, and proves the folder before any work is done.
        events += coordinator.request(Save())
        if seating.trains or is_new:  # callbacks hear of a start before anything else
            at = {"position": state.progress.position, "restarts": state.starts}
            details = {"workers": seating.size, **at, **self._model()}
            events.insert(0, coordinator.reporter.event(Started, **details))
            state.starts += 1
        self._announce(events)

    def next_command(self) -> tuple[Command, Handover | None]:
        coordinator, seating = self._coordinator, self._seating
        self._announce_commits()
        if reason := self._host.interruption():
            coordinator.interrupt(reason)
        elif self._host.wants_commit():
            self._announce(coordinator.request(Save()))
        if not seating.trains:
            coordinator.regroup(Regroup(to_rest=True))
        elif summons := self._host.summons():
            coordinator.regroup(Regroup(summons.to_rest))
        command = coordinator.next_command()
        if isinstance(command, Capture):
            self._writer.wait()  # the heir is about to give up its copy of the last one
        elif command == Regroup(to_rest=True):
            self._writer.wait()
            self._announce_commits()
        return command, self._handover() if seating.size > 1 else None

    def record(self, notes: Notes, outcome: object) -> None:
        assert notes.command
        self._recorded = notes.commands
        self._announce(self._coordinator.record(notes.command, outcome, notes.seconds))

    def _handover(self) -> Handover:
        coordinator, writer = self._coordinator, self._writer
        news = writer.history_from(self._told)
        self._told += len(news)
        if self._callback_states is None:
            self._callback_states = self._callbacks.state_dict()
        return Handover(
            pickle.dumps(coordinator.state),
            coordinator.loaded,
            self._callback_states,
            writer.snapshots,
            writer.committed,
            news,
            self._told,
        )

    def snapshot_of(self, weights: Weights) -> Snapshot:
        return Snapshot(weights, self._coordinator.state.progress, self._config, self._assets)

    def commit(self, command: Commit) -> None:
        path = self._writer.commit(
            replace(
                self._writer.manifest,
                status=command.state,
                reason=command.reason,
                config=self._config,
                recipe=self._recipe,
                state=self._coordinator.state,
                callbacks=self._callbacks.state_dict(),
            )
        )
        self._landing.append(self._coordinator.reporter.event(Committed, path=path))
        if command.state != "running":
            self._writer.wait()

    def finish(self, result: Result) -> None:
        event = self._coordinator.reporter.event(Finished, result=result)
        self._callbacks.deliver(event)

    def _announce_commits(self) -> None:
        self._announce([self._landing.popleft() for _ in range(self._writer.landed())])

    def _announce(self, events: list[Event]) -> None:
        """A callback's request may cause further events, which follow in turn."""
        queue = deque(events)
        while queue:
            event, self._callback_states = queue.popleft(), None
            self._host.show(without_rows(event))
            for request in self._callbacks.deliver(event):
                queue.extend(self._coordinator.request(request))
