"""The recipe: whatever decides the weights, and so may not change when a run resumes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from distsess import files
from distsess.config.keys import Config, Named
from distsess.config.resuming import free_keys, rules_of
from distsess.config.text import flattened
from distsess.control.plan import Plan
from distsess.engine.hook import Hook
from distsess.engine.task import Task
from distsess.formats.inventory import ReadsShards, shard_changes
from distsess.formats.text_mixture import Mixture
from distsess.redaction import HIDDEN, SHORTEST_VARIABLE, is_secret, redact_dotted, redact_tree
from distsess.store.manifest import Manifest
from distsess.tasks.registry import BUILT_IN

Recipe = Mapping[str, Any]
_SPLITS = ("train", "validation", "test")
_CHECKSUM = "checksum of "
_AVERAGE = "validation.average"


def recipe_of(plan: Plan, task: Task, hooks: Sequence[Hook], initial: str | None) -> dict[str, Any]:
    """By dotted key. `initial` is the hash of the weights that the run starts from."""
    config = plan.config
    digests = {uri: _content_of(uri, task) for uri in input_files(config, task)}
    recorded = _by_identity(config, task, hooks, digests) | {"init_from": initial}
    recipe = _fixed_keys(config, recorded)
    recipe["optimizer.name"] = config.optimizer.name.lower()
    if config.task and config.task.name in BUILT_IN:
        for key in free_keys(type(task.options)):  # type: ignore[attr-defined]
            del recipe[f"task.{key}"]
    if not hooks:
        del recipe["hooks"]
    if not config.validation.average:  # as in recipes that were stored without this key
        del recipe[_AVERAGE]
    for split in {"train", config.validation.split} & plan.samples.keys():
        recipe[f"samples in {split}"] = plan.samples[split]
    named = json.dumps(recipe)
    recipe["other files"] = sorted(digest for digest in digests.values() if digest not in named)
    return recipe


def checksums_of(
    datasets: Mapping[str, object], config: Config, begun: Manifest | None
) -> dict[str, str]:
    """Of the tokens, which another version of a tokenizer may change though the files stay.

    A run that was begun without them stays so, since only an amendment may change its recipe.
    """
    if begun and f"{_CHECKSUM}train" not in begun.recipe:
        return {}
    return {
        _CHECKSUM + split: data.checksum
        for split in ("train", config.validation.split)
        if isinstance(data := datasets.get(split), Mixture)
    }


def is_corpus(uri: str, task: Task) -> bool:
    """Whether the task has found it to be some shards, which nothing else may then download."""
    return isinstance(task, ReadsShards) and bool(task.inventory and uri in task.inventory.entries)


def _content_of(uri: str, task: Task) -> str:
    if isinstance(task, ReadsShards) and task.inventory and is_corpus(uri, task):
        return task.inventory.identity(uri)
    return f"sha256 {files.digest(uri)}"


def behind_the_hashes(changes: Mapping[str, tuple[Any, Any]]) -> str:
    """Lines that name what a recipe, whose size is fixed, holds only as a hash."""
    if any(key.startswith(_CHECKSUM) for key in changes):
        return "\n  The same files give other tokens, as another version of a tokenizer would."
    lines = ""
    for key, pair in changes.items():
        old, new = (re.findall(r"[\d,]+ shards, sha256 \w+", json.dumps(side)) for side in pair)
        for before, now in zip(old, new, strict=False):
            if before not in new and now not in old:
                lines += "".join(f"\n  shards of {key} {how}" for how in shard_changes(before, now))
    return lines


def _by_identity(
    config: Config, task: Task, hooks: Sequence[Hook], digests: Mapping[str, str]
) -> dict[str, Any]:
    """The recorded configuration, with files by content and code by class: both may move."""
    # A folder called `text` must not be taken for the value of another key.
    of_files = {uri: digest for uri, digest in digests.items() if not os.path.isdir(uri)}  # noqa: PTH112
    arguments = {
        key: _by_content(value, digests if key in _SPLITS else of_files)
        for key, value in (config.task.arguments if config.task else {}).items()
    }
    name = config.task.name if config.task and config.task.name in BUILT_IN else type(task).__name__
    recorded = config.model_copy(update={"task": Named(**arguments | {"name": name})}).recorded()
    given: list[dict[str, Any]] = [*recorded["hooks"], *[{}] * (len(hooks) - len(config.hooks))]
    named = [each | {"name": type(hook).__name__} for each, hook in zip(given, hooks, strict=True)]
    return recorded | {"hooks": named}


def _fixed_keys(config: Config, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """All but what is declared free, and so also the optimiser's own arguments."""
    free = {key: rule for key, rule in rules_of(Config) if not rule.fixed}
    fixed = {
        key: value
        for key, value in flattened(recorded).items()
        if not any(f"{key}.".startswith(f"{name}.") for name in free)
        or key.startswith("validation.batch_size.")  # stored recipes hold such a schedule
    }
    for key, rule in free.items():
        if rule.is_fixed_in(config):
            fixed[key] = reduce(getitem, key.split("."), recorded)
    return fixed


