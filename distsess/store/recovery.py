"""Finds the newest commit that is whole, and reads files only after checking them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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

    None means that no run was ever started here. Damage never looks like that: it raises.
    """
    while True:
        stamps = list_commits(folder)
        try:
            return _newest_intact(folder, stamps, roles)
        except DamageError:
            if list_commits(folder) == stamps:  # otherwise a live writer moved on meanwhile
                raise


def _newest_intact(
    folder: Folder, stamps: list[Stamp], roles: tuple[str, ...] | None
) -> Recovered | None:
    problems: list[str] = []
    for stamp in stamps:
        try:
            manifest = read_manifest(folder, stamp)
            if problems and not manifest.snapshots:
                continue  # falling back to before the first update would be starting afresh
            chosen = [each for role, each in manifest.snapshots.items() if role in (roles or ())]
            needed = [file for each in chosen for file in each.files]
            for file in manifest.files if roles is None else needed:
                with verified(folder, file):
                    pass
        except DamageError as error:
            problems.append(str(error))
        else:
            lost = _lost_manifests(folder, stamps) if roles is None else []
            return Recovered(stamp, manifest, list(dict.fromkeys(lost + problems)))
    if problems := problems or _lost_manifests(folder, stamps):
        listed = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems))
        raise DamageError(
            f"no commit in {folder.display()} is intact, and nothing was deleted. Restore these "
            f"files, or pass --fresh to set the run aside:{listed}"
        )
    return None


def _lost_manifests(folder: Folder, stamps: list[Stamp]) -> list[str]:
    written = {Stamp.of(name) for name in folder.names("snapshots") + folder.names("history")}
    return [
        f"{folder.display(stamp.manifest)} is missing (lost, or its write was cut short)"
        for stamp in sorted(filter(None, written), reverse=True)
        if not stamps or stamp > stamps[0]
    ]
