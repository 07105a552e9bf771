"""`--dry-run`: everything that could refuse the run, tried without writing."""

import logging
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any, TypedDict, cast

import torch
from rich.filesize import decimal

from distsess.config.keys import Config
from distsess.control.commands import Evaluate, Step, Train, whole_pass
from distsess.control.criterion import Criterion
from distsess.control.judge import next_window
from distsess.control.plan import Plan
from distsess.control.result import listed_samples
from distsess.control.skipper import RUINED, Skipper
from distsess.control.state import State
from distsess.control.sums import Sums
from distsess.control.timeline import Progress
from distsess.engine.datasets import for_a_trial, source_of
from distsess.engine.devices import local_device
from distsess.engine.group import Group
from distsess.engine.measurer import Measurer, whole_batch
from distsess.engine.outline import NoOutlineError, stand_in_model
from distsess.engine.rehearsal import PATIENT_SECONDS, rehearse_task
from distsess.engine.replica import Replica
from distsess.engine.sharding.casts import casting_again
from distsess.errors import RunError
from distsess.feed.cut import Dealer, DealtBatch
from distsess.feed.source import Epoch
from distsess.launch.choice import launcher_for
from distsess.planning.prepare import prepare
from distsess.planning.sizes import Disk, Memory, Sizes, free_on, measure_sizes, shortage
from distsess.planning.surprises import mention_surprises
from distsess.tasks.protocols import ExplainsData
from distsess.tracking.console import Console
from distsess.tracking.console_lines import listed_changes
from distsess.worker.job import Job

logger = logging.getLogger("distsess")


class FirstWindow(TypedDict):
    first: int
    centre: int
    last: int


class Rehearsal(TypedDict):
    action: str
    samples: dict[str, int | None]
    """None for a stream, as are the updates and the window that depend on its length."""
    data: dict[str, Any] | None
    parameters: int | None
    updates_per_epoch: int | None
    first_window: FirstWindow | None
    memory: Memory | None
    disk: Disk | None
    config: dict[str, Any]


def try_run(config: Config, fresh: bool, amend: bool = False) -> Rehearsal:
    with Console():
        prepared = prepare(config, None, (), fresh, amend, thorough=True)
        for warning in (*prepared.damage, *prepared.surprises):
            logger.warning("%s", warning)
        if amendment := prepared.amendment:
            changes = listed_changes(amendment.changes)
            logger.info("This would amend the recipe:%s", changes)
        job, plan = prepared.job, prepared.job.plan
        mention_surprises(plan)
        with closing(launcher_for(plan.config.cluster)) as launcher:
            launcher.check(job)
        found = measure_sizes(plan, job.task)
        sizes = found if isinstance(found, Sizes) else None
        if sizes:
            _report(plan, sizes)
        else:
            _mention_unchecked(f"memory and disk: {found}")
        parameters = _try(job, sizes)
    window = next_window(plan, State())
    resumes = "resume" if prepared.manifest.snapshots else "start"
    first_window = FirstWindow(first=window.first, centre=window.middle, last=window.last)
    is_placed = (
        plan.training.has_length or window.last < plan.training.epoch_end(Progress()).updates
    )
    return Rehearsal(
        action="nothing" if prepared.already_finished else resumes,
        samples=dict(plan.samples),
        data=job.task.explain_data(job.datasets) if isinstance(job.task, ExplainsData) else None,
        parameters=sizes.parameters if sizes else parameters,
        updates_per_epoch=plan.training.epoch_updates(Progress()),
        first_window=first_window if plan.validates and is_placed else None,
        memory=sizes.memory(plan) if sizes else None,
        disk=sizes.disk(plan) if sizes else None,
        config=plan.config.recorded(),
    )


def _mention_unchecked(what: str) -> None:
    logger.warning("Not checked: %s", what)


