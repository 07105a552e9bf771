"""Failures that are explained in a sentence rather than a traceback."""

import difflib
import os
import traceback
from collections.abc import Iterable
from pathlib import Path

from distsess.redaction import redact

_LONGEST_QUOTE = 100


class ExplainedError(Exception):
    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class InputError(ExplainedError, ValueError):
    """The configuration or the input is wrong. A command exits with status 2."""


class RunError(ExplainedError, RuntimeError):
    """The run failed. A command exits with status 1."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a sentence about an unknown `word`."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "none is expected here"


def shortened(text: str) -> str:
    """As much of the user's `text` as a message should quote."""
    text = redact(text)  # first, since half a secret would not be recognised
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def users_traceback(error: BaseException) -> str:
    """The traceback from where distsess called other code, or all of it for a fault of ours."""
    report = traceback.TracebackException.from_exception(error)
    package = Path(__file__).parent
    ours = [i for i, at in enumerate(report.stack) if Path(at.filename).is_relative_to(package)]
    if ours and ours[-1] + 1 < len(report.stack):
        report.stack = traceback.StackSummary.from_list(report.stack[ours[-1] + 1 :])
    hint = how_to_install() if isinstance(error, ModuleNotFoundError) else ""
    return redact("".join(report.format()).rstrip() + hint)


def how_to_install() -> str:
    """The end of a sentence about a missing module. Outside a Ray job it goes without saying."""
    if {"DISTSESS_JOB", "RAY_JOB_CONFIG_JSON_ENV_VAR"} & os.environ.keys():
        return "; install it on every node, or name its package with `distsess submit --pip`"
    return ""


def one_line(error: BaseException) -> str:
    """For `reason` in the status of a failed run."""
    if isinstance(error, ExplainedError):
        lines = str(error).splitlines()
        return lines[-1] if lines[0].startswith("Traceback") else lines[0]
    return redact(f"{type(error).__name__}: {error}".splitlines()[0])
