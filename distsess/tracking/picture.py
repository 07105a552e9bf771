"""One picture that explains a run."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from distsess.control.account import Account
from distsess.control.events import Event, RolledBack, Skipped, Started, Trained, Validated
from distsess.control.plan import UNAVERAGED
from distsess.control.result import Result
from distsess.redaction import redact
from distsess.tracking.clock_panels import draw_clock
from distsess.tracking.console_lines import clock, plain

KEPT, ABANDONED, SHADE = "#1f5fa8", "#9aa0a6", "#f0f1f3"
READING, CANDIDATE, ROLLBACK, INK = "#7fb2e5", "#1a9150", "#d1492e", "#444a52"
_LEGEND = ["kept", "abandoned", "reading", "unaveraged", "candidate", "best", "roll-back"]
_LEGEND += ["skip", "restart", "incident", "slow rank", "idle"]
E = TypeVar("E", bound=Event)
_EARLY = 0.15  # the first part of a run, whose large values would flatten all the rest


def draw(
    name: str, events: Sequence[Event], result: Result, account: Account | None = None
) -> Figure:
    trained = [event for event in _of(Trained, events) if "loss" in event.metrics]
    windows, rollbacks = _of(Validated, events), _of(RolledBack, events)
    heights = [3.0, 2.0, 1.0] if windows else [3.0, 1.0]
    lower = [1.7, 0.9] if account and account.spans else []
    size = 10, 1.4 + sum(heights) + 1.4 * sum(lower)
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    panels = figure.subplots(len(heights + lower), height_ratios=heights + lower)
    panels, clock_panels = _sharing_x(panels[: len(heights)]), _sharing_x(panels[len(heights) :])
    if account and lower:
        for axes in clock_panels:
            _frame(axes, [])
        draw_clock(clock_panels[0], clock_panels[1], account, result)
    for axes in panels:
        _frame(axes, rollbacks)
    if windows:
        _validation(panels[0], windows, rollbacks)
    steps, losses = [e.spent.updates for e in trained], [e.metrics["loss"] for e in trained]
    _branches(panels[-2], steps, losses, rollbacks)
    _focus(panels[-2], "training loss", steps, losses)
    _rate(panels[-1], events)
    _marks(panels[-2], _of(Skipped, events), "skip", "x", ROLLBACK)
    _marks(panels[-1], _of(Started, events)[1:], "restart", "^", INK)

    panels[-1].set_xlim(0, 1.02 * max(result.spent.updates, 1))
    panels[-1].set_xlabel("updates spent")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    panels[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    summary = _summary(result, windows)
    title = panels[0].set_title(summary, loc="left", pad=10, size=10, color=INK, parse_math=False)
    heading: dict[str, Any] = {"weight": "bold", "size": 14, "va": "bottom", "parse_math": False}
    panels[0].annotate(plain(name, 70), (0, 1.2), xycoords=title, **heading)
    _legend(figure)
    figure.align_ylabels()
    return figure


def _sharing_x(panels: Sequence[Axes]) -> Sequence[Axes]:
    for axes in panels[:-1]:
        axes.sharex(panels[-1])
        axes.tick_params(labelbottom=False)
    return panels


def _legend(figure: Figure) -> None:
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if labels := sorted(handles, key=_LEGEND.index):
        entries = [handles[label] for label in labels]
        columns = len(labels) if len(labels) <= 8 else 6
        figure.legend(entries, labels, loc="outside lower center", ncols=columns, frameon=False)


def _of(kind: type[E], events: Sequence[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]


def _frame(axes: Axes, rollbacks: list[RolledBack]) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#dfe1e5", linewidth=0.6)
    axes.set_axisbelow(True)
    for back in rollbacks:
        now = back.spent.updates
        axes.axvspan(back.to_spent_updates, now, color=SHADE, zorder=0, linewidth=0)
        axes.axvline(now, color=ROLLBACK, linewidth=0.9, label="roll-back")


def _branches(
    axes: Axes, steps: Sequence[float], values: Sequence[float], rollbacks: list[RolledBack]
) -> None:
    """A line for each stretch between roll-backs, grey from where it was later abandoned."""
    x, y = np.array(steps), np.array(values, dtype=float)
    lost = np.zeros(len(x), dtype=bool)
    for back in rollbacks:
        lost |= (x > back.to_spent_updates) & (x <= back.spent.updates)
    stretch = np.searchsorted([back.spent.updates for back in rollbacks], x)
    marker = "." if len(x) < 100 else ""
    for number in np.unique(stretch):
        inside = stretch == number
        if (inside & lost).any():
            axes.plot(x[inside], y[inside], color=ABANDONED, marker=marker, label="abandoned")
        if (kept := inside & ~lost).any():
            axes.plot(x[kept], y[kept], color=KEPT, marker=marker, zorder=3, label="kept")


def _validation(axes: Axes, windows: list[Validated], rollbacks: list[RolledBack]) -> None:
    steps = [w.spent.updates - back for w in windows for back in reversed(range(len(w.readings)))]
    readings = [reading for window in windows for reading in window.readings]
    axes.scatter(steps, readings, s=9, color=READING, linewidths=0, zorder=2, label="reading")
    gains = [(w.centre_spent_updates, pair[0]) for w in windows if (pair := _around_averaging(w))]
    if gains:
        axes.plot(*zip(*gains, strict=True), "_", color=INK, zorder=2, label="unaveraged")
    promoted = {w.centre_spent_updates: w.value for w in windows if w.improved}
    # Validation may have been turned on after the first roll-backs.
    returns = [back for back in rollbacks if back.to_spent_updates in promoted]
    # A branch starts from the candidate's value, just after its roll-back.
    origins = [(r.spent.updates + 0.01, promoted[r.to_spent_updates]) for r in returns]
    origins = [origin for origin in origins if origin[0] < windows[-1].spent.updates]
    points = sorted([*((w.centre_spent_updates, w.value) for w in windows), *origins])
    centres, values = zip(*points, strict=True)
    _branches(axes, centres, values, rollbacks)
    if promoted:
        *earlier, best = promoted.items()
        if earlier:
            x, y = zip(*earlier, strict=True)
            axes.scatter(x, y, s=26, color=CANDIDATE, zorder=4, label="candidate")
        axes.scatter(*best, s=230, marker="*", color=CANDIDATE, ec="white", zorder=5, label="best")
    for back in returns:
        level = promoted[back.to_spent_updates]
        arrow = {"arrowstyle": "->", "color": ROLLBACK, "shrinkA": 0, "shrinkB": 4}
        to, start = (back.to_spent_updates, level), (back.spent.updates, level)
        axes.annotate("", to, start, arrowprops=arrow)
    label = f"validation {plain(windows[-1].metric, 24)}"
    steps, readings = steps + [at for at, _ in gains], readings + [value for _, value in gains]
    _focus(axes, label, steps, readings, always=list(promoted.values())[-1:])


def _around_averaging(window: Validated) -> tuple[float, float] | None:
    """The metric at the centre, without and with it. The validation split is read last."""
    if window.metric not in window.metrics.get(UNAVERAGED, ()):
        return None
    return window.metrics[UNAVERAGED][window.metric], [*window.metrics.values()][-1][window.metric]


def _focus(
    axes: Axes,
    label: str,
    steps: Sequence[int],
    values: Sequence[float],
    always: Sequence[float] = (),
) -> None:
    """Lets the first fall and rare spikes leave the panel, if they would hide the rest."""
    axes.set_ylabel(label, parse_math=False)
    x, y = np.array(steps), np.array(values, dtype=float)
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < 20:
        return
    late = y[x >= _EARLY * x.max()]
    low, high = np.percentile([*late, *always], [2, 98])
    reach = high - low
    shown = np.array([*y[(y >= low - reach) & (y <= high + reach)], *always])
    if reach and np.ptp(y) > 1.5 * np.ptp(shown):
        margin = 0.08 * np.ptp(shown)
        axes.set_ylim(shown.min() - margin, shown.max() + margin)
        axes.set_ylabel(f"{label}\n(part of {y.min():.4g} to {y.max():.4g})")


def _rate(axes: Axes, events: Sequence[Event]) -> None:
    rates = [event.learning_rate for event in events]
    axes.step([event.spent.updates for event in events], rates, where="post", color=INK)
    axes.set_ylabel("learning rate")
    if rates and max(rates) > 1000 * min(rates) > 0 and _of(RolledBack, events):
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.15 * max(rates, default=0) or 1)


def _marks(axes: Axes, events: Sequence[Event], label: str, marker: str, color: str) -> None:
    if events:
        steps = [event.spent.updates for event in events]
        foot = axes.get_xaxis_transform()
        axes.plot(steps, [0.08] * len(steps), marker, color=color, transform=foot, label=label)


def _summary(result: Result, windows: list[Validated]) -> str:
    reason = f" ({plain(redact(result.reason), 50)})" if result.reason else ""
    count = len(result.rollbacks)
    run = (
        f"{result.state.capitalize()}{reason}: {result.spent.updates:,} updates in "
        f"{clock(result.spent.seconds)}, "
        f"{count or 'no'} roll-back{'' if count == 1 else 's'}"
    )
    scores = []
    if (best := result.candidate) and windows and best.value is not None:
        metric = plain(windows[-1].metric, 24)
        scores.append(f"Best {metric} {best.value:.5g} at epoch {best.epoch}, update {best.update}")
        promotions = [window for window in windows if window.improved]
        if pair := promotions and _around_averaging(promotions[-1]):
            run += f".  Averaging took the best state from {pair[0]:.5g} to {pair[1]:.5g}"
    if result.test:
        first = list(result.test.items())[:3]
        scores.append("Test " + ", ".join(f"{plain(k, 14)} {value:.5g}" for k, value in first))
    return "\n".join(filter(None, [run, ".  ".join(scores)]))
