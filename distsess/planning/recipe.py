"""The recipe: whatever decides the weights, and so may not change when a run resumes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distsess import files
from distsess.control.config import Config
from distsess.control.config_text import flattened
from distsess.control.plan import Plan
from distsess.engine.task import Task
from distsess.errors import InputError
from distsess.store.manifest import Manifest
from distsess.tasks.registry import BUILT_IN

_FIXED = ("seed", "reproducible", "precision", "batch", "optimizer", "validation")
_FREE = {
    "batch.loader_workers",
    "batch.micro_size",
    "validation.batch_size",
    "validation.epoch_size",
    "validation.monitor",
    "validation.patience",
}


def recipe_of(plan: Plan, task: Task, initial: str | None) -> dict[str, Any]:
    """By dotted key. `initial` is the hash of the weights that the run starts from."""
    config = plan.config
    digests = {uri: f"sha256 {files.digest(uri)}" for uri in _input_files(config, task)}
    arguments = _by_content(config.task.arguments if config.task else {}, digests)
    name = config.task.name if config.task and config.task.name in BUILT_IN else type(task).__name__
    recorded = Config(**{**config.given(), "task": {**arguments, "name": name}}).recorded()
    recipe = flattened({key: recorded[key] for key in ("task", *_FIXED)})
    recipe = {key: value for key, value in recipe.items() if key not in _FREE}
    recipe["optimizer.name"] = config.optimizer.name.lower()
    recipe["init_from"] = initial
    for split in {"train", config.validation.split} & plan.samples.keys():
        recipe[f"samples in {split}"] = plan.samples[split]
    named = json.dumps(recipe)
    recipe["other files"] = sorted(digest for digest in digests.values() if digest not in named)
    if config.validation.confidence:  # the paired test compares batch with batch
        recipe["validation.batch_size"] = recorded["validation"]["batch_size"]
        recipe["validation.epoch_size"] = config.validation.epoch_size
    if config.reproducible:
        recipe["cluster.threads"] = config.cluster.threads
        recipe["batch.micro_size"] = config.batch.micro_size
    return recipe


def refuse_changes(recipe: Mapping[str, Any], stored: Manifest, run_dir: str) -> None:
    state = stored.state
    # A wrong validation.metric shows only at the first reading, and must be mendable then.
    unvalidated = not (state.candidate or (state.window and state.window.readings))
    changes = [
        f"\n  {key}: {json.dumps(stored.recipe.get(key))} -> {json.dumps(recipe.get(key))}"
        for key in sorted(recipe.keys() | stored.recipe.keys())
        if recipe.get(key) != stored.recipe.get(key)
        and not (unvalidated and key.startswith("validation."))
    ]
    if changes:
        raise InputError(
            f"{run_dir} holds a run with another recipe:{''.join(changes)}\nPut these back, "
            "choose another run_dir, or pass --fresh to set the old run aside."
        )


def _input_files(config: Config, task: Task) -> list[str]:
    """What the task declares, and the files under the three customary keys."""
    arguments = config.task.arguments if config.task else {}
    customary = (arguments.get(split) for split in ("train", "validation", "test"))
    found = [name for name in customary if isinstance(name, str) and files.is_file(name)]
    return list(dict.fromkeys([*map(str, task.files()), *found]))


def _by_content(value: Any, digests: Mapping[str, str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _by_content(item, digests) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_by_content(item, digests) for item in value]
    return digests.get(str(value), value) if isinstance(value, str | Path) else value
