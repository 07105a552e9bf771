import array
import io
import random
from collections import deque
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
import torch

from distsess.feed.fingerprint import fingerprint


@dataclass(slots=True)
class Slotted:
    value: int


class Bare:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def graph(n):
    first, second = Bare(None), Bare(None)
    first.value, second.value = {second}, {first: n}
    return second


def cycle(n):
    node = SimpleNamespace(value=n, _handle=id(object()))
    node.children = [SimpleNamespace(parent=node) for _ in range(99)]
    return node


@pytest.mark.parametrize(
    "make",
    [
        lambda n: f"\ud800{n}",
        lambda n: {"ids": [1, n], "text": b"a", "none": None},
        lambda n: ([1] * n, [1] * (3 - n)),
        lambda n: (torch.tensor(n, dtype=torch.bfloat16), torch.zeros(0)),
        lambda n: torch.tensor([[0, 1], [n, 2]])[:, 0],
        lambda n: torch.tensor([1j * n]).conj(),
        lambda n: torch.tensor([0.0, n]).to_sparse(),
        lambda n: [np.float32(n), np.array(["a"])],
        lambda n: np.array([{"a": n}], dtype=object),
        lambda n: {"a", str(n)},
        lambda n: pytest.importorskip("PIL.Image").new("L", (2, 2), n),
        lambda n: torch.eye(3)[n].to_sparse(),
        lambda n: {f"word{n}": 1},
        lambda n: Path(f"/{random.random()}/{n}.png"),
        lambda n: date(2000, 1, n),
        lambda n: UUID(int=n),
        lambda n: deque([n]),
        lambda n: array.array("i", [n]),
        lambda n: io.BytesIO(bytes([n])),
        pytest.param(
            lambda n: pytest.importorskip("pyarrow").table({"a": [n]}), marks=pytest.mark.slow
        ),
        pytest.param(
            lambda n: pytest.importorskip("pandas").Series({"a": "x", "b": n}),
            marks=pytest.mark.slow,
        ),
        Decimal,
        range,
        Bare,
        Slotted,
        cycle,
        graph,
    ],
)
def test_it_follows_the_content_and_what_came_before(make):
    assert fingerprint(make(1)) == fingerprint(make(1))
    assert len({fingerprint(make(1)), fingerprint(make(2)), fingerprint(make(1), 7)}) == 3
