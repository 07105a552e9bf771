"""A setting that has no effect gets a warning, and no other does."""

import pytest

import distsess as ds
from distsess.config.text import with_override
from distsess.planning.prepare import prepare
from tests.support.toy import Toy

pytestmark = pytest.mark.slow

TEXT = "task={name: language_model, train: text.txt}"
TABLE = "task={name: tabular, train: table.csv, target: y}"


@pytest.fixture
def prepared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("a b c\n" * 9)
    (tmp_path / "table.csv").write_text("x,y\n" + "1,0\n2,1\n" * 20)

    def prepared(overrides, task=None):
        data = {"run_dir": "run"}
        for override in overrides:
            data = with_override(data, override)
        return prepare(ds.Config(**data), None if "task" in data else task or Toy(), (), False)

    return prepared


@pytest.mark.parametrize(
    ("setting", "idle_with", "used_with"),
    [
        ("batch.epoch_size=8", [], ["batch.size=[2, 4]"]),
        ("validation.epoch_size=8", [], ["validation.batch_size=[2, 4]"]),
        ("test.epoch_size=8", [], ["test.batch_size=[2, 4]"]),
        ("stop.max_annealings=1", ["stop.rule=no-improvement"], []),
        ("stop.min_epochs=2", ["stop.rule=epoch-count"], ["stop.rule=no-improvement"]),
        ("cluster.compression=fp16", [], ["cluster.workers=[1, 2]"]),
        ("validation.patience=5", ["validation.per_epoch=0"], []),
        ("validation.metric=loss2", [TEXT], None),
        ("test.max_samples=2", [TEXT], []),
        ("task.model.heads=2", [TEXT], [TEXT, "task.model.type=transformer"]),
        ("task.model.context=2", [TEXT, "task.model.type=gru"], None),
        ("task.model.recurrent_dropout=0.1", [TEXT, "task.model.type=transformer"], [TEXT]),
        ("task.holdout=0.5", [TABLE, "task.validation=table.csv"], [TABLE]),
        ("task.activation=tanh", [TABLE, "task.factory=module:build"], [TABLE]),
    ],
)
def test_a_setting_is_warned_of_where_it_has_no_effect(prepared, setting, idle_with, used_with):
    (warning,) = prepared([*idle_with, setting]).surprises
    assert warning.startswith(f"{setting.partition('=')[0]} will have no effect, since ")
    assert used_with is None or prepared([*used_with, setting]).surprises == []


def test_an_average_counts_without_validation(prepared):
    assert prepared([TEXT, "validation.average=true"]).surprises == []


@pytest.mark.parametrize("overrides", [[TEXT], [TABLE, "task.holdout=0"]])
def test_defaults_get_no_warning_even_when_spelt_out(prepared, overrides):
    first = prepared(overrides)
    again = prepare(ds.Config(**first.job.plan.config.recorded()), None, (), False)
    assert first.surprises == again.surprises == []
