"""Where validation points fall, and the window of readings before each."""

from distsess.config.durations import Duration
from distsess.control.plan import Plan
from distsess.control.state import State, Window
from distsess.control.stoppers import budget_ends
from distsess.control.timeline import Progress


def next_window(plan: Plan, state: State) -> Window:
    """The window at the next point, or at the end of the budget if that comes first.

    It shrinks to fit the gap. After a roll-back the candidate's own point is not visited again.
    Without validation it is just the last update of the epoch, and takes no readings.
    """
    timeline, now = plan.training, state.progress
    after = max(now, state.settled, key=lambda at: at.updates)
    point = _point_after(plan, after)
    end = timeline.until(now, point, *budget_ends(plan.config.stop, state).values())
    last = max(end.updates, now.updates + 1)
    floor = after.updates if last > after.updates else now.updates
    readings = plan.config.validation.readings if plan.validates else 1
    closing = not point.reached(timeline.clock(end))
    return Window(max(floor + 1, last - readings + 1), last, closing)


def _point_after(plan: Plan, at: Progress) -> Duration:
    validation, timeline = plan.config.validation, plan.training
    if plan.validates and validation.every:
        return validation.every.next_after(timeline.clock(at))
    at = timeline.begun(at)
    points = validation.per_epoch if plan.validates else 1
    updates = timeline.epoch_end(at).update
    passed = at.update * points // updates
    update = -(-(passed + 1) * updates // points)
    return Duration(at.updates - at.update + update, "updates")


def window_index(plan: Plan, state: State) -> int:
    """Periods of `validation.every` that had passed at the previous point, or windows so far."""
    every = plan.config.validation.every
    return every.index(plan.training.clock(state.settled)) if every else state.verdicts
