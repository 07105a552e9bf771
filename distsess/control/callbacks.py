"""Delivers events to callbacks, each at its own cadence, and carries their state over a resume."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from distsess.config.durations import Duration, positive
from distsess.control.events import Anneal, Callback, Event, Request, Trained
from distsess.errors import InputError


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], every: Duration) -> None:
        """`every` is the cadence of callbacks that do not choose their own."""
        self._listeners = [(callback, _cadence(callback) or every) for callback in callbacks]
        self.cadences = [every, *(cadence for _, cadence in self._listeners)]
        # Named by class and not by position, so that adding a callback disturbs no other's state.
        seen: Counter[str] = Counter()
        self._stateful: dict[str, Any] = {}
        for callback in callbacks:
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict"):
                seen[name := _name(callback)] += 1
                self._stateful[f"{name}#{seen[name]}"] = callback

    def deliver(self, event: Event) -> list[Request]:
        requests = []
        for callback, every in self._listeners:
            if isinstance(event, Trained) and event.every != str(every):
                continue
            answer = callback(event)
            if isinstance(answer, Anneal) and not (answer.factor is None or answer.factor > 0):
                raise InputError(f"{_name(callback)} returned {answer}; the factor must be above 0")
            if isinstance(answer, Request):
                requests.append(answer)
        return requests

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


def _cadence(callback: Callback) -> Duration | None:
    every = getattr(callback, "every", None)
    try:
        return None if every is None else positive(Duration.parse(every))
    except ValueError as error:
        raise InputError(f"{_name(callback)}.every: {error} (got {every!r})") from None


def _name(callback: Callback) -> str:
    return str(getattr(callback, "__name__", type(callback).__name__))
