"""A Python task's plain attributes are recorded, and a change to them is warned of."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import distsess as ds
from distsess.planning.attributes import attributes_of, noting_own_changes
from distsess.store.record import read_run
from tests.support.toy import Toy, contents, train

CHANGED = "attributes have changed"


def recorded(task, /, **sections):
    return attributes_of(task, ds.Config(run_dir="unused", **sections))


def toy_with(**attributes):
    task = Toy()
    vars(task).clear()
    vars(task).update(attributes)
    return task


def test_plain_values_are_recorded_as_json():
    task = toy_with(a=None, b=(1, [True]), c={1: "x"}, d=np.float64(0.5), e=math.nan, f=-math.inf)
    expected = {"a": None, "b": [1, [True]], "c": {"1": "x"}, "d": 0.5, "e": "NaN"}
    assert recorded(task) == expected | {"f": "-Infinity"}


def test_data_objects_and_distsess_own_attributes_are_not():
    task = toy_with(rows=[0] * 33, text="x" * 501, wide=["x" * 300] * 2, array=np.zeros(2))
    task.loop, task.keyed, task.huge, task._mine = [], {(1, 2): 3}, 10**5000, 1
    task.loop.append(task.loop)
    task.seed, task.assets["words"] = 3, ["a"]
    assert recorded(task) == {}


def test_constants_and_slots_count_and_no_property_is_run():
    @dataclass(slots=True)
    class Slotted(Toy):
        WIDTH = 8
        depth: int = 2
        costly = property(lambda self: 1 / 0)

    assert recorded(Slotted(3)) == {"WIDTH": 8, "depth": 3}


def test_arguments_are_left_to_the_recipe():
    assert recorded(toy_with(a=1, b=2, name="x"), task={"name": "m:C", "a": 1}) == {"b": 2}


def test_secrets_are_hidden_under_any_name():
    task = toy_with(password="hunter2", _token="t0ps3cr3t-t0k3n", copy="hunter2", kept="plain")
    task.query, task.given = f"signed by {task._token}", ["swordfish"]
    shown = recorded(task, task={"name": "m:C", "api_key": "swordfish"})
    assert shown == dict.fromkeys(["password", "copy", "query", "given"], "***") | {"kept": "plain"}


def test_what_a_run_changed_is_state_only_where_it_was_changed():
    class Counting(Toy):
        shared, own = 0, 0

    with noting_own_changes(task := Counting()):
        Counting.shared += 1
        task.own += 1
        task.sizes["train"] = 1
    assert recorded(task) == {"dropout": 0.25}
    assert recorded(Counting()).keys() == {"dropout", "own", "sizes"}


class Busy(Toy):
    def __init__(self, path="", dropout=0.25, password="first-password"):
        super().__init__(dropout=dropout)
        self.path, self.password, self.calls, self.width = str(path), password, 0, None

    def files(self):
        return [self.path] if self.path else []

    def prepare(self):
        self.width = 8

    def measure(self, model, batch):
        self.calls += 1
        return super().measure(model, batch)


@pytest.fixture
def said(tmp_path, capsys):
    def go_on(task, updates):
        train(tmp_path / "run", task, stop={"max_updates": updates}, checkpoint={"every": None})
        return capsys.readouterr().err

    return go_on


@pytest.mark.slow
def test_a_change_is_warned_of_once(tmp_path, said):
    assert CHANGED not in said(Busy(), 1)
    warned = said(Busy(dropout=0.5), 2)
    assert CHANGED in warned and "task.dropout: 0.25 -> 0.5" in warned
    assert CHANGED not in said(Busy(dropout=0.5), 3)
    assert read_run(str(tmp_path / "run")).manifest.attributes["dropout"] == 0.5


@pytest.mark.slow
def test_only_the_users_changes_to_a_reused_task_are_warned_of(said):
    task = Busy()
    assert CHANGED not in said(task, 1) + said(task, 2) + said(Busy(), 3)
    task.dropout = 0.0
    warned = said(task, 4)
    assert task.calls and warned.count(" -> ") == 1 and "task.dropout: 0.25 -> 0.0" in warned


@pytest.mark.slow
def test_files_may_move_and_secrets_rotate(tmp_path, said):
    (tmp_path / "a").write_text("data")
    said(Busy(tmp_path / "a"), 1)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert CHANGED not in said(Busy(moved, password="second-password"), 2)
    assert not any(b"-password" in data for data in contents(tmp_path / "run").values())
