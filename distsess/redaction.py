"""Keeps secrets out of everything that is printed or stored."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
# Not every name that ends in "token": `eos_token` is an ordinary argument.
_SECRET_KEY = re.compile(
    r"(^|_)(secret|password|passwd|credentials?|(api|access|secret)_?key(_id)?"
    r"|(auth|access|api|session|hf)_?token)$|^token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET)_?KEY(_ID)?)$", re.IGNORECASE
)
# Passwords are often pasted with `/`, `?` or `#` unescaped. Digits before a slash are a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/?#]+|[^\s/@:\[]+:(?!\d+/)[^\s@]+)@")
_KEYED_BY_THE_USERS_COLUMNS = ("types", "rename", "inputs", "splits")
_SECRET_QUERY = re.compile(
    r"([?&][\w-]*(?:token|secret|password|key|signature|credential)[\w-]*=)[^\s&#'\"]+",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8  # hiding shorter values would garble ordinary words and numbers


def redact(text: str) -> str:
    """Drops credentials from URIs in `text`, and hides values of secret environment variables."""
    text = _SECRET_QUERY.sub(rf"\g<1>{HIDDEN}", _USER_INFO.sub("", text))
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_VARIABLE.search(name):
            text = text.replace(value, HIDDEN)
    return text


def redact_tree(value: Any, by_name: bool = True) -> Any:
    """Redacts every string in JSON-like data, and whatever stands under a secret's name."""
    if isinstance(value, Mapping):
        return {
            key: HIDDEN
            if by_name and isinstance(item, str) and _SECRET_KEY.search(str(key))
            else redact_tree(item, key not in _KEYED_BY_THE_USERS_COLUMNS)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_tree(item) for item in value]
    return redact(value) if isinstance(value, str) else value