def differences(recipe: Recipe, stored: Manifest) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that has changed. Secrets play no part."""
    old, new, state = without_secrets(stored).recipe, redact_dotted(recipe), stored.state
    # A wrong validation.metric shows only at the first reading, and must be mendable then.
    unvalidated = not (state.candidate or (state.window and state.window.readings))
    changes = {
        key: (old.get(key), new.get(key))
        for key in sorted(old.keys() | new.keys())
        if not alike(old.get(key), new.get(key), key.split("."))
        and not (unvalidated and key.startswith("validation.") and key != _AVERAGE)
    }
    causes = {key: pair for key, pair in changes.items() if not key.startswith(_CHECKSUM)}
    return causes or changes


def without_secrets(stored: Manifest) -> Manifest:
    """Format 1 holds some in the clear."""
    recipe = redact_dotted(stored.recipe)
    # A file that stands under a secret's name is still compared, by its content.
    if hidden := _digests_in(stored.recipe) - _digests_in(recipe):
        recipe["other files"] = sorted([*recipe["other files"], *hidden])
    return replace(stored, config=redact_tree(stored.config), recipe=recipe)


def _digests_in(recipe: Recipe) -> set[str]:
    return set(re.findall(r"sha256 [0-9a-f]{64}", json.dumps(recipe)))


def alike(old: Any, new: Any, path: list[str]) -> bool:
    """Whether the values under the keys `path` are equal, but for secrets."""
    if old == new or is_secret(path, old) or is_secret(path, new):
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        return all(alike(old.get(key), new.get(key), [*path, key]) for key in old | new)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(partial(alike, path=path), old, new))
    texts = isinstance(old, str) and isinstance(new, str)
    return texts and (_could_stand_for(old, new) or _could_stand_for(new, old))


def _could_stand_for(redacted: str, text: str) -> bool:
    """Whether some environment would hide enough of `text` to leave `redacted`."""
    first, *rest = map(re.escape, redacted.split(HIDDEN))
    if not rest:
        return False
    gap = f"(?:{re.escape(HIDDEN)}|.{{{SHORTEST_VARIABLE},}}?)"
    middle = "".join(f"(?>{gap}{piece})" for piece in rest[:-1])
    return bool(re.fullmatch(first + middle + gap + rest[-1], text, re.DOTALL))


def input_files(config: Config, task: Task) -> list[str]:
    """What the task declares, and the files under the three customary keys."""
    arguments = config.task.arguments if config.task else {}
    customary = (arguments.get(split) for split in _SPLITS)
    found = [name for name in customary if isinstance(name, str) and files.is_file(name)]
    return list(dict.fromkeys([*map(str, task.files()), *found]))


def _by_content(value: Any, digests: Mapping[str, str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _by_content(item, digests) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_by_content(item, digests) for item in value]
    return digests.get(str(value), value) if isinstance(value, str | Path) else value
