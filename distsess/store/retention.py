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

    def apply(self, newest: Stamp, manifest: Manifest) -> None:
        if self._keep == "all":
            return
        self._remember(newest, manifest)
        kept: dict[str, Stamp] = {}
        for stamp in sorted(self._commits, reverse=True):
            current = self._commits[stamp][0]
            if len(kept) < self._keep and (current or stamp == newest):
                kept.setdefault(current, stamp)
        self._commits = {stamp: self._commits[stamp] for stamp in kept.values()}
        try:
            self._delete_all_but({n for _, names in self._commits.values() for n in names}, newest)
        except StorageError as error:  # the commit itself is stored, and the next one tries again
            if not self._warned:
                logging.getLogger("distsess").warning("Old commits stay for now: %s", error)
            self._warned = True

    def _delete_all_but(self, needed: set[str], newest: Stamp) -> None:
        # Manifests go first, so that a kill here leaves none whose files are gone.
        for directory in ("commits", "snapshots", "history"):
            for name in self._folder.names(directory):
                written = Stamp.of(name)
                if written and written <= newest and name not in needed:
                    self._attempt.check()
                    self._folder.delete(name)

    def _remember(self, stamp: Stamp, manifest: Manifest) -> None:
        current = manifest.snapshots.get("current")
        names = {stamp.manifest, *(file.name for file in manifest.files)}
        self._commits[stamp] = (current.files[0].name if current else "", names)
