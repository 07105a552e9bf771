"""The picture's lower part: speed, workers and incidents along the wall clock."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from distsess.control.account import Account, Span
from distsess.control.result import Result
from distsess.tracking.console_lines import (
    clock,
    describe_straggler,
    duration,
    plain,
    time_parts,
    wall_clock,
)

SPEED, WORKERS, INCIDENT, SLOW = "#1f5fa8", "#7fb2e5", "#d1492e", "#c77c02"
IDLE, INK = "#e4e6e9", "#444a52"
_IDLE_SHARE, _ALL_IDLE_SHARE = 0.04, 0.3
"""Of the time at work: how wide one idle stretch is drawn at most, and all together."""
_TICK_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_LABEL_GAP = 0.11


class _Scale:
    """From the wall clock to the axis, on which a long idle stretch is shortened."""

    def __init__(self, spans: Sequence[Span]) -> None:
        seconds = np.array([span.seconds for span in spans])
        idle = np.array([span.workers is None for span in spans])
        share = min(_IDLE_SHARE, _ALL_IDLE_SHARE / max(idle.sum(), 1))
        widths = np.where(idle, np.minimum(seconds, share * seconds[~idle].sum() or 1), seconds)
        self.is_cut = widths < seconds
        self.places, self.edges = (np.cumsum([0, *each]) for each in (seconds, widths))
        self.width = float(self.edges[-1])

    def __call__(self, place: float) -> float:
        return float(np.interp(place, self.places, self.edges))

    def ticks(self) -> list[float]:
        """Round times, and where each shortened stretch ends."""
        step = next((s for s in _TICK_SECONDS if self.width / s <= 8), None)
        step = step or 86400 * (1 + int(self.width / 86400 / 8))
        wanted = [0.0, *self.places[1:][self.is_cut]]
        for start, end in zip(
            self.places[:-1][~self.is_cut], self.places[1:][~self.is_cut], strict=True
        ):
            wanted += list(np.arange(np.ceil(start / step) * step, end, step))
        ticks: list[float] = []
        for place in wanted:
            if all(abs(self(place) - self(other)) > _LABEL_GAP * self.width for other in ticks):
                ticks.append(place)
        return sorted(ticks)


def draw_clock(speed: Axes, workers: Axes, account: Account, result: Result) -> None:
    spans = account.spans
    scale = _Scale(spans)
    rates = [span.samples / span.busy if span.busy else np.nan for span in spans]
    for at in reversed(range(len(spans) - 1)):  # a slow update is reported at its end
        if spans[at].workers and np.isnan(rates[at]):
            rates[at] = rates[at + 1]
    speed.stairs(rates, scale.edges, baseline=None, color=SPEED, linewidth=1.4)
    speed.set_ylim(0, 1.35 * max((rate for rate in rates if rate > 0), default=1))
    speed.set_ylabel("samples a second")
    speed.yaxis.set_major_formatter(EngFormatter(sep=""))
    counts = [span.workers or 0 for span in spans]
    workers.stairs(counts, scale.edges, fill=True, color=WORKERS)
    workers.set_ylim(0, 1.15 * max(*counts, 1))
    workers.set_ylabel("workers")
    workers.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    _idle(speed, workers, spans, scale)
    _incidents(speed, workers, account, scale)

    ticks = scale.ticks()
    labels = [clock(place) for place in ticks]
    workers.set_xticks([scale(place) for place in ticks], labels)
    workers.set_xlim(0, 1.02 * scale.width)
    workers.set_xlabel("wall clock")
    speed.set_title(_summary(account, result), loc="left", size=10, color=INK, parse_math=False)


def _idle(speed: Axes, workers: Axes, spans: Sequence[Span], scale: _Scale) -> None:
    for span, start, end in zip(spans, scale.edges, scale.edges[1:], strict=False):
        if span.workers is not None:
            continue
        for axes in (speed, workers):
            axes.axvspan(start, end, color=IDLE, linewidth=0, zorder=1, label="idle")
        if end - start > 0.015 * scale.width:
            where = (start + end) / 2, 0.4
            style: dict[str, Any] = {
                "rotation": 90,
                "ha": "center",
                "va": "center",
                "size": 8,
                "color": INK,
            }
            speed.annotate(
                duration(span.seconds), where, xycoords=("data", "axes fraction"), **style
            )


def _incidents(speed: Axes, workers: Axes, account: Account, scale: _Scale) -> None:
    top = speed.get_xaxis_transform()
    for marks, label, marker, color in (
        (account.incidents, "incident", "v", INCIDENT),
        (account.stragglers, "slow rank", "D", SLOW),
    ):
        if places := [scale(place) for place, _ in marks]:
            speed.plot(
                places, [0.92] * len(places), marker, color=color, transform=top, label=label
            )
    places = [scale(place) for place, _ in account.incidents]
    for axes, height in ((speed, 0.92), (workers, 1)) if places else ():
        faint: dict[str, Any] = {"linewidth": 0.6, "alpha": min(0.7, 10 / len(places))}
        axes.vlines(places, 0, height, INCIDENT, transform=axes.get_xaxis_transform(), **faint)
    followers = [*places[1:], 1.02 * scale.width]
    for x, following, (_, incident) in zip(places, followers, account.incidents, strict=False):
        words = incident.cause if incident.rank is None else f"rank {incident.rank}"
        words += f" on {plain(incident.host, 18)}" if incident.host else ""
        if following - x > (0.02 + 0.007 * len(words)) * scale.width:  # where there is room
            style: dict[str, Any] = {
                "va": "center",
                "size": 8,
                "color": INCIDENT,
                "parse_math": False,
            }
            speed.annotate(words, (x, 0.92), (6, 0), top, "offset points", **style)


def _summary(account: Account, result: Result) -> str:
    causes = Counter(incident.cause for _, incident in account.incidents)
    listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common(3))
    more = ", …" * (len(causes) > 3)
    lines = [f"{wall_clock(result)}{listed and f' ({listed}{more})'}", time_parts(result)]
    lines += [describe_straggler(slow) for _, slow in account.stragglers[-2:]]
    return "\n".join(plain(line, 125) for line in lines)
