"""What reading a stream costs: each sample, and each resume.

python -m benchmarks.streams
"""

import time
from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import torch

from benchmarks.ours import Rows
from distsess.control.timeline import Progress
from distsess.feed.reading import PROOF
from distsess.feed.stream import Stream
from distsess.feed.stream_reader import Rank, StreamReader

SAMPLES = {
    "16 floats and a label": (torch.zeros(16), torch.zeros(1)),
    "a list of 1,024 token ids": {"ids": list(range(30_000, 31_024))},
    "a 3 x 224 x 224 float image": (torch.zeros(3, 224, 224), 1),
}
COUNT = 20_000


def reader_of(make: Any) -> StreamReader:
    return StreamReader(Stream("it", make, make()), 1, Rank(), training=True, told=True)


def microseconds_each(sample: Any) -> float:
    def samples() -> Iterator[Any]:
        return islice(repeat(sample), COUNT)

    began = time.process_time()
    reader_of(samples).go_to(Progress(position=COUNT))
    return 1e6 * (time.process_time() - began) / COUNT


def milliseconds_to_resume(with_state: bool) -> float:
    def make() -> Any:
        return Rows(range(2 * COUNT)) if with_state else iter(range(2 * COUNT))

    first, second = reader_of(make), reader_of(make)
    first.go_to(Progress(position=COUNT - PROOF))
    first.take_bookmark()
    first.settle(first.read_to(COUNT))
    began = time.process_time()
    second.load_state_dict(first.state_dict(), amended=False)
    second.go_to(Progress(position=COUNT))
    return 1e3 * (time.process_time() - began)


if __name__ == "__main__":
    for name, sample in SAMPLES.items():
        print(f"{name}: {microseconds_each(sample):.0f} microseconds a sample")
    for with_state in (True, False):
        print(f"resume at {COUNT:,}, {with_state=}: {milliseconds_to_resume(with_state):.0f} ms")
