"""Builds one rank, wherever it was started, and runs the loop on it."""

import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial

import torch

from distsess.config.keys import OptimizerConfig
from distsess.control.callbacks import Callbacks
from distsess.control.coordinator import Coordinator
from distsess.control.events import Callback, Event, Trained
from distsess.control.plan import Plan
from distsess.engine.datasets import Data, open_datasets, sizes_of
from distsess.engine.devices import torch_settings
from distsess.engine.group import Group, LostPeerError, naming_lost_peers
from distsess.engine.rehearsal import BRIEF_SECONDS, rehearse_task
from distsess.engine.replica import Replica
from distsess.errors import InputError, one_line, suggestion
from distsess.store.folder import Folder
from distsess.store.history import HISTORY_TABLE
from distsess.store.lease import Attempt, prove_access
from distsess.store.manifest import list_commits
from distsess.store.record import result_of
from distsess.store.writer import Writer
from distsess.tracking.console import LIVE
from distsess.tracking.history_table import history_csv
from distsess.worker import loop
from distsess.worker.job import Job
from distsess.worker.leader import Host, Leader
from distsess.worker.mirroring import open_mirror
from distsess.worker.profiler import Profiler
from distsess.worker.vault import Vault

logger = logging.getLogger("distsess")


@naming_lost_peers()
def work(
    job: Job,
    host: Host,
    rank: int,
    device: torch.device,
    threads: int | None,
    join: Callable[[], Group],
) -> None:
    config = job.plan.config
    folder = Folder(config.run_dir, patient=True)
    prove_access(folder, job.session, rank)

    def replaying() -> None:
        """A replay has nothing to save, so a signal is to treat it as a step that is stuck."""
        if rank or not host.interruption():
            host.still_alive()

    with torch_settings(device, threads, config):
        datasets = job.datasets or _own_datasets(job)  # may be slow, so before the group forms
        rehearses = rank == 0 and not job.rehearsed and not config.cluster.sharding
        if rehearses and not list_commits(folder)[0].commit:
            # With no group yet, a collective of the task's own cannot leave this rank waiting.
            host.still_alive()
            seconds = min(BRIEF_SECONDS, config.cluster.timeout.amount / 2)
            rehearse_task(job.plan, job.task, datasets, seconds, host.interruption).warn()
        with (
            closing(join()) as group,
            closing(
                Replica(job.plan, job.task, datasets, group, device, job.hooks, replaying)
            ) as replica,
        ):
            vault = Vault(replica, folder, config.origin)
            if rank == 0:
                _lead(job, replica, vault, host, folder)
            else:
                vault.recover()
                loop.run(replica, vault, None, host.still_alive)


def _lead(job: Job, replica: Replica, vault: Vault, host: Host, folder: Folder) -> None:
    config = job.plan.config
    attempt = Attempt.within(folder, job.session)
    last = vault.recover()
    assert last, "the driver wrote the first manifest"
    for warning in last.warnings:
        logger.warning("%s", warning)
    if replica.state.optimizers.is_own:
        _question_optimizer(config.optimizer)
    assert config.tracking.every, "planning fixes it"
    with Writer(folder, attempt, last, vault.reader, config.checkpoint.keep, vault.peers) as writer:
        vault.writer = writer
        mirror = open_mirror(job, folder, last.manifest, writer.history())
        ours: list[Callback] = [writer.note, partial(_question_metric, job.plan, replica)]
        ours += [mirror] if mirror else []
        ours += [Profiler(folder)] if job.profile else []
        callbacks = Callbacks([*ours, *job.callbacks], config.tracking.every)
        coordinator = Coordinator(
            job.plan,
            last.manifest.state.continued(config, last.manifest.config),
            summarize=job.task.summarize,
            statistic=job.statistic,
            base_rate=replica.state.optimizers.base_rates[0],
            cadences=[*callbacks.cadences, LIVE],
            loaded=None if config.origin else 0,
        )
        leader = Leader(coordinator, writer, callbacks, host, job.task.assets, job.recipe)
        try:
            parameters = sum(parameter.numel() for parameter in replica.model.parameters())
            frozen = parameters - sum(parameter.numel() for parameter in replica.state.trained)
            leader.start(replica.group.size, replica.measurer.device.type, parameters, frozen)
            with naming_lost_peers():
                loop.run(replica, vault, leader, host.still_alive)
            vault.release()  # the export for MLflow needs the room
            manifest = writer.manifest
            folder.write(HISTORY_TABLE, history_csv(writer.history()))
            leader.finish(result_of(folder, manifest, manifest.status, manifest.reason))
        except Exception as error:
            if not isinstance(error, LostPeerError):
                with suppress(Exception):  # the first error is the one to show
                    leader.finish(result_of(folder, writer.manifest, "failed", one_line(error)))
            raise
        finally:
            if mirror:
                mirror.close()


def _question_optimizer(config: OptimizerConfig) -> None:
    # By value, since a recorded configuration spells every default out.
    unused = [
        key for key in ("name", "lr") if getattr(config, key) != getattr(OptimizerConfig(), key)
    ]
    if keys := [f"optimizer.{key}" for key in (*unused, *config.arguments)]:
        logger.warning(
            "%s will have no effect, since the task brings its own optimiser", ", ".join(keys)
        )


def _question_metric(plan: Plan, replica: Replica, event: Event) -> None:
    """A misspelt metric would otherwise go unnoticed until the first reading."""
    metric = plan.config.validation.metric
    if not (isinstance(event, Trained) and event.spent.updates == event.updates):
        return
    if replica.measurer.gives_rows:  # from which it may come, in evaluation only
        return
    if plan.validates and event.metrics and metric not in event.metrics:
        logger.warning(
            "validation.metric: training reports no %r, and the run will fail unless "
            "evaluation does; %s",
            metric,
            suggestion(metric, event.metrics),
        )


def _own_datasets(job: Job) -> Mapping[str, Data]:
    worker = f"the worker on {socket.gethostname()}"
    try:
        datasets = open_datasets(job.task, job.plan.samples)
    except (InputError, FileNotFoundError) as error:
        raise InputError(
            f"{worker} cannot read the data: {error}. Use paths that every node shares, or s3://."
        ) from None
    if (found := sizes_of(datasets)) != job.plan.samples:
        raise InputError(f"{worker} has {found} samples, but the driver has {job.plan.samples}")
    return datasets
