"""Bookmarks from many places in a stream, each used by a new reader."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from distsess.control.timeline import Progress
from distsess.feed.stream import Reading, Stream
from distsess.feed.stream_reader import PROOF, Rank, StreamReader
from tests.support.streams import Stateful


class Mixture(Stateful):
    """Each step draws which source to take from."""

    def __iter__(self):
        self.at = self.at or [0, 0, 0]
        while sum(self.at) < len(self.data):
            (source,) = random.choices(range(3), [8, 1, 1])
            self.at[source] += 1
            yield source, self.at[source]

    def state_dict(self):
        return self.at

    def load_state_dict(self, state):
        self.at = state


class Shards(Stateful):
    """It draws the order of its shards as it begins. A wrong one may show only in a later shard."""

    def __iter__(self):
        order = random.sample(range(3), 3)
        for number in super().__iter__():
            yield order[number // 40], number


def resumes_by_bookmark(make, seed, place):
    """Whether it was spared a replay. Either way the rest must be that of an unbroken reading."""
    stream = Stream("it", make, make())
    whole = list(Reading(stream, seed, 1, training=True))
    first, second = (StreamReader(stream, seed, Rank(), True, True) for _ in range(2))
    first.go_to(Progress())
    first.read_to(place)
    first.take_bookmark()
    first.settle(first.read_to(place := place + PROOF))
    second.load_state_dict(first.state_dict(), amended=False)
    second.go_to(Progress(position=place))
    assert [*map(second.sample, range(place, second.read_to(121)))] == whole[place:]
    return bool(second.state_dict()["bookmark"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Mixture, Shards])
def test_a_stream_that_draws_comes_back_without_a_replay(kind):
    for seed, place in enumerate(range(PROOF, 80, 3)):
        assert resumes_by_bookmark(lambda: kind(range(120)), seed, place)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: random.Random(0), random.Random.random),
        (lambda: np.random.default_rng(0), np.random.Generator.random),
        (lambda: np.random.RandomState(0), np.random.RandomState.random),
        (torch.Generator, lambda own: torch.rand((), generator=own).item()),
    ],
)
def test_a_generator_that_the_state_leaves_out_is_noticed_long_before_its_next_draw(make, draw):
    class Local(Stateful):
        def __iter__(self):
            own = make()
            for number in super().__iter__():
                yield draw(own) if number % 100 == 0 else number

    class Attribute(Stateful):
        def __iter__(self):
            self.own = make()
            return (draw(self.own) if n % 100 == 0 else n for n in super().__iter__())

    for kind in (Local, Attribute):
        assert not resumes_by_bookmark(partial(kind, range(120)), 1, 40)
        assert resumes_by_bookmark(partial(kind, range(1, 121)), 1, 40)  # not drawn on so far
