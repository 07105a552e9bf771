"""Finds the newest commit that is whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from distsess.store.folder import Folder
from distsess.store.manifest import (
    DamageError,
    Manifest,
    Stamp,
    StoredFile,
    StoredSnapshot,
    list_commits,
    read_manifest,
)
from distsess.store.reader import Reader

Examine = Callable[[str, StoredSnapshot], object]
"""Takes a snapshot with its role, and raises `DamageError` for what it finds."""


@dataclass(frozen=True)
class Recovered:
    stamp: Stamp
    manifest: Manifest
    problems: list[str]
    """What is wrong with each newer commit."""
    losses: list[str] = field(default_factory=list)
    """What `manifest` does without, because no commit was whole."""

    @property
    def warnings(self) -> list[str]:
        return [f"Falling back to an older commit: {each}" for each in self.problems] + self.losses


def recover(
    folder: Folder,
    roles: tuple[str, ...] | None = None,
    examine: Examine | None = None,
    across_amendments: bool = True,
) -> Recovered | None:
    """The newest commit whose files verify: all of them, or only the snapshots in `roles`.

    Asked for all, it settles for an intact current state where no commit is whole. None means that
    no run was ever started here. Damage never looks like that: it raises. `examine` takes the
    place of checking every byte of a snapshot.
    """
    while True:
        stamps = list_commits(folder)
        try:
            return _Search(folder, stamps, examine).newest_intact(roles, across_amendments)
        except DamageError:
            if list_commits(folder) == stamps:  # otherwise a live writer moved on meanwhile
                raise


class _Search:
    def __init__(self, folder: Folder, stamps: list[Stamp], examine: Examine | None) -> None:
        self._folder, self._stamps, self._reader = folder, stamps, Reader(folder)
        self._examine = examine or (lambda _, snapshot: self._reader.check(snapshot))
        self._faults: dict[StoredFile, str | None] = {}  # commits share files

    def newest_intact(
        self, roles: tuple[str, ...] | None, across_amendments: bool
    ) -> Recovered | None:
        amended_at, remedy = None, "pass --fresh to set the run aside"
        folder, problems, usable = self._folder, [], None
        for stamp in self._stamps:
            try:
                manifest = read_manifest(folder, stamp)
            except DamageError as error:
                problems.append(str(error))
                continue
            if problems and not manifest.snapshots:
                continue  # falling back to before the first update would be starting afresh
            if amended_at not in (None, manifest.state.amended_at) and not across_amendments:
                remedy = f"pass --amend to go on from before the amendment, or {remedy}"
                break
            amended_at = manifest.state.amended_at
            faults = self._faults_in(manifest, manifest.snapshots if roles is None else roles)
            faults += self._faults_in_history(manifest) if roles is None else []
            if not faults and usable and manifest.recipe != usable.manifest.recipe:
                break  # training again from before an amendment would give another run
            if not faults:
                return Recovered(stamp, manifest, self._with_lost_manifests(problems, roles))
            goes_on = roles is None and not usable and "current" in manifest.snapshots
            if goes_on and not self._faults_in(manifest, ["current"]):
                usable = Recovered(stamp, manifest, self._with_lost_manifests(problems, roles))
            problems += faults
        if usable and list_commits(folder) == self._stamps:
            return self._without_lost_files(usable)
        if problems := problems or _lost_manifests(folder, self._stamps):
            if roles and "current" not in roles:
                remedy = "train again, which goes on from the current state if that is intact"
            listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
            raise DamageError(
                f"no commit in {folder.display()} is intact, and nothing was deleted. Restore "
                f"these files, or {remedy}:{listed}"
            )
        return None

    def _faults_in(self, manifest: Manifest, roles: Iterable[str]) -> list[str]:
        snapshots = {role: manifest.snapshots[role] for role in roles if role in manifest.snapshots}
        faults = (self._fault(s.index, partial(self._examine, r, s)) for r, s in snapshots.items())
        return list(filter(None, faults))

    def _faults_in_history(self, manifest: Manifest) -> list[str]:
        faults = (self._fault(file, partial(self._reader.whole, file)) for file in manifest.history)
        return list(filter(None, faults))

    def _fault(self, file: StoredFile, check: Callable[[], object]) -> str | None:
        if file not in self._faults:
            try:
                check()
                self._faults[file] = None
            except DamageError as error:
                self._faults[file] = str(error)
        return self._faults[file]

    def _with_lost_manifests(self, problems: list[str], roles: tuple[str, ...] | None) -> list[str]:
        lost = _lost_manifests(self._folder, self._stamps) if roles is None else []
        return list(dict.fromkeys(lost + problems))

    def _without_lost_files(self, found: Recovered) -> Recovered:
        manifest, state, losses = found.manifest, found.manifest.state, []
        for fault in self._faults_in(manifest, ["candidate"]):
            assert state.candidate
            at, value = state.candidate.progress, state.candidate.value
            losses.append(
                f"The candidate of epoch {at.epoch}, update {at.update}"
                f"{'' if value is None else f' (validation {value:.6g})'} is lost: {fault}. "
                "The run goes on from its current state, and its next verdict names a new one."
            )
            state = replace(state, candidate=None, misses=0, judged=0, test=None)
        for fault in self._faults_in(manifest, ["centre"]):
            losses.append(f"The validation window that had begun is lost: {fault}.")
            state = replace(state, window=None)
        losses += [f"History is lost: {fault}." for fault in self._faults_in_history(manifest)]
        manifest = replace(
            manifest,
            status="running",
            state=state,
            snapshots={role: manifest.snapshots[role] for role in state.snapshots},
            history=[file for file in manifest.history if not self._faults[file]],
        )
        return replace(found, manifest=manifest, losses=losses)


def _lost_manifests(folder: Folder, stamps: list[Stamp]) -> list[str]:
    # A snapshot is written ahead of its commit, and the history just before it.
    names = folder.names("history") + ([] if stamps else folder.names("snapshots"))
    written = {Stamp.of(name) for name in names}
    return [
        f"{folder.display(stamp.manifest)} is missing (lost, or its write was cut short)"
        for stamp in sorted(filter(None, written), reverse=True)
        if not stamps or stamp > stamps[0]
    ]
