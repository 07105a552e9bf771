import pytest

from distsess.control.stragglers import Effort, Straggler, Stragglers

USUAL = (2.0, 100, 800)


def named(*periods):
    """Each period lasts 10 s, and has every rank's seconds, micro-batches and samples."""
    stragglers, found = Stragglers(), []
    for number, ranks in enumerate(periods):
        for second in (0, 5):  # each is heard twice
            for rank, sums in enumerate(ranks):
                effort = Effort(f"host{rank}", 7, number, 10.0, *sums)
                found.append(stragglers.hear(rank, effort, 10 * number + second))
    return list(filter(None, found))


def test_a_slow_rank_is_named_once():
    assert named(*[[USUAL, USUAL, (6.0, 100, 800)]] * 9) == [Straggler(2, "host2", 3.0)]


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([(4.0, 200, 1200), USUAL], id="more micro-batches"),
        pytest.param([(4.0, 100, 1600), USUAL], id="larger ones"),
        pytest.param([USUAL, (0.1, 0, 0), (0.1, 0, 0)], id="idle ranks"),
        pytest.param([(0.5, 100, 800), (0.1, 100, 800)], id="too little to wait for"),
    ],
)
def test_no_false_alarm(ranks):
    assert named(*[ranks] * 9) == []


def test_hiccups_and_a_slowness_of_all_name_nobody():
    slow = (9.0, 100, 800)
    assert named(*[[USUAL, slow], [USUAL, slow], [USUAL, USUAL]] * 3) == []
    assert named(*[[USUAL] * 3] * 3, *[[slow] * 3] * 6) == []


def test_a_worker_that_is_gone_is_no_yardstick():
    assert named([USUAL, (0.1, 100, 800)], *[[USUAL]] * 9) == []
