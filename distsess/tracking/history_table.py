"""A run's history as a table that a spreadsheet opens."""

import csv
import io
import json
from collections.abc import Sequence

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
)
from distsess.tracking.names import section_of

Row = dict[str, str | float]
_FIRST_COLUMNS = (
    "event",
    "epoch",
    "update",
    "spent_updates",
    "spent_samples",
    "spent_seconds",
    "learning_rate",
)


def history_csv(events: Sequence[Event]) -> bytes:
    """One row for each event. A user's name never starts a cell, so it cannot be a formula."""
    rows = [_place(event) | details for event in events if (details := _details(event))]
    columns = dict.fromkeys([*_FIRST_COLUMNS, *(name for row in rows for name in row)])
    text = io.StringIO()
    # Quotes keep users' names whole even where a spreadsheet splits cells at semicolons.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerow(columns)
    csv.DictWriter(text, list(columns)).writerows(rows)
    return text.getvalue().encode("utf-8-sig")  # without the mark, Excel guesses a code page


def _place(event: Event) -> Row:
    return {
        "epoch": event.epoch,
        "update": event.update,
        "spent_updates": event.spent.updates,
        "spent_samples": event.spent.samples,
        "spent_seconds": round(event.spent.seconds, 3),
        "learning_rate": event.learning_rate,
    }


def _details(event: Event) -> Row:
    match event:
        case Started():
            return {"event": "start", "workers": event.workers}
        case Trained():
            metrics = {f"train/{name}": value for name, value in event.metrics.items()}
            return {"event": "train", **metrics, "gradient_norm": event.gradient_norm}
        case Validated():
            row: Row = {"event": "validation", "value": event.value, "best": event.best}
            row["improved"] = int(event.improved)
            for split, values in event.metrics.items():
                row |= {f"{section_of(split)}/{name}": value for name, value in values.items()}
            return row | {f"reading_{n}": value for n, value in enumerate(event.readings, 1)}
        case RolledBack():
            return {"event": "rollback", "cause": event.cause, "back_to": event.to_spent_updates}
        case Skipped():
            samples = " ".join(map(str, event.samples))
            return {"event": "skip", "cause": event.cause, "samples_at_fault": samples}
        case Amended():
            return {"event": "amendment", "changes": json.dumps(event.changes, ensure_ascii=False)}
        case Logged(kind="number"):
            return {"event": "log", f"log/{event.name}": event.value}
        case EpochEnded():
            metrics = {f"train/{name}": value for name, value in event.metrics.items()}
            return {"event": "epoch", **metrics}
    return {}
