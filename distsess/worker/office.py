"""Sets a worker up to lead: from the last commit, or where a lost rank 0 left off."""

import logging
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from distsess.config.keys import OptimizerConfig
from distsess.control.callbacks import Callbacks
from distsess.control.commands import Restore
from distsess.control.coordinator import Coordinator
from distsess.control.events import LIVE, Callback, Event, Trained
from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.engine.replica import Replica
from distsess.errors import one_line, suggestion
from distsess.store.folder import Folder
from distsess.store.history import HISTORY_TABLE
from distsess.store.lease import Attempt, FencedError
from distsess.store.manifest import DamageError
from distsess.store.record import result_of
from distsess.store.recovery import recover
from distsess.store.snapshot import Snapshot
from distsess.store.writer import Writer
from distsess.tracking.history_table import history_csv
from distsess.tracking.mirror import close_all
from distsess.worker.job import Job
from distsess.worker.leader import Host, Leader
from distsess.worker.mirroring import open_mirrors
from distsess.worker.notes import Notes
from distsess.worker.profiler import Profiler
from distsess.worker.vault import Vault

logger = logging.getLogger("distsess")


@contextmanager
def leading(
    job: Job,
    replica: Replica,
    vault: Vault,
    host: Host,
    folder: Folder,
    generation: int,
    notes: Notes | None,
) -> Iterator[Leader | None]:
    """Yields None if the run cannot be taken over from `notes`."""
    config = job.plan.config
    attempt = Attempt.within(folder, job.session, generation)  # first: it fences the last rank 0
    opened = _inherit(job, vault, attempt, notes) if notes else _recover(job, vault, attempt)
    if not opened:
        yield None
        return
    writer, state, unstored = opened
    handover = notes.handover if notes else None
    if replica.state.optimizers.is_own and not notes:
        _question_optimizer(config.optimizer)
    assert config.tracking.every, "planning fixes it"
    with writer:
        vault.writer = writer
        mirrors = open_mirrors(job, folder, writer.manifest, writer.history())
        ours: list[Callback] = [writer.note, partial(_question_metric, job.plan, replica)]
        ours += mirrors
        ours += [Profiler(folder)] if job.profile and not notes else []
        callbacks = Callbacks([*ours, *job.callbacks], config.tracking.every)
        callbacks.load_state_dict((handover or writer.manifest).callbacks)
        coordinator = Coordinator(
            job.plan,
            state,
            summarize=job.task.summarize,
            statistic=job.statistic,
            base_rate=replica.state.optimizers.base_rates[0],
            cadences=[*callbacks.cadences, LIVE],
            loaded=handover.loaded if handover else None if config.origin else 0,
            unstored=unstored,
        )

        def conclude() -> None:
            vault.release()  # the export for MLflow needs the room
            manifest = writer.manifest
            folder.write(HISTORY_TABLE, history_csv(writer.history()))
            leader.finish(result_of(folder, manifest, manifest.status, manifest.reason))

        leader = Leader(job, coordinator, writer, callbacks, host, replica.description, conclude)
        try:
            yield leader
        except Exception as error:
            with suppress(Exception):  # the first error is the one to show
                # One that has been dropped meets these, and its heir says how the run ends.
                is_shut_out = isinstance(error, FencedError | DamageError)
                if not (is_shut_out and attempt.has_heir(job.session)):
                    leader.finish(result_of(folder, writer.manifest, "failed", one_line(error)))
            raise
        finally:
            close_all(mirrors)


def _recover(job: Job, vault: Vault, attempt: Attempt) -> tuple[Writer, State, set[int]]:
    config, last = job.plan.config, vault.recover()
    assert last, "the driver wrote the first manifest"
    for warning in last.warnings:
        logger.warning("%s", warning)
    # After damage, this is an older commit than the driver's, and may be another `train`'s.
    last = replace(last, manifest=replace(last.manifest, last_train=job.provenance))
    writer = Writer(attempt, last, vault.reader, config.checkpoint.keep, vault.peers)
    return writer, last.manifest.state.continued(config, last.manifest.config), set()


def _inherit(
    job: Job, vault: Vault, attempt: Attempt, notes: Notes
) -> tuple[Writer, State, set[int]] | None:
    """The last are the keys that are yet to be captured."""
    config, handover = job.plan.config, notes.handover
    assert handover, "another rank was there to receive one"
    state: State = pickle.loads(handover.coordinator)
    try:
        last = recover(attempt.folder, roles=())
        assert last, "the driver wrote the first manifest"
        if last.problems or last.manifest.state.spent.updates > state.spent.updates:
            return None  # a rank 0 that was cut off may have got further than it could tell us
        writer = Writer(attempt, last, vault.reader, config.checkpoint.keep, vault.peers)
        wanted = {*state.snapshots.values()}
        written = {key: stored for key, stored in handover.snapshots.items() if key in wanted}
        if not writer.inherit(written, handover.committed, bytes(notes.history), vault.reader):
            return None
    except DamageError:
        return None
    centres = [each for each in (state.candidate, state.window and state.window.centre) if each]
    unstored = wanted - writer.snapshots.keys()
    # The replicas themselves hold the current state, unless they have been sent to another.
    is_loaded = handover.loaded == state.current and not isinstance(notes.command, Restore)
    # That one is better captured anew, since no rank may yet have seen whether it is finite.
    lacking = unstored - ({state.current} - {each.key for each in centres} if is_loaded else set())
    if (spare := vault.spare) and spare[0] in lacking:
        key, weights = spare
        progress = next((each.progress for each in centres if each.key == key), state.progress)
        writer.store(key, Snapshot(weights, progress, config.recorded(), job.task.assets))
        unstored.remove(key)
    if unstored & lacking:
        with writer:
            return None
    return writer, state, unstored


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
