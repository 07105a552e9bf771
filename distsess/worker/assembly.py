"""Builds one worker, wherever it was started, and builds it anew whenever all must start over."""

import gc
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress

import torch

from distsess.control.roster import Report, Seating
from distsess.engine.datasets import Data, open_datasets, sizes_of
from distsess.engine.devices import torch_settings
from distsess.engine.group import Group
from distsess.engine.rehearsal import BRIEF_SECONDS, rehearse_task
from distsess.engine.replica import Replica
from distsess.errors import InputError
from distsess.store.folder import Folder
from distsess.store.lease import prove_access
from distsess.store.manifest import list_commits
from distsess.worker.job import Job
from distsess.worker.leader import Host, Leader
from distsess.worker.notes import Notes
from distsess.worker.office import leading
from distsess.worker.regrouping import Member, Seat
from distsess.worker.vault import Vault


def work(
    new_job: Callable[[], Job], host: Host, seat: Seat, device: torch.device, threads: int | None
) -> None:
    """`new_job` gives the job as it was sent, since training changes its task and callbacks."""
    with closing(Group()) as group:
        seating = _one_life(new_job(), host, seat, group, device, threads, None)
        while seating:
            group.leave()
            gc.collect()  # or two models would have to fit
            seating = _one_life(new_job(), host, seat, group, device, threads, seating)


def _one_life(
    job: Job,
    host: Host,
    seat: Seat,
    group: Group,
    device: torch.device,
    threads: int | None,
    seating: Seating | None,
) -> Seating | None:
    config = job.plan.config
    folder = Folder(config.run_dir, patient=True)
    prove_access(folder, job.session, seating.rank if seating else seat.first_rank)
    with torch_settings(device, threads, config), ExitStack() as held:
        parts = _Parts(job, host, folder, group, device, held)
        if not seating:
            if seat.is_late:
                parts.build_ahead()
            elif seat.first_rank == 0:
                parts.rehearse()
            seating = seat.ask(Report())
            if seating and seating.source is None and seat.is_late and not config.cluster.sharding:
                return seating  # for a model that is built in the group, as the others' will be
        return seating and Member(config, parts, seat, group, host.still_alive).serve(seating)


class _Parts:
    def __init__(
        self,
        job: Job,
        host: Host,
        folder: Folder,
        group: Group,
        device: torch.device,
        held: ExitStack,
    ) -> None:
        self._job, self._host, self._folder = job, host, folder
        self._group, self._device, self._held = group, device, held
        self._datasets = job.datasets or _own_datasets(job)  # may be slow, so before any group
        self.replica: Replica | None = None
        self._vault: Vault | None = None

    def rehearse(self) -> None:
        """With no group yet, a collective of the task's own cannot leave this rank waiting."""
        job, cluster = self._job, self._job.plan.config.cluster
        if not (job.rehearsed or cluster.sharding or list_commits(self._folder)[0].commit):
            self._host.still_alive()
            seconds = min(BRIEF_SECONDS, cluster.timeout.amount / 2)
            stop = self._host.interruption
            rehearse_task(job.plan, job.task, self._datasets, seconds, stop).warn()

    def build_ahead(self) -> None:
        """So that the others train on meanwhile. A `model()` that needs a group fails here only."""
        if not self._job.plan.config.cluster.sharding:
            self._host.still_alive()
            with suppress(Exception):
                self.build()

    def build(self) -> tuple[Replica, Vault]:
        job = self._job
        if not (self.replica and self._vault):
            made = Replica(
                job.plan, job.task, self._datasets, self._group, self._device, job.hooks, self._sign
            )
            self.replica = self._held.enter_context(closing(made))
            self._vault = Vault(made, self._folder, job.plan.config.origin)
        return self.replica, self._vault

    def lead(self, generation: int, notes: Notes | None) -> Leader | None:
        office = leading(self._job, *self.build(), self._host, self._folder, generation, notes)
        return self._held.enter_context(office)

    def _sign(self) -> None:
        """A replay has nothing to save, so a signal is to treat it as a step that is stuck."""
        if self._group.rank or not self._host.interruption():
            self._host.still_alive()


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
