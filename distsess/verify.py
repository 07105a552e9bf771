"""Puts the promise to the test on a user's own task, in scratch folders on this machine."""

import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from distsess.config.keys import Config
from distsess.control.events import Event, Trained
from distsess.engine.rehearsal import PATIENT_SECONDS, Findings, rehearse_task
from distsess.launch.desk import WorkerDiedError
from distsess.launch.processes import Processes
from distsess.planning.prepare import prepare
from distsess.session import run
from distsess.store.record import RunRecord, read_run
from distsess.tracking.console import Console

UPDATES = 12
_KILLS = (5, 9)  # inside a window, and between two


@dataclass(frozen=True)
class Check:
    name: str
    compares: str
    matched: bool
    first_difference: int | None
    """The first update whose loss, gradient or reading differs."""
    detail: str


@dataclass(frozen=True)
class Verification:
    matched: bool
    checks: list[Check]


def verify(config: Config, announce: Callable[[str], None]) -> Verification:
    with tempfile.TemporaryDirectory(prefix="distsess-") as scratch:

        def attempts(name: str, config: Config, sizes: Sequence[int]) -> RunRecord:
            announce(f"Running {UPDATES} updates: {name}")
            return _run_with_kills(_shortened(config, Path(scratch, name)), sizes)

        findings, resolved = _rehearsed(_shortened(config, Path(scratch, "rehearsal")))
        size, micro_size = resolved.batch.schedule[0][1], resolved.batch.micro_size
        workers = min(config.cluster.fewest, 2)
        exact = config.updated({"reproducible": True, "cluster": {"compression": None}})
        # With one micro-batch on each of two workers, even buffers change as with `reproducible`.
        half = min(micro_size or size, -(-size // max(config.cluster.fewest, 2)))
        pair = exact.updated({"batch": {"size": 2 * half, "micro_size": half}})
        if findings.gathers:  # which lets no worker have two micro-batches
            whole = {"batch": {"micro_size": sys.maxsize}}
            exact, config = exact.updated(whole), config.updated(whole if micro_size else {})
            pair = pair.updated({key: {"batch_size": 2 * half} for key in ("validation", "test")})

        unbroken = attempts("unbroken", config, [workers])
        resumed = attempts("killed and resumed", config, [workers] * 3)
        resume = _compare("resume", "unbroken, against killed twice", unbroken, resumed)

        alone = unbroken if config.reproducible else attempts("reproducible", exact, [1])
        resized = attempts("killed and resized", exact, [2, 3, 1])
        resize = _compare("resize", "with reproducible, against 2, 3 and 1 workers", alone, resized)
        if resize.matched and not config.reproducible:
            fixed = attempts("in halves", pair, [2 if findings.gathers else 1])
            usual = attempts("on 2 workers", pair.updated({"reproducible": False}), [2])
            rounding = 5e-2 if resolved.precision == "bf16" else 1e-3
            compares = "with reproducible, against 2 workers without"
            if (loose := _compare("resize", compares, fixed, usual, rounding)).matched:
                resize = replace(resize, compares=f"{resize.compares}, and 2 without it")
            else:
                resize = loose

    checks = [resume, resize]
    if findings.cut and not micro_size:  # so the number of workers sets the cut
        checks.append(Check("cut", "a batch whole, against halved", False, None, findings.cut))
    if kept := findings.kept_outputs:
        checks.append(Check("outputs", "summarize, on the same sums twice", False, None, kept))
    for warning in findings.full_account:
        if all(warning != check.detail for check in checks):
            announce(f"warning: {warning}")
    return Verification(all(check.matched for check in checks), checks)


def _rehearsed(config: Config) -> tuple[Findings, Config]:
    """With the configuration as the task's defaults and planning complete it."""
    with Console(quiet=True):
        job = prepare(config, None, (), fresh=False).job
        findings = rehearse_task(job.plan, job.task, job.datasets, PATIENT_SECONDS)
    return findings, job.plan.config


def _shortened(config: Config, run_dir: Path) -> Config:
    few = {"max_samples": 4 * config.batch.schedule[0][1]}
    validation = {**few, "per_epoch": 1, "every": "6 updates", "readings": 3, "confidence": None}
    budget = {"max_updates": UPDATES, "max_epochs": None, "max_samples": None, "max_time": None}
    return config.updated(
        {
            "run_dir": str(run_dir),
            "seed": 1 if config.seed == "random" else config.seed,
            "callbacks": [],
            "validation": {**validation, "monitor": [], "require_train": False},
            "test": few,
            "stop": {**budget, "rule": "epoch-count"},
            "checkpoint": {"every": "2 updates", "keep": 2, "restore": True},
            "cluster": {"launcher": "none"},
            "tracking": {"enabled": False, "tensorboard": None, "every": "1 updates"},
        }
    )


def _run_with_kills(config: Config, sizes: Sequence[int]) -> RunRecord:
    """One attempt at each size. All but the last end in SIGKILL."""
    kills = [[_KillAt(update)] for update in _KILLS[: len(sizes) - 1]]
    for workers, callbacks in zip(sizes, [*kills, []], strict=True):
        sized = config.updated({"cluster": {"workers": workers}})
        expected = (WorkerDiedError,) if callbacks else ()
        with Console(quiet=True) as console, suppress(*expected):
            prepared = prepare(sized, None, callbacks, fresh=False)
            prepared = replace(prepared, job=replace(prepared.job, rehearsed=True))
            result = run(prepared, Processes(), console)
            if result.state == "interrupted":
                raise KeyboardInterrupt
    return read_run(config.run_dir)


@dataclass(frozen=True)
class _KillAt:
    update: int

    def __call__(self, event: Event) -> None:
        if event.spent.updates >= self.update:
            os.kill(os.getpid(), signal.SIGKILL)


def _compare(
    name: str, compares: str, expected: RunRecord, actual: RunRecord, rounding: float = 0
) -> Check:
    ours, theirs = _trace(expected), _trace(actual)
    for update, what in sorted(ours | theirs, key=lambda key: key[0]):
        one, other = ours.get((update, what)), theirs.get((update, what))
        if repr(one) != repr(other) and not _are_close(one, other, rounding):
            return Check(name, compares, False, update, f"{what}: {one!r} against {other!r}")
    if not rounding and expected.result.weights_sha256 != actual.result.weights_sha256:
        return Check(name, compares, False, None, "every loss matched, but not the last weights")
    return Check(name, compares, True, None, "every loss, gradient norm, reading and weight")


def _are_close(one: float | None, other: float | None, rounding: float) -> bool:
    if one is None or other is None or not rounding:
        return False
    return math.isclose(one, other, rel_tol=rounding, abs_tol=rounding**2)


def _trace(record: RunRecord) -> dict[tuple[int, str], float | None]:
    """What was seen at each update."""
    trace: dict[tuple[int, str], float | None] = {}
    for event in record.history():
        if isinstance(event, Trained):
            trace[event.spent.updates, "loss"] = event.metrics.get("loss")
            trace[event.spent.updates, "gradient norm"] = event.gradient_norm
    for window in record.result.validations:
        for before, reading in enumerate(reversed(window.readings)):
            trace[window.spent_updates - before, "reading"] = reading
    return trace
