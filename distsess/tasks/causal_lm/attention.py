"""Attention over packed rows, one document at a time.

Under a mask, torch's kernel for the CPU still computes every pair in the row, and keeps the mask
for the backward pass of each layer.
"""

from typing import Any

import torch
from torch import Tensor

from distsess.tasks.causal_lm.pretrained import library

_NAME = "sdpa_by_document"


def attend_by_document(model: Any) -> None:
    """It changes no result beyond rounding, so a model that cannot take it is left as it is."""
    hf = library()
    hf.AttentionInterface.register(_NAME, _attention)
    hf.AttentionMaskInterface.register(_NAME, hf.AttentionMaskInterface()["sdpa"])
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(_NAME)


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> tuple[Tensor, None]:
    whole = library().AttentionInterface()["sdpa"]
    rows, _, width, _ = query.shape
    is_plain = attention_mask is not None and attention_mask.shape == (rows, 1, width, width)
    is_plain = is_plain and attention_mask.is_cpu and attention_mask.dtype == torch.bool
    lengths = is_plain and more.get("position_bias") is None and _lengths(attention_mask[:, 0])
    if not lengths:
        return whole(layer, query, key, value, attention_mask, **more)  # type: ignore[no-any-return]
    more |= {"is_causal": True}
    outputs = [
        whole(layer, *document, None, **more)[0]
        for sizes, *row in zip(lengths, query.split(1), key.split(1), value.split(1), strict=True)
        for document in zip(*(each.split(sizes, 2) for each in row), strict=True)
    ]
    return torch.cat(outputs, 1).squeeze(0).unflatten(0, (rows, width)), None


def _lengths(mask: Tensor) -> list[list[int]] | None:
    """Of each row's documents, if every token sees just its own document so far."""
    opens = torch.nn.functional.pad(~mask.diagonal(-1, 1, 2), (1, 0), value=True)
    numbers = opens.cumsum(1)
    if not torch.equal(mask, (numbers[:, :, None] == numbers[:, None, :]).tril_()):
        return None  # as under a sliding window
    return [row.unique_consecutive(return_counts=True)[1].tolist() for row in numbers]
