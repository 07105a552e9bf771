"""Events as trackers' metrics. The part of a name before the slash is its section on a page."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import NamedTuple

from distsess.control.account import Account
from distsess.control.events import (
    EpochEnded,
    Event,
    Finished,
    Logged,
    RolledBack,
    Skipped,
    Started,
    Trained,
    Validated,
)
from distsess.tracking.names import Keys, section_of


class Point(NamedTuple):
    key: str
    step: int
    value: float
    seconds: float


class Series:
    """Takes a run's events in order, and gives each metric's points in order of step."""

    def __init__(self) -> None:
        self._keys = Keys()
        self._workers: dict[str, float] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._skipped = 0
        self._reentered_epoch: int | None = None

    def points(self, event: Event) -> list[Point]:
        return [
            Point(self._keys[name], step, float(value), event.spent.seconds)
            for step, values in self._values(event)
            for name, value in values.items()
        ]

    def _values(self, event: Event) -> Iterator[tuple[int, Mapping[str, float]]]:
        now = event.spent.updates
        match event:
            case Started():
                self._workers = {"count": event.workers, "restarts": event.restarts}
                yield now, _under("workers", self._workers)
            case Trained():
                yield now, _under("workers", self._workers)
                yield now, _under("train", event.metrics)
                yield now, {"optimizer/learning_rate": event.learning_rate}
                yield now, {"optimizer/gradient_norm": event.gradient_norm}
                yield now, _speed(event) | self._time_shares(event)
            case Validated():
                yield from _window(event)
            case RolledBack():
                self._reentered_epoch = event.epoch
                yield now, {"window/rolled_back_to_step": event.to_spent_updates}
            case Skipped():
                self._skipped += 1
                yield now, {"optimizer/skipped_updates": self._skipped}
            # The metrics of an epoch that a roll-back re-entered may be of a single update.
            case EpochEnded() if event.epoch != self._reentered_epoch:
                yield now, _under("epoch", event.metrics)
            case Logged(kind="number"):
                yield now, {event.name: event.value}
            case Finished():
                yield now, _under("test", event.result.test or {})

    def _time_shares(self, event: Trained) -> dict[str, float]:
        """Of the run so far. A single summary either holds a validation or does not."""
        for activity, seconds in event.seconds.items():
            self._seconds[activity] += seconds
        whole = sum(self._seconds.values()) or 1.0
        return {f"time_share/{name}": part / whole for name, part in self._seconds.items()}


def time_points(account: Account, end: Finished) -> list[Point]:
    time, incidents = account.time(), [incident for _, incident in account.incidents]
    values = asdict(time) | {
        "goodput": time.goodput,
        "incidents": len(incidents),
        "seconds_lost": sum(incident.seconds_lost for incident in incidents),
        "updates_lost": sum(incident.updates_lost for incident in incidents),
    }
    step, seconds = end.spent.updates, end.spent.seconds
    return [
        Point(key, step, float(value), seconds) for key, value in _under("time", values).items()
    ]


def _window(event: Validated) -> Iterator[tuple[int, Mapping[str, float]]]:
    now = event.spent.updates
    for step, reading in enumerate(event.readings, now - len(event.readings) + 1):
        yield step, {"window/reading": reading}
    yield now, {"window/value": event.value}
    if event.improved:
        yield event.centre_spent_updates, {f"candidate/{event.metric}": event.value}
    for split, metrics in event.metrics.items():
        yield event.centre_spent_updates, _under(section_of(split), metrics)


def _speed(event: Trained) -> dict[str, float]:
    training = event.seconds.get("data", 0.0) + event.seconds.get("step", 0.0)
    if training <= 0:
        return {}
    speed = {"speed/samples_per_second": event.samples / training}
    if event.count != event.samples:
        speed["speed/targets_per_second"] = event.count / training
    if event.tokens:
        speed["speed/tokens_per_second"] = event.tokens / training
    return speed


def _under(section: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{section}/{name}": value for name, value in values.items()}
