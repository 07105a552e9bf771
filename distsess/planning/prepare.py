"""From a configuration to a job that workers can run. Nothing here writes to the run folder."""

import copy
import inspect
import json
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any

from distsess import files
from distsess.config.keys import Config, Named
from distsess.control.callbacks import Callbacks
from distsess.control.criterion import STATISTICS, Statistic
from distsess.control.events import Amended, Callback
from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.control.stoppers import finish_reason
from distsess.engine.datasets import Data, open_datasets, sizes_of
from distsess.engine.hook import Hook
from distsess.engine.optimizers import check_optimizer
from distsess.engine.task import Task
from distsess.errors import InputError, suggestion
from distsess.feed.seeding import seed_generators
from distsess.formats.inventory import ReadsShards
from distsess.planning import checks, resolve
from distsess.planning.amendment import amend
from distsess.planning.attributes import attribute_warnings, attributes_of, noting_own_changes
from distsess.planning.recipe import (
    behind_the_hashes,
    checksums_of,
    differences,
    is_corpus,
    recipe_of,
    without_secrets,
)
from distsess.planning.surprises import surprises_in
from distsess.planning.trackers import with_trackers
from distsess.provenance import find_provenance
from distsess.store.aside import unfinished_move
from distsess.store.folder import Folder
from distsess.store.history import now
from distsess.store.launch_note import is_repeat
from distsess.store.lease import read_holder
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
    repeaters: Mapping[str, str]
    stays_stopped: bool
    """One of those has repeated a command that `distsess stop` had ended."""
    amendment: Amended | None = None

    @property
    def already_finished(self) -> bool:
        manifest, plan = self.manifest, self.job.plan
        state = manifest.state.continued(plan.config, manifest.config)
        untested = "test" in plan.samples and state.candidate and state.test is None
        return manifest.status == "finished" and bool(finish_reason(plan, state)) and not untested


@dataclass(frozen=True)
class _Found:
    """What the run folder holds."""

    folder: Folder
    fresh: bool
    commits: list[Stamp]
    last: Recovered | None
    assets: dict[str, Any]
    stays_stopped: bool

    @property
    def begun(self) -> Manifest | None:
        """A run that has committed no update binds nothing, so a first mistake is easy to mend."""
        return self.last.manifest if self.last and self.last.manifest.snapshots else None

    @property
    def damage(self) -> list[str]:
        return self.last.warnings if self.last else []


def prepare(
    config: Config,
    task: Task | None,
    callbacks: Sequence[Callback],
    fresh: bool,
    amending: bool = False,
    hooks: Sequence[Hook] = (),
    thorough: bool = False,
    repeaters: Mapping[str, str] = MappingProxyType({}),
) -> Prepared:
    """Leaves the check of the stored tensors to the workers, which read them anyway.

    Not if it is to be `thorough`, as it must be where no worker follows.
    """
    again = partial(prepare, config, task, callbacks, fresh, amending, hooks, True, repeaters)
    began = now()
    task, config = _task_of(config, task)
    statistic = _statistic_of(config)
    callbacks = [*map(_build_callback, config.callbacks), *callbacks]
    hooks = [*map(_build_hook, config.hooks), *hooks]
    checks.check_hooks(hooks)
    found = _look_at_folder(config, fresh, amending, thorough, repeaters)
    last = found.last.manifest if found.last else None
    config, about_trackers = with_trackers(config, found.folder, last)

    attributes = attributes_of(task, config)
    with noting_own_changes(task):
        task.seed = resolve.resolved_seed(config, last.config if last else {})
        if isinstance(task, ReadsShards):
            task.take_inventory()
        initial = _fit_assets(task, config, found.begun, found.assets)
        defaults = task.defaults()
        plan, datasets = _plan(task, resolve.with_task_defaults(config, defaults, task.seed), found)
        brief = task._one_epoch_defaults(datasets["train"])
        plan = resolve.with_one_epoch(
            plan, config, brief, found.begun.config if found.begun else {}
        )
        assert plan.config.tracking.every
        Callbacks(callbacks, plan.config.tracking.every).state_dict()  # checks cadences and state
        recipe = recipe_of(plan, task, hooks, initial)
        recipe |= checksums_of(datasets, plan.config, found.begun)
        job = Job(
            plan,
            task,
            callbacks,
            statistic,
            recipe,
            hooks,
            datasets=datasets,
            provenance=find_provenance(),
        )
        manifest, amendment = _starting_manifest(job, found, amending)

    earlier = manifest.attributes if found.begun else {}
    manifest = replace(manifest, attributes=earlier | attributes, last_train=job.provenance)
    if not last or last.run_id != manifest.run_id:
        manifest = replace(manifest, began=began, first_train=manifest.last_train)
    surprises = [
        *about_trackers,
        *surprises_in(plan, manifest.state, task, config, defaults),
        *attribute_warnings(earlier, attributes, task, config),
    ]
    if amendment:
        state = manifest.state.continued(plan.config, manifest.config)
        if reason := finish_reason(plan, state):
            surprises.append(f"The run has ended ({reason}). Loosen that, under `stop`, to go on.")
    prepared = Prepared(
        job,
        found.folder,
        found.fresh,
        found.commits,
        found.damage,
        surprises,
        manifest,
        repeaters,
        found.stays_stopped,
        amendment,
    )
    unchecked = not (thorough or amending) and prepared.already_finished
    return again() if unchecked and recover(found.folder) != found.last else prepared


