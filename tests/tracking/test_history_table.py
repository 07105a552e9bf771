import csv
import io

import pytest

from distsess.tracking.history_table import history_csv
from tests.tracking.story import STORY, trained, validated


def read(events):
    text = io.StringIO(history_csv(events).decode("utf-8-sig"), newline="")
    return list(csv.reader(text))


def test_there_is_a_row_for_each_event():
    header, *rows = read(STORY)
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    assert [row["event"] for row in rows[6:10]] == ["validation", "rollback", "epoch", "train"]
    assert [row["train/loss"] for row in rows[:4]] == ["", "10.0", "", "5.0"]
    assert [float(rows[6][key]) for key in ("reading_1", "value", "best")] == [9, 8, 7]
    assert (rows[7]["spent_updates"], rows[7]["back_to"]) == ("30", "19")


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", '",=1', "\n=1", "größe"])
def test_a_metrics_name_stays_text(name):
    header, *rows = read([trained(10, **{name: 1.0}), validated(10, 2.0, 2.0, metric=name)])
    assert {f"train/{name}", f"validation/{name}"} <= set(header)
    assert not any(cell.startswith(tuple("=+-@")) for row in (header, *rows) for cell in row)


def test_an_empty_history_has_a_header():
    assert read([])[0][:2] == ["event", "epoch"]
