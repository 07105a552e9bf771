"""Stores snapshots and commits in the background, in order."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Literal, Self

from distsess.control.events import Event
from distsess.store import SAVING
from distsess.store.folder import StorageError
from distsess.store.history import RECORDED, decode_events, encode_event, now
from distsess.store.journal import Journal, stored
from distsess.store.lease import Attempt
from distsess.store.manifest import Manifest, Stamp, StoredSnapshot, encode_manifest
from distsess.store.pieces import Peers, write_together
from distsess.store.reader import Reader
from distsess.store.recovery import Recovered
from distsess.store.retention import Retention
from distsess.store.snapshot import Snapshot


class Writer:
    def __init__(
        self,
        attempt: Attempt,
        last: Recovered,
        reader: Reader,
        keep: int | Literal["all"],
        peers: Peers,
    ) -> None:
        folder = attempt.folder
        self._folder, self._attempt, self._peers = folder, attempt, peers
        self._next = Stamp(attempt.number, last.stamp.commit + 1)
        self._retention = Retention(folder, attempt, last, keep)
        chunks = [(file, reader.whole(file)) for file in last.manifest.history]
        self._history = bytearray().join(data for _, data in chunks)
        self._ends = deque([len(self._history)])
        """Where it ends in the last commit that has landed, and in each one after that."""
        self._thread = ThreadPoolExecutor(1, "distsess-commit")
        self._in_flight: deque[Future[Manifest | None]] = deque()
        self._landed = 0
        self.manifest = last.manifest
        """The last commit that is known to be stored."""

        # These two belong to the thread while anything is in flight.
        self._journal = Journal(chunks)
        self._snapshots = {
            key: (snapshot := last.manifest.snapshots[role], reader.index(snapshot))
            for role, key in last.manifest.state.snapshots.items()
        }

    def history(self) -> list[Event]:
        return decode_events(bytes(self._history))

    @property
    def committed(self) -> int:
        """Bytes of the history that are known to be stored."""
        return self._ends[0]

    def history_from(self, offset: int) -> bytes:
        return bytes(self._history[offset:])

    @property
    def snapshots(self) -> dict[int, StoredSnapshot]:
        """Those that have been written so far, by key."""
        return {key: snapshot for key, (snapshot, _) in self._snapshots.copy().items()}

    def inherit(
        self, snapshots: Mapping[int, StoredSnapshot], offset: int, history: bytes, reader: Reader
    ) -> bool:
        """Takes on what another writer had not committed. False if the last commit is not its."""
        if offset > len(self._history) or not history.startswith(self.history_from(offset)):
            return False
        self._history[offset:] = history
        for key, snapshot in snapshots.items():
            reader.glance(snapshot)
            self._snapshots[key] = snapshot, reader.index(snapshot)
        return True

    def note(self, event: Event) -> None:
        """A callback: adds to the history that the next commit stores."""
        if isinstance(event, RECORDED):
            self._history += encode_event(event)

    def store(self, key: int, snapshot: Snapshot) -> None:
        """Starts to write it. It is deleted again unless the next commit names it."""
        # In a box that the thread empties, so that the memory is free once the write has ended.
        self._submit(partial(self._write_snapshot, self._next, key, [snapshot]))

    def snapshot(self, key: int) -> StoredSnapshot | None:
        self.wait()
        return self._snapshots[key][0] if key in self._snapshots else None

    def commit(self, manifest: Manifest) -> str:
        """Starts to store `manifest`, with the snapshots that its state names. Returns its path."""
        while len(self._in_flight) > 1:
            self._collect()
        stamp, self._next = self._next, replace(self._next, commit=self._next.commit + 1)
        news = self.history_from(self._ends[-1])
        self._ends.append(len(self._history))
        self._submit(partial(self._write_commit, stamp, copy.deepcopy(manifest), news))
        return self._folder.display(stamp.manifest)

    def landed(self) -> int:
        """Commits stored since the last call. Raises what a background write raised."""
        while self._in_flight and self._in_flight[0].done():
            self._collect()
        count, self._landed = self._landed, 0
        return count

    def wait(self) -> None:
        while self._in_flight:
            self._collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._thread.shutdown(wait=not isinstance(error, KeyboardInterrupt))

    def _submit(self, work: Callable[[], Manifest | None]) -> None:
        before = self._in_flight[-1] if self._in_flight else None
        self._in_flight.append(self._thread.submit(_after, before, work))

    def _collect(self) -> None:
        try:
            manifest = self._in_flight.popleft().result()
        except StorageError as error:
            raise StorageError(f"{error}. The last commit is whole.") from None
        if manifest:
            self.manifest, self._landed = manifest, self._landed + 1
            self._ends.popleft()

    def _write_snapshot(self, stamp: Stamp, key: int, box: list[Snapshot]) -> None:
        self._attempt.check()
        snapshot, stem = box.pop(), stamp.snapshot(key)
        earlier = [index for _, index in self._snapshots.values()]
        index = write_together(self._peers, self._folder, snapshot.arrays(), (stem, earlier))
        file = stored(self._folder, f"{stem}.json", index.encode())
        digest = None if index.is_sharded else snapshot.weights.sha256()
        written = StoredSnapshot(file, list(index.files), digest)
        self._snapshots[key] = written, index

    def _write_commit(self, stamp: Stamp, manifest: Manifest, news: bytes) -> Manifest:
        self._attempt.check()
        keys = manifest.state.snapshots
        snapshots = {role: self._snapshots[key][0] for role, key in keys.items()}
        last = snapshots.get("current")
        if manifest.status == "finished" and last and not last.weights_sha256:
            digest = Reader(self._folder).stream(last, ("model",)).weights.sha256()
            snapshots["current"] = replace(last, weights_sha256=digest)
        manifest = replace(
            manifest,
            snapshots=snapshots,
            history=self._journal.append(self._folder, stamp.history, news),
            at=now(),
        )
        self._attempt.check()
        self._folder.write(stamp.manifest, encode_manifest(manifest))
        held = (name for snapshot, _ in self._snapshots.values() for name in snapshot.names)
        written = {name for name in held if Stamp.of(name) == stamp}
        # Only what this commit names is safe from retention, and so only that may be shared.
        self._snapshots = {key: self._snapshots[key] for key in keys.values()}
        self._retention.apply(stamp, manifest, written)
        return manifest


def _after(
    before: Future[Manifest | None] | None, work: Callable[[], Manifest | None]
) -> Manifest | None:
    if before:
        before.result()  # nothing is written after a failure
    SAVING.set()
    try:
        return work()
    finally:
        SAVING.clear()
