"""The files that a path, folder or glob stands for, in one order on every machine and store."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from stat import S_ISREG
from typing import Any
from urllib.parse import quote, urlsplit

from distsess import files
from distsess.errors import InputError
from distsess.formats.lines import extension
from distsess.redaction import redact

JSON_LINES, PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_DATA = ("", ".txt", ".text", *JSON_LINES, *PARQUET)
_WILD = re.compile(r"[*?[]")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|(md5|sha\d+)sums)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|metadata|manifest)\.json|thumbs\.db|desktop\.ini"
    r"|.*\.(crc|md5|sha1|sha256)",
    re.IGNORECASE,
)
_FORMAT_INSIDE = re.compile(r"\.(jsonl?|ndjson|parquet)[-._]", re.IGNORECASE)
_LOG_OF_A_TABLE = re.compile(r"(^|/)(_delta_log|\.hoodie)/")
_MOST_NAMED = 5


@dataclass
class Shard:
    uri: str
    name: str
    """Its path below the folder, or below the fixed start of the glob."""
    size: int
    stamp: Any
    """Changes whenever its content does."""
    digest: str | None = None
    """Its SHA-256, once that is known."""


def list_shards(entry: str) -> list[Shard]:
    """A name that exists is never taken for a glob. No content is read."""
    try:
        search = _search_bucket(entry) if files.is_remote(entry) else _search_disk(entry)
    except OSError as error:
        raise InputError(f"{entry}: cannot be read: {error}") from None
    if isinstance(search, Shard):
        return [search]
    left_out = f"; left out as not data: {some_of(search.left_out)}" if search.left_out else ""
    if not search.found:
        problem = "no file matches" if search.pattern else "the folder holds no data"
        raise InputError(f"{entry}: {problem}{left_out}")
    shards = sorted(search.found, key=lambda shard: shard.name.split("/"))
    if not search.pattern or search.pattern[-1].endswith("*"):
        _check_kinds(entry, shards, search)
    _check_formats_show(entry, shards)
    span = shards[0].name if len(shards) == 1 else f"{shards[0].name} to {shards[-1].name}"
    tell(f"{entry}: {count_of(shards)}, {span}{left_out}")
    return shards


def tell(line: str, level: int = logging.INFO) -> None:
    """A loaded run reads corpora with no console, which would hide the secret of a URI."""
    logging.getLogger("distsess").log(level, "%s", redact(line))


def count_of(shards: Sequence[Any]) -> str:
    return f"{len(shards):,} shard{'s' * (len(shards) != 1)}"


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(sorted(names)[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _kind_of(shard: Shard) -> str:
    """Its extension, unless that is only a number or the like."""
    return suffix if re.fullmatch(r"\.[a-z]\w*", suffix := extension(shard.uri)) else ""


def _check_formats_show(entry: str, shards: list[Shard]) -> None:
    """Records in `a.jsonl-00001-of-00010` would be trained on as text, with all their syntax."""
    for shard in shards:
        name = shard.name.rpartition("/")[2]
        if _kind_of(shard) not in _DATA[1:] and (inside := _FORMAT_INSIDE.search(name)):
            raise InputError(
                f"{entry}: {shard.name} would be read as plain text. Rename the shards to end "
                f"in .{inside[1]} or .txt. Only .gz, .bz2 or .zst may follow that."
            )


def _check_kinds(entry: str, shards: list[Shard], search: "_Search") -> None:
    """Any file would pass for text, so a stray one must not be read with the rest."""
    kinds: dict[str, str] = {}
    for shard in shards:
        kinds.setdefault(_kind_of(shard), shard.name)
    if any(map(_LOG_OF_A_TABLE.search, search.left_out)):
        problem = "holds a Delta or Hudi table, whose files include deleted and replaced rows"
    elif len(kinds) > 1:
        problem = f"holds files of several kinds, such as {some_of(list(kinds.values()))}"
    elif not search.pattern and not kinds.keys() & set(_DATA):
        problem = f"{shards[0].name} is not named as text, JSON Lines or Parquet"
    else:
        return
    raise InputError(f"{entry}: {problem}. Name the shards with a glob, or with a list of globs.")


class _Search:
    """Sorts the paths below one folder. What `pattern` matches is taken with all that it holds."""

    def __init__(self, pattern: Sequence[str] = ()) -> None:
        self.pattern = pattern
        self.found: list[Shard] = []
        self.left_out: list[str] = []

    def wants(self, parts: Sequence[str], is_folder: bool) -> bool:
        reached = self._past_any_depth({0})
        for part in parts:
            reached = self._past_any_depth(set(self._after(reached, part)))
        matches = len(self.pattern) in reached
        if not (matches or (is_folder and reached)):
            return False
        about = not is_folder and _ABOUT_THE_DATA.fullmatch(parts[-1])
        if (about and parts[-1] not in self.pattern) or any(map(self._is_hidden, parts)):
            self.left_out.append("/".join(parts) + "/" * is_folder)
            return False
        return True

    def _after(self, reached: set[int], name: str) -> Iterator[int]:
        for at in reached:
            if at == len(self.pattern) or self.pattern[at] == "**":
                yield at
            elif name == self.pattern[at] or fnmatchcase(name, self.pattern[at]):
                yield at + 1

    def _past_any_depth(self, reached: set[int]) -> set[int]:
        for at, part in enumerate(self.pattern):
            if part == "**" and at in reached:
                reached.add(at + 1)
        return reached

    def _is_hidden(self, name: str) -> bool:
        asked_for = (part[0] == name[0] and fnmatchcase(name, part) for part in self.pattern)
        return name.startswith((".", "_")) and not any(asked_for)


def _split(path: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, ending in a slash unless empty, and the rest."""
    parts = path.split("/")
    fixed = list(takewhile(lambda part: not _WILD.search(part), parts))
    return "".join(f"{part}/" for part in fixed), [part for part in parts[len(fixed) :] if part]


