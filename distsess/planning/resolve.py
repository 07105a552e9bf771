"""Fills every open choice in the configuration. A resumed run keeps the choices it made.

It takes three steps, each of which needs what the one before made possible: the environment, then
the prepared task's defaults, then the sizes of its data.
"""

import math
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from distsess import files
from distsess.config.keys import ClusterConfig, Config, Named, Origin
from distsess.config.text import flattened, merged
from distsess.control.criterion import KNOWN_GOALS
from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.control.stoppers import budget_ends
from distsess.control.timeline import Progress
from distsess.errors import InputError
from distsess.launch.environment.place import find_place
from distsess.planning.checks import check_stream

REPRODUCIBLE_PARTS = 4
"""Micro-batches in a reproducible batch unless `micro_size` is set; more workers would idle."""
_TYPICAL_EPOCH = 2500  # updates, to space a stream's reports by


def with_environment(config: Config, task: Named | Mapping[str, Any] | None) -> Config:
    """`task` takes the place of the one in `config`."""
    run_dir = files.absolute(config.run_dir)
    origin = config.origin and files.absolute(config.origin.run)
    found = {
        "run_dir": run_dir,
        "init_from": {"run": origin} if isinstance(config.init_from, Origin) else origin,
        "cluster": _cluster_here(config.cluster),
    }
    return Config(**merged(config.given(), found) | {"task": task})


def _cluster_here(cluster: ClusterConfig) -> dict[str, Any]:
    if place := find_place(cluster):
        return {"address": None, "workers": place.workers(cluster)}
    return {"address": cluster.address or os.environ.get("RAY_ADDRESS") or None}


def resolved_seed(config: Config, recorded: Mapping[str, Any]) -> int:
    return (
        int(recorded.get("seed", secrets.randbits(32))) if config.seed == "random" else config.seed
    )


def with_task_defaults(config: Config, defaults: Mapping[str, Any], seed: int) -> Config:
    """A default that belongs with a choice is dropped when the user chooses otherwise."""
    given, defaults = config.given(), merged({}, defaults)
    optimizer, validation = given.get("optimizer", {}), given.get("validation", {})
    name = defaults.get("optimizer", {}).get("name", "adamw")
    if optimizer.get("name", name).lower() != name.lower():
        defaults.pop("optimizer", None)
    overruled = set()
    if validation.keys() & {"every", "per_epoch"}:
        overruled |= {"every", "per_epoch"}
    ours = defaults.get("validation", {})
    if validation.get("metric", ours.get("metric")) != ours.get("metric"):
        overruled.add("goal")
    defaults["validation"] = {key: value for key, value in ours.items() if key not in overruled}
    return Config(**merged(defaults, given) | {"seed": seed})


def with_choices(plan: Plan, recorded: Mapping[str, Any]) -> Plan:
    config, earlier = plan.config, flattened(recorded)
    batch, cluster, schedule = config.batch, config.cluster, config.optimizer.schedule
    choices: dict[str, Any] = {"validation": {"goal": _goal(plan)}}
    if not batch.micro_size and (config.reproducible or cluster.fewest != cluster.most):
        parts = REPRODUCIBLE_PARTS if config.reproducible else cluster.most
        micro_size = earlier.get("batch.micro_size") or math.ceil(batch.schedule[0][1] / parts)
        choices["batch"] = {"micro_size": micro_size}
    if config.reproducible and cluster.threads == "auto":
        threads = earlier.get("cluster.threads")
        choices["cluster"] = {"threads": threads if isinstance(threads, int) else 1}
    if schedule.needs_over and not schedule.over:
        over = earlier.get("optimizer.schedule.over") or _first_budget(plan)
        choices["optimizer"] = {"schedule": {"over": over}}
    if not config.tracking.every:
        updates = plan.training.epoch_updates(Progress()) or _TYPICAL_EPOCH
        choices["tracking"] = {"every": f"{min(max(updates // 50, 10), 500)} updates"}
    plan = Plan(config.updated(choices), plan.samples)
    check_stream(plan)
    return plan


def with_one_epoch(
    plan: Plan, given: Config, defaults: Mapping[str, Any], recorded: Mapping[str, Any]
) -> Plan:
    """Takes `defaults` where the user gave nothing, if the first budget ends in the first epoch."""
    config, ours, earlier = plan.config, flattened(defaults), flattened(recorded)
    for key in ours.keys() - flattened(given.given()).keys():
        if earlier[key] == ours[key] if earlier else _ends_in_first_epoch(plan):
            section, name = key.split(".")
            config = config.updated({section: {name: ours[key]}})
    return replace(plan, config=config) if ours else plan


def _ends_in_first_epoch(plan: Plan) -> bool:
    ends = budget_ends(plan.config.stop, State()).values()
    return bool(ends) and plan.training.until(Progress(), *ends).epoch == 1


def _goal(plan: Plan) -> str | None:
    validation = plan.config.validation
    goal = validation.goal or KNOWN_GOALS.get(validation.metric.rpartition("/")[2])
    if goal is None and plan.validates:
        raise InputError(
            f"validation.goal: say whether {validation.metric!r} is better at its min or its max"
        )
    return goal


def _first_budget(plan: Plan) -> str:
    stop, size = plan.config.stop, plan.config.batch.schedule[0][1]
    timeline = plan.training
    budgets = [
        (amount * samples, f"{amount} {unit}")
        for amount, unit, samples in (
            (stop.max_epochs if timeline.has_length else None, "epochs", timeline.samples),
            (stop.max_updates, "updates", min(size, timeline.samples)),
            (stop.max_samples, "samples", 1),
        )
        if amount
    ]
    if not budgets:
        schedule = plan.config.optimizer.schedule
        what = f"a {schedule.type} schedule" if schedule.ends else f"a warm-up of {schedule.warmup}"
        budget = "in the data" if timeline.has_length else "in updates or samples for a stream"
        raise InputError(
            f"optimizer.schedule.over: needed when stop sets no budget {budget}, since {what} "
            "needs the run's length. Set it, or stop.max_updates or stop.max_samples."
        )
    return min(budgets)[1]
