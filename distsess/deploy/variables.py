"""The variables of `submit --env`. Ray shows them to everyone who can list jobs."""

import os
import re
from collections.abc import Iterable

from distsess.errors import InputError, shortened
from distsess.redaction import SHORTEST_VARIABLE, is_secret, is_secret_variable, redact_tree

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_REFERENCE = r"\$\{[A-Z0-9_]+\}"
"""Ray and pip both put a node's own variable in its place."""
_HARMLESS = re.compile(
    rf"""(?<=://)(?:[\w.%+-]*:)?{_REFERENCE}(?::(?:{_REFERENCE}|x-oauth-basic)?)?@
      | (?<=ssh://)[\w.-]+@ | {_REFERENCE}""",
    re.VERBOSE,
)
_SWITCH_OR_FILE = re.compile(r"|[01]|true|false|yes|no|on|off|[\w.-]*(/[\w.-]+)+\.[a-z]+", re.I)
_COMMIT = re.compile(r"[\da-f]{40}")
_DOLLAR = "$${DISTSESS_NEVER_SET}"
"""Ray has no escape for a `$`, but it drops a reference to nothing, after expanding the rest."""


def job_variables(arguments: Iterable[str]) -> dict[str, str]:
    """From NAME=VALUE, where `${OTHER}` is a node's variable, or NAME, which is taken as it is."""
    variables = {}
    for argument in arguments:
        name, is_given, value = argument.partition("=")
        if not _NAME.fullmatch(name):
            raise InputError(f"--env: expected NAME or NAME=VALUE (got {shortened(name)!r})")
        if not is_given and name not in os.environ:
            raise InputError(f"--env {name}: it is not set here. Export it, or give a value")
        value = value if is_given else os.environ[name]
        if re.search("[\ud800-\udfff]", value):
            raise InputError(f"--env {name}: its value is not UTF-8")
        is_pips = name.startswith("PIP_")
        if is_secret_setting(name, value):
            renaming = ". If it has another name there, give '${OTHER}' as its value"
            raise InputError(
                f"--env {name}: holds a secret, and a job's variables are shown to everyone who "
                "can list jobs. Set it in the environment of `ray start` on every node"
                + renaming
                * (not is_pips)
            )
        if is_pips and "$" in value:
            raise InputError(
                f"--env {name}: Ray expands no $ for pip. Give the option itself, as in "
                "--pip='--index-url ${URL}'"
            )
        dollars = rf"(?!{_REFERENCE})\$" if is_given else r"\$"
        variables[name] = re.sub(dollars, _DOLLAR, value)
    return variables


def holds_secret(text: str, names_an_index: bool) -> bool:
    """A reference to a node's variable is none, nor is the user of an SSH address.

    Some indexes of packages take their token as a part of the path. Others have a commit there.
    """
    text = _HARMLESS.sub("", text)
    urls = re.findall(r"://\S+", text) if names_an_index else []
    parts = [part for url in urls for part in url.split("/")[3:] if not _COMMIT.fullmatch(part)]
    return redact_tree(text) != text or any(is_secret(["key"], part) for part in parts)


def is_secret_setting(name: str, value: str) -> bool:
    value = _HARMLESS.sub("", value)
    is_long = len(value) >= SHORTEST_VARIABLE
    by_name = is_secret_variable(name, value) if is_long else is_secret([name], value)
    if by_name and not _SWITCH_OR_FILE.fullmatch(value):
        return True
    return holds_secret(value, names_an_index=name.startswith("PIP_"))
