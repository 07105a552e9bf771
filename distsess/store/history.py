"""The run's events as JSON Lines."""

import json
from dataclasses import asdict
from datetime import UTC, datetime

from distsess.control.events import (
    Amended,
    EpochEnded,
    Event,
    Logged,
    RolledBack,
    Skipped,
    Started,
    Trained,
    Validated,
    without_rows,
)
from distsess.control.result import Spent

HISTORY_TABLE = "history.csv"
RECORDED = (Started, Trained, Validated, RolledBack, Skipped, Amended, EpochEnded, Logged)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def encode_event(event: Event) -> bytes:
    fields = {key: value for key, value in asdict(without_rows(event)).items() if key != "rows"}
    return json.dumps({"event": type(event).__name__, "at": now(), **fields}).encode() + b"\n"


def decode_events(data: bytes) -> list[Event]:
    kinds = {kind.__name__: kind for kind in RECORDED}
    events: list[Event] = []
    for line in data.splitlines():
        fields = json.loads(line)
        fields.pop("at", None)  # format 1 has no times
        kind, spent = kinds[fields.pop("event")], Spent(**fields.pop("spent"))
        events.append(kind(spent=spent, **fields))
    return events