def _search_disk(entry: str) -> Shard | _Search:
    if files.is_file(entry):
        return _on_disk(entry, Path(entry).name)
    exists = os.path.exists(files.absolute(entry))  # noqa: PTH110  # unlike Path's, it never raises
    folder, pattern = (f"{entry.rstrip('/')}/", []) if exists else _split(entry)
    if not (exists or pattern):
        raise InputError(f"{entry}: no such file")
    search = _Search(pattern)

    def walk(path: Path, parts: list[str], above: set[Path]) -> None:
        if (real := path.resolve()) in above:  # a link to a folder that is being read
            return
        with os.scandir(path) as listing:
            children = [(child.name, child.is_dir()) for child in listing]
        for child, is_folder in children:
            if search.wants(below := [*parts, child], is_folder):
                if is_folder:
                    walk(path / child, below, above | {real})
                else:
                    search.found.append(_on_disk(folder + "/".join(below), "/".join(below)))

    if (start := Path(files.absolute(folder))).exists():
        walk(start, [], set())
    return search


def _on_disk(uri: str, name: str) -> Shard:
    path = Path(files.absolute(uri))
    if not S_ISREG((stat := path.stat()).st_mode):
        raise InputError(f"{uri}: expected a regular file")
    return Shard(uri, name, stat.st_size, files.stamp_of(path))


def _search_bucket(entry: str) -> Shard | _Search:
    bucket, address = files.bucket_of(entry), urlsplit(entry)

    def shard(key: str, name: str, size: int, version: str) -> Shard:
        uri = entry if key == bucket.key else address._replace(path=f"/{quote(key)}").geturl()
        return Shard(uri, name, size, [bucket.name, key, size, version])

    try:
        if bucket.key:
            stat, name = bucket.stat(bucket.key), bucket.key.rpartition("/")[2]
            if stat.size or not bucket.first_key(f"{bucket.key}/"):  # else it marks a folder
                return shard(bucket.key, name, stat.size, stat.version)
    except FileNotFoundError:
        pass
    folder, pattern = f"{bucket.key}/".lstrip("/"), list[str]()
    if not bucket.first_key(folder):
        folder, pattern = _split(bucket.key)
        if not pattern:
            raise InputError(f"{entry}: no such file")
    search = _Search(pattern)
    prefix = folder + (_WILD.split(pattern[0])[0] if pattern else "")
    objects = files.bucket_of(entry, patient=True).objects(prefix)
    folders = {key.rpartition("/")[0] for key, _, _ in objects}
    for key, size, version in objects:
        if not size and (key in folders or key.endswith("_$folder$")):  # these only mark folders
            continue
        if search.wants((name := key.removeprefix(folder)).split("/"), is_folder=False):
            search.found.append(shard(key, name, size, version))
    return search