def _look_at_folder(
    config: Config, fresh: bool, amending: bool, thorough: bool, repeaters: Mapping[str, str]
) -> _Found:
    folder = Folder(config.run_dir, patient=True)
    folder.hasty.check_usable()
    repeats = is_repeat(folder, repeaters)
    fresh = (fresh or not config.checkpoint.restore) and not repeats
    fresh = fresh or bool(unfinished_move(folder))
    if fresh and amending:
        raise InputError(
            "--amend goes on with a run that --fresh or checkpoint.restore: false would set aside"
        )
    if config.origin and config.origin.run == config.run_dir:
        raise InputError("init_from: name another run than run_dir")
    commits = list_commits(folder)
    last, assets = (None, {}) if fresh else _last_commit(folder, thorough or amending)
    holder = read_holder(folder) if repeats else None
    return _Found(folder, fresh, commits, last, assets, bool(holder and holder.asked_to_stop))


def _plan(task: Task, config: Config, found: _Found) -> tuple[Plan, Mapping[str, Data]]:
    for uri in task.files():
        if not is_corpus(str(uri), task):
            files.local_copy(str(uri))  # names a missing file before the task trips over it
    splits = dict.fromkeys(["train", config.validation.split, *config.validation.monitor, "test"])
    datasets = open_datasets(task, splits)
    plan = Plan(config, sizes_of(datasets))
    checks.check_sizes(plan)
    plan = resolve.with_choices(plan, found.begun.config if found.begun else {})
    check_optimizer(plan.config.optimizer)
    checks.check_sharding(plan.config, task)
    if not found.begun:
        checks.try_streams(plan, datasets)
    return plan, datasets


def _starting_manifest(job: Job, found: _Found, amending: bool) -> tuple[Manifest, Amended | None]:
    last, begun, folder = found.last, found.begun, found.folder
    if not begun:
        if last and last.manifest.recipe == job.recipe:
            return without_secrets(last.manifest), None
        recorded = job.plan.config.recorded()
        return Manifest(uuid.uuid4().hex, "running", None, recorded, job.recipe, State()), None
    changes = differences(job.recipe, begun)
    if changes and not amending:
        raise InputError(
            "".join(f"{line}\n" for line in found.damage)
            + f"{folder.display()} holds a run with another recipe:{listed_changes(changes)}"
            f"{behind_the_hashes(changes)}\n"
            "Put these back, pass --amend to go on with them, or pass --fresh to set the old "
            "run aside."
        )
    if amending:
        return amend(without_secrets(begun), changes, job, folder)
    return without_secrets(begun), None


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
    checks.check_methods(task)
    return task, resolve.with_environment(config, describe_built_in(task) or named)


def _fit_assets(
    task: Task, config: Config, begun: Manifest | None, stored: dict[str, Any]
) -> str | None:
    """Prepares the task. Returns the hash of the weights that the run starts from, if any."""
    initial, origin = None, config.origin
    if begun:
        # The other run is not needed again, and may be gone.
        initial = (begun.recipe.get("init_from") or origin.run) if origin else None
    elif origin:
        start, snapshot = starting_point(origin.run, parts=())
        initial = start.weights_sha256 or start.index.sha256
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
