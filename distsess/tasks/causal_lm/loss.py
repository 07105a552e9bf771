"""The loss of a Hugging Face model, with logits for targets alone and for a few at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn import functional as F

from distsess.engine.shards import is_sharded
from distsess.tasks.causal_lm.batch import PaddedTexts

_POSITIONS_AT_ONCE = 1024
"""Without gradients, so that a very long test document needs no more memory than a short one."""
_LOGITS_AT_ONCE = {"cpu": 2**23, "cuda": 2**27}
_FEWEST_TARGETS_AT_ONCE = 256  # or reading the output layer's weights would take most of the time


class Losses(NamedTuple):
    tokens: Tensor
    """Minus the log-probability of each target, in order."""
    total: Tensor
    """Their weighted sum."""
    router: Tensor | None = None
    """What the model would add to its mean loss, for the balance of its experts."""


def losses_of(model: Any, batch: PaddedTexts, routed: bool = False, whole: bool = False) -> Losses:
    """`whole` makes all the targets' logits at once."""
    rows, width = batch.inputs.shape
    at_once = torch.is_grad_enabled() or routed or any(map(is_sharded, model.parameters()))
    step = rows if at_once else max(1, _POSITIONS_AT_ONCE // width)
    if step >= rows:
        return _losses(model, batch, routed, whole)
    parts = [_rows_of(batch, first, min(first + step, rows)) for first in range(0, rows, step)]
    tokens = torch.cat([_losses(model, part, routed, whole).tokens for part in parts])
    return Losses(tokens, (tokens * batch.weights).sum())


def _rows_of(batch: PaddedTexts, first: int, last: int) -> PaddedTexts:
    own, ids = slice(batch.row_bounds[first], batch.row_bounds[last]), batch.position_ids
    return batch._replace(
        inputs=batch.inputs[first:last],
        positions=batch.positions[own] - first * batch.inputs.shape[1],
        targets=batch.targets[own],
        weights=batch.weights[own],
        position_ids=None if ids is None else ids[first:last],
    )


def _losses(model: Any, batch: PaddedTexts, routed: bool, whole: bool) -> Losses:
    vocabulary = model.config.get_text_config().vocab_size
    room = _LOGITS_AT_ONCE["cpu" if batch.inputs.is_cpu else "cuda"] // vocabulary
    size = max(1, len(batch.targets)) if whole else max(room, _FEWEST_TARGETS_AT_ONCE)
    forward = Forward(model, batch, size)
    if forward.logits is None:
        tokens, total = _in_chunks(forward, batch, size)
    else:
        tokens = _cross_entropy(forward.logits, batch.targets)
        total = (tokens * batch.weights).sum()
    return Losses(tokens, total, forward.router_loss() if routed else None)


class Forward:
    """One pass through a model's layers, after which its last steps can be run again and again.

    The model's own `forward` runs those, since many scale or cap what their output layer returns.
    """

    def __init__(self, model: Any, batch: PaddedTexts, most: int) -> None:
        self.model, self._batch = model, batch
        self._arguments: dict[str, Any] = {"input_ids": batch.inputs, "use_cache": False}
        if batch.position_ids is not None:
            self._arguments["position_ids"] = batch.position_ids
        self._outputs: dict[Module, Any] = {}
        """Of the module that holds the layers."""
        self.hidden: Tensor
        """What the output layer is given for each target."""
        self.logits: Tensor | None = None
        """For every target, if they are no more than `most` or cannot be had in parts."""
        seen: list[Tensor] = []

        def take_targets(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            self.hidden = arguments[0].flatten(0, 1).index_select(0, batch.positions)
            in_parts = len(self.hidden) > most and self._outputs
            seen.append(self.hidden[:1].detach() if in_parts else self.hidden)
            return seen[-1][None]

        def keep(body: Module, _: Any, output: Any) -> None:
            self._outputs = {body: output}  # the outermost is the last to end

        with ExitStack() as hooks:
            hooks.enter_context(
                model.get_output_embeddings().register_forward_pre_hook(take_targets)
            )
            for body in _bodies(model):
                hooks.enter_context(body.register_forward_hook(keep))
            logits = model(**self._arguments).logits.flatten(0, 1)
        if not seen:  # the model only borrows that layer's weight
            self.logits = logits.index_select(0, batch.positions)
        elif seen[0] is self.hidden:
            self.logits = logits

    def again(self, hidden: Tensor, **more: Any) -> Any:
        """The model's output, had its output layer been given `hidden`."""
        head, [(body, output)] = self.model.get_output_embeddings(), self._outputs.items()
        with (
            _with_attribute(body, "forward", lambda *_, **__: output),
            head.register_forward_pre_hook(lambda *_: hidden[None]),
        ):
            return self.model(**self._arguments | more)

    def router_loss(self) -> Tensor:
        """Each family weighs it in its own way, so the model is asked, with no other loss."""
        inputs, nothing = self._batch.inputs, self.hidden.new_zeros((), dtype=torch.float32)
        lengths = torch.tensor(self._batch.row_lengths, device=inputs.device)
        real = torch.arange(inputs.shape[1], device=inputs.device) < lengths[:, None]
        with _with_attribute(self.model, "_loss_function", lambda *_, **__: nothing):
            hidden = self.hidden.new_zeros(1, self.hidden.shape[1])
            loss: Tensor = self.again(hidden, labels=inputs, attention_mask=real.long()).loss
        return loss


def _bodies(model: Any) -> Iterator[Module]:
    """The models within this one. `get_decoder` is wrong for some families."""
    for child in model.children():
        if hasattr(child, "get_input_embeddings"):
            yield child
            yield from _bodies(child)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_chunks(forward: Forward, batch: PaddedTexts, size: int) -> tuple[Tensor, Tensor]:
    """Takes each chunk's gradient at once, so that its logits are neither kept nor made twice."""
    hidden, training = forward.hidden, torch.is_grad_enabled()
    weights = [weight for weight in forward.model.parameters() if weight.requires_grad]
    tokens, to_hidden, to_weights = [], [], dict[Tensor, Tensor]()
    parts = (tensor.split(size) for tensor in (hidden.detach(), batch.targets, batch.weights))
    for chunk, targets, factors in zip(*parts, strict=True):
        chunk = chunk.detach().requires_grad_(training)
        losses = _cross_entropy(forward.again(chunk).logits.flatten(0, 1), targets)
        tokens.append(losses.detach())
        if not training:
            continue
        with torch.autocast(hidden.device.type, enabled=False):
            own, *others = torch.autograd.grad(
                (losses * factors).sum(), [chunk, *weights], allow_unused=True
            )
        to_hidden.append(own)
        for weight, gradient in zip(weights, others, strict=True):
            if gradient is not None:
                so_far = to_weights.get(weight)
                to_weights[weight] = gradient if so_far is None else so_far.add_(gradient)
    joined = torch.cat(tokens)
    total = (joined * batch.weights).sum()
    if training:
        gradients = [torch.cat(to_hidden), *to_weights.values()]
        total = _WithGradients.apply(total, gradients, hidden, *to_weights)  # type: ignore[no-untyped-call]
    return joined, total


class _WithGradients(torch.autograd.Function):
    """A value whose gradient for each of some tensors is already known."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factor for gradient in context.saved_tensors)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")


@contextmanager
def _with_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {key: item for key, item in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)
