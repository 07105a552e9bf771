from fractions import Fraction

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from distsess.control.sums import Sum, added


@given(st.lists(st.floats(-1e100, 1e100), min_size=1))
@example([1e100, 1.0, 1e-100, -1e100, -1.0])
def test_sums_are_rounded_once_so_their_order_cannot_matter(totals):
    exact = float(sum(map(Fraction, totals)))
    assert added({"loss": Sum(total, 1)} for total in totals) == {"loss": Sum(exact, len(totals))}


@pytest.mark.filterwarnings("error")
def test_the_mean_of_a_loss_with_a_gradient_is_a_plain_number():
    torch.set_warn_always(True)  # or an earlier test may have used the warning up
    try:
        assert Sum(torch.tensor(3.0, requires_grad=True), torch.tensor(2)).mean == 1.5
    finally:
        torch.set_warn_always(False)
