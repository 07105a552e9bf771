"""Deletes commits beyond `checkpoint.keep`, and whatever no kept commit names."""

import logging
from contextlib import suppress
from typing import Literal

from distsess.store.folder import Folder, StorageError
from distsess.store.lease import Attempt
from distsess.store.manifest import DamageError, Manifest, Stamp, list_commits, read_manifest
from distsess.store.recovery import Recovered


class Retention:
    def __init__(
        self, folder: Folder, attempt: Attempt, last: Recovered, keep: int | Literal["all"]
    ) -> None:
        self._folder, self._keep = folder.hasty, keep
        self._attempt, self._warned = Attempt(folder.hasty, attempt.number), False
        self._commits: dict[Stamp, tuple[str, set[str]]] = {}
        for stamp in list_commits(folder) if keep != "all" else ():
            with suppress(DamageError):
                manifest = read_manifest(folder, stamp)
                # One that got further than the recovered one is damaged, and must not count.
                if manifest.state.spent.updates <= last.manifest.state.spent.updates:
                    self._remember(stamp, manifest)

    def apply(self, newest: Stamp, manifest: Manifest, written: set[str]) -> None:
        """`written` are the files that were stored since the commit before."""
        try:
            if self._keep == "all":
                self._delete(written - manifest.names)
            else:
                self._delete_all_but(self._needed(newest, manifest, self._keep), newest)
        except StorageError as error:  # the commit itself is stored, and the next one tries again
            if not self._warned:
                logging.getLogger("distsess").warning("Old commits stay for now: %s", error)
            self._warned = True

    def _needed(self, newest: Stamp, manifest: Manifest, keep: int) -> set[str]:
        self._remember(newest, manifest)
        kept: dict[str, Stamp] = {}
        for stamp in sorted(self._commits, reverse=True):
            current = self._commits[stamp][0]
            if len(kept) < keep and (current or stamp == newest):
                kept.setdefault(current, stamp)
        self._commits = {stamp: self._commits[stamp] for stamp in kept.values()}
        return {name for _, names in self._commits.values() for name in names}

    def _delete_all_but(self, needed: set[str], newest: Stamp) -> None:
        # Manifests go first, so that a kill here leaves none whose files are gone.
        for directory in ("commits", "snapshots", "history"):
            stamps = {name: Stamp.of(name) for name in self._folder.names(directory)}
            self._delete({name for name, at in stamps.items() if at and at <= newest} - needed)

    def _delete(self, names: set[str]) -> None:
        for name in sorted(names):
            self._attempt.check()
            self._folder.delete(name)

    def _remember(self, stamp: Stamp, manifest: Manifest) -> None:
        current = manifest.snapshots.get("current")
        names = {stamp.manifest, *manifest.names}
        self._commits[stamp] = (current.index.name if current else "", names)
