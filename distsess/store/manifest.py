"""The manifest: written last, it is what makes a commit exist. docs/format.md specifies it."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from distsess.config.keys import MAX_NAME
from distsess.control.result import RunState
from distsess.control.state import State
from distsess.errors import InputError, RunError
from distsess.provenance import Provenance
from distsess.store.decoding import adapter_of
from distsess.store.folder import Folder

FORMAT_VERSION = 2
# Every stored name holds the commit that wrote it and that commit's attempt.
_STAMP = re.compile(r"(?:commits|history|snapshots)/(?:update\d+-)?(\d+)-(\d+)[.-]")


class DamageError(RunError):
    """A stored file is missing, or is not what was written."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    sha256: str


@dataclass(frozen=True)
class StoredSnapshot:
    index: StoredFile
    files: list[str] = field(compare=False)
    """The HDF5 files that hold its pieces. Rank 0's own is the first."""
    weights_sha256: str | None = field(default=None, compare=False)
    """It takes whole tensors in order, so a sharded run has only its finished state's."""

    @property
    def is_format_1(self) -> bool:
        """Then it is one file, which is its own index."""
        return self.index.name == self.files[0]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.files, self.index.name]))


@dataclass(frozen=True)
class Manifest:
    run_id: str
    status: RunState
    reason: str | None
    config: dict[str, Any]
    recipe: dict[str, Any]
    state: State
    callbacks: dict[str, Any] = field(default_factory=dict)
    snapshots: dict[str, StoredSnapshot] = field(default_factory=dict)
    """By role: `current`, `candidate` and `centre`."""
    history: list[StoredFile] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    """The plain attributes of a Python task, at the last start."""
    at: str | None = None
    """When it was written."""
    began: str | None = None
    """When the first `train` did. A run begun in format 1 has neither this nor `first_train`."""
    first_train: Provenance | None = None
    last_train: Provenance | None = None

    @property
    def names(self) -> set[str]:
        """Of every file that it needs."""
        snapshots = (name for snapshot in self.snapshots.values() for name in snapshot.names)
        return {*snapshots, *(file.name for file in self.history)}


@dataclass(frozen=True, order=True)
class Stamp:
    """Orders commits. A later attempt outranks anything that a fenced writer may still write."""

    attempt: int
    commit: int

    def __str__(self) -> str:
        return f"{self.attempt:04d}-{self.commit:06d}"

    @property
    def manifest(self) -> str:
        return f"commits/{self}.json"

    @property
    def history(self) -> str:
        return f"history/{self}.jsonl"

    def snapshot(self, key: int) -> str:
        """How the names of its files begin."""
        return f"snapshots/update{key}-{self}"

    @staticmethod
    def of(name: str) -> "Stamp | None":
        match = _STAMP.match(name)
        return Stamp(int(match[1]), int(match[2])) if match else None


def check_version(version: int, source: str) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this distsess reads up to "
            f"{FORMAT_VERSION}. Upgrade distsess."
        )


def list_commits(folder: Folder) -> list[Stamp]:
    """Newest first."""
    stamps = [Stamp.of(name) for name in folder.names("commits") if name.endswith(".json")]
    return sorted(filter(None, stamps), reverse=True)


def encode_manifest(manifest: Manifest) -> bytes:
    body = {"format_version": FORMAT_VERSION, **adapter_of(Manifest).dump_python(manifest)}
    text = json.dumps(body, separators=(",", ":")).encode()
    return _sealed(text)


def read_manifest(folder: Folder, stamp: Stamp) -> Manifest:
    data, where = folder.read(stamp.manifest), folder.display(stamp.manifest)
    if data is None:
        raise DamageError(f"{where} is missing")
    text = data.partition(b'"manifest":')[2].removesuffix(b"}\n")
    if _sealed(text) != data:
        raise DamageError(f"{where} is damaged")
    try:
        body = json.loads(text)
        check_version(version := body.pop("format_version"), where)
        if version == 1:
            _upgrade_format_1(body)
        manifest: Manifest = adapter_of(Manifest).validate_python(body)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        # It was written so. Taken for damage, it would be passed over and then deleted.
        raise RunError(
            f"{where} has the right checksum, but is no manifest: {_fault(error)}. If it was "
            "edited, restore it"
        ) from None
    return manifest


def _fault(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


def _upgrade_format_1(body: dict[str, Any]) -> None:
    """Gives keys that it did not have their defaults, so that they do not look changed."""
    for snapshot in body["snapshots"].values():
        (snapshot["index"],) = snapshot["files"]
        snapshot["files"] = [snapshot["index"]["name"]]
    tracking = body["config"]["tracking"]
    tracking["experiment"] = tracking["experiment"][:MAX_NAME]  # MLflow refused a longer one
    tracking |= {"tags": {}, "tensorboard": None}
    body["config"]["stop"]["max_skips"] = 10
    body["config"]["cluster"]["sharding"] = None
    body["config"]["optimizer"]["skip_spikes"] = body["recipe"]["optimizer.skip_spikes"] = False
    if body["recipe"].get("task.name") == "causal_lm":
        body["recipe"] |= {"task.pack": False, "task.from_scratch": False}
    body["state"]["verdicts"] = len(body["state"].pop("validations"))


def _sealed(text: bytes) -> bytes:
    return b'{"sha256":"%s","manifest":%s}\n' % (hashlib.sha256(text).hexdigest().encode(), text)
