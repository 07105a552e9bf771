"""Budgets and schedules that will not do what their user expects."""

from collections.abc import Collection, Iterator

from distsess.control.plan import Plan
from distsess.control.state import State
from distsess.control.stoppers import budget_ends


def default_budget_warnings(plan: Plan, state: State, given: Collection[str]) -> Iterator[str]:
    """`given` holds the keys under `stop` that the user set."""
    stop, timeline = plan.config.stop, plan.training
    ends = budget_ends(stop, state)
    own = {key: end for key, end in ends.items() if key in given}
    timed = ["max_time"] if stop.max_time and "max_time" in given else []
    for key in sorted(ends.keys() - own.keys()):
        last = timeline.until(state.progress, ends[key])
        if (own or timed) and not any(end.reached(timeline.clock(last)) for end in own.values()):
            updates = state.spent.updates + last.updates - state.progress.updates
            yield (
                f"stop.{key} is {getattr(stop, key):,} by default, which ends this run after "
                f"{updates:,} updates, {'before' if own else 'perhaps before'} your "
                f"stop.{next(iter([*own, *timed]))}. Set stop.{key}: null to go on."
            )


def zero_rate_warnings(plan: Plan, state: State, own_optimizer: bool) -> Iterator[str]:
    optimizer, timeline = plan.config.optimizer, plan.training
    ends, schedule = budget_ends(plan.config.stop, state).values(), optimizer.schedule
    amend = ", and pass --amend" if state.current else ""
    if any(end.reached(timeline.clock(state.progress)) for end in ends):
        return
    if optimizer.lr == 0 and not own_optimizer:
        yield f"optimizer.lr is 0, so no update will change the weights. Raise it{amend}."
    elif schedule.over and not schedule.floor:
        zero = timeline.until(state.progress, schedule.over)
        if not any(end.reached(timeline.clock(zero)) for end in ends):
            left = zero.updates - state.progress.updates
            yield (
                f"The {schedule.type} schedule ends at {schedule.over}, so the run goes on at a "
                f"rate of zero {f'after {left:,} updates' if left else 'from here'}. Raise "
                f"optimizer.schedule.over or optimizer.schedule.floor{amend}."
            )
    elif state.scale * plan.rates.factor(state.progress) == 0:
        yield (
            "The rate has decayed to zero, so no update will change the weights. Start a new run "
            "from this one with init_from."
        )
