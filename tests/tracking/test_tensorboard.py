"""Event files, as TensorBoard reads them back."""

import math
import os
import time

import numpy as np
import pytest

import distsess as ds
from distsess.control.logs import logged
from distsess.tracking.destinations import tensorboard_folder, to_tensorboard
from distsess.tracking.mirror import Mirror
from distsess.tracking.tensorboard_run import TensorboardRun
from tests.support.waiting import wait_until
from tests.tracking.board import shown_in
from tests.tracking.story import BEGAN, LOSSES, STORY, finished, started, trained

AS_FLOAT32 = [(step, np.float32(loss)) for step, loss in LOSSES]


def send(run, events):
    run = run if isinstance(run, TensorboardRun) else TensorboardRun(str(run), BEGAN)
    run.add(events)
    run.open()
    run.send()
    return run


def test_a_kill_at_any_byte_loses_and_repeats_nothing(tmp_path):
    send(tmp_path / "whole", STORY)
    whole, (file,) = shown_in(tmp_path / "whole"), (tmp_path / "whole").iterdir()
    assert whole.numbers["train/loss"] == AS_FLOAT32
    assert whole.numbers["candidate/loss"] == [(9, 9), (19, 7), (39, 6)]
    assert (min(whole.times), max(whole.times)) == (BEGAN, BEGAN + 4)
    for size in [*range(0, 60, 3), *range(60, file.stat().st_size, 101)]:
        (folder := tmp_path / f"cut [{size}]").mkdir()
        (folder / file.name).write_bytes(file.read_bytes()[:size])
        send(folder, STORY)
        assert shown_in(folder).numbers == whole.numbers


def test_a_replayed_step_keeps_its_value_and_a_dropped_leader_repeats_none(tmp_path):
    dropped = send(tmp_path, [started(), trained(10), trained(20)])
    heir = send(tmp_path, [started(), trained(10), started(10), trained(20, loss=-1), trained(30)])
    send(dropped, [trained(30, loss=-1)])
    send(heir, [trained(40)])
    assert shown_in(tmp_path).numbers["train/loss"] == AS_FLOAT32
    before = sorted(tmp_path.iterdir())
    send(tmp_path, [started(), trained(10), trained(40)])
    assert sorted(tmp_path.iterdir()) == before


def test_a_folder_that_is_emptied_under_a_live_run_is_filled_again(tmp_path):
    run = send(tmp_path, STORY[:4])
    for file in tmp_path.iterdir():
        file.unlink()
    send(run, STORY[4:])
    assert shown_in(tmp_path).numbers["train/loss"] == AS_FLOAT32


def test_what_callbacks_log_stays_as_it_is(tmp_path):
    text = "# *a* `b` <script>&amp;</p>\n\n    [c](d)\n---"
    values = [text, 1e300, np.eye(2), {"<i>|": ["_x_\n", None], "n": [0.5, [1, "é"]]}, "", []]
    logs = [logged(ds.Log("my/thing", value), trained(at)) for at, value in enumerate(values, 1)]
    send(tmp_path, [trained(1, odd=math.nan), *logs[:3]])
    send(tmp_path, [trained(1), *logs])
    shown = shown_in(tmp_path)
    rendered = "# *a* `b` &lt;script&gt;&amp;amp;&lt;/p&gt;<br><br>&nbsp; &nbsp; [c](d)<br>---"
    assert shown.texts["my/thing"] == [(1, f"<p>{rendered}</p>"), (5, "<p></p>")]
    assert shown.numbers["my/thing (number)"] == [(2, math.inf)]
    assert math.isnan(shown.numbers["train/odd"][0][1])
    assert shown.images["my/thing (image)"] == [(3, [[255, 0], [0, 255]])]
    (_, table), _ = shown.texts["my/thing (table)"]
    assert table == (
        "<table><thead><tr><th>&lt;i&gt;|</th><th>n</th></tr></thead><tbody>"
        "<tr><td>_x_<br></td><td>0.5</td></tr>"
        "<tr><td></td><td>[1, &quot;é&quot;]</td></tr></tbody></table>"
    )


def test_runs_and_copies_that_share_a_folder_stay_apart():
    runs = [("one", "/a/run"), ("fresh", "/a/run"), ("one", "/copy/run")]
    folders = {tensorboard_folder("/board/", *run) for run in runs}
    assert [folder[:-6] for folder in folders] == ["/board/run-"] * 3


@pytest.mark.cluster
def test_a_folder_that_refuses_or_hangs_only_warns(tmp_path, caplog):
    (folder := tmp_path / "board").write_text("in the way")
    mirror = Mirror(to_tensorboard(str(folder), BEGAN), STORY)
    wait_until(lambda: caplog.messages)
    assert caplog.messages[0].startswith(f"TensorBoard at {folder} cannot be written to, which")
    folder.unlink()
    mirror(finished())
    assert mirror.close(120)
    assert shown_in(folder).numbers["train/loss"] == AS_FLOAT32

    os.mkfifo(folder / "events.out.tfevents.0000000002.distsess")  # reading it never ends
    mirror, began = Mirror(to_tensorboard(str(folder), BEGAN), STORY), time.monotonic()
    mirror(finished())
    assert not mirror.close(2)
    assert time.monotonic() - began < 4
