"""The shards that a run found at its start. Its workers use these, whatever they would find."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Protocol, runtime_checkable

from distsess import cache
from distsess.errors import InputError
from distsess.formats.conversion import identify
from distsess.formats.lines import extension
from distsess.formats.shards import Shard, count_of, list_shards, some_of
from distsess.formats.text_cache import Tokenised


class Inventory:
    def __init__(self) -> None:
        self.entries: dict[str, list[Shard]] = {}
        self._checksums: dict[tuple[str, str], int] = {}

    def shards(self, entry: str) -> list[Shard]:
        """Of a file, folder or glob, which is looked at only once."""
        if entry not in self.entries:
            self.entries[entry] = list_shards(entry)
        return self.entries[entry]

    def note_tokens(self, shards: Sequence[Tokenised], use: str) -> bool:
        """Whether any is new. A node with a cache of its own must arrive at the noted ones."""
        known = len(self._checksums)
        for shard in shards:
            source, checksum = shard.conversion.shard, shard.summary.checksum
            if self._checksums.setdefault((source.uri, use), checksum) != checksum:
                raise InputError(
                    f"{source.uri}: it gives other tokens here than where the run was started, "
                    "as another version of a tokenizer would. Install the same ones on every node."
                )
        return len(self._checksums) > known

    def identity(self, entry: str) -> str:
        """Its shards' contents and order, in a few words however many they are."""
        identify(shards := self.shards(entry))
        if len(shards) == 1:
            return f"sha256 {shards[0].digest}"
        contents = json.dumps([[shard.digest, extension(shard.uri)] for shard in shards])
        identity = f"{count_of(shards)}, sha256 {sha256(contents.encode()).hexdigest()}"
        listing = json.dumps([[shard.name, shard.digest] for shard in shards])

        def write(folder: Path) -> None:
            (folder / "shards.json").write_text(listing)

        with suppress(cache.UnwritableError):  # it only improves a message
            cache.cached("listings", identity, write)
        return identity


@runtime_checkable
class ReadsShards(Protocol):
    """A task whose files may be folders and globs."""

    inventory: Inventory | None

    def take_inventory(self) -> None:
        """Looks at its files afresh, and from then on keeps to what it found."""


def shard_changes(old: str, new: str) -> Iterator[str]:
    """How two identities differ, as far as the cache still knows their shards."""

    def read(folder: Path) -> dict[str, str]:
        return dict(json.loads((folder / "shards.json").read_text()))

    before, now = cache.look_up("listings", old, read), cache.look_up("listings", new, read)
    if not (before and now):
        return
    if sorted(before.values()) == sorted(now.values()):
        pairs = zip(now.items(), before.values(), strict=True)
        moved = [name for (name, digest), former in pairs if digest != former]
        yield f"in another order: {some_of(moved)}" if moved else "named as another format"
        return
    known, kept = set(before.values()), set(now.values())
    if len(known) < len(before) or len(kept) < len(now):  # among copies, only names tell
        known = kept = set()
    changes = {
        "added": [name for name in now.keys() - before.keys() if now[name] not in known],
        "removed": [name for name in before.keys() - now.keys() if before[name] not in kept],
        "changed": [name for name in now.keys() & before.keys() if now[name] != before[name]],
    }
    yield from (f"{how}: {some_of(names)}" for how, names in changes.items() if names)
