"""Runs Ray Train in the driving process, and passes messages to and from its workers."""

import logging
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray
import ray.train
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distsess.children import Parent, importing
from distsess.control.roster import member_name
from distsess.errors import one_line
from distsess.launch.messages import Notice
from distsess.launch.ray.cluster import NODE_CHECK_SECONDS, NodeWatch, connect
from distsess.launch.ray.internals import (
    EmbeddedTrainer,
    ReplacementError,
    ReplicasConfig,
    Steering,
    Trainer,
)
from distsess.launch.ray.mailbox import Mailbox
from distsess.launch.ray.relay import Berth, Placement, RayRequest
from distsess.launch.watchdog import MARGIN, Pulse, end_process_after

_TRAIN: Any = ray.train
"""What it exports has the types of its first version."""
_GROWTH_CHECK_SECONDS = 5.0
_IMPORT_SECONDS = 120.0
"""A timeout that suits the steps may be far too short for loading torch."""
_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Ray would show a replacement only its own."""


def train(request: RayRequest, home: str | None, parent: Parent) -> None:
    resources = connect(request)
    # Stopping a Ray job signals each of its processes, and this one must outlive the save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent.send(None)  # ready
    mailbox = _open_mailbox(request)
    embedded = not request.address
    placement = Placement(
        request.threads,
        resources["GPU"],
        request.timeout,
        scratch=request.scratch if embedded else None,
        home=home if embedded else None,
    )
    arguments = {"job": [ray.put(parent.receive())], "placement": placement, "mailbox": mailbox}
    elastic = request.fewest != request.most

    def trainer() -> Trainer:
        steering: Any = Steering(mailbox, request.fewest if elastic else None)
        return (EmbeddedTrainer if embedded else Trainer)(
            _train_worker,
            train_loop_config=arguments,
            backend_config=ReplicasConfig(),
            scaling_config=_TRAIN.ScalingConfig(
                num_workers=(request.fewest, request.most) if elastic else request.most,
                use_gpu=resources["GPU"] > 0,
                resources_per_worker={kind: need for kind, need in resources.items() if need},
                elastic_resize_monitor_interval_s=_GROWTH_CHECK_SECONDS,
            ),
            # Ray stores nothing of ours: the run folder's manifest alone says where to resume.
            run_config=_TRAIN.RunConfig(
                storage_path=request.scratch,
                failure_config=_TRAIN.FailureConfig(max_failures=-1),  # the roster counts them
                callbacks=[steering],
                worker_runtime_env={"env_vars": _ALL_GPUS},
            ),
        )

    fitted: Future[None] = Future()
    fitted.add_done_callback(lambda _: mailbox.wake.remote())
    threading.Thread(target=lambda: mailbox.stop.remote(parent.receive()), daemon=True).start()
    fitting = trainer, fitted, parent.send, request.max_restarts
    threading.Thread(target=_fit, args=fitting, daemon=True).start()
    _pass_messages(mailbox, parent, fitted, None if embedded else NodeWatch(parent.send, elastic))
    fitted.result()


def _open_mailbox(request: RayRequest) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    calls = 1000 + 2 * request.most  # each worker always has one waiting
    actor: Any = ray.remote(Mailbox).options(
        num_cpus=0, scheduling_strategy=here, max_concurrency=calls
    )
    # To come to rest is to finish a command and then commit.
    mailbox = actor.remote(request.max_restarts, 2 * request.timeout * MARGIN)
    mailbox.keep_time.remote()
    return mailbox


def _fit(
    trainer: Callable[[], Trainer],
    fitted: Future[None],
    send: Callable[[Notice], None],
    false_starts_left: int,
) -> None:
    try:
        while not fitted.done():
            try:
                trainer().fit()
                fitted.set_result(None)
            except _TRAIN.ControllerError as error:
                cause = error.controller_failure
                # Before 2.61, Ray gives up if a worker dies while it is handed its function.
                if isinstance(cause, RayActorError) and false_starts_left:
                    false_starts_left -= 1
                elif not isinstance(cause, ReplacementError):
                    raise
                text = "Ray could not start a worker, so all are restarted"
                send(Notice(logging.WARNING, f"{text}: {one_line(cause)}"))
    except BaseException as error:
        fitted.set_exception(error)


def _pass_messages(
    mailbox: Any, parent: Parent, fitted: Future[None], watch: NodeWatch | None
) -> None:
    over = has_workers = False
    while not over:
        if over := fitted.done():
            mailbox.wake.remote()  # so that the last look does not wait
        collected = mailbox.collect.remote()
        while watch:
            if draining := watch.look(has_workers):
                mailbox.drain.remote(draining, ray.get_runtime_context().get_node_id() in draining)
            if ray.wait([collected], timeout=NODE_CHECK_SECONDS)[0]:
                break
        for message in ray.get(collected):
            has_workers = True
            parent.pass_on(message)


def _train_worker(arguments: dict[str, Any]) -> None:
    placement, mailbox = arguments["placement"], arguments["mailbox"]
    end_process_after(max(placement.timeout, _IMPORT_SECONDS))
    slot = _TRAIN.get_context().get_world_rank()
    member = member_name(slot, ray.get_runtime_context().get_actor_id() or "")
    berth: Berth = ray.get(mailbox.berth.remote(member, slot))
    if not berth.is_late:
        mailbox.post.remote(member, [pickle.dumps(Pulse(slot))])
    with importing():  # torch is imported in workers only
        from distsess.launch.ray.worker import work

    work(ray.get(arguments["job"][0]), placement, mailbox, member, slot, berth)
