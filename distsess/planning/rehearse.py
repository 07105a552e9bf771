"""`--dry-run`: everything that could refuse the run, tried without writing."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any, TypedDict

from distsess.config.keys import Config
from distsess.control.commands import Evaluate, Train, whole_pass
from distsess.control.criterion import Criterion
from distsess.control.judge import next_window
from distsess.control.plan import Plan
from distsess.control.result import listed_samples
from distsess.control.skipper import RUINED, Skipper
from distsess.control.state import State
from distsess.control.timeline import Progress
from distsess.engine.devices import local_device
from distsess.engine.group import Group
from distsess.engine.rehearsal import PATIENT_SECONDS, rehearse_task
from distsess.engine.replica import Replica
from distsess.errors import RunError
from distsess.launch.choice import launcher_for
from distsess.planning.prepare import prepare
from distsess.planning.surprises import mention_surprises
from distsess.tracking.console import Console
from distsess.tracking.console_lines import listed_changes
from distsess.worker.job import Job


class FirstWindow(TypedDict):
    first: int
    centre: int
    last: int


class Rehearsal(TypedDict):
    action: str
    samples: dict[str, int]
    parameters: int
    updates_per_epoch: int
    first_window: FirstWindow | None
    config: dict[str, Any]


def rehearse(config: Config, fresh: bool, amend: bool = False) -> Rehearsal:
    with Console():
        prepared = prepare(config, None, (), fresh, amend, thorough=True)
        for warning in (*prepared.damage, *prepared.surprises):
            logging.getLogger("distsess").warning("%s", warning)
        if amendment := prepared.amendment:
            changes = listed_changes(amendment.changes)
            logging.getLogger("distsess").info("This would amend the recipe:%s", changes)
        job, plan = prepared.job, prepared.job.plan
        mention_surprises(plan)
        with closing(launcher_for(plan.config.cluster)) as launcher:
            launcher.check(job)
        parameters = _try_one_update(job)
    window = next_window(plan, State())
    resumes = "resume" if prepared.manifest.snapshots else "start"
    first_window = FirstWindow(first=window.first, centre=window.middle, last=window.last)
    return Rehearsal(
        action="nothing" if prepared.already_finished else resumes,
        samples=dict(plan.samples),
        parameters=parameters,
        updates_per_epoch=plan.training.epoch_end(Progress()).updates,
        first_window=first_window if plan.validates else None,
        config=plan.config.recorded(),
    )


def _try_one_update(job: Job) -> int:
    """On one worker's share of a batch, which is all that has to fit this machine."""
    config = job.plan.config
    share = config.batch.micro_size or -(-config.batch.schedule[0][1] // config.cluster.fewest)
    small = {"compile": False, "batch": {"micro_size": share, "loader_workers": 0}}
    small["validation"] = {"batch_size": share}
    plan = replace(job.plan, config=config.updated(small))
    device = local_device("cpu" if config.cluster.address else config.cluster.device)
    rehearse_task(job.plan, job.task, job.datasets, PATIENT_SECONDS).warn(in_full=True)
    replica = Replica(plan, job.task, job.datasets, Group(), device, job.hooks)
    if replica.train(Train(Progress(), 1, 1.0, share)).halted:
        _try_to_skip(job.plan, replica, share)
    if plan.validates:
        (batch,) = replica.evaluate(Evaluate(config.validation.split, Progress(), 1)).steps
        Criterion(config.validation, job.statistic).reading(job.task.summarize(whole_pass([batch])))
    return sum(parameter.numel() for parameter in replica.model.parameters())


def _try_to_skip(plan: Plan, replica: Replica, share: int) -> None:
    """The first update is not finite: fails only where the run would."""
    skipper, start = Skipper(plan, State()), Progress()
    _, size = next(plan.training.batches(start, share))
    command = skipper.diagnose(start, size, "non-finite")
    found = replica.diagnose(command, lambda: None)
    if found.ruined:
        raise RunError(f"In the first update, {RUINED}")
    if refusal := skipper.refusal(command, found):
        raise RunError(refusal)
    skipper.skip_diagnosed(command, found)
    if blockage := skipper.blockage(start):
        raise RunError(blockage)
    on = f" on training {listed_samples(found.samples)}" if found.samples else ""
    logging.getLogger("distsess").warning(
        "The first update will be skipped: its loss or gradient%s is not finite", on
    )
