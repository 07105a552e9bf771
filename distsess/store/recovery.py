"""Finds the newest commit that is whole, and reads files only after checking them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from distsess.files import sha256_of
from distsess.store.folder import Folder
from distsess.store.manifest import (
    DamageError,
    Manifest,
    Stamp,
    StoredFile,
    list_commits,
    read_manifest,
)


@dataclass(frozen=True)
class Recovered:
    stamp: Stamp
    manifest: Manifest
    problems: list[str]
    """What is wrong with each newer commit."""
    losses: list[str] = field(default_factory=list)
    """What `manifest` does without, because no commit was whole."""


@contextmanager
def verified(folder: Folder, file: StoredFile) -> Iterator[Path]:
    """A local path with exactly the bytes that were committed."""
    with folder.fetched(file.name) as path:
        try:
            digest = sha256_of(path)
        except FileNotFoundError:
            raise DamageError(f"{folder.display(file.name)} is missing") from None
        if digest != file.sha256:
            raise DamageError(f"{folder.display(file.name)} is damaged")
        yield path


def read_history(folder: Folder, manifest: Manifest) -> bytes:
    chunks = []
    for file in manifest.history:
        with verified(folder, file) as path:
            chunks.append(path.read_bytes())
    return b"".join(chunks)


def recover(folder: Folder, roles: tuple[str, ...] | None = None) -> Recovered | None:
    """The newest commit whose files verify: all of them, or only the snapshots in `roles`.

    Asked for all, it settles for an intact current state where no commit is whole. None means that
    no run was ever started here. Damage never looks like that: it raises.
    """
    while True:
        stamps = list_commits(folder)
        try:
            return _Search(folder, stamps).newest_intact(roles)
        except DamageError:
            if list_commits(folder) == stamps:  # otherwise a live writer moved on meanwhile
                raise


class _Search:
    def __init__(self, folder: Folder, stamps: list[Stamp]) -> None:
        self._folder, self._stamps = folder, stamps
        self._faults: dict[StoredFile, str | None] = {}  # commits share files

    def newest_intact(self, roles: tuple[str, ...] | None) -> Recovered | None:
        folder, problems, usable = self._folder, [], None
        for stamp in self._stamps:
            try:
                manifest = read_manifest(folder, stamp)
            except DamageError as error:
                problems.append(str(error))
                continue
            if problems and not manifest.snapshots:
                continue  # falling back to before the first update would be starting afresh
            faults = self._faults_in(manifest.files if roles is None else manifest.files_of(roles))
            if not faults and usable and manifest.recipe != usable.manifest.recipe:
                break  # training again from before an amendment would give another run
            if not faults:
                return Recovered(stamp, manifest, self._with_lost_manifests(problems, roles))
            current = manifest.files_of(["current"])
            if roles is None and not usable and current and not self._faults_in(current):
                usable = Recovered(stamp, manifest, self._with_lost_manifests(problems, roles))
            problems += faults
        if usable and list_commits(folder) == self._stamps:
            return self._without_lost_files(usable)
        if problems := problems or _lost_manifests(folder, self._stamps):
            remedy = "pass --fresh to set the run aside"
            if roles and "current" not in roles:
                remedy = "train again, which goes on from the current state if that is intact"
            listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
            raise DamageError(
                f"no commit in {folder.display()} is intact, and nothing was deleted. Restore "
                f"these files, or {remedy}:{listed}"
            )
        return None

    def _faults_in(self, files: Iterable[StoredFile]) -> list[str]:
        files = sorted(files, key=lambda file: file.name)
        for file in files:
            if file not in self._faults:
                try:
                    with verified(self._folder, file):
                        self._faults[file] = None
                except DamageError as error:
                    self._faults[file] = str(error)
        return [fault for file in files if (fault := self._faults[file])]

    def _with_lost_manifests(self, problems: list[str], roles: tuple[str, ...] | None) -> list[str]:
        lost = _lost_manifests(self._folder, self._stamps) if roles is None else []
        return list(dict.fromkeys(lost + problems))

    def _without_lost_files(self, found: Recovered) -> Recovered:
        manifest, state, losses = found.manifest, found.manifest.state, []
        for fault in self._faults_in(manifest.files_of(["candidate"])):
            assert state.candidate
            at, value = state.candidate.progress, state.candidate.value
            losses.append(
                f"The candidate of epoch {at.epoch}, update {at.update}"
                f"{'' if value is None else f' (validation {value:.6g})'} is lost: {fault}. "
                "The run goes on from its current state, and its next verdict names a new one."
            )
            state = replace(state, candidate=None, misses=0, judged=0, test=None)
        for fault in self._faults_in(manifest.files_of(["centre"])):
            losses.append(f"The validation window that had begun is lost: {fault}.")
            state = replace(state, window=None)
        losses += [f"History is lost: {fault}." for fault in self._faults_in(manifest.history)]
        manifest = replace(
            manifest,
            status="running",
            state=state,
            snapshots={role: manifest.snapshots[role] for role in state.snapshots},
            history=[file for file in manifest.history if not self._faults[file]],
        )
        return replace(found, manifest=manifest, losses=losses)


def _lost_manifests(folder: Folder, stamps: list[Stamp]) -> list[str]:
    written = {Stamp.of(name) for name in folder.names("snapshots") + folder.names("history")}
    return [
        f"{folder.display(stamp.manifest)} is missing (lost, or its write was cut short)"
        for stamp in sorted(filter(None, written), reverse=True)
        if not stamps or stamp > stamps[0]
    ]
