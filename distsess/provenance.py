"""Who started a `train`, from which commit, and as which job. The driver finds them."""

import getpass
import json
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote, unquote

from distsess.redaction import redact

_USER, _COMMIT, _JOB = "DISTSESS_USER", "DISTSESS_GIT_COMMIT", "DISTSESS_JOB"
_DIRTY = "-dirty"  # as `git describe --dirty` ends
_GIT_SECONDS = 3


@dataclass(frozen=True)
class Provenance:
    """None is for what is not known."""

    user: str | None = None
    commit: str | None = None
    dirty: bool | None = None
    """Whether a tracked file differed from the commit."""
    job: str | None = None

    @property
    def revision(self) -> str | None:
        return self.commit and self.commit + _DIRTY * bool(self.dirty)


def find_provenance() -> Provenance:
    """What the variables of `variables_for_job` say, or else what this process can see."""
    job = _told(_JOB) or _ray_job() or _told("SLURM_JOB_ID")
    if commit := _told(_COMMIT):
        return Provenance(_user(), commit.removesuffix(_DIRTY), commit.endswith(_DIRTY), job)
    if not (commit := (_git("rev-parse", "--verify", "HEAD") or "").strip()):
        return Provenance(_user(), job=job)
    # Asked apart, since it can be slow or fail in a large tree, and the commit is still known then.
    changes = _git("status", "--porcelain", "--untracked-files=no")
    return Provenance(_user(), commit, None if changes is None else bool(changes), job)


def variables_for_job(job: str) -> dict[str, str]:
    """For the environment of the job with this ID, which has no `.git` and another user.

    The values are percent-encoded, since Ray expands a `$` in them.
    """
    here = find_provenance()
    facts = {_USER: here.user, _COMMIT: here.revision, _JOB: job}
    return {name: quote(value, safe="@") for name, value in facts.items() if value}


def _told(variable: str) -> str | None:
    return _plain(unquote(os.environ.get(variable, "")))


def _plain(text: str) -> str | None:
    """One short line, fit to be stored and printed."""
    return "".join(filter(str.isprintable, redact(text))).strip()[:200] or None


def _user() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return _told(_USER) or _plain(getpass.getuser())
    return None


def _ray_job() -> str | None:
    """Of a plain `ray job submit`. Ray gives its driver the ID in no variable of its own."""
    with suppress(KeyError, TypeError, ValueError):
        settings = json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])
        return _plain(settings["metadata"]["job_submission_id"])
    return None


def _git(*arguments: str) -> str | None:
    """None without git or a repository, or if it is slow."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        ).stdout.decode(errors="replace")
    return None
