"""The words for each event and for a result."""

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from distsess.control.events import (
    Amended,
    EpochEnded,
    Event,
    RolledBack,
    Skipped,
    Started,
    Trained,
    Validated,
)
from distsess.control.result import Incident, Result, listed_samples
from distsess.control.stragglers import Straggler

_CAUSES = {
    "plateau": "No improvement",
    "divergence": "A value was not finite",
    "callback": "A callback asked",
}
_SKIP_CAUSES = {"non-finite": "was not finite", "spike": "spiked"}


class Pace:
    """Speed and time left, over the last few seconds and since the start."""

    def __init__(self) -> None:
        self._recent: deque[Trained] = deque(maxlen=20)
        self._seconds, self._updates = 0.0, 0

    def add(self, event: Trained) -> None:
        self._recent.append(event)
        self._seconds += sum(event.seconds.values())
        self._updates += event.updates

    def describe(self, event: Trained) -> str:
        recent = self._recent or [event]
        seconds = sum(each.seconds["data"] + each.seconds["step"] for each in recent)
        unit = "tokens" if event.tokens else "samples"
        speed = sum(getattr(each, unit) for each in recent) / max(seconds, 1e-9)
        parts = [f"loss {event.metrics['loss']:.4f}"] if "loss" in event.metrics else []
        parts += [f"lr {event.learning_rate:.3g}", f"{speed:,.0f} {unit}/s"]
        if event.updates_left is not None and self._updates:
            parts.append(f"{clock(event.updates_left * self._seconds / self._updates)} left")
        return "  ".join(parts)


def position(event: Trained) -> str:
    of = f"/{event.epoch_updates}" if event.epoch_updates else ""
    return f"epoch {event.epoch} {'' if of else 'update '}{event.update}{of}"


def describe(event: Event) -> str | None:
    at = f"epoch {event.epoch}, update {event.update}"
    match event:
        case Started():
            workers = f"{counted(event.workers, 'worker')} ({event.device})"
            if event.spent.updates:
                return f"Resuming on {workers} at {at}, {event.position:,} samples into the epoch"
            some = f"{event.parameters - event.frozen:,} of " if event.frozen else ""
            return f"Training {some}{event.parameters:,} parameters on {workers}"
        case Validated():
            verdict = "new candidate" if event.improved else f"not better than {event.best:.6g}"
            others = "".join(
                f"; {split} {metrics[event.metric]:.6g}"
                for split, metrics in list(event.metrics.items())[:-1]
                if event.metric in metrics
            )
            value = f"{event.metric} {event.value:.6g}"
            return f"Validation at {at}: {value}, {verdict}{others}"
        case RolledBack():
            return f"{_CAUSES[event.cause]}: rolled back to {at}; lr {event.learning_rate:.3g}"
        case Skipped(known=True):
            return f"Skipped {at}: it holds training {listed_samples(event.samples)}, named before"
        case Skipped():
            on = f" on training {listed_samples(event.samples)}" if event.samples else ""
            return f"Skipped {at}: the loss or gradient {_SKIP_CAUSES[event.cause]}{on}"
        case Amended():
            changes = listed_changes(event.changes) or " skipped samples get another chance"
            return f"Amended the recipe at {at}:{changes}"
        case EpochEnded():
            return (
                f"Epoch {event.epoch} done at {clock(event.spent.seconds)}: {listed(event.metrics)}"
            )
    return None


def style(event: Event) -> str:
    if isinstance(event, Validated) and event.improved:
        return "green"
    return "yellow" if isinstance(event, RolledBack | Skipped) else ""


def conclusion(result: Result) -> list[str]:
    spent, candidate = result.spent, result.candidate
    why = f" ({result.reason})" if result.reason else ""
    lines = [
        f"{result.state.capitalize()}{why} after {counted(spent.updates, 'update')}, "
        f"{counted(len(result.rollbacks), 'roll-back')} and {clock(spent.seconds)}"
    ]
    if whole := wall_clock(result):
        lines.append(whole)
    if result.skipped:
        named = {sample for skip in result.skipped for sample in skip.samples}
        at_fault = f"; at fault: training {listed_samples(named)}" if named else ""
        lines.append(f"Skipped {counted(len(result.skipped), 'update')}{at_fault}")
    if candidate:
        value = "" if candidate.value is None else f", validation {candidate.value:.6g}"
        lines.append(f"Candidate: epoch {candidate.epoch}, update {candidate.update}{value}")
        lines.append(f"  {_short(candidate.path)}")
    if result.test:
        lines.append(f"Test: {listed(result.test)}")
    if result.state == "interrupted":
        lines.append("Run the same command again to resume.")
    return lines


def wall_clock(result: Result) -> str | None:
    if not result.time:
        return None
    line = f"Wall clock {clock(result.time.wall)}, goodput {result.time.goodput:.0%}"
    if incidents := result.incidents:
        seconds = sum(incident.seconds_lost for incident in incidents)
        updates = sum(incident.updates_lost for incident in incidents)
        line += f"; {counted(len(incidents), 'incident')} cost {_cost(seconds, updates)}"
    return line


def time_parts(result: Result) -> str:
    parts = asdict(result.time) if result.time else {}
    shown = {name: part for name, part in parts.items() if name != "wall" and part >= 0.05}
    return ", ".join(f"{name} {duration(seconds)}" for name, seconds in shown.items())


def describe_incident(incident: Incident) -> str:
    rank = "" if incident.rank is None else f", rank {incident.rank}"
    host = f" on {plain(incident.host)}" if incident.host else ""
    cost = _cost(incident.seconds_lost, incident.updates_lost)
    return f"{incident.at}  {incident.cause}{rank}{host}: lost {cost}"


def describe_straggler(slow: Straggler) -> str:
    return (
        f"Rank {slow.rank} on {plain(slow.host)} keeps the others waiting: its own work takes "
        f"{slow.factor:,.1f} times as long as theirs"
    )


def _cost(seconds: float, updates: int) -> str:
    return f"{duration(seconds)} and {counted(updates, 'update') if updates else 'no update'}"


def plain(text: str, length: int = 64) -> str:
    """A user's text as part of one line, with nothing that a terminal would obey."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return line if len(line) <= length else f"{line[: length - 1]}…"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else clock(seconds)


def listed(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.6g}" for name, value in metrics.items())


def listed_changes(changes: Mapping[str, Sequence[Any]]) -> str:
    pairs = changes.items()
    return "".join(
        f"\n  {key}: {json.dumps(old)} -> {json.dumps(new)}" for key, (old, new) in pairs
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))


def _short(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}/")
