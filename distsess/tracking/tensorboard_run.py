"""Brings one TensorBoard run up to date. It lives in the mirror's child process."""

import base64
import html
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb

from distsess.control.events import Event as RunEvent
from distsess.control.events import Logged
from distsess.tracking.event_files import EventFiles
from distsess.tracking.tracker import LastSteps, Tracker


class TensorboardRun(Tracker):
    def __init__(self, folder: str, began: float) -> None:
        super().__init__()
        self._folder, self._files, self._began = folder, EventFiles(folder), began
        self._last_steps = LastSteps()
        self._points_seen = self._logs_seen = 0
        self._kinds: dict[str, str] = {}
        self._must_read = True

    def add(self, events: Sequence[RunEvent]) -> None:
        super().add(events)
        for event in events:
            if isinstance(event, Logged):
                self._kinds.setdefault(event.name, event.kind)

    def open(self) -> str:
        self._must_read |= self._files.have_changed()
        return self._folder

    def send(self) -> None:
        if self._must_read:
            self._last_steps, self._points_seen, self._logs_seen = LastSteps(), 0, 0
            for event in self._files.read():
                for value in event.summary.value:
                    self._last_steps.admits(value.tag, event.step)
        self._must_read = True  # should the writing fail
        if events := [*self._scalars(), *self._others()]:
            self._files.append(events, self._began)
        self._points_seen, self._logs_seen = len(self._points), len(self._logs)
        self._must_read = False

    def _scalars(self) -> Iterator[Event]:
        fresh = self._points[self._points_seen :] + self._totals()
        tagged = (point._replace(key=self._tag(point.key, "number")) for point in fresh)
        points = self._last_steps.admitted(tagged)
        for (step, seconds), together in groupby(points, lambda point: (point.step, point.seconds)):
            values = [Summary.Value(tag=point.key, simple_value=point.value) for point in together]
            yield self._event(step, seconds, Summary(value=values))

    def _others(self) -> Iterator[Event]:
        for log in self._logs[self._logs_seen :]:
            if self._last_steps.admits(tag := self._tag(log.name, log.kind), log.spent.updates):
                yield self._event(log.spent.updates, log.spent.seconds, _summary(tag, log))

    def _tag(self, name: str, kind: str) -> str:
        """TensorBoard shows one kind under a tag, and a callback may use a name for several."""
        return name if self._kinds.get(name, kind) == kind else f"{name} ({kind})"

    def _event(self, step: int, seconds: float, summary: Summary) -> Event:
        return Event(wall_time=self._began + seconds, step=step, summary=summary)


def _summary(tag: str, log: Logged) -> Summary:
    if log.kind == "image":
        width, height = Image.open(io.BytesIO(png := base64.b64decode(log.value))).size
        image = Summary.Image(width=width, height=height, encoded_image_string=png)
        return Summary(value=[Summary.Value(tag=tag, image=image)])
    markup = _table(log.value) if log.kind == "table" else f"<p>{_as_html(log.value)}</p>"
    return text_pb(tag, markup)


def _table(columns: Mapping[str, list[Any]]) -> str:
    def row(kind: str, cells: Iterable[Any]) -> str:
        texts = (_as_text(cell) for cell in cells)
        return f"<tr>{''.join(f'<{kind}>{_as_html(text)}</{kind}>' for text in texts)}</tr>"

    rows = "".join(row("td", cells) for cells in zip(*columns.values(), strict=True))
    return f"<table><thead>{row('th', columns)}</thead><tbody>{rows}</tbody></table>"


def _as_text(cell: Any) -> str:
    if isinstance(cell, str | None):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)


def _as_html(text: str) -> str:
    """TensorBoard reads text as Markdown, which leaves a block of HTML alone."""
    escaped = html.escape(text).replace("\n ", "\n&nbsp;").replace("  ", " &nbsp;")
    return escaped.replace("\n", "<br>")
