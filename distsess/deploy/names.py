"""Names and amounts in the forms that Kubernetes and KubeRay accept."""

import hashlib
import posixpath
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from distsess.errors import InputError

MAX_JOB_NAME = 47  # KubeRay's limit, which leaves room for the suffixes of the cluster's objects
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def job_name(run_dir: str) -> str:
    """The folder's name and a hash of its place, so that each run has one job of its own."""
    place = run_dir.partition("?")[0].rstrip("/")
    suffix = "-" + hashlib.sha256(place.encode(errors="replace")).hexdigest()[:6]
    words = "-".join(re.findall(r"[a-z0-9]+", place.rpartition("/")[2].lower()))
    if not words[:1].isalpha():
        words = f"run-{words}"
    return words[: MAX_JOB_NAME - len(suffix)].rstrip("-") + suffix


def checked_name(name: str, option: str) -> str:
    # The value is not repeated: it may be a secret given in place of a Secret's name.
    if len(name) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise InputError(f"{option}: expected a name of lower-case letters, digits, '-' and '.'")
    return name


def checked_image(image: str) -> str:
    if not re.fullmatch(r"\w[\w./:-]*(@sha256:[0-9a-f]{64})?", image, re.ASCII) or "://" in image:
        raise InputError("--image: expected a reference such as registry.example.com/distsess:1")
    return image


def checked_memory(amount: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]*(\.[0-9]+)?[MGT]i?", amount):
        raise InputError(f"--memory: expected an amount such as 8Gi or 1500Mi (got {amount!r})")
    return amount


@dataclass(frozen=True)
class Volume:
    """A PersistentVolumeClaim, and where every pod mounts it."""

    claim: str
    path: PurePosixPath

    @classmethod
    def parse(cls, text: str) -> Self:
        claim, _, path = text.partition(":")
        folder = PurePosixPath(posixpath.normpath(path))
        if not folder.is_absolute() or not folder.name or ":" in path:
            raise InputError(f"--volume: expected CLAIM:/PATH, such as runs:/runs (got {text!r})")
        return cls(checked_name(claim, "--volume"), folder)
