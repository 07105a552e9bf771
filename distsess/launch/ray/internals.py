"""Every use of Ray that is not public. tests/launch/test_ray_internals.py says what each needs.

Most of it runs inside Ray Train's controller. With replica groups that replaces a dead worker and
leaves the others be. Left to itself it then blocks until there is room, fails if a second worker
is dead too, and shrinks a range by restarting everyone. So it is shown one dead worker at a time,
once that one's place has room.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import ray
from ray._private import worker as this_process
from ray._private.state import state as cluster_state
from ray.exceptions import RayActorError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.callback import (
    ControllerCallback,
    ReplicaGroupCallback,
    WorkerGroupCallback,
)
from ray.train.v2._internal.execution.scaling_policy import (
    ElasticScalingPolicy,
    FixedScalingPolicy,
    NoopDecision,
    ResizeDecision,
)
from ray.train.v2._internal.execution.worker_group import WorkerStatus
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from distsess.control.roster import member_name
from distsess.errors import RunError, one_line
from distsess.launch.ray.relay import Recruit

_SECONDS_TO_FIND_ROOM = 3.0
"""After this a range goes on without the place, until it has room again."""
_SECONDS_TO_DOUBT_A_NODE = 120.0
"""One that passes its health checks for this long is alive, though it can start no process."""
_SECONDS_TO_FORGET_A_NODE = 3.0
"""From Ray's finding it dead until Ray Train no longer counts on its room."""
_SECONDS_TO_REPLACE = 60.0
_POLL_SECONDS, _IDLE_SECONDS = 0.5, 0.1
_KEEPER = "AutoscalingCoordinator"
_PRIVATE_HOOKS = {"_initialize_and_run_controller", "_maybe_send_resource_request"}
_Class = TypeVar("_Class", bound=type)


def live_nodes() -> set[str]:
    """A dead one is among them until it has failed enough health checks: a minute, by default."""
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def draining_nodes() -> set[str]:
    """Replica groups turn off the watcher behind `ray.train.get_preemption_info`."""
    return set(cluster_state.get_draining_nodes())


def autoscaled_nodes() -> list[tuple[dict[str, Any], float]]:
    """Each kind of node's resources, with how many there can be. Empty with no autoscaler."""
    config = cluster_state.get_cluster_config()
    return [
        (dict(group.resources), math.inf if group.max_count < 0 else group.max_count)
        for group in (config.node_group_configs if config else ())
    ]


def refresh_list_of_nodes() -> Any:
    """Begins the call and returns it. Raises ValueError until Ray Train has made that list."""
    keeper: Any = ray.get_actor(_KEEPER, namespace=_KEEPER)
    return keeper._tick.remote()


def end_monitors(keep_logs: bool) -> None:
    """Of an embedded Ray. `ray.init` cannot leave them out, as `ray start` can."""
    node: Any = this_process._global_node
    node.kill_monitor(check_alive=False)  # the autoscaler
    node.kill_dashboard(check_alive=False)  # even when it is off, it runs to report usage
    if not keep_logs:
        node.kill_log_monitor(check_alive=False)


def _overriding(kind: _Class) -> _Class:
    """Python would accept a hook that Ray has renamed, and it would never be called."""
    for name in vars(kind):
        is_hook = not name.startswith("_") or name in _PRIVATE_HOOKS
        if is_hook and not any(hasattr(base, name) for base in kind.__bases__):
            raise RunError(f"Ray {ray.__version__} has no {name}, which distsess needs")
    return kind


class ReplacementError(Exception):
    """It ends Ray's controller, once the survivors have committed. A new one can go on."""


@_overriding
class Trainer(DataParallelTrainer):
    """Not TorchTrainer: its rendezvous store listens on every interface, outside Ray's token."""

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        if isinstance(parts["scaling_policy"], ElasticScalingPolicy):
            parts["scaling_policy"] = _OnlyGrowing(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts)


@_overriding
class EmbeddedTrainer(Trainer):
    """Without the actors that it has no use for. Each would wake a hundred times a second."""

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        # There are no Ray data sets, and no placement group can outlive the run.
        idle = DatasetsCallback, PlacementGroupCleanerCallback
        parts["callbacks"] = [each for each in parts["callbacks"] if not isinstance(each, idle)]
        if isinstance(parts["scaling_policy"], FixedScalingPolicy):
            parts["scaling_policy"] = _WithoutAutoscaler(parts["scaling_policy"].scaling_config)
        return super()._initialize_and_run_controller(**parts)


@_overriding
class _WithoutAutoscaler(FixedScalingPolicy):
    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _OnSilentNode(WorkerStatus):
    """A dead worker's node does not answer, but Ray still counts its room."""


@_overriding
class _OnlyGrowing(ElasticScalingPolicy):
    """Survivors go on in place, so a restart is worth its time only for more workers."""

    _last_doubt = -math.inf

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> Any:
        decision = super().make_decision_for_running_worker_group(
            worker_group_state, worker_group_status
        )
        statuses = worker_group_status.worker_statuses.values()
        if any(isinstance(status, _OnSilentNode) for status in statuses):
            self._last_doubt = time.monotonic()
        if time.monotonic() - self._last_doubt < _SECONDS_TO_FORGET_A_NODE:
            return NoopDecision()  # or the node that takes its place would look like one more
        running = sum(status.running for status in statuses)
        grows = isinstance(decision, ResizeDecision) and decision.num_workers > running
        return decision if grows else NoopDecision()

    def make_decision_for_non_running_worker_group(self) -> Any:
        decision = super().make_decision_for_non_running_worker_group()
        if isinstance(decision, NoopDecision):  # before 2.61 Ray asks again at once, for days
            time.sleep(_IDLE_SECONDS)
        return decision


@_overriding
class _Replicas(Backend):
    has_replica_groups = True


@_overriding
class ReplicasConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _Replicas


@_overriding
class Steering(WorkerGroupCallback, ReplicaGroupCallback, ControllerCallback):
    """Tells the mailbox who comes and goes. `fewest` is given for a range."""

    def __init__(self, mailbox: Any, fewest: int | None) -> None:
        self._mailbox, self._fewest = mailbox, fewest
        self._replacing: int | None = None
        self._bundles: Any = None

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

    async def before_controller_shutdown(self) -> None:
        if self._bundles:  # before 2.61, a group that fails as it starts keeps its room for ever
            ray.util.remove_placement_group(self._bundles)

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
            in_doubt = self._fewest and slot not in ready and self._may_yet_be_found_dead(slot)
            kind = _OnSilentNode if in_doubt else WorkerStatus
            statuses[slot] = kind(running=slot not in vacant)

    def _may_yet_be_found_dead(self, slot: int) -> bool:
        """Its node. An error here would end Ray's controller, and a restart costs less."""
        if time.monotonic() - self._probes[slot][1] < _SECONDS_TO_DOUBT_A_NODE:
            with suppress(Exception):
                return self._group.get_workers()[slot].metadata.node_id in live_nodes()
        return False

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
        death = None
        if isinstance(error, WorkerHealthCheckFailedError):
            death = error.health_check_failure
        why = "its process has ended" if death else one_line(error)
        preempted = isinstance(death, RayActorError) and death.preempted
        self._mailbox.lose.remote(_name(worker), why, preempted)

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
