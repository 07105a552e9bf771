"""`TrainingSession`: check everything, take the run folder, launch workers, return the result."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from distsess.bookkeeper import Bookkeeper
from distsess.config.keys import Config
from distsess.control.account import News
from distsess.control.events import Callback, Event, Started
from distsess.control.result import Result
from distsess.control.roster import Lost, Waiting
from distsess.engine.hook import Hook
from distsess.engine.task import Task
from distsess.errors import ExplainedError, one_line
from distsess.feed.seeding import borrowed_generators
from distsess.formats.parallel import spreading_over
from distsess.launch.choice import Launcher, cluster_for_shards, launcher_for
from distsess.launch.environment.launcher import Gathered, train_together
from distsess.launch.environment.place import advising_on_slurm, find_place, repeaters
from distsess.launch.interrupts import Interrupts
from distsess.planning.attributes import noting_own_changes
from distsess.planning.prepare import Prepared, prepare
from distsess.planning.recipe import without_secrets
from distsess.planning.resolve import with_environment
from distsess.planning.surprises import mention_surprises
from distsess.store.aside import set_aside
from distsess.store.folder import Folder
from distsess.store.history import encode_event
from distsess.store.journal import stored
from distsess.store.launch_note import note_launch
from distsess.store.lease import Lease, TakenError, refuse_if_held
from distsess.store.manifest import Manifest, Stamp, encode_manifest, list_commits
from distsess.store.record import read_run
from distsess.store.recovery import recover
from distsess.store.tracking_note import read_tracking
from distsess.tracking.console import Console
from distsess.worker.mirroring import catch_up

logger = logging.getLogger("distsess")


class TrainingSession:
    """One run, which `train` starts or resumes. Nothing is checked or written before that.

    Args:
        config: The run's folder and settings.
        task: What to train, in place of `config.task`. One of the two is required.
        callbacks: Callables that are given each `Event` on rank 0, after those of
            `config.callbacks`. Each may return a request, such as `Stop`, or a list of them.
        hooks: What changes the model between updates, after those of `config.hooks`.
    """

    def __init__(
        self,
        config: Config,
        task: Task | None = None,
        callbacks: Sequence[Callback] = (),
        hooks: Sequence[Hook] = (),
    ) -> None:
        self.config, self.task, self.callbacks = config, task, list(callbacks)
        self.hooks = list(hooks)
        self._since: float | None = None
        """When the command line began, so that its imports count as starting."""
        self._follows = False
        """Another process is rank 0, and prints the result."""

    def train(
        self,
        *,
        fresh: bool = False,
        profile: bool = False,
        verbose: bool = False,
        amend: bool = False,
    ) -> Result:
        """Starts or resumes the run, and returns once it has finished or been interrupted.

        On a run that has finished it trains nothing, unless the budget has grown.

        Args:
            fresh: Set an old run aside, under `old/` in the run folder, and start again.
            profile: Write a torch profiler trace to `profile.json` in the run folder.
            verbose: Show Ray's own log.
            amend: Go on from the newest commit although the recipe has changed.

        Returns:
            The run as it now stands. Its `state` is `finished` or `interrupted`.

        Raises:
            InputError: The configuration, the task or the data is wrong, or the recipe has changed.
            RunError: The run failed. Its last commit is whole.
            Exception: Whatever your task, hook or callback raised.
        """

        def drive(config: Config, gathered: Gathered | None = None) -> Result:
            with Console(config.tracking.every) as console:
                console.opened = self._since or console.opened
                given = self.task, self.callbacks, fresh, amend, self.hooks
                known = gathered.repeaters if gathered else repeaters()
                cluster = with_environment(config, None).cluster
                with spreading_over(cluster_for_shards(cluster, verbose)):
                    prepared = prepare(config, *given, repeaters=known)
                prepared = replace(prepared, job=replace(prepared.job, profile=profile))
                return run(prepared, gathered or launcher_for(cluster, verbose), console)

        config, place = self.config, find_place(self.config.cluster)
        with borrowed_generators():
            if not place:
                with advising_on_slurm(config.cluster):
                    return drive(config)
            if place.size == 1:
                return drive(config)
            self._follows = place.rank > 0
            if result := train_together(place, config, partial(drive, config)):
                return result
            self._follows = False
            return drive(config.updated({"cluster": {"launcher": "none"}}))


def run(prepared: Prepared, launcher: Launcher, console: Console) -> Result:
    folder, job = prepared.folder, prepared.job
    for surprise in prepared.surprises:
        logger.warning("%s", surprise)
    if prepared.stays_stopped:
        logger.info("`distsess stop` has ended this job's training. Start a new job to go on.")
        return _conclude(folder, console)
    if prepared.already_finished and not prepared.damage:
        refuse_if_held(folder)
        asked = prepared.manifest.state.stop_request
        remedy = "Change any key under `stop`" if asked else "Loosen what ended it, under `stop`,"
        logger.info("This run is already finished. %s to go on.", remedy)
        catch_up(job, read_run(folder))
        return _conclude(folder, console)
    with Bookkeeper(folder, console) as books:
        with closing(launcher), noting_own_changes(job.task):
            launcher.check(job)
            _train_under_lease(prepared, launcher, console, books)
        return _conclude(folder, console)


def _conclude(folder: Folder, console: Console) -> Result:
    result = read_run(folder).result
    console.conclude(result)
    return result


def _train_under_lease(
    prepared: Prepared, launcher: Launcher, console: Console, books: Bookkeeper
) -> None:
    folder, interrupts = prepared.folder, Interrupts()
    lease = Lease(folder, on_stop=interrupts.ask)
    job = replace(prepared.job, session=lease.session)

    def show(news: News) -> None:
        books.hear(news)
        if isinstance(news, Started | Lost | Waiting):
            lease.set_waiting(not isinstance(news, Started))
        if isinstance(news, Event):
            console.show(news)

    with ExitStack() as signals:
        try:
            signals.enter_context(interrupts.from_signals())  # it starts a process, so it may fail
            books.open(lease, _begin(prepared, lease, console), bool(prepared.damage))
            launcher.run(job, show, interrupts)
        except TakenError:
            lease.release()  # the other's run has not failed
            raise
        except Exception as error:
            launcher.close()
            books.end("failed")
            lease.release(failure=one_line(error))
            with suppress(ExplainedError):  # the first error is the one to show
                record = read_run(folder.hasty)
                note = read_tracking(record.folder, record.run_id)
                if record.result.state == "failed" and note and note.mlflow_run_id:
                    catch_up(job, record)
            raise
        except BaseException:
            books.end("stopped")
            lease.release()
            raise
        books.end("stopped")
        lease.release()


def _begin(prepared: Prepared, lease: Lease, console: Console) -> Manifest:
    """Marks the run as running, and returns what it goes on from, with the status that it had.

    From then on, snapshots with no manifest can only mean damage.
    """
    folder, manifest, commits = prepared.folder, prepared.manifest, list_commits(prepared.folder)
    if prepared.fresh and (place := set_aside(folder, lease.attempt)):
        logger.info("The old run is now in %s", place)
    elif commits != prepared.commits:
        last = recover(folder)
        newer = last and without_secrets(last.manifest)
        same = newer and (newer.run_id, newer.recipe) == (manifest.run_id, manifest.recipe)
        if not (newer and same) or prepared.amendment:
            raise TakenError(f"run_dir: another command just used {folder.display()}; try again")
        manifest = newer
    for warning in prepared.damage:
        logger.warning("%s", warning)
    if not manifest.snapshots:
        mention_surprises(prepared.job.plan)
    stamp = Stamp(lease.attempt.number, commits[0].commit if manifest.snapshots else 0)
    status = manifest.status
    if amendment := prepared.amendment:
        status = last.manifest.status if (last := recover(folder, ())) else status
        note = stored(folder, stamp.history, encode_event(amendment))
        manifest = replace(manifest, history=[*manifest.history, note])
        console.show(amendment)
    folder.write(stamp.manifest, encode_manifest(replace(manifest, status="running", reason=None)))
    note_launch(folder, prepared.repeaters)
    return replace(manifest, status=status)
