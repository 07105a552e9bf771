"""A Python task's plain attributes: the settings that no configuration shows.

They are only recorded and warned of, since nothing tells which of them decide the weights.
"""

import json
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import getattr_static, ismemberdescriptor
from pathlib import PurePath
from typing import Any

from distsess.config.keys import Config
from distsess.engine.task import Task
from distsess.planning.recipe import alike, input_files
from distsess.redaction import HIDDEN, SHORTEST_VARIABLE, redact_tree
from distsess.tasks.registry import describe_built_in
from distsess.tracking.console_lines import listed_changes

_MOST_ITEMS, _DEEPEST, _LONGEST = 32, 3, 500  # beyond these it is data, not a setting
_NOT_PLAIN = object()

_changed_by_runs: dict[int, set[str]] = {}
"""The names that turned out to be state, by the id of the task or class that holds them."""


def attributes_of(task: Task, config: Config) -> dict[str, Any]:
    """As JSON with no secrets, and without those that `config` already has as arguments."""
    if describe_built_in(task):
        return {}
    arguments, found = config.given().get("task") or {}, _plain_attributes(task)
    redacted = {name: redact_tree(value, ["task", name]) for name, value in found.items()}
    # A secret that is known by its name must not come back under another.
    secrets = _texts(arguments) - _texts(redact_tree(arguments, ["task"]))
    secrets |= {text for name in found for text in _texts(found[name]) - _texts(redacted[name])}
    return {
        name: HIDDEN if _repeats(value, secrets) else value
        for name, value in redacted.items()
        if not (name.startswith("_") or name in arguments)
        and name not in _changed_by_runs.get(id(_holder(task, name)), ())
    }


@contextmanager
def noting_own_changes(task: Task) -> Iterator[None]:
    """What changes in here is the task's state, and no setting if the same task starts again."""
    before = _plain_attributes(task)
    try:
        yield
    finally:
        for name, value in _plain_attributes(task).items():
            if before.get(name, _NOT_PLAIN) != value:
                holder = _holder(task, name)
                if id(holder) not in _changed_by_runs:  # a dataclass cannot be a weak key
                    weakref.finalize(holder, _changed_by_runs.pop, id(holder))
                _changed_by_runs.setdefault(id(holder), set()).add(name)


def attribute_warnings(
    old: Mapping[str, Any], new: Mapping[str, Any], task: Task, config: Config
) -> Iterator[str]:
    paths = input_files(config, task)  # the recipe compares them by content, so they may move
    changes = {
        f"task.{name}": (old[name], value)
        for name, value in new.items()
        if name in old
        and not alike(old[name], value, ["task", name])
        and not _leads_to(value, paths)
    }
    if changes:
        yield (
            "The task's attributes have changed since the run's last start, and it goes on with "
            f"the new values:{listed_changes(changes)}"
        )


def _leads_to(value: Any, paths: list[str]) -> bool:
    """Whether it holds nothing but some of these files, or folders that they are in."""
    places = {place for path in map(PurePath, paths) for place in (path, *path.parents)}
    leaves = _leaves(value) or [None]
    return all(leaf and isinstance(leaf, str) and PurePath(leaf) in places for leaf in leaves)


def _repeats(value: Any, secrets: set[str]) -> bool:
    return any(
        secret == text or (len(secret) >= SHORTEST_VARIABLE and secret in text)
        for text in _texts(value)
        for secret in secrets
    )


def _texts(value: Any) -> set[str]:
    return {leaf for leaf in _leaves(value) if isinstance(leaf, str)}


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in _leaves(item)]


def _plain_attributes(task: Task) -> dict[str, Any]:
    """Those of its classes too. No property is run."""
    found = {}
    names = {name for holder in (task, *type(task).__mro__) for name in vars(holder)}
    for name in sorted(names - vars(Task).keys()):
        value = getattr_static(task, name)
        if ismemberdescriptor(value):  # a slot, which may be empty
            value = getattr(task, name, _NOT_PLAIN)
        plain = not name.startswith("__") and _is_plain(value, _DEEPEST)
        if plain and len(text := json.dumps(value)) <= _LONGEST:
            found[name] = json.loads(text, parse_constant=str)  # NaN would equal nothing
    return found


def _is_plain(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list | tuple):
        if not depth or len(value) > _MOST_ITEMS:
            return False
        keys, items = (value, value.values()) if isinstance(value, dict) else ((), value)
        return all(_is_plain(key, 0) for key in keys) and all(
            _is_plain(item, depth - 1) for item in items
        )
    if isinstance(value, str):
        return len(value) <= _LONGEST
    return isinstance(value, float | None) or (isinstance(value, int) and value.bit_length() <= 128)


def _holder(task: Task, name: str) -> object:
    """A change to what a class holds also shows in its next instance."""
    if name in vars(task) or ismemberdescriptor(getattr_static(task, name)):
        return task
    return next(kind for kind in type(task).__mro__ if name in vars(kind))
