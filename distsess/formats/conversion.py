"""Turns each shard into an entry of the cache, once for each content, wherever that runs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, TypeVar

from distsess import cache, files
from distsess.errors import InputError
from distsess.formats.parallel import run_each
from distsess.formats.progress import ShardProgress
from distsess.formats.shards import Shard

T = TypeVar("T")
_FILES_HASHED_AT_ONCE = 8
_TRIES = 3
"""An entry may be found damaged, and another process that saw the damage may remove the new one."""


@dataclass(frozen=True)
class Conversion(Generic[T]):
    shard: Shard
    kind: str
    settings: str
    """Stands for all that the entry depends on beside the shard's content."""
    write: Callable[[Path], None]
    read: Callable[[Path], T]
    """Raises `ValueError` for a damaged entry."""

    @property
    def key(self) -> Any:
        return [self.shard.digest, self.settings]

    @property
    def entry(self) -> Path:
        return cache.entry_of(self.kind, self.key)

    def look_up(self) -> T | None:
        return cache.look_up(self.kind, self.key, self.read) if self.shard.digest else None

    def run(self) -> tuple[str, T]:
        """The shard's digest, and what its entry holds. One download serves both."""
        with files.downloading_briefly(self.shard.uri):
            digest = _digest_of(self.shard)
            for _ in range(_TRIES):
                cache.cached(self.kind, self.key, self._write_checked)
                if (found := self.look_up()) is not None:
                    return digest, found
        raise InputError(
            f"{self.entry} is damaged and cannot be replaced; set DISTSESS_CACHE to another folder"
        )

    def _write_checked(self, folder: Path) -> None:
        """An entry is named by content, so one made from other bytes would mislead every run."""
        if not self.shard.size:
            self.write(folder)
            return
        path = files.local_copy(self.shard.uri)
        stamp = files.stamp_of(path)
        if files.sha256_of(path) == self.shard.digest:
            self.write(folder)
            if files.stamp_of(path) == stamp:
                return
        raise InputError(
            f"{self.shard.uri}: this is not the content that the run found there at its start"
        )


def convert(conversions: Sequence[Conversion[T]], doing: str) -> Iterator[tuple[int, T]]:
    """Each one's index and result, in no set order. Every shard then has its digest."""
    identify([each.shard for each in conversions], download=False)
    missing = []
    for index, each in enumerate(conversions):
        if (found := each.look_up()) is None:
            missing.append(index)
        else:
            yield index, found
    calls = [conversions[index].run for index in missing]
    shards = [conversions[index].shard for index in missing]
    elsewhere = False
    with closing(run_each(calls, shards, doing)) as results:
        for at, (digest, found) in results:
            if not shards[at].digest:
                shards[at].digest = files.remembered_digest(shards[at].stamp, partial(str, digest))
            elsewhere |= not conversions[missing[at]].entry.exists()
            yield missing[at], found
    if elsewhere:
        logging.getLogger("distsess").warning(
            "The cluster's nodes do not share the cache in %s, so each will tokenise every shard "
            "for itself. Set DISTSESS_CACHE to one shared folder on all of them.",
            cache.cache_folder(),
        )


def identify(shards: Sequence[Shard], download: bool = True) -> None:
    """Gives them their digests. Local ones are hashed here, since a path may differ elsewhere."""
    for shard in shards:
        shard.digest = shard.digest or files.known_digest(shard.stamp)
    unknown = [s for s in shards if not s.digest and (download or not files.is_remote(s.uri))]
    progress = ShardProgress("Hashing", [shard.size for shard in unknown])

    def hash_one(shard: Shard) -> None:
        with files.downloading_briefly(shard.uri):
            _digest_of(shard)

    threads = ThreadPoolExecutor(_FILES_HASHED_AT_ONCE)
    try:
        for index, _ in enumerate((threads.map if len(unknown) > 1 else map)(hash_one, unknown)):
            progress.finish(index)
    finally:
        threads.shutdown(cancel_futures=True)


def _digest_of(shard: Shard) -> str:
    def compute() -> str:
        """One that was empty when it was listed stays so, though it may since have been filled."""
        return files.sha256_of(files.local_copy(shard.uri)) if shard.size else sha256().hexdigest()

    shard.digest = shard.digest or files.remembered_digest(shard.stamp, compute)
    return shard.digest
