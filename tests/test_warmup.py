"""A warm-up that is given in per cent."""

import pytest
import torch

import distsess as ds
from tests.support.toy import train

PLAIN = {"validation": {"per_epoch": 0}, "checkpoint": {"every": None}}


def rates(folder, schedule, **stop):
    """The rate of each update after the first."""
    seen = []

    def note(event):
        if isinstance(event, ds.Trained):
            seen.append(event.learning_rate)

    train(folder, None, [note], optimizer={"schedule": schedule}, stop=stop, **PLAIN)
    return seen


@pytest.mark.slow
def test_the_rates_are_those_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.2)
    # 15% of 22 updates is 3.3. It counts its steps from 0, and we from 1.
    scheduler, expected = transformers.get_cosine_schedule_with_warmup(optimizer, 4, 22), []
    for _ in range(22):
        optimizer.step()
        scheduler.step()
        expected += scheduler.get_last_lr()
    found = rates(tmp_path, {"type": "cosine", "warmup": "15%"}, max_updates=22)
    assert found[:3] == pytest.approx(expected[1:4])
    assert found[3:] == pytest.approx(expected[3:])


def test_a_share_of_over_is_exact_and_needs_no_decay(tmp_path):
    found = rates(tmp_path, {"warmup": "7 %", "over": "100 updates"}, max_updates=8)
    assert found == pytest.approx([0.2 * min(1, n / 7) for n in range(2, 10)])


def test_a_larger_budget_keeps_the_rates_and_another_share_is_another_recipe(tmp_path):
    first = rates(tmp_path, {"warmup": "100%"}, max_updates=4)
    assert first + rates(tmp_path, {"warmup": "100.0%"}, max_updates=9) == pytest.approx(
        [0.1, 0.15] + [0.2] * 7
    )
    with pytest.raises(ds.InputError, match=r"warmup: .*100%.*50%"):
        rates(tmp_path, {"warmup": "50%"}, max_updates=12)


def test_a_share_of_no_budget_asks_for_one(tmp_path):
    endless = {"max_epochs": None, "max_time": "1 hour"}
    with pytest.raises(ds.InputError, match=r"warm-up of 50% needs.* or stop\.max_updates"):
        rates(tmp_path, {"warmup": "50%"}, **endless)
    found = rates(tmp_path, {"warmup": "50%"}, **endless, max_updates=6)
    assert found[:2] == pytest.approx([0.4 / 3, 0.2])


@pytest.mark.parametrize(
    ("written", "hint"), [(0.03, "'3%'"), ("101%", "to 100%"), ("-1%", "from 0%"), ("%", "share")]
)
def test_what_is_no_share_is_refused(written, hint):
    with pytest.raises(ds.InputError, match=rf"optimizer\.schedule\.warmup: .*{hint}"):
        ds.Config(run_dir="run", optimizer={"schedule": {"warmup": written}})
