"""`--amend`: the last commit, made ready to go on under a changed recipe."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from distsess.config.keys import Config
from distsess.config.resuming import Keeps, kept_by_amending
from distsess.control.events import Amended
from distsess.control.result import Result
from distsess.control.state import Faults
from distsess.engine.entries import outlined
from distsess.engine.measurer import whole_model
from distsess.engine.outline import NoOutlineError, outline_model
from distsess.engine.weights import misfits
from distsess.errors import InputError
from distsess.feed.stream_reader import UNREPEATABLE
from distsess.store.folder import Folder
from distsess.store.manifest import Manifest
from distsess.store.reader import Reader
from distsess.store.record import read_run
from distsess.worker.job import Job

Changes = Mapping[str, tuple[Any, Any]]


def amend(
    manifest: Manifest, changes: Changes, job: Job, folder: Folder
) -> tuple[Manifest, Amended | None]:
    """The manifest to go on from, and the event for the history if there was anything to do."""
    result = read_run(folder).result
    stream_changed = result.state == "failed" and UNREPEATABLE in (result.reason or "")
    if not (changes or stream_changed or _may_be_mended(manifest, result)):
        return manifest, None
    _refuse_the_impossible(changes, job)
    state = copy.deepcopy(manifest.state)
    state.forget_faults()
    state.amended_at, state.misses = state.spent.updates, 0
    kept = min((kept_by_amending(Config, key) for key in changes), default=max(Keeps))
    if stream_changed:
        kept = Keeps.NO_READING
    if kept < Keeps.OPEN_WINDOW:
        state.window = None  # its place or its readings belong to the old recipe
    # The paired test compares batch with batch, and their size follows `batch.size` by default.
    regrouped = job.plan.config.validation.confidence and any("batch." in key for key in changes)
    if regrouped or kept < Keeps.CANDIDATES_VALUE:
        _check_fit(manifest, job, folder)
        state.test = None
        if best := state.candidate:  # it is read again before anything is compared with it
            best.value, best.metrics, best.batch_values = None, {}, []
    if job.task.assets and any(key.startswith("task.") for key in changes):
        logging.getLogger("distsess").warning(
            "--amend: the weights depend on what the task fitted at the run's start, so that stays "
            "as it is, whatever its arguments now say: %s. To fit it again, pass --fresh instead.",
            ", ".join(job.task.assets),
        )
    at, listed = state.progress, {key: list(pair) for key, pair in changes.items()}
    manifest = replace(
        manifest,
        status="running",
        # `stop` and `test` stay as they were, so that a change to them has its usual effect.
        config=job.plan.config.recorded() | {key: manifest.config[key] for key in ("stop", "test")},
        recipe=job.recipe,
        state=state,
        snapshots={role: manifest.snapshots[role] for role in state.snapshots},
    )
    return manifest, Amended(at.epoch, at.update, state.spent, state.learning_rate, listed)


def _refuse_the_impossible(changes: Changes, job: Job) -> None:
    if changes.get("init_from", (None, None))[1]:
        raise InputError(
            "init_from: a run that has begun cannot take other weights. Choose another run_dir."
        )
    if "seed" in changes:
        raise InputError(
            "seed: cannot be amended, since a random split would then put trained samples into "
            "validation. Put it back, or pass --fresh."
        )
    if job.task._holds_out and any(
        key.startswith(("samples in", "task.holdout")) for key in changes
    ):
        raise InputError(
            "--amend: validation rows are held out by their position, so this would put trained "
            "rows among them. Mend rows in place, keeping their number and order, or pass --fresh."
        )
    if "samples in train" in changes and "samples in validation" in changes:
        logging.getLogger("distsess").warning(
            "--amend: both splits changed in size. If the task draws them from one set, validation "
            "may now hold samples that were trained on."
        )


def _may_be_mended(manifest: Manifest, result: Result) -> bool:
    """Whether `--amend` has work to do though the recipe shows no change, as after mending data.

    Not while the run is merely interrupted: a job that always passes the flag must resume exactly.
    """
    if manifest.state.faults == Faults():
        return False
    if result.state in ("failed", "finished"):
        return True
    logging.getLogger("distsess").info(
        "--amend: the recipe is unchanged, so the run goes on as it is"
    )
    return False


def _check_fit(manifest: Manifest, job: Job, folder: Folder) -> None:
    task, config, seed = job.task, job.plan.config, job.plan.seed
    try:
        if config.cluster.sharding:  # on a copy, in case the task keeps what it builds
            model = outline_model(copy.copy(task), config, seed)
        else:
            model = whole_model(task, config, seed, torch.device("cpu"))
    except NoOutlineError as error:
        logging.getLogger("distsess").warning(
            "--amend: only the workers will show whether the stored weights fit, since %s", error
        )
        return
    stored = Reader(folder).stream(manifest.snapshots["current"], ("model",))
    found = misfits(model, outlined(stored.weights), cast=False)
    if found:
        listed = "".join(f"\n  {name}: {why}" for name, why in found.items())
        raise InputError(
            f"--amend: the stored weights do not fit the amended model:{listed}\nTo keep those "
            f"that do, choose another run_dir and set init_from: {{run: {folder.display()}, "
            "strict: false}."
        )
