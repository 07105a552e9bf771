"""Settings that are allowed, but will not do what their user expects."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from distsess.config.durations import Duration
from distsess.config.keys import Config, ValidationConfig
from distsess.config.sections import Section
from distsess.config.text import flattened
from distsess.control.judge import next_window
from distsess.control.plan import Plan
from distsess.control.result import Spent
from distsess.control.state import State
from distsess.control.stoppers import budget_ends
from distsess.engine.task import Task
from distsess.feed.cut import count_parts
from distsess.redaction import hidden_keys

logger = logging.getLogger("distsess")

_WITHOUT_READINGS = ("per_epoch", "split", "anneal_factor", "goal", "average")
"""Validation's keys that still count when there is none, or that planning fills in."""


def surprises_in(
    plan: Plan, state: State, task: Task, given: Config, defaults: Mapping[str, Any]
) -> Iterator[str]:
    """The warnings for every start. `given` is what the user set, and `defaults` the task's."""
    yield from _default_budget_warnings(plan, state, given.stop.model_fields_set)
    yield from _zero_rate_warnings(plan, state, type(task).optimizer is not Task.optimizer)
    yield from _no_effect_warnings(plan, task, flattened(given.given()), flattened(defaults))


def _no_effect_warnings(
    plan: Plan, task: Task, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> Iterator[str]:
    sections = dict(_sections_in(plan.config))
    if isinstance(options := getattr(task, "options", None), Section):
        sections |= _sections_in(options, "task.")
    unused = [
        (prefix, keys, reason)
        for prefix, section in sections.items()
        for keys, reason in section.without_effect()
    ]
    if not plan.validates:
        keys = tuple(key for key in ValidationConfig.model_fields if key not in _WITHOUT_READINGS)
        unused.append(("validation.", keys, "the run has no validation"))
    if "test" not in plan.samples:
        unused.append(("test.", ("max_samples",), "the task has no test data"))
    if not plan.training.has_length:
        unused.append(("batch.", ("loader_workers",), "each worker reads a stream itself"))
    for prefix, keys, reason in unused:
        section = sections[prefix]
        # By value, since a recorded configuration spells every default out.
        chosen = [
            name
            for key in keys
            if getattr(section, key) != _default_of(section, key)
            and (name := prefix + key) in given
            and given[name] != defaults.get(name)
        ]
        if chosen:
            yield f"{', '.join(chosen)} will have no effect, since {reason}"


def _sections_in(section: Section, prefix: str = "") -> Iterator[tuple[str, Section]]:
    yield prefix, section
    for name, value in section:
        if isinstance(value, Section):
            yield from _sections_in(value, f"{prefix}{name}.")


def _default_of(section: Section, key: str) -> Any:
    return type(section).model_fields[key].get_default(call_default_factory=True)


def _default_budget_warnings(plan: Plan, state: State, given: Collection[str]) -> Iterator[str]:
    """`given` holds the keys under `stop` that the user set."""
    stop, timeline = plan.config.stop, plan.training
    ends = budget_ends(stop, state)
    own = {key: end for key, end in ends.items() if key in given}
    timed = ["max_time"] if stop.max_time and "max_time" in given else []
    for key in sorted(ends.keys() - own.keys()):
        if ends[key].unit == "epochs" and not timeline.has_length:
            continue
        last = timeline.until(state.progress, ends[key])
        if (own or timed) and not any(end.reached(timeline.clock(last)) for end in own.values()):
            updates = state.spent.updates + last.updates - state.progress.updates
            yield (
                f"stop.{key} is {getattr(stop, key):,} by default, which ends this run after "
                f"{updates:,} updates, {'before' if own else 'perhaps before'} your "
                f"stop.{next(iter([*own, *timed]))}. Set stop.{key}: null to go on."
            )


def _zero_rate_warnings(plan: Plan, state: State, own_optimizer: bool) -> Iterator[str]:
    optimizer, timeline = plan.config.optimizer, plan.training
    ends, schedule = budget_ends(plan.config.stop, state).values(), optimizer.schedule
    amend = ", and pass --amend" if state.current else ""
    if any(end.reached(timeline.clock(state.progress)) for end in ends):
        return
    if optimizer.lr == 0 and not own_optimizer:
        yield f"optimizer.lr is 0, so no update will change the weights. Raise it{amend}."
    elif schedule.ends and schedule.over and not schedule.floor:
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


def mention_surprises(plan: Plan) -> None:
    """What is worth saying only at a run's first start."""
    config = plan.config
    if hidden := hidden_keys(config.given()):
        logger.info("Taken for secrets, so neither stored nor compared: %s", ", ".join(hidden))
    if not plan.validates:
        logger.info("No validation: the state at the end of each epoch becomes the candidate.")
    elif (fits := _shortest_early_window(plan)) < config.validation.readings:
        logger.info(
            "Validation points are only %d updates apart, so windows shrink from %d readings.",
            fits,
            config.validation.readings,
        )
    for note in _stream_notes(plan):
        logger.info("%s", note)
    workers = config.cluster.most
    parts = count_parts(max(s for _, s in config.batch.schedule), config.batch.micro_size, workers)
    if parts < workers:
        logger.warning(
            "A batch has only %d micro-batches, so %d of %d workers will idle. Raise batch.size "
            "or lower batch.micro_size.",
            parts,
            workers - parts,
            workers,
        )


def _stream_notes(plan: Plan) -> Iterator[str]:
    """Nothing shows whether a stream is endless, so these cannot be errors."""
    config, stop, validation = plan.config, plan.config.stop, plan.config.validation
    if not plan.training.has_length:
        if plan.validates and (not validation.every or validation.every.unit == "epochs"):
            yield (
                "A stream is validated only where an epoch ends, and by one reading. If it is long "
                "or endless, set validation.every, such as '500 updates'."
            )
        if not (stop.max_updates or stop.max_samples or stop.max_time):
            yield "If the stream is endless, set stop.max_updates, max_samples or max_time."
    read = [validation.split, *validation.monitor, *["train"] * validation.require_train]
    for split in dict.fromkeys([*read * plan.validates, "test"]):
        section = "test" if split == "test" else "validation"
        if plan.samples.get(split, 0) is None and not getattr(config, section).max_samples:
            yield (
                f"Evaluation reads the {split} stream to its end. If it is endless, set "
                f"{section}.max_samples."
            )


def _shortest_early_window(plan: Plan) -> int:
    """Gaps differ by at most one update, so the first two show whether any is short."""
    state, lengths = State(), [plan.config.validation.readings]
    for _ in range(2):
        window = next_window(plan, state)
        if window.closing:
            break
        lengths.append(window.last - window.first + 1)
        end = plan.training.until(state.progress, Duration(window.last, "updates"))
        state = State(progress=end, spent=Spent(end.updates, end.samples), settled=end)
    return min(lengths)
