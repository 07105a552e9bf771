"""Streams of the toy task's rows, sound and faulty, and a task that reads them."""

import itertools
import random
from contextlib import suppress

import torch
from torch.utils.data import IterableDataset

from distsess.config.text import merged
from distsess.control.events import Committed
from tests.support.toy import Toy, rows, train


class Plain(IterableDataset):
    reads = 0
    """Of training samples, by all streams in this process."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return map(self.counted, self.data)

    def counted(self, row):
        Plain.reads += len(self.data) > 20
        return row


class Stateful(Plain):
    """It goes on where it was, even in a new `iter`."""

    at = 0

    def __iter__(self):
        while self.at < len(self.data):
            self.at += 1
            yield self.counted(self.data[self.at - 1])

    def state_dict(self):
        return {"at": torch.tensor(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class Drawing(Stateful):
    """Its order and its noise come from the global generators."""

    def __iter__(self):
        random.shuffle(self.data)
        for index, x, y in super().__iter__():
            yield index, x + torch.randn_like(x) / 10, y


class Shrinking(Stateful):
    def set_epoch(self, epoch):
        self.data = self.data[3 * (epoch - 1) :]


class Endless(Plain):
    def __iter__(self):
        return map(self.counted, itertools.cycle(self.data))


class Buffered(Stateful):
    """Its state leaves out what it has read ahead."""

    def __iter__(self):
        ahead = []
        for row in super().__iter__():
            ahead.append(row)
            if len(ahead) > 3:
                yield ahead.pop(0)
        yield from ahead


class Unstorable(Stateful):
    def state_dict(self):
        return {"at": self.at, "generator": random.Random(0)}


def generator(data):
    yield from data


class Streamed(Toy):
    def __init__(self, kind=Plain, samples=41, validation=13, dropout=0.25, others=Plain):
        super().__init__(samples, validation, dropout)
        self._kinds = kind, others

    def dataset(self, split):
        data = super().dataset(split)
        return data and self._kinds[split != "train"](data)

    def read(self, path):
        return generator(rows("test", int(path)))

    def predict(self, model, batch):
        return torch.tensor(batch[0])


class Noting(Streamed):
    """Keeps the numbers of the samples in each update."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._seen = []

    def measure(self, model, batch):
        if model.training:
            self._seen.append(list(batch[0]))
        return super().measure(model, batch)


class _Cut(BaseException):
    pass


def cut_at(update, run_dir, task, **changes):
    """Leaves the run as a kill would, once a commit at or after this update has been stored."""

    def cut(event):
        if isinstance(event, Committed) and event.spent.updates >= update:
            raise _Cut

    with suppress(_Cut):
        train(run_dir, task, [cut], **changes)
        raise AssertionError("the run ended before its cut")


def lightly(**changes):
    """With few commits, for tests that do not resume."""
    return merged({"checkpoint": {"every": None}}, changes)
