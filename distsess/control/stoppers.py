"""When a run is over: its budgets and the three stopping rules."""

import math

from distsess.config.durations import Duration
from distsess.config.keys import StopConfig
from distsess.control.plan import Plan
from distsess.control.state import State


def finish_reason(plan: Plan, state: State) -> str | None:
    stop = plan.config.stop
    if state.stop_request:
        return state.stop_request
    clock = plan.training.clock(state.progress)
    for name, end in budget_ends(stop, state).items():
        if end.reached(clock):
            return name
    if stop.max_time and stop.max_time.reached(state.clock):
        return "max_time"
    if clock.epochs >= stop.min_epochs and _rule_says_stop(stop, state):
        return stop.rule
    if out_of_patience(plan, state) and len(state.rollbacks) >= stop.max_rollbacks:
        return "max_rollbacks"
    return None


def out_of_patience(plan: Plan, state: State) -> bool:
    patience = plan.config.validation.patience
    return patience is not None and state.misses > patience


def budget_ends(stop: StopConfig, state: State) -> dict[str, Duration]:
    """Where in the data each budget runs out, unless a roll-back moves it."""
    ends = {}
    if stop.max_epochs:
        ends["max_epochs"] = Duration(stop.max_epochs, "epochs")
    if stop.max_samples:
        ends["max_samples"] = Duration(state.in_progress(stop.max_samples, "samples"), "samples")
    if stop.max_updates:
        ends["max_updates"] = Duration(state.in_progress(stop.max_updates, "updates"), "updates")
    return ends


def updates_left(plan: Plan, state: State) -> int | None:
    """An estimate for people: it takes the present batch size to hold."""
    timeline, at = plan.training, state.progress
    size = timeline.size(at)
    epoch = (math.floor if timeline.drop_last else math.ceil)(timeline.samples / size)
    this_epoch = timeline.epoch_end(at).updates - at.updates
    left = [
        {
            "epochs": this_epoch + (end.amount - at.epoch) * epoch,
            "samples": (end.amount - at.samples) / size,
            "updates": end.amount - at.updates,
        }[end.unit]
        for end in budget_ends(plan.config.stop, state).values()
        if timeline.has_length or end.unit != "epochs" or end.reached(timeline.clock(at))
    ]
    return max(0, math.ceil(min(left))) if left else None


def _rule_says_stop(stop: StopConfig, state: State) -> bool:
    if stop.rule == "annealing-count":
        return len(state.plateaus) > stop.max_annealings
    if stop.rule == "no-improvement" and state.candidate:
        return state.plateaus[-2:] == [state.candidate.key] * 2
    return False
