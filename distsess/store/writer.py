"""Commits in the background, one at a time, and deletes what no kept commit needs."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

from distsess.control.events import Event
from distsess.control.weights import Weights
from distsess.store import SAVING
from distsess.store.folder import Folder, StorageError
from distsess.store.history import RECORDED, decode_events, encode_event
from distsess.store.lease import Attempt
from distsess.store.manifest import Manifest, Stamp, StoredFile, StoredSnapshot, encode_manifest
from distsess.store.recovery import Recovered, read_history, verified
from distsess.store.retention import Retention
from distsess.store.snapshot import Snapshot, read_snapshot, write_snapshot


class Writer:
    def __init__(
        self, folder: Folder, attempt: Attempt, last: Recovered, keep: int | Literal["all"]
    ) -> None:
        self._folder, self._attempt = folder, attempt
        self._stamp = Stamp(attempt.number, last.stamp.commit)
        self._retention = Retention(folder, attempt, last, keep)
        self._history = [read_history(folder, last.manifest)]
        self._unsaved: dict[int, Snapshot] = {}
        self._thread = ThreadPoolExecutor(1, "distsess-commit")
        self._in_flight: Future[Manifest] | None = None
        self._landed = 0
        self.manifest = last.manifest
        """The last commit that is known to be stored."""

    def history(self) -> list[Event]:
        return decode_events(b"".join(self._history))

    def note(self, event: Event) -> None:
        """A callback: adds to the history that the next commit stores."""
        if isinstance(event, RECORDED):
            self._history.append(encode_event(event))

    def hold(self, key: int, snapshot: Snapshot) -> None:
        """Keeps it in memory. It is written only if a commit names it."""
        self._unsaved[key] = snapshot

    def weights(self, key: int) -> Weights:
        if key in self._unsaved:
            return self._unsaved[key].weights
        self.wait()
        (file,) = self._stored(self.manifest)[key].files
        with verified(self._folder, file) as path:
            return read_snapshot(path).weights

    def commit(self, manifest: Manifest) -> str:
        """Starts to store `manifest` and the snapshots that it needs. Returns its path."""
        self.wait()
        self._stamp = replace(self._stamp, commit=self._stamp.commit + 1)
        self._history = [b"".join(self._history)]
        unsaved, self._unsaved = self._unsaved, {}
        work = partial(self._write, self._stamp, copy.deepcopy(manifest), unsaved, self._history[0])
        self._in_flight = self._thread.submit(_flagged, work)
        return self._folder.display(self._stamp.manifest)

    def landed(self) -> int:
        """Commits stored since the last call. Raises what a background write raised."""
        if self._in_flight and self._in_flight.done():
            self.wait()
        count, self._landed = self._landed, 0
        return count

    def wait(self) -> None:
        if in_flight := self._in_flight:
            self._in_flight = None
            try:
                self.manifest = in_flight.result()
            except StorageError as error:
                raise StorageError(f"{error}. The last commit is whole.") from None
            self._landed += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._thread.shutdown(wait=not isinstance(error, KeyboardInterrupt))

    def _write(
        self, stamp: Stamp, manifest: Manifest, unsaved: dict[int, Snapshot], history: bytes
    ) -> Manifest:
        self._attempt.check()
        stored = self._stored(self.manifest)
        for key in sorted(set(manifest.state.snapshots.values()) - stored.keys()):
            write = partial(write_snapshot, snapshot=unsaved[key])
            file = self._publish(f"snapshots/update{key}-{stamp}.h5", write)
            stored[key] = StoredSnapshot([file], unsaved[key].weights.sha256())
        manifest = replace(
            manifest,
            snapshots={role: stored[key] for role, key in manifest.state.snapshots.items()},
            history=[self._publish(stamp.history, lambda to: to.write_bytes(history))],
        )
        self._attempt.check()
        self._folder.write(stamp.manifest, encode_manifest(manifest))
        self._retention.apply(stamp, manifest)
        return manifest

    def _publish(self, name: str, fill: Callable[[Path], object]) -> StoredFile:
        return StoredFile(name, self._folder.publish(name, fill))

    @staticmethod
    def _stored(manifest: Manifest) -> dict[int, StoredSnapshot]:
        return {key: manifest.snapshots[role] for role, key in manifest.state.snapshots.items()}


def _flagged(work: Callable[[], Manifest]) -> Manifest:
    SAVING.set()
    try:
        return work()
    finally:
        SAVING.clear()
