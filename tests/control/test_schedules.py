from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from distsess.config.batch_sizes import as_schedule, checked_size
from distsess.config.durations import Clock, Duration
from distsess.config.keys import ScheduleConfig
from distsess.control.plan import RateSchedule
from distsess.control.timeline import Progress, Timeline

units = st.sampled_from(["samples", "updates", "epochs"])


@pytest.mark.slow
@given(
    st.integers(9, 60),
    st.dictionaries(st.integers(1, 40), st.integers(1, 9), max_size=3),
    units,
    st.booleans(),
    st.builds(Duration, st.integers(1, 40), units)
    | st.builds(Duration, st.integers(41, 400), units),
)
def test_skipping_ahead_equals_stepping(samples, changes, unit, drop_last, target):
    sizes = {0: 3} | changes
    written = checked_size({f"{start} {unit}": size for start, size in sizes.items()})
    timeline = Timeline(samples, as_schedule(written, None), drop_last)
    count = {"samples": 0, "updates": 0, "epochs": 0}
    position, batches = 0, []

    def size_now():
        return sizes[max(start for start in sizes if start <= count[unit])]

    while count[target.unit] < target.amount:
        batches.append(min(size_now(), samples - position))
        position += batches[-1]
        count["samples"] += batches[-1]
        count["updates"] += 1
        if position == samples or (drop_last and samples - position < size_now()):
            position, count["epochs"] = 0, count["epochs"] + 1
    end = timeline.until(Progress(), target)
    assert timeline.clock(end) == Clock(**count)
    start, size = next(islice(timeline.batches(Progress()), len(batches) - 1, None))
    assert end == start.after(size)
    assert [size for _, size in islice(timeline.batches(Progress()), len(batches))] == batches


@pytest.mark.timeout(5)
@pytest.mark.parametrize(("drop_last", "updates", "samples"), [(False, 3, 10), (True, 2, 8)])
def test_a_far_target_is_found_at_once(drop_last, updates, samples):
    timeline = Timeline(10, as_schedule({"0 epochs": 5, "7 epochs": 4}, None), drop_last)
    later = 10**14 - 7
    end = Progress(10**14, updates, samples, 14 + later * updates, 70 + later * samples)
    for unit, amount in {
        "epochs": end.epoch,
        "updates": end.updates,
        "samples": end.samples,
    }.items():
        assert timeline.until(Progress(), Duration(amount, unit)) == end


def test_cntk_pairs():
    timeline = Timeline(10**6, as_schedule([[12, 32], [15, 64], [1, 128]], 100))
    sizes = [timeline.size(Progress(samples=at)) for at in (0, 1199, 1200, 2699, 2700, 10**5)]
    assert sizes == [32, 32, 64, 64, 128, 128]


def factors(**config):
    timeline = Timeline(40, as_schedule(4, None))
    schedule = RateSchedule(ScheduleConfig(**config), timeline)
    return [schedule.factor(at) for at, _ in islice(timeline.batches(Progress()), 30)]


@pytest.mark.parametrize("length", ["30 updates", "120 samples", "3 epochs"])
@pytest.mark.parametrize(
    ("config", "reference"),
    [
        ({"type": "linear", "floor": 0.1}, lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 30)),
        ({"type": "cosine", "floor": 0.2}, lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.2)),
        ({"type": "step", "factor": 0.3}, lambda o: lr_scheduler.StepLR(o, 10, 0.3)),
        ({"type": "exponential"}, lambda o: lr_scheduler.ExponentialLR(o, 0.5**0.1)),
    ],
)
def test_rates_agree_with_torch(config, reference, length):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, expected = reference(optimizer), []
    for _ in range(30):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    ends = {"over": length} if config["type"] in ("linear", "cosine") else {}
    assert factors(**ends, **config) == pytest.approx(expected)


def test_the_decay_starts_where_the_warm_up_ends():
    rates = factors(type="linear", warmup="16 samples", over="8 updates")
    assert rates[:10] == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25, 0, 0])
