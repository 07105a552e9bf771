"""The network of the `language_model` task."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distsess.errors import InputError
from distsess.formats.vocabulary import Vocabulary
from distsess.tasks.language_model.batch import Segment
from distsess.tasks.language_model.bodies import Body, Recurrent, State, Transformer
from distsess.tasks.language_model.options import ModelOptions
from distsess.tasks.language_model.outputs import AdaptiveSoftmax, Softmax


class Network(nn.Module):
    """P(word | history) is P(class | history) times the word's fixed probability in its class."""

    classes: Tensor
    log_memberships: Tensor

    def __init__(self, vocabulary: Vocabulary, options: ModelOptions) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.has_classes = vocabulary.class_count < len(vocabulary)
        if self.has_classes and options.tie_weights:
            raise InputError("task.model.tie_weights: the output is of classes, the input of words")
        width = options.embedding if options.tie_weights else options.hidden

        self.embedding = nn.Embedding(len(vocabulary), options.embedding)
        self.dropout = nn.Dropout(options.dropout)
        self.word_dropout, self.recurrent_dropout = options.word_dropout, options.recurrent_dropout
        self.body = (Transformer if options.type == "transformer" else Recurrent)(options)
        same = width == options.hidden
        self.projection = nn.Identity() if same else nn.Linear(options.hidden, width, bias=False)
        self.output = _output_layer(width, vocabulary.class_count, options.adaptive_cutoffs)
        if options.tie_weights:
            self.output.weight = self.embedding.weight
        if self.has_classes:
            memberships = torch.tensor(vocabulary.probabilities, dtype=torch.float64)
            self.register_buffer("classes", torch.tensor(vocabulary.classes))
            self.register_buffer("log_memberships", memberships.log().float())
        self._initialize(options.init_std)

    def forward(self, ids: Tensor) -> Tensor:
        """The log-probability of every next word: (time,) or (row, time), then the vocabulary."""
        log_probabilities, _ = self.advance(torch.atleast_2d(ids).T, ())
        return log_probabilities.transpose(0, 1).reshape(*ids.shape, -1)

    def advance(self, ids: Tensor, state: State) -> tuple[Tensor, State]:
        """As `forward` for (time, row), carrying on from `state`, which is () at the start."""
        hidden, state = self._reader()(ids, state)
        log_probabilities = self.output(self.projection(self.dropout(hidden)))
        if self.has_classes:
            log_probabilities = log_probabilities[..., self.classes] + self.log_memberships
        return log_probabilities, state

    def losses(self, segments: Sequence[Segment]) -> Tensor:
        """Minus the log-probability of each scored target, in the segments' order."""
        hidden = self._hidden(segments)
        targets = [segment.targets for segment in segments]
        if torch.is_grad_enabled():  # in one piece, so the output layer's gradient is made once
            return self._losses(torch.cat(list(hidden)), torch.cat(targets))
        return torch.cat(list(map(self._losses, hidden, targets)))

    def _reader(self) -> Body:
        """From word ids to the body's output. Each call drops the same words and weights."""
        body: Body = self.body
        if self.training and self.recurrent_dropout and isinstance(body, Recurrent):
            body = body.thinned(self.recurrent_dropout)
        if not (self.training and self.word_dropout):
            return lambda ids, state: body(self.dropout(self.embedding(ids)), state)
        kept = F.dropout(self.embedding.weight.new_ones(len(self.vocabulary), 1), self.word_dropout)
        return lambda ids, state: body(self.dropout(self.embedding(ids) * kept[ids]), state)

    def _hidden(self, segments: Sequence[Segment]) -> Iterator[Tensor]:
        read = self._reader()
        state: State = ()
        for inputs, positions, _ in segments:
            state = tuple(part[:, : inputs.shape[1]].contiguous() for part in state)
            hidden, state = read(inputs, state)
            yield hidden.flatten(0, 1).index_select(0, positions)

    def _losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        features = self.projection(self.dropout(hidden))
        if not self.has_classes:
            return self.output.losses(features, targets)
        return self.output.losses(features, self.classes[targets]) - self.log_memberships[targets]

    def _initialize(self, std: float | None) -> None:
        if std is None:
            nn.init.normal_(self.embedding.weight, std=0.05)
        else:
            for name, parameter in self.named_parameters():
                if parameter.dim() > 1:
                    nn.init.normal_(parameter, std=std)
                elif "bias" in name:
                    nn.init.zeros_(parameter)
        self.output.start_from(torch.from_numpy(self.vocabulary.class_priors()))


def _output_layer(width: int, size: int, cutoffs: Sequence[int]) -> Softmax | AdaptiveSoftmax:
    if not cutoffs:
        return Softmax(width, size)
    if cutoffs[-1] >= size:
        raise InputError(f"task.model.adaptive_cutoffs: must be below the {size} outputs")
    return AdaptiveSoftmax(width, size, cutoffs)
