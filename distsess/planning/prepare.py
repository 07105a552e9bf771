"""From a configuration to a job that workers can run. Nothing here writes to the run folder."""

import inspect
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from distsess import files
from distsess.control.callbacks import Callbacks
from distsess.control.config import Config, Named
from distsess.control.criterion import STATISTICS, Statistic
from distsess.control.events import Callback
from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.control.stoppers import finish_reason
from distsess.engine.datasets import open_datasets
from distsess.engine.optimizers import check_optimizer
from distsess.engine.seeding import seed_generators
from distsess.engine.task import Task
from distsess.errors import InputError, suggestion
from distsess.launch.job import Job
from distsess.planning import checks, resolve
from distsess.planning.recipe import recipe_of, refuse_changes
from distsess.store.aside import unfinished_move
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest, Stamp, list_commits
from distsess.store.record import candidate_file
from distsess.store.recovery import recover, verified
from distsess.store.snapshot import read_snapshot
from distsess.tasks.registry import build_task, call_with, describe_built_in, import_object


@dataclass(frozen=True)
class Prepared:
    job: Job
    folder: Folder
    fresh: bool
    commits: list[Stamp]
    """Those that the folder held when it was read."""
    problems: list[str]
    losses: list[str]
    manifest: Manifest
    """What the run goes on from: the last commit, or an empty one that is not written yet."""

    @property
    def already_finished(self) -> bool:
        manifest, plan = self.manifest, self.job.plan
        state = manifest.state.continued(plan.config, manifest.config)
        untested = "test" in plan.samples and state.candidate and state.test is None
        return manifest.status == "finished" and bool(finish_reason(plan, state)) and not untested


def prepare(
    config: Config, task: Task | None, callbacks: Sequence[Callback], fresh: bool
) -> Prepared:
    config = resolve.with_environment(config)
    task, config = _task_of(config, task)
    checks.check_methods(task)
    statistic = _statistic_of(config)
    callbacks = [*map(_build_callback, config.callbacks), *callbacks]
    folder = Folder(config.run_dir, patient=True)
    folder.hasty.check_usable()
    fresh = fresh or not config.checkpoint.restore or bool(unfinished_move(folder))
    if config.init_from == config.run_dir:
        raise InputError("init_from: name another run than run_dir")
    commits = list_commits(folder)
    last = None if fresh else recover(folder)
    # A run that has committed no update binds nothing, so a first mistake is easy to mend.
    begun = last.manifest if last and last.manifest.snapshots else None

    task.seed = resolve.resolved_seed(config, last.manifest.config if last else {})
    initial = _fit_assets(task, config, folder, begun)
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

    recipe = recipe_of(plan, task, initial)
    if begun:
        refuse_changes(recipe, begun, folder.display())
    if last and (begun or last.manifest.recipe == recipe):
        manifest = last.manifest
    else:
        recorded = plan.config.recorded()
        manifest = Manifest(uuid.uuid4().hex, "running", None, recorded, recipe, State())
    job = Job(plan, task, callbacks, statistic, recipe, datasets=datasets)
    problems, losses = (last.problems, last.losses) if last else ([], [])
    return Prepared(job, folder, fresh, commits, problems, losses, manifest)


def _task_of(config: Config, task: Task | None) -> tuple[Task, Config]:
    named = config.task if task is None else None
    if named:
        task = build_task(named)
    if task is None:
        raise InputError("task: this key is required, unless Python passes task=")
    if not isinstance(task, Task):
        raise InputError(f"task: expected an instance of distsess.Task (got {task!r})")
    return task, Config(**config.given() | {"task": describe_built_in(task) or named})


def _fit_assets(task: Task, config: Config, folder: Folder, begun: Manifest | None) -> str | None:
    """Prepares the task. Returns the hash of the weights that the run starts from, if any."""
    stored: dict[str, Any] = {}
    initial = None
    if begun:
        with verified(folder, begun.snapshots["current"].files[0]) as path:
            stored = read_snapshot(path, parts=()).assets
        # The other run is not needed again, and may be gone.
        initial = config.init_from and (begun.recipe.get("init_from") or config.init_from)
    elif config.init_from:
        with candidate_file(config.init_from) as (record, path):
            stored = read_snapshot(path, parts=()).assets
        initial = record.manifest.snapshots["candidate"].weights_sha256
    task.assets = dict(stored)
    seed_generators("prepare", task.seed)
    task.prepare()
    try:
        task.assets = json.loads(json.dumps(task.assets)) | stored
    except (TypeError, ValueError) as error:
        raise InputError(f"the task's assets must be JSON, such as lists: {error}") from None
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


def _build_callback(named: Named) -> Callback:
    callback = import_object(named.name, "callbacks")
    if inspect.isclass(callback) or named.arguments:
        callback = call_with(callback, named.arguments, "callbacks")
    if not callable(callback):
        raise InputError(f"callbacks: {named.name} cannot be called with an event")
    return callback  # type: ignore[no-any-return]
