import json
import pickle
import sys
from collections import defaultdict
from dataclasses import fields

from distsess.config.durations import Duration
from distsess.control import coordinator, judge, reporter, skipper, state
from distsess.control.events import Anneal, RolledBack, Stop, Trained, Validated
from tests.support.scripted import Script

OWNERS = {
    coordinator.__file__: state.CoordinatorFields,
    judge.__file__: state.JudgeFields,
    skipper.__file__: state.SkipperFields,
    reporter.__file__: state.ReporterFields,
}


def changes_by_module(script):
    """Runs it, and charges each change in the state, however deep, to the module that ran last."""
    changed, running = defaultdict(set), [None]

    def look():
        return {name: repr(value) for name, value in vars(script.state).items()}

    def watch(frame, event, _):
        if event in ("call", "return") and (module := frame.f_code.co_filename) in OWNERS:
            if module != running[-1 if event == "call" else -2]:
                now = look()
                changed[running[-1]] |= {name for name in now if now[name] != seen[name]}
                seen.update(now)
            running.append(module) if event == "call" else running.pop()

    seen, earlier = look(), sys.getprofile()
    sys.setprofile(watch)
    try:
        script.run()
    finally:
        sys.setprofile(earlier)
    return changed


def eventful():
    def steer(event):
        if isinstance(event, Trained) and event.spent.updates in (20, 21):
            return Anneal(0.9, roll_back=True)
        return Stop() if isinstance(event, Validated) and event.spent.updates > 30 else None

    script = Script(
        lambda *_: 1.0,
        {"train": 6, "validation": 1, "test": 1},
        cadences=[Duration(1, "updates")],
        validation={"readings": 3, "patience": 0},
        stop={"max_annealings": 9},
    )
    script.bad, script.diverge_at, script.callback = {2}, {9}, steer
    return script


def test_each_field_is_changed_by_its_owner_and_no_other():
    changed = changes_by_module(script := eventful())
    assert {event.cause for event in script.of(RolledBack)} == {"plateau", "divergence", "callback"}
    assert changed.pop(None) == set()
    assert changed == {module: {f.name for f in fields(part)} for module, part in OWNERS.items()}


def test_the_state_travels_without_its_owners():
    reached = eventful().run().state
    sent = pickle.dumps(reached)
    assert pickle.loads(sent) == reached and b"Plan" not in sent


def test_the_state_does_not_grow_with_validations_or_commits():
    def stored_values(epochs):
        script = Script(
            lambda script, *_: -script.age,
            {"train": 2, "validation": 1},
            checkpoint={"every": "1 updates"},
            stop={"max_epochs": epochs},
        ).run()
        assert len(script.validations) == epochs <= len(script.commits)
        return json.dumps(script.committed).count(",")

    assert stored_values(50) == stored_values(5)
