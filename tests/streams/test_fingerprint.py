from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from distsess.feed.fingerprint import fingerprint


@dataclass(slots=True)
class Slotted:
    value: int


def cycle(n):
    node = SimpleNamespace(value=n, _handle=id(object()))
    node.itself = node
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
        Slotted,
        cycle,
    ],
)
def test_it_follows_the_content_and_what_came_before(make):
    assert fingerprint(make(1)) == fingerprint(make(1))
    assert len({fingerprint(make(1)), fingerprint(make(2)), fingerprint(make(1), 7)}) == 3
