"""From a configuration to a job that workers can run. Nothing here writes to the run folder."""

import copy
import inspect
import json
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from distsess import files
from distsess.config.keys import Config, Named
from distsess.control.callbacks import Callbacks
from distsess.control.criterion import STATISTICS, Statistic
from distsess.control.events import Amended, Callback
from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.control.stoppers import finish_reason
from distsess.engine.datasets import open_datasets
from distsess.engine.hook import Hook
from distsess.engine.optimizers import check_optimizer
from distsess.engine.task import Task
from distsess.errors import InputError, suggestion
from distsess.feed.seeding import seed_generators
from distsess.planning import checks, resolve
from distsess.planning.amendment import amend, may_be_mended
from distsess.planning.budgets import default_budget_warnings, zero_rate_warnings
from distsess.planning.recipe import differences, recipe_of, without_secrets
from distsess.store.aside import unfinished_move
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest, Stamp, StoredSnapshot, list_commits
from distsess.store.reader import Reader
from distsess.store.record import starting_point
from distsess.store.recovery import Recovered, recover
from distsess.tasks.registry import build_task, call_with, describe_built_in, import_object
from distsess.tracking.console_lines import listed_changes
from distsess.worker.job import Job


@dataclass(frozen=True)
class Prepared:
    job: Job
    folder: Folder
    fresh: bool
    commits: list[Stamp]
    """Those that the folder held when it was read."""
    damage: list[str]
    surprises: list[str]
    """Both are warnings."""
    manifest: Manifest
    """What the run goes on from: the last commit, or an empty one that is not written yet."""
    amendment: Amended | None = None

    @property
    def already_finished(self) -> bool:
        manifest, plan = self.manifest, self.job.plan
        state = manifest.state.continued(plan.config, manifest.config)
        untested = "test" in plan.samples and state.candidate and state.test is None
        return manifest.status == "finished" and bool(finish_reason(plan, state)) and not untested


def prepare(
    config: Config,
    task: Task | None,
    callbacks: Sequence[Callback],
    fresh: bool,
    amending: bool = False,
    hooks: Sequence[Hook] = (),
    thorough: bool = False,
) -> Prepared:
    """Leaves the check of the stored tensors to the workers, which read them anyway.

    Not if it is to be `thorough`, as it must be where no worker follows.
    """
    again = partial(prepare, config, task, callbacks, fresh, amending, hooks, thorough=True)
    config = resolve.with_environment(config)
    task, config = _task_of(config, task)
    checks.check_methods(task)
    statistic = _statistic_of(config)
    callbacks = [*map(_build_callback, config.callbacks), *callbacks]
    hooks = [*map(_build_hook, config.hooks), *hooks]
    checks.check_hooks(hooks)
    folder = Folder(config.run_dir, patient=True)
    folder.hasty.check_usable()
    fresh = fresh or not config.checkpoint.restore or bool(unfinished_move(folder))
    if fresh and amending:
        raise InputError(
            "--amend goes on with a run that --fresh or checkpoint.restore: false would set aside"
        )
    if config.origin and config.origin.run == config.run_dir:
        raise InputError("init_from: name another run than run_dir")
    commits = list_commits(folder)
    last, assets = (None, {}) if fresh else _last_commit(folder, thorough or amending)
    # A run that has committed no update binds nothing, so a first mistake is easy to mend.
    begun = last.manifest if last and last.manifest.snapshots else None

    task.seed = resolve.resolved_seed(config, last.manifest.config if last else {})
    initial = _fit_assets(task, config, begun, assets)
    given = resolve.with_task_defaults(config, task.defaults()).updated({"seed": task.seed})
    for uri in task.files():
        files.local_copy(str(uri))  # names a missing file before the task trips over it
    validation = given.validation
    splits = dict.fromkeys(["train", validation.split, *validation.monitor, "test"])
    datasets = open_datasets(task, splits)
    plan = Plan(given, {split: len(dataset) for split, dataset in datasets.items()})
    checks.check_sizes(plan)
    plan = resolve.with_choices(plan, begun.config if begun else {})
    check_optimizer(plan.config.optimizer)
    assert plan.config.tracking.every
    Callbacks(callbacks, plan.config.tracking.every).state_dict()  # checks cadences and state

    recipe = recipe_of(plan, task, hooks, initial)
    job = Job(plan, task, callbacks, statistic, recipe, hooks, datasets=datasets)
    amendment = None
    if last and (begun or last.manifest.recipe == recipe):
        manifest = without_secrets(last.manifest)
    else:
        recorded = plan.config.recorded()
        manifest = Manifest(uuid.uuid4().hex, "running", None, recorded, recipe, State())
    damage = last.warnings if last else []
    changes = differences(recipe, begun) if begun else {}
    if changes and not amending:
        raise InputError(
            "".join(f"{line}\n" for line in damage)
            + f"{folder.display()} holds a run with another recipe:{listed_changes(changes)}\n"
            "Put these back, pass --amend to go on with them, or pass --fresh to set the old "
            "run aside."
        )
    if amending and begun and (changes or may_be_mended(begun, folder)):
        manifest, amendment = amend(manifest, changes, job, folder)
    own_optimizer = type(task).optimizer is not Task.optimizer
    surprises = [
        *default_budget_warnings(plan, manifest.state, config.stop.model_fields_set),
        *zero_rate_warnings(plan, manifest.state, own_optimizer),
    ]
    state = manifest.state.continued(plan.config, manifest.config)
    if amendment and (reason := finish_reason(plan, state)):
        surprises.append(f"The run has ended ({reason}). Loosen that, under `stop`, to go on.")
    prepared = Prepared(job, folder, fresh, commits, damage, surprises, manifest, amendment)
    if prepared.already_finished and not (thorough or amending) and recover(folder) != last:
        return again()
    return prepared


