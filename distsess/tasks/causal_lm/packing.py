"""Several documents in one row, and the proof that a model keeps them apart."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from distsess.errors import InputError, one_line
from distsess.formats.text_mixture import Sample
from distsess.tasks.causal_lm.batch import OPENS, lay_out
from distsess.tasks.causal_lm.loss import Forward

_ROWS_AT_ONCE = 1000
"""Enough choice to fill rows well, in memory that does not grow with the file."""
_TRIAL_LENGTHS = (6, 9)
_COUNTED_FROM_THE_ROWS_START = ("attention_chunk_size", "floor_scale")
"""Lengths at which a model changes its ways, and which so short a trial does not reach."""


def packed(
    documents: Iterable[np.ndarray], room: int, counts: Counter[str]
) -> Iterator[np.ndarray]:
    """A document takes one position less than it has tokens, and is never split."""
    waiting: list[np.ndarray] = []
    taken = 0
    for document in documents:
        waiting.append(document)
        counts["positions_used"] += len(document) - 1
        if (taken := taken + len(document) - 1) >= _ROWS_AT_ONCE * room:
            yield from _filled(waiting, room, counts)
            waiting, taken = [], 0
    yield from _filled(waiting, room, counts)


def _filled(documents: list[np.ndarray], room: int, counts: Counter[str]) -> Iterator[np.ndarray]:
    """Each row takes the longest document left, and those that best fill the rest of it."""
    by_size: dict[int, list[int]] = defaultdict(list)
    for number, document in enumerate(documents):
        by_size[len(document) - 1].append(number)
    sizes, rows = sorted(by_size), list[list[int]]()

    def take(size: int) -> int:
        if len(by_size[size]) == 1:
            del sizes[bisect_left(sizes, size)]
        return by_size[size].pop()

    while sizes:
        gap, first = room - sizes[-1], take(sizes[-1])
        fitting = (sizes[at] for at in reversed(range(bisect_right(sizes, gap))))
        choices = (size for size in fitting for _ in range(min(len(by_size[size]), gap // size)))
        rows.append([first, *map(take, _closest_sum(choices, gap))])
    counts["positions"] += room * len(rows)
    for members in sorted(rows):  # by the file's order, so that the first rows are a fair sample
        yield joined([documents[number] for number in members])


def _closest_sum(sizes: Iterable[int], most: int) -> list[int]:
    """Those whose sum comes closest to `most` without passing it. Early ones are preferred."""
    tried: list[tuple[int, int]] = []
    sums, within = 1, (2 << most) - 1  # bit n is set if some of those so far add up to n
    for size in sizes:
        tried.append((size, sums))
        if (sums := (sums | sums << size) & within) >> most:
            break
    chosen, left = [], sums.bit_length() - 1
    for size, without_it in reversed(tried):
        if not without_it >> left & 1:
            chosen.append(size)
            left -= size
    return chosen


def joined(documents: list[np.ndarray]) -> np.ndarray:
    row = np.concatenate(documents, dtype=np.int32)
    row[np.cumsum([0, *map(len, documents[:-1])])] |= OPENS
    return row


def check_keeps_apart(model: Any, window: int) -> None:
    """Tries it, since only some families heed positions that restart, and none says whether."""
    config = model.config.get_text_config()
    for weight in model.requires_grad_(False).parameters():
        if weight.is_floating_point() and not weight.any():  # as a gate starts, which hides a leak
            weight.normal_(std=0.02)
    try:
        fault = _fault_in_packing(model.eval(), config.vocab_size)
    except Exception as error:
        fault = f"cannot read a packed row ({one_line(error)})"
    if any((getattr(config, key, None) or window) < window for key in _COUNTED_FROM_THE_ROWS_START):
        fault = "attends in stretches that are counted from the row's start"
    if fault:
        raise InputError(f"task.pack: a {config.model_type} model {fault}. Set task.pack: false.")


def _fault_in_packing(model: Any, vocabulary: int) -> str | None:
    draw = np.random.default_rng(0).integers
    first, second = (draw(vocabulary // 4, vocabulary // 2 + 1, size) for size in _TRIAL_LENGTHS)
    embedded: list[torch.Tensor] = []

    def as_leaf(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def logits(row: np.ndarray) -> torch.Tensor:
        batch = lay_out([Sample(row, 1.0)], lambda whole: [whole])
        forward = Forward(model, batch, most=len(row))
        assert forward.logits is not None
        return forward.logits[1 - len(second) :]

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(as_leaf):
        together = logits(joined([first, second]))
        # A gradient shows even a leak that these weights make too faint to change a result.
        (gradient,) = torch.autograd.grad(together.square().sum(), embedded[0])
    if gradient.flatten(0, -2)[: len(first) - 1].any():
        return "lets a document see the one before it in a row"
    with torch.no_grad():
        alone = logits(second)
    if not (together - alone).norm() <= 1e-4 * alone.norm():
        return "does not restart its positions with each document"
    return None
