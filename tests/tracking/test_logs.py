"""What `ds.Log` takes, and what the run folder then holds."""

import base64
import csv
import io
import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import distsess as ds
from distsess.config.durations import Duration
from distsess.control.callbacks import Callbacks
from distsess.control.events import Logged
from distsess.control.logs import RESERVED, logged
from distsess.store.history import decode_events, encode_event
from distsess.store.record import read_run
from distsess.tracking.series import Series
from tests.support.toy import train
from tests.tracking.story import STORY, finished, started, trained


def stored(value):
    (event,) = decode_events(encode_event(logged(ds.Log("x", value), trained(10))))
    assert (event.name, event.spent) == ("x", trained(10).spent)
    if event.kind == "image":
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(event.value))))
    return event.value


@pytest.mark.parametrize(
    "one",
    [1, True, np.True_, np.float32(1), np.array(1), torch.ones((), requires_grad=True).bfloat16()],
)
def test_numbers(one):
    assert repr(stored(one)) == "1.0"


def test_text_stays_as_it_is_unless_it_has_no_utf8():
    assert stored("<b>größe</b>\n\u2028\r") == "<b>größe</b>\n\u2028\r"
    assert stored("a\udc80") == "a?"


@pytest.mark.parametrize(
    "table",
    [
        [{"n": 1, "word": "a"}, {"n": np.int64(2)}],
        ({"n": torch.tensor(1), "word": np.str_("a")}, {"word": float("nan"), "n": 2}),
        {"n": torch.tensor([1, 2]), "word": ("a", None)},
        {"n": range(1, 3), "word": pd.Series(["a", pd.NA], dtype="string")},
        pd.DataFrame({"n": [1, 2], "word": ["a", None]}, index=[7, 3]),
        pd.DataFrame({"n": [1, 2], "word": ["a", None]}).set_index("n"),
    ],
)
def test_tables(table):
    assert stored(table) == {"n": [1, 2], "word": ["a", None]}


def test_odd_tables():
    times = pd.DataFrame({0: pd.to_datetime(["2020-01-02", None]), 1: [np.eye(1), [2**70]]})
    assert stored(times) == {"0": ["2020-01-02T00:00:00", None], "1": [[[1]], [str(2**70)]]}
    assert stored([]) == {}


PIXELS = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS / 255, PIXELS),
        (PIXELS.transpose(2, 0, 1).astype(int), PIXELS),
        (Image.fromarray(PIXELS), PIXELS),
        (torch.tensor(PIXELS / 255, requires_grad=True).permute(2, 0, 1), PIXELS),
        (torch.tensor(PIXELS), PIXELS),
        (torch.tensor([[[-1, 2, torch.nan]]]).bfloat16(), [[0, 255, 0]]),
        (np.eye(2, dtype=bool), [[255, 0], [0, 255]]),
        (Image.new("CMYK", (1, 1), (0, 255, 255, 0)), [[[255, 0, 0, 255]]]),
        (Figure((2, 1), dpi=1, facecolor="blue"), [[[0, 0, 255, 255]] * 2]),
    ],
)
def test_images(image, expected):
    np.testing.assert_array_equal(stored(image), expected)


def refusal(*answers):
    def report(event):
        return answers

    with pytest.raises(ds.InputError, match=r"^report returned .*ds\.Log\(") as error:
        Callbacks([report], Duration(1, "updates")).deliver(started())
    return str(error.value)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: None, "not a NoneType"),
        (lambda: b"text", "not a bytes"),
        (lambda: torch.tensor(1j), "not a complex"),
        (lambda: 10**400, "too large"),
        (lambda: ["a", "b"], "a dict for each row"),
        (lambda: {"a": 1.0}, "return a list of ds.Log"),
        (lambda: {"a": "text"}, "a list for each column"),
        (lambda: {"a": [1], "b": [1, 2]}, "from 1 to 2"),
        (lambda: {1: [1], "1": [1]}, "two columns"),
        (lambda: [{"a": object()}], "a cell holds a object"),
        (lambda: torch.ones(3), "shape (3,)"),
        (lambda: np.ones((2, 5, 2)), "shape (2, 5, 2)"),
        (lambda: np.ones((0, 5)), "5 by 0"),
        (lambda: np.full((2, 2), 256), "from 0 to 255"),
        (lambda: np.full((2, 2), "a"), "from 0 to 255"),
        (lambda: np.broadcast_to(0, (10**5, 10**5)), "25,000,000 pixels"),
        (lambda: "é" * 2_000_001, "4,000,002 bytes"),
        (lambda: {"a": ["a" * 10**6] * 4}, "the limit is 4,000,000"),
        (lambda: np.random.default_rng(0).random((1200, 1200, 3)), "the limit is 4,000,000"),
    ],
)
def test_other_values_are_refused(make, problem):
    assert problem in refusal(ds.Log("x", make()))


@pytest.mark.parametrize(
    "name",
    [None, "", "..", "../a", "a/../b", "/a", "a/", "a\\b", "a\n", "é", "=1", "a" * 101, "Train/a"],
)
def test_odd_names_are_refused(name):
    assert any(word in refusal(ds.Log(name, 1)) for word in ("a name is", "limit", "own metrics"))


def test_a_name_has_one_value_for_an_event():
    assert "a second ds.Log('a')" in refusal(ds.Log("a", "one"), ds.Log("a", "two"))


def test_every_section_of_our_metrics_is_reserved():
    series = Series()
    keys = [point.key for event in [*STORY, finished()] for point in series.points(event)]
    assert {key.partition("/")[0] for key in keys} <= set(RESERVED)


def test_a_line_has_the_time_and_is_read_without_it():
    fields = json.loads(encode_event(trained(10)))
    assert abs(datetime.now(UTC) - datetime.fromisoformat(fields.pop("at"))).total_seconds() < 60
    assert decode_events(json.dumps(fields).encode()) == [trained(10)]


def test_a_run_records_logs_up_to_its_last_verdict_and_heeds_other_requests(tmp_path, capsys):
    told, reused = [], {"step": [0]}

    def report(event):
        told.append(type(event))
        reused["step"][0] = step = event.spent.updates
        if isinstance(event, ds.Trained):
            return ds.Log("my/step", step), None, step == 13 and ds.Stop("enough")
        if isinstance(event, ds.Validated | ds.Committed | ds.Finished):
            return [ds.Log("table", reused)]
        return None

    result = train(tmp_path, callbacks=[report])
    assert (result.reason, len(result.validations)) == ("enough", 2)
    logs = [event for event in read_run(str(tmp_path)).history() if isinstance(event, Logged)]
    tables = [(e.spent.updates, e.value) for e in logs if e.name == "table"]
    assert tables == [(11, {"step": [11]}), (13, {"step": [13]})]
    with (tmp_path / "history.csv").open(encoding="utf-8-sig") as file:
        numbers = [row["log/my/step"] for row in csv.DictReader(file) if row["event"] == "log"]
    assert list(map(float, numbers)) == list(range(1, 14))
    assert Logged not in told
    warnings = capsys.readouterr().err
    assert [warnings.count(f"ds.Log on {kind}") for kind in ("Committed", "Finished")] == [1, 1]