def _last_commit(folder: Folder, thorough: bool) -> tuple[Recovered | None, dict[str, Any]]:
    """With the task's assets, as its current state holds them."""
    reader, assets = Reader(folder), {}

    def examine(role: str, stored: StoredSnapshot) -> None:
        reader.glance(stored)
        if role == "current":
            assets[stored] = reader.read(stored, parts=()).assets
        if thorough:
            reader.check(stored)

    if not (last := recover(folder, examine=examine)) or not last.manifest.snapshots:
        return last, {}
    return last, assets[last.manifest.snapshots["current"]]


def _task_of(config: Config, task: Task | None) -> tuple[Task, Config]:
    named = config.task if task is None else None
    if named:
        task = build_task(named)
    if task is None:
        raise InputError("task: this key is required, unless Python passes task=")
    if not isinstance(task, Task):
        raise InputError(f"task: expected an instance of distsess.Task (got {task!r})")
    return task, Config(**config.given() | {"task": describe_built_in(task) or named})


def _fit_assets(
    task: Task, config: Config, begun: Manifest | None, stored: dict[str, Any]
) -> str | None:
    """Prepares the task. Returns the hash of the weights that the run starts from, if any."""
    initial, origin = None, config.origin
    if begun:
        # The other run is not needed again, and may be gone.
        initial = (begun.recipe.get("init_from") or origin.run) if origin else None
    elif origin:
        initial, snapshot = starting_point(origin.run, parts=())
        stored = snapshot.assets
    task.assets = copy.deepcopy(stored)
    seed_generators("prepare", task.seed)
    task.prepare()
    if new_head := origin and not origin.strict and not begun:
        task._fit_new_outputs()
    try:
        fitted = json.loads(json.dumps(task.assets))
    except (TypeError, ValueError) as error:
        raise InputError(f"the task's assets must be JSON, such as lists: {error}") from None
    task.assets = stored | fitted if new_head else fitted | stored
    if refitted := [name for name, value in stored.items() if task.assets[name] != value]:
        logging.getLogger("distsess").warning(
            "init_from: these assets were fitted again, and differ from the other run's: %s",
            ", ".join(refitted),
        )
    return initial


def _statistic_of(config: Config) -> Statistic:
    statistic = config.validation.statistic
    if not isinstance(statistic, str):
        return statistic
    if ":" in statistic:
        return import_object(statistic, "validation.statistic")  # type: ignore[no-any-return]
    if statistic not in STATISTICS:
        hint = suggestion(statistic, STATISTICS)
        raise InputError(f"validation.statistic: {statistic!r} is unknown; {hint}")
    return STATISTICS[statistic]


def _build_hook(named: Named) -> Any:
    return call_with(import_object(named.name, "hooks"), named.arguments, "hooks")


def _build_callback(named: Named) -> Callback:
    callback = import_object(named.name, "callbacks")
    if inspect.isclass(callback) or named.arguments:
        callback = call_with(callback, named.arguments, "callbacks")
    if not callable(callback):
        raise InputError(f"callbacks: {named.name} cannot be called with an event")
    return callback  # type: ignore[no-any-return]
