from xml.etree import ElementTree

import pytest

import distsess as ds
from distsess.cli.status import report
from distsess.control.roster import Lost
from distsess.tracking.picture import draw
from tests.support.clocked import Script
from tests.tracking.line import Line
from tests.tracking.story import STORY, finished, started, trained, validated


def lines(axes, label):
    return [line.get_xydata().tolist() for line in axes.lines if line.get_label() == label]


def test_abandoned_training_is_told_from_what_was_kept():
    validation, loss, rate = draw("a", STORY, finished().result).axes
    assert lines(loss, "kept") == [[[10, 10]], [[40, 2.5]]]
    assert [[x for x, _ in line] for line in lines(loss, "abandoned")] == [[10, 20, 30]]
    marks = {each.get_label(): each.get_offsets().tolist() for each in validation.collections}
    assert (marks["candidate"], marks["best"]) == ([[9, 9], [19, 7]], [[39, 6]])
    assert len(marks["reading"]) == 12
    assert lines(rate, "roll-back")[0][0][0] == 30


@pytest.mark.parametrize(
    "events",
    [
        [],
        [started(), *(trained(step, 0.0, loss=float("nan")) for step in range(1, 30)), started(9)],
        [validated(10, 1.0, 1.0, metric=r"$\nonsense$")],
    ],
)
@pytest.mark.filterwarnings("error")
def test_any_history_can_be_drawn(tmp_path, events):
    draw(r"$\x$", events, finished("failed").result).savefig(tmp_path / "a.png")
    assert (tmp_path / "a.png").stat().st_size > 1000


@pytest.mark.filterwarnings("error")
def test_the_wall_clock_shows_a_loss_and_shortens_a_night(tmp_path):
    run = Script()
    run.start(10)
    run.train(20)
    run.after(1, Lost("why", "worker died", 1, "$\\x$\x1b"))
    run.start(4, workers=2)
    run.train(20, step=2)
    run.close("interrupted")
    run.resume(idle=50_000)
    run.start(5)
    run.train(20)
    figure = draw("a", STORY, run.account.added_to(finished().result), run.account)
    figure.savefig(tmp_path / "a.png")
    speed, workers = figure.axes[-2:]

    def at(axes, places):
        values, edges, _ = axes.patches[0].get_data()
        return values[edges.searchsorted(places) - 1].tolist()

    assert at(workers, [5, 20, 33, 50, 90]) == [0, 3, 0, 2, 3]
    assert at(speed, [20, 50, 90]) == [8, 4, 8]
    assert lines(speed, "incident") == [[[31, 0.92]]]
    assert {text.get_text() for text in speed.texts} == {r"rank 1 on $\x$ ", "13:53:20"}
    assert workers.get_xlim()[1] < 110


def test_the_command_writes_png_or_svg(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = "runs/a<b&c"
    config = ds.Config(run_dir=run, stop={"max_updates": 4}, tracking={"enabled": False})
    ds.TrainingSession(config, task=Line()).train()
    report(run)
    assert (tmp_path / "a<b&c.png").read_bytes().startswith(b"\x89PNG")
    report(run, tmp_path / "new/a.SVG")
    assert ElementTree.parse("new/a.SVG").getroot().tag.endswith("svg")
    for output, cause in [("a.txt", "ends in .png"), ("new/a.SVG/a.png", "cannot be written")]:
        with pytest.raises(ds.InputError, match=cause):
            report(run, tmp_path / output)
    with pytest.raises(ds.InputError, match="holds no run"):
        report("nowhere")
