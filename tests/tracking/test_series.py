from collections import defaultdict

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from distsess.tracking.names import Keys, run_name
from distsess.tracking.series import Series
from tests.tracking.story import STORY, finished


def test_each_value_stands_at_the_step_it_describes():
    series, found = Series(), defaultdict(list)
    for event in [*STORY, finished()]:
        for point in series.points(event):
            found[point.key].append((point.step, point.value))
    assert found["window/reading"][:4] == [(8, 10), (9, 9), (10, 8), (18, 8)]
    assert found["window/value"] == [(10, 9), (20, 7), (30, 8), (40, 6)]
    assert found["candidate/loss"] == [(9, 9), (19, 7), (39, 6)]
    assert found["window/rolled_back_to_step"] == [(30, 19)]
    assert found["validation/loss"] == [(9, 9), (19, 7), (29, 8), (39, 6)]
    assert found["speed/samples_per_second"][0] == (10, 160)
    assert found["time_share/saving"][-1] == (40, pytest.approx(0.2))
    assert found["optimizer/learning_rate"][-2:] == [(30, 0.5), (40, 0.25)]
    assert found["epoch/loss"] == [(40, 3)]  # not the one update that was left after the roll-back
    assert found["test/loss"] == [(40, 6.5)]


@given(st.lists(st.text("a/.@[ _\n") | st.text(), unique=True))
@example(["a" * 300, "a" * 301, "a" * 229 + "/b", "a" * 228 + "/.b", "a[0]", "a(0)", "a_0_"])
def test_every_name_gets_its_own_key_that_mlflow_accepts(names):
    from mlflow.utils.validation import _validate_metric

    keys = Keys()
    assert len({keys[name] for name in names}) == len(names)
    for name in names:
        _validate_metric(f"changed.{keys[name]}", 1.0, 0, 0)
        _validate_metric(keys[name], 1.0, 0, 0)


def test_a_run_is_named_after_its_folder():
    assert run_name("runs/ptb/") == run_name("s3://bucket/ptb?endpoint_override=a/b") == "ptb"