def _report(plan: Plan, sizes: Sizes) -> None:
    """At once, since a trial may yet run out of memory."""
    cluster, memory, disk = plan.config.cluster, sizes.memory(plan), sizes.disk(plan)
    parts = cast(dict[str, int], memory).items()
    logger.info(
        "Each worker needs %s for state, besides activations: %s",
        decimal(memory["total"]),
        ", ".join(f"{k.replace('_', ' ')} {decimal(v)}" for k, v in parts if v and k != "total"),
    )
    holds = "keeps every one" if disk["most"] is None else f"holds up to {decimal(disk['most'])}"
    logger.info("A snapshot takes %s, and the run folder %s", decimal(disk["snapshot"]), holds)
    if not cluster.address and (lack := shortage(plan, memory)):
        remedy = "Use" if cluster.sharding else "Set cluster.sharding: full, and use"
        logger.warning(
            "The state will not fit: %s. %s enough workers, GPUs or machines to share it.",
            lack,
            remedy,
        )


def _try(job: Job, sizes: Sizes | None) -> int | None:
    """As much of an update as there is room for. Returns the number of parameters, if it ran."""
    config = job.plan.config
    # One worker's share of a batch is all that has to fit this machine.
    share = config.batch.micro_size or -(-config.batch.schedule[0][1] // config.cluster.fewest)
    small = {"compile": False, "batch": {"micro_size": share, "loader_workers": 0}}
    small["validation"] = {"batch_size": share}
    plan = replace(job.plan, config=config.updated(small))
    device = local_device("cpu" if config.cluster.address else config.cluster.device)
    if not config.cluster.sharding and sizes and sizes.replica > free_on(device):
        _mention_unchecked(f"an update, which needs {decimal(sizes.replica)} in this process")
        return None
    rehearse_task(job.plan, job.task, job.datasets, PATIENT_SECONDS).warn(in_full=True)
    if not config.cluster.sharding:
        return _try_one_update(job, plan, device, share)
    try:
        measurer = Measurer(job.task, plan.config, plan.seed, device, build=stand_in_model)
    except NoOutlineError:
        _mention_unchecked("measure(), the optimiser and the blocks, which need the whole model")
        return None
    try:
        _try_stand_ins(job, measurer, share)
    except Exception as error:
        error.add_note("With cluster.sharding, --dry-run has noise in place of large weights.")
        raise
    _mention_unchecked("the hooks, and whether the first loss is finite, which need real weights")
    return sum(parameter.numel() for parameter in measurer.parameters())


def _try_one_update(job: Job, plan: Plan, device: torch.device, share: int) -> int:
    replica = Replica(plan, job.task, job.datasets, Group(), device, job.hooks)
    if size := replica.train(Train(Progress(), 1, 1.0, share)).halted_size:
        _try_to_skip(job.plan, replica, size)
    if plan.validates:
        (batch,) = replica.evaluate(Evaluate(plan.config.validation.split, Progress(), 1)).steps
        _try_reading(job, batch)
    return sum(parameter.numel() for parameter in replica.model.parameters())


def _try_stand_ins(job: Job, measurer: Measurer, share: int) -> None:
    """One micro-batch forward and backward, with each gradient dropped as it is made."""
    plan = job.plan

    def first(split: str, training: bool) -> DealtBatch:
        data = for_a_trial(job.datasets[split], share, plan.seed)
        epoch = Epoch(data, plan.seed) if split == "train" else None
        source = source_of(job.task, data, plan.seed, None, training, epoch)
        return Dealer(source, "predict")[Progress(), min(share, len(data))]

    for weight in (each for each in measurer.parameters() if each.requires_grad):
        weight.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None))
    with casting_again() if plan.config.precision == "bf16" else nullcontext():
        loss = measurer.train()(first("train", training=True), 0, Sums())
    loss.backward()
    if plan.validates:
        (parts,) = measurer.evaluate([first(plan.config.validation.split, training=False)])
        _try_reading(job, whole_batch(parts))


def _try_reading(job: Job, batch: Step) -> None:
    criterion = Criterion(job.plan.config.validation, job.statistic)
    criterion.reading(job.task.summarize(whole_pass([batch])))


def _try_to_skip(plan: Plan, replica: Replica, size: int) -> None:
    """The first update is not finite: fails only where the run would."""
    skipper, start = Skipper(plan, State()), Progress()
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
    logger.warning("The first update will be skipped: its loss or gradient%s is not finite", on)
