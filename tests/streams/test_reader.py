"""A bookmark from every place in a stream, each used by a new reader."""

import random

import pytest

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


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Mixture, Shards])
def test_a_stream_that_draws_comes_back_without_a_replay(kind):
    stream = Stream("it", lambda: kind(range(120)), kind(range(120)))
    for seed, place in enumerate(range(PROOF, 80, 3)):
        whole = list(Reading(stream, seed, 1, training=True))
        first, second = (StreamReader(stream, seed, Rank(), True, True) for _ in range(2))
        first.go_to(Progress())
        first.read_to(place)
        first.take_bookmark()
        first.settle(first.read_to(place := place + PROOF))
        second.load_state_dict(first.state_dict(), amended=False)
        second.go_to(Progress(position=place))
        assert second.state_dict()["bookmark"]
        assert [*map(second.sample, range(place, second.read_to(121)))] == whole[place:]
