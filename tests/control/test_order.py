from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from distsess.control.order import Order, derived_seed, permuted


def test_the_order_and_the_seeds_are_part_of_the_format():
    assert Order(10, 1).samples(1, 0, 10) == [1, 5, 8, 0, 7, 6, 4, 3, 2, 9]
    assert Order(56_896, 1).samples(2, 56_891, 5) == [5727, 46595, 15904, 2749, 16725]
    assert derived_seed("step", 1, 1, 0, 0) == 1175054886909427745


@pytest.mark.slow
@given(st.integers(1, 3000), st.integers(0, 2**63 - 1), st.integers(1, 99), st.integers(1, 400))
def test_every_sample_comes_once_however_the_epoch_is_read(size, seed, epoch, batch):
    whole = permuted(np.arange(size), size, (seed, epoch)).tolist()
    assert sorted(whole) == list(range(size))
    order = Order(size, seed)
    for start in reversed(range(0, size, max(batch, size // 20))):
        count = min(batch, size - start)
        assert order.samples(epoch, start, count) == whole[start : start + count]


def test_reading_across_blocks_and_epochs():
    order, size = Order(20_000, 3), 20_000
    for epoch in (1, 2):
        read = [s for at in range(0, size, 100) for s in order.samples(epoch, at, 100)]
        assert read == permuted(np.arange(size), size, (3, epoch)).tolist()


def test_a_huge_data_set_needs_no_memory():
    samples = Order(10**15, 1).samples(1, 10**14, 1000)
    assert len(set(samples)) == 1000
    assert 0.4 < np.mean(samples) / 10**15 < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("size", [5, 70])
def test_any_sample_is_as_likely_to_come_first(size):
    firsts = Counter(Order(size, 1).samples(epoch, 0, 1)[0] for epoch in range(1, 20 * size))
    assert stats.chisquare([firsts[sample] for sample in range(size)]).pvalue > 0.001


def test_without_a_seed_nothing_is_shuffled():
    assert Order(10, None).samples(4, 3, 3) == [3, 4, 5]
