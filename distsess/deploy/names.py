"""Names and amounts in the forms that Kubernetes and KubeRay accept."""

import hashlib
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Self

from distsess.errors import InputError, shortened

MAX_JOB_NAME = 47  # KubeRay's limit, which leaves room for the suffixes of the cluster's objects
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_UNITS: dict[str, int | Decimal] = {"": 1, "m": Decimal("0.001")}
_UNITS |= {unit: 1000**power for power, unit in enumerate("kMGTPE", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTPE", 1)}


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


def checked_namespace(name: str) -> str:
    if len(name) > 63 or not re.fullmatch(_LABEL, name):
        raise InputError("--namespace: expected at most 63 lower-case letters, digits and '-'")
    return name


def parse_labels(texts: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        key, _, value = text.partition("=")
        form = rf"((?=[^/]{{1,253}}/){_LABEL}(\.{_LABEL})*/)?{_WORD}=({_WORD})?"
        if not re.fullmatch(form, text, re.ASCII):
            raise InputError(
                "--label: expected KEY=VALUE or example.com/KEY=VALUE, where each is at most 63 "
                "letters, digits, '-', '_' and '.', with a letter or digit at both ends "
                f"(got {shortened(text)!r})"
            )
        if labels.setdefault(key, value) != value:
            raise InputError(f"--label: {key} is given two values")
    return labels


def quantity(amount: object) -> Decimal | None:
    """What `500m` or `8Gi` stands for. None if Kubernetes would not read it."""
    form = r"\+?((?:\d{1,40}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2}$)?)([A-Za-z]*)"
    match = re.fullmatch(form, str(amount), re.ASCII)
    return Decimal(match[1]) * _UNITS[match[2]] if match and match[2] in _UNITS else None


def checked_image(image: str) -> str:
    if not re.fullmatch(r"\w[\w./:-]*(@sha256:[0-9a-f]{64})?", image, re.ASCII) or "://" in image:
        raise InputError("--image: expected a reference such as registry.example.com/distsess:1")
    return image


def checked_memory(amount: str, times: int = 1) -> str:
    if not (match := re.fullmatch(r"([1-9][0-9]*(?:\.[0-9]+)?)([MGT]i?)", amount)):
        raise InputError(f"--memory: expected an amount such as 8Gi or 1500Mi (got {amount!r})")
    return f"{Decimal(match[1]) * times:f}{match[2]}"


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
