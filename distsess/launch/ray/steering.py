"""What runs inside Ray Train's controller. Every use of its internals is here.

With replica groups the controller replaces a dead worker and leaves the others be. Left to itself
it then blocks until there is room, fails if a second worker is dead too, and shrinks a range by
restarting everyone. So it is shown one dead worker at a time, once that one's place has room.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import (
    ControllerCallback,
    ReplicaGroupCallback,
    WorkerGroupCallback,
)
from ray.train.v2._internal.execution.scaling_policy import (
    ElasticScalingPolicy,
    NoopDecision,
    ResizeDecision,
)
from ray.train.v2._internal.execution.worker_group import WorkerStatus
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distsess.errors import one_line
from distsess.launch.ray.relay import Recruit, member_name

_SECONDS_TO_FIND_ROOM = 3.0
"""After this a range goes on without the place, until it has room again."""
_SECONDS_TO_REPLACE = 60.0
_POLL_SECONDS = 0.5


class ReplacementError(Exception):
    """It ends Ray's controller, once the survivors have committed. A new one can go on."""


class Trainer(DataParallelTrainer):
    """Not TorchTrainer: its rendezvous store listens on every interface, outside Ray's token."""

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        if isinstance(parts["scaling_policy"], ElasticScalingPolicy):
            parts["scaling_policy"] = _OnlyGrowing(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts)


class _OnlyGrowing(ElasticScalingPolicy):
    """Survivors go on in place, so a restart is worth its time only for more workers."""

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> Any:
        decision = super().make_decision_for_running_worker_group(
            worker_group_state, worker_group_status
        )
        running = sum(status.running for status in worker_group_status.worker_statuses.values())
        grows = isinstance(decision, ResizeDecision) and decision.num_workers > running
        return decision if grows else NoopDecision()


class _Replicas(Backend):
    has_replica_groups = True


class ReplicasConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Replicas


class Steering(WorkerGroupCallback, ReplicaGroupCallback, ControllerCallback):
    """Tells the mailbox who comes and goes. `fewest` is given for a range."""

    def __init__(self, mailbox: Any, fewest: int | None) -> None:
        self._mailbox, self._fewest = mailbox, fewest
        self._replacing: int | None = None

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._group, self._expected = worker_group, len(worker_group)
        self._bundles = worker_group.get_worker_group_state().placement_group_handle.placement_group
        self._probes: dict[int, tuple[Any, float]] = {}
        """For each dead worker: a task that has run if its place has room, and when it was sent."""
        worker_group.replace_replica_group = partial(
            _within_time, worker_group.replace_replica_group
        )
        ray.get(self._mailbox.begin.remote(self._expected))
        self._hire(worker_group)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        self._replacing = None
        rested = self._mailbox.rest.remote()
        while not ray.wait([rested], timeout=_POLL_SECONDS)[0]:
            # Or the dead would be waited for. The public poll fails once a shutdown has begun.
            statuses = worker_group._poll_workers_and_collect_errors(_POLL_SECONDS)
            for worker, status in zip(worker_group.get_workers(), statuses, strict=True):
                if status.error:
                    self._report(worker, status.error)
        for probe, _ in self._probes.values():
            ray.cancel(probe)

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        statuses, errors = worker_group_status.worker_statuses, worker_group_status.errors
        for slot in errors.keys() - self._probes.keys():
            self._bury(slot, errors[slot])
        if len(errors) == len(statuses):  # Ray starts a new set
            return
        ready, vacant = [], []
        for slot, (probe, since) in self._probes.items():
            if ray.wait([probe], timeout=0)[0]:
                ready.append(slot)
            elif time.monotonic() - since > _SECONDS_TO_FIND_ROOM:
                vacant.append(slot)
        room = len(statuses) - len(vacant)
        if self._fewest and self._expected != (expected := max(room, self._fewest)):
            self._expected = expected
            self._mailbox.expect.remote(expected)
        # Ray would stop polling, to wait for a range's least room or for a frozen worker's answer.
        may_replace = room >= (self._fewest or 0) and not self._group._world_rank_to_ongoing_poll
        self._replacing = min(ready) if ready and may_replace else None
        for slot in self._probes.keys() - {self._replacing}:
            statuses[slot] = WorkerStatus(running=slot not in vacant)

    def before_controller_execute_resize_decision(self, resize_decision: Any) -> None:
        if self._replacing is not None:
            resize_decision.num_workers = len(self._group)  # at any other, Ray restarts everyone

    def after_replica_group_start(self, replica_group: Any) -> None:
        self._probes.pop(replica_group.get_workers()[0].distributed_context.world_rank)
        self._replacing = None
        self._hire(replica_group)

    def _hire(self, group: Any) -> None:
        recruits = [
            Recruit(
                _name(worker),
                worker.distributed_context.world_rank,
                worker.metadata.node_id,
                tuple(worker.metadata.accelerator_ids.get("GPU", ())),
                worker.actor,
            )
            for worker in group.get_workers()
        ]
        ray.get(self._mailbox.hire.remote(recruits))

    def _report(self, worker: Any, error: Exception) -> None:
        death = getattr(error, "health_check_failure", None)
        why = "its process has ended" if death else one_line(error)
        self._mailbox.lose.remote(_name(worker), why, getattr(death, "preempted", False))

    def _bury(self, slot: int, error: Exception) -> None:
        worker = self._group.get_workers()[slot]
        self._report(worker, error)
        self._group.get_replica_groups()[slot].shutdown()  # or replacing another would call on it
        place = PlacementGroupSchedulingStrategy(self._bundles, worker.placement_group_bundle_index)
        probe = ray.remote(lambda: None).options(
            num_cpus=0, max_retries=-1, scheduling_strategy=place
        )
        self._probes[slot] = probe.remote(), time.monotonic()


def _within_time(replace: Callable[[int], None], slot: int) -> None:
    """Its node may have gone since the probe, and Ray would wait for another for ever."""
    try:
        ThreadPoolExecutor(1).submit(replace, slot).result(_SECONDS_TO_REPLACE)
    except Exception as error:
        raise ReplacementError(one_line(error)) from error


def _name(worker: Any) -> str:
    return member_name(worker.distributed_context.world_rank, worker.actor._actor_id.hex())
