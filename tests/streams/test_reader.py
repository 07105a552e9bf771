"""Bookmarks from many places in a stream, each used by a new reader."""

import random
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from distsess.control.timeline import Progress
from distsess.errors import InputError
from distsess.feed import stream_reader
from distsess.feed.reading import PROOF, Reading
from distsess.feed.stream import Stream
from distsess.feed.stream_reader import Rank, StreamReader
from tests.support.streams import Plain, Stateful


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


def begun(make):
    reader = StreamReader(Stream("it", make, make()), 1, Rank(), True, True)
    reader.go_to(Progress())
    return reader


def resumes_by_bookmark(make, seed, place):
    """Whether it was spared a replay. Either way the rest must be that of an unbroken reading."""
    stream = Stream("it", make, make())
    whole = list(Reading(stream, seed, 1, training=True).up_to(121))
    first, second = (StreamReader(stream, seed, Rank(), True, True) for _ in range(2))
    first.go_to(Progress())
    first.read_to(place)
    first.take_bookmark()
    first.settle(first.read_to(place := place + PROOF))
    second.load_state_dict(first.state_dict(), amended=False)
    second.go_to(Progress(position=place))
    assert repr([*map(second.sample, range(place, second.read_to(121)))]) == repr(whole[place:])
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

    class Inner(Stateful):
        def __iter__(self):
            yield from self.inner()

        def inner(self):
            own = make()
            for number in super().__iter__():
                yield draw(own) if number % 100 == 0 else number

    for kind in (Local, Attribute, Inner):
        assert not resumes_by_bookmark(partial(kind, range(120)), 1, 40)
        assert resumes_by_bookmark(partial(kind, range(1, 121)), 1, 40)  # not drawn on so far


class Queued(Stateful):
    """Its state holds a buffer that is longer than the proof."""

    def __init__(self, slip=0, wrap=int):
        self.slip, self.wrap, self.at, self.buffer = slip, wrap, 0, []

    def __iter__(self):
        while True:
            self.at += 1
            self.buffer.append(self.wrap(self.at))
            if len(self.buffer) > 2 * PROOF:
                yield self.buffer.pop(random.randrange(2))

    def state_dict(self):
        return {"at": self.at - self.slip, "buffer": self.buffer}

    def load_state_dict(self, state):
        # As from a snapshot, which knows only plain tuples.
        self.buffer = [tuple(s) if isinstance(s, tuple) else s for s in state["buffer"]]
        self.at = state["at"]


def test_a_wrong_state_is_noticed_behind_a_long_buffer():
    assert resumes_by_bookmark(Queued, 1, 40)
    assert not resumes_by_bookmark(partial(Queued, slip=1), 1, 40)
    assert not resumes_by_bookmark(partial(Queued, wrap=namedtuple("Row", "n")), 1, 40)


def test_an_order_that_is_drawn_again_and_not_stored_is_not_guessed():
    class Looping(Stateful):
        def __iter__(self):
            order = None
            for number in super().__iter__():
                if not order or number == 5:
                    order = random.sample(range(3), 3)
                yield order[number // 80], number

    assert not any(resumes_by_bookmark(lambda: Looping(range(120)), s, 40) for s in range(8))


def test_a_stream_that_seeds_itself_draws_as_in_a_plain_loop():
    def held_in():
        random.seed(0)
        torch.manual_seed(0)
        yield from ((n, torch.rand(()).item()) for n in range(99) if random.random() < 0.8)

    reader = begun(held_in)
    for end in range(40, 100, 7):
        random.random(), torch.rand(())  # as the model does
        found = reader.read_to(end)
    assert [*map(reader.sample, range(found))] == [*held_in()]


def test_an_inner_stream_that_would_keep_a_loaded_state_is_refused_at_the_start():
    class Outer(Stateful):
        def __iter__(self):
            self.at = self.data["start"]
            while True:
                self.at += 1
                yield self.at

        def load_state_dict(self, state):
            self.data["start"] = int(state["at"])

    with pytest.raises(InputError, match="make any stream inside it anew"):
        begun(partial(Outer, {"start": 0}))
    begun(lambda: Outer({"start": 0}))


def test_a_buffer_that_is_filled_again_is_refused_at_any_batch_size():
    def chunks():
        buffer = torch.zeros(40)
        for chunk in range(3):
            yield from buffer.fill_(chunk)

    for size in (1, 3, 8):
        reader = begun(chunks)
        with pytest.raises(InputError, match="Yield a copy"):
            for position in range(0, 41, size):
                reader.read_to(position + size + 1)


def test_a_kept_stream_is_copied_without_its_mapped_file(tmp_path):
    kept = Plain([np.memmap(tmp_path / "tokens", mode="w+", shape=8)])
    copied = Stream("it", lambda: kept, kept).new()
    assert copied.data is not kept.data and copied.data[0] is kept.data[0]


def test_a_costly_state_is_asked_for_seldom(monkeypatch):
    now, asked = [0.0], []
    monkeypatch.setattr(
        "distsess.feed.stream_reader.time", SimpleNamespace(monotonic=lambda: now[0])
    )

    class Costly(Stateful):
        def state_dict(self):
            now[0] += 1
            asked.append(self.at)

    reader = begun(lambda: Costly(range(999)))
    for position in range(40, 440):
        reader.read_to(position)
        reader.take_bookmark()
        now[0] += 0.5
    assert 4 < len(asked) < 12


def cursor_at(position):
    reader = begun(lambda: Stateful(range(120)))
    reader.read_to(position - PROOF - 1)
    reader.take_bookmark()
    reader.settle(reader.read_to(position))
    return reader.state_dict()


def test_a_replacement_learns_that_the_stream_may_have_been_amended():
    make = partial(Stateful, range(1, 121))
    peer, late = (StreamReader(Stream("it", make, make()), 1, Rank(), True, True) for _ in range(2))
    peer.load_state_dict(cursor_at(80), amended=True)
    late.load_state_dict(peer.state_dict(), amended=False)
    late.go_to(Progress(position=80))
    late.read_to(81)
    assert late.sample(80) == 81
    assert "may_differ" not in late.state_dict()


def test_a_peer_lost_during_a_seek_costs_no_bookmark(monkeypatch):
    def lost(number):
        raise ConnectionError

    monkeypatch.setattr(stream_reader, "_SECONDS_BETWEEN_SIGNS", -1)
    make, cursor = partial(Stateful, range(120)), cursor_at(80)
    reader = StreamReader(Stream("it", make, make()), 1, Rank(each_ranks=lost), True, True)
    reader.load_state_dict(cursor, amended=False)
    with pytest.raises(ConnectionError):
        reader.go_to(Progress(position=80))
    assert reader.state_dict()["bookmark"]
