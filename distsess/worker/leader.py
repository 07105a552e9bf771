"""Rank 0's extra duty: joins the pure coordinator to the store, the callbacks and the outside."""

from collections import deque
from dataclasses import replace
from typing import Any, Protocol

from distsess.control.callbacks import Callbacks
from distsess.control.commands import Command, Commit
from distsess.control.coordinator import Coordinator
from distsess.control.events import Committed, Event, Finished, Save, Started, without_rows
from distsess.control.result import Result
from distsess.control.weights import Weights
from distsess.store.snapshot import Snapshot
from distsess.store.writer import Writer


class Host(Protocol):
    """Whatever started this worker."""

    def show(self, event: Event) -> None:
        """Passes an event to the console."""

    def interruption(self) -> str | None:
        """Why the run must save and exit, once it must."""

    def wants_commit(self) -> bool:
        """True once for each warning that workers are about to be lost."""

    def still_alive(self) -> None:
        """Called before each command, on every rank."""


class Leader:
    def __init__(
        self,
        coordinator: Coordinator,
        writer: Writer,
        callbacks: Callbacks,
        host: Host,
        assets: dict[str, Any],
        recipe: dict[str, Any],
    ) -> None:
        self._coordinator, self._writer = coordinator, writer
        self._callbacks, self._host, self._assets = callbacks, host, assets
        self._config, self._recipe = coordinator.plan.config.recorded(), recipe
        self._landing: deque[Event] = deque()
        callbacks.load_state_dict(writer.manifest.callbacks)

    def start(self, workers: int, device: str, parameters: int, frozen: int) -> None:
        coordinator, state = self._coordinator, self._coordinator.state
        # Committing at once records this start, and proves the folder before any work is done.
        settled = coordinator.request(Save())
        started = coordinator.reporter.event(
            Started,
            position=state.progress.position,
            workers=workers,
            device=device,
            parameters=parameters,
            restarts=state.starts,
            frozen=frozen,
        )
        state.starts += 1
        self._announce([started, *settled])

    def next_command(self) -> Command:
        self._announce_commits()
        if reason := self._host.interruption():
            self._coordinator.interrupt(reason)
        elif self._host.wants_commit():
            self._announce(self._coordinator.request(Save()))
        return self._coordinator.next_command()

    def record(self, command: Command, outcome: object, seconds: float) -> None:
        self._announce(self._coordinator.record(command, outcome, seconds))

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
            event = queue.popleft()
            self._host.show(without_rows(event))
            for request in self._callbacks.deliver(event):
                queue.extend(self._coordinator.request(request))
