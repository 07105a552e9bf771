"""Runs Ray Train in the driving process, and passes messages to and from its workers."""

import pickle
import re
import signal
import threading
from concurrent.futures import Future
from typing import Any

import ray
from ray.train import UserCallback, WorkerGroupError, get_context
from ray.train.backend import Backend, BackendConfig

# `ray.train` exports the same classes, but with the types of its first version.
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distsess.children import Parent
from distsess.control.roster import Lost, OutOfRestarts
from distsess.launch.ray.cluster import NODE_CHECK_SECONDS, NodeWatch, connect
from distsess.launch.ray.relay import Mailbox, Placement, RayRequest
from distsess.launch.watchdog import Pulse, end_process_after

_GROWTH_CHECK_SECONDS = 5.0
_IMPORT_SECONDS = 120.0
"""A timeout that suits the steps may be far too short for loading torch."""


def train(request: RayRequest, home: str | None, parent: Parent) -> None:
    resources = connect(request)
    # Stopping a Ray job signals each of its processes, and this one must outlive the save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent.send(None)  # ready
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    relay: Any = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
    embedded = not request.address
    placement = Placement(
        request.threads,
        resources["GPU"],
        request.timeout,
        scratch=request.scratch if embedded else None,
        home=home if embedded else None,
    )
    job = ray.put(parent.receive())
    elastic = request.fewest != request.most
    # Not TorchTrainer: its rendezvous store listens on every interface, outside Ray's token.
    trainer = DataParallelTrainer(
        _train_worker,
        train_loop_config={
            "job": [job],
            "placement": placement,
            "relay": relay,
        },
        backend_config=_SharedGpusConfig(),
        scaling_config=ScalingConfig(
            num_workers=(request.fewest, request.most) if elastic else request.most,
            use_gpu=resources["GPU"] > 0,
            resources_per_worker={kind: need for kind, need in resources.items() if need},
            elastic_resize_monitor_interval_s=_GROWTH_CHECK_SECONDS,
        ),
        # Ray stores nothing of ours: the run folder's manifest alone says where to resume.
        run_config=RunConfig(  # type: ignore[arg-type]  # Ray annotates it with the V1 class
            storage_path=request.scratch,
            failure_config=FailureConfig(max_failures=request.max_restarts),
            callbacks=[_ReportLoss(relay)],
        ),
    )
    fitted: Future[None] = Future()
    fitted.add_done_callback(lambda _: relay.post.remote([]))
    threading.Thread(target=lambda: relay.order.remote(parent.receive()), daemon=True).start()
    threading.Thread(target=_fit, args=(trainer, fitted), daemon=True).start()
    _pass_messages(relay, parent, fitted, elastic)
    try:
        fitted.result()
    except WorkerGroupError as error:
        parent.send(OutOfRestarts(_cause(error)))
        parent.await_end()


def _fit(trainer: DataParallelTrainer, fitted: Future[None]) -> None:
    try:
        trainer.fit()
        fitted.set_result(None)
    except BaseException as error:
        fitted.set_exception(error)


def _pass_messages(relay: Any, parent: Parent, fitted: Future[None], elastic: bool) -> None:
    watch, over = NodeWatch(parent.send) if elastic else None, False
    while not over:
        if over := fitted.done():
            relay.post.remote([])  # so that the last look does not wait
        collected = relay.collect.remote()
        while watch:
            if watch.wants_commit():
                relay.order.remote(commits=1)
            if ray.wait([collected], timeout=NODE_CHECK_SECONDS)[0]:
                break
        messages = ray.get(collected)
        for message in messages:
            parent.pass_on(message)
        if watch:
            watch.overhear(messages)


def _train_worker(arguments: dict[str, Any]) -> None:
    placement, relay = arguments["placement"], arguments["relay"]
    end_process_after(max(placement.timeout, _IMPORT_SECONDS))
    relay.post.remote([pickle.dumps(Pulse(get_context().get_world_rank()))])
    from distsess.launch.ray.worker import serve  # torch is imported in workers only

    serve(ray.get(arguments["job"][0]), placement, relay)


class _SharedGpus(Backend):
    """NCCL must see its peers' GPUs on a node.

    Ray's variable for this would not reach its controller on a cluster that we have joined.
    """

    share_cuda_visible_devices = True


class _SharedGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _ReportLoss(UserCallback):
    def __init__(self, relay: Any) -> None:
        self._relay = relay

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        rank, error = min(worker_exceptions.items())
        self._relay.post.remote([pickle.dumps(Lost(f"rank {rank}: {_cause(error)}"))])


def _cause(error: BaseException) -> str:
    for inner in getattr(error, "worker_failures", {}).values():
        error = inner
    # Gloo puts its source file in front and a paragraph of advice behind.
    first_line = re.sub(r"^\[\S+\] ", "", str(error).strip().partition("\n")[0])
    return first_line.partition(". ")[0].removesuffix(".")[:200]
