import math

import numpy as np
import pytest
import torch
from scipy import stats

from distsess.control.criterion import KNOWN_GOALS
from distsess.control.sums import Sum, added
from distsess.engine import metrics

T = torch.tensor


def test_weights_of_an_unclear_shape_are_refused():
    with pytest.raises(ValueError, match="a weight for each sample"):
        metrics.squared_error(torch.ones(2, 4), torch.ones(2, 4), weights=torch.ones(4))


def test_the_worked_examples_of_cntk_and_anndotnet():
    i = torch.arange(1.0, 16)
    assert metrics.squared_error(3 * i - 8, i, weights=16 - i).total == 7680
    binary = metrics.binary_cross_entropy(T([[0.8, 0.3]]), T([[1, 0]]))
    assert binary.mean == pytest.approx(0.5798, abs=1e-4)
    for target in (T([2]), T([[2]]), T([[0.0, 0, 1]])):
        assert metrics.cross_entropy(T([[1.0, 2, 3]]), target).mean == pytest.approx(0.407606)


def test_squared_error_is_per_sample_and_mse_is_per_output():
    p, t = T([[1.0, 2], [3, 5]]), T([[0.0, 0], [3, 2]])
    assert metrics.squared_error(p, t).mean == 7
    assert metrics.squared_error(p, t, T([2.0, 1])).total == 19
    assert metrics.mse(p, t).mean == 3.5
    assert metrics.mae(p, t).mean == 1.5


def test_the_first_maximum_wins_and_negative_targets_are_not_counted():
    scores, target = T([[1.0, 1], [0, 2], [3, 0], [1, 0]]), T([0, 1, 1, -100])
    assert metrics.accuracy(scores, target).mean == 2 / 3
    assert metrics.error(scores, target).mean == 1 / 3
    expected = torch.nn.functional.cross_entropy(scores, target).item()
    assert metrics.cross_entropy(scores, target).mean == pytest.approx(expected)


@pytest.mark.parametrize("batch", [1, 7, 101])
def test_derived_metrics_do_not_depend_on_the_batch(batch):
    t = np.random.default_rng(0).normal(100, 3, 101)
    p = t + np.random.default_rng(1).normal(0, 2, 101)
    parts = [
        metrics.rmse(a, b) | metrics.correlation(a, b, "r") | {"loss": metrics.mae(a, b)}
        for a, b in zip(T(p)[:, None].split(batch), T(t).split(batch), strict=True)
    ]
    assert metrics.summarize(added(parts)) == pytest.approx(
        {
            "rmse": np.sqrt(np.mean((p - t) ** 2)),
            "r": stats.pearsonr(p, t).statistic,
            "loss": np.abs(p - t).mean(),
        },
        rel=1e-9,
    )


def test_correlation_of_a_constant_is_zero_and_of_a_diverged_model_is_nan():
    t = T([1.0, 2, 4])
    assert metrics.summarize(metrics.correlation(torch.full([3], 0.1), t)) == {"correlation": 0}
    assert math.isnan(metrics.summarize(metrics.correlation(t * math.nan, t))["correlation"])
    assert math.isnan(metrics.summarize({"rmse#squares": Sum(0, 0)})["rmse"])


def test_shapes_that_would_broadcast_wrongly_are_refused():
    with pytest.raises(ValueError, match=r"\(3, 2\) and \(3,\)"):
        metrics.mse(torch.zeros(3, 2), torch.zeros(3))
    with pytest.raises(ValueError, match="a score for each class"):
        metrics.accuracy(torch.zeros(3, 1), torch.zeros(3))


def test_half_precision_outputs_are_summed_in_single():
    ones = torch.ones(1001, dtype=torch.bfloat16)
    assert metrics.mse(ones, 0 * ones).total == 1001


def test_every_metric_has_a_known_direction():
    assert set(metrics.__all__) - {"summarize"} <= KNOWN_GOALS.keys()
