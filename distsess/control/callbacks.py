"""Delivers events to callbacks, each at its own cadence, and carries their state over a resume."""

import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from distsess.config.durations import Duration, positive
from distsess.control.events import (
    Anneal,
    Callback,
    Committed,
    Event,
    Finished,
    Log,
    Logged,
    Request,
    Trained,
)
from distsess.control.logs import logged
from distsess.errors import InputError


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], every: Duration) -> None:
        """`every` is the cadence of callbacks that do not choose their own."""
        self._listeners = [(callback, _cadence(callback) or every) for callback in callbacks]
        self.cadences = [every, *(cadence for _, cadence in self._listeners)]
        self._recorders = list(filter(_is_ours, callbacks))
        self._too_late: set[str] = set()
        # Named by class and not by position, so that adding a callback disturbs no other's state.
        seen: Counter[str] = Counter()
        self._stateful: dict[str, Any] = {}
        for callback in callbacks:
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
                seen[name := _name(callback)] += 1
                self._stateful[f"{name}#{seen[name]}"] = callback

    def deliver(self, event: Event) -> list[Request]:
        """Returns the requests that steer the run. What is logged goes to the recorders here."""
        requests: list[Request] = []
        logs: dict[str, Logged] = {}
        for callback, every in self._listeners:
            if isinstance(event, Trained) and event.every != str(every):
                continue
            answers = callback(event)
            for answer in answers if isinstance(answers, list | tuple) else [answers]:
                if isinstance(answer, Anneal) and not (answer.factor is None or answer.factor > 0):
                    raise InputError(
                        f"{_name(callback)} returned {answer}; the factor must be above 0"
                    )
                if isinstance(answer, Request):
                    requests.append(answer)
                elif isinstance(answer, Log) and isinstance(event, Committed | Finished):
                    self._drop(callback, event)
                elif isinstance(answer, Log):
                    _add(logs, callback, answer, event)
        for log in logs.values():
            for recorder in self._recorders:
                recorder(log)
        return requests

    def _drop(self, callback: Callback, event: Event) -> None:
        """Neither event happens again after a kill, and the last of each follows every commit."""
        problem = f"{_name(callback)} returned ds.Log on {type(event).__name__}"
        if problem not in self._too_late:
            self._too_late.add(problem)
            logging.getLogger("distsess").warning(
                "%s, which comes after its commit, so nothing is recorded", problem
            )

    def state_dict(self) -> dict[str, Any]:
        states = {}
        for name, callback in self._stateful.items():
            state = callback.state_dict()
            try:
                states[name] = json.loads(json.dumps(state))
            except (TypeError, ValueError) as error:
                raise InputError(f"{_name(callback)}.state_dict() is not JSON: {error}") from None
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name in self._stateful.keys() & states.keys():
            self._stateful[name].load_state_dict(states[name])


def _add(logs: dict[str, Logged], callback: Callback, request: Log, cause: Event) -> None:
    try:
        log = logged(request, cause)
    except InputError as error:
        raise InputError(f"{_name(callback)} returned {error}") from None
    if logs.setdefault(log.name, log) is not log:
        raise InputError(
            f"{_name(callback)} returned a second ds.Log({log.name!r}) for one event. A name has "
            "one value a step: give each its own, or make them the rows of a table."
        )


def _is_ours(callback: Callback) -> bool:
    """Users' callbacks are told only of the public events."""
    return str(getattr(callback, "__module__", "")).startswith("distsess.")


def _cadence(callback: Callback) -> Duration | None:
    every = getattr(callback, "every", None)
    try:
        return None if every is None else positive(Duration.parse(every))
    except ValueError as error:
        raise InputError(f"{_name(callback)}.every: {error} (got {every!r})") from None


def _name(callback: Callback) -> str:
    return str(getattr(callback, "__name__", type(callback).__name__))
