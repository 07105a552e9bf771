"""From the rows of a file to samples: tokens, with marks on those that are not trained."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

import numpy as np

from distsess.errors import InputError
from distsess.formats.text import Row, composed
from distsess.tasks.causal_lm.batch import GIVEN, ID, documents_of
from distsess.tasks.causal_lm.chat import Template, TemplateError, Written
from distsess.tasks.causal_lm.pretrained import Description
from distsess.tasks.causal_lm.rows import CHAT_COLUMNS, Chat, content_of, holds_chat
from distsess.tasks.language_model.text_task import Use, in_batches

Ids = TypeVar("Ids", list[int], np.ndarray)


@dataclass
class Encoder:
    description: Description
    window: int
    always_marks: bool
    """Every text gets a start and an end token, whatever it has and whatever the tokenizer does."""

    @property
    def _tokenizer(self) -> Any:
        return self.description.tokenizer

    @cached_property
    def template(self) -> Template:
        if not self._tokenizer.chat_template:
            raise TemplateError("the model has none")
        template = Template(self._tokenizer)
        template.check()
        return template

    def texts(self, texts: Sequence[str]) -> list[list[int]]:
        """With the start token that the tokenizer adds, and an end token. Neither is doubled."""
        (start, end), opening = self.description.markers, self.description.opening
        found = self._ids(list(map(composed, texts)))["input_ids"] if texts else []
        if self.always_marks:
            return [[start, *ids, end] for ids in found]
        opened = (ids if ids[: len(opening)] == opening else opening + ids for ids in found)
        return [ids if ids[1:][-1:] == [end] else [*ids, end] for ids in opened]

    def prompt(self, text: str) -> tuple[list[int], list[int]]:
        """What the model is given to answer `text`, and the tokens that end an answer."""
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            # A space at the end belongs to the answer's first token, as it did in training.
            return self.prefix(text.rstrip(" ")), [tokenizer.eos_token_id]
        try:
            written = self.template.prompt(Chat([{"role": "user", "content": composed(text)}]))
        except TemplateError as error:
            raise InputError(f"--prompt: the chat template cannot be used: {error}") from None
        return self._ids([written])["input_ids"][0], [self.end_of_answers, tokenizer.eos_token_id]

    @property
    def end_of_answers(self) -> Any:
        """The template's end token, or None if there is no template that can be used."""
        with suppress(TemplateError):
            return self._tokenizer.convert_tokens_to_ids(self.template.ending[-1])
        return None

    def prefix(self, text: str) -> list[int]:
        """A text that is to go on. With nothing to go on from, a start token stands in."""
        return self.texts([text])[0][:-1] or [self.description.markers[0]]

    def cut(self, ids: Ids) -> list[Ids]:
        """A piece starts with the last token of the one before, so each is a target just once."""
        window = self.window
        return [ids[start : start + window + 1] for start in range(0, len(ids) - 1, window)]

    def samples(
        self,
        rows: Iterable[Row],
        field: str,
        use: Use,
        counts: Counter[str],
        encode: Callable[[list[str]], list[list[int]]],
    ) -> Iterator[np.ndarray]:
        contents = (self._written(row, field, counts) for row in rows)
        wanted = (content for content in contents if content or use == "predict")
        for some in in_batches(wanted, lambda each: len(getattr(each, "text", each))):
            texts = iter(encode([each for each in some if isinstance(each, str)]))
            chats = iter(self._chats([each for each in some if isinstance(each, Written)]))
            for content in some:
                if isinstance(content, str):
                    counts["texts"] += 1
                    ids = np.array(next(texts), np.int32)
                    yield from self.cut(ids) if use == "train" else [ids]
                elif len(ids := self._fitted(next(chats), counts)) > 1 or use == "predict":
                    yield ids

    def _written(self, row: Row, field: str, counts: Counter[str]) -> str | Written:
        if isinstance(content := content_of(row, field), str):
            counts["chats_as_text"] += field not in CHAT_COLUMNS and holds_chat(row)
            return content
        if not content.answers:
            return Written("", [])
        if content.is_bare and not self._tokenizer.chat_template:
            return self._end_to_end(content)
        try:
            return self.template.write(content)
        except TemplateError as error:
            raise InputError(
                f"{row.place}: the chat template cannot be used for this row: {error}. Mend the "
                "row, or give task.model a folder with another chat_template.jinja."
            ) from None

    def _end_to_end(self, chat: Chat) -> Written:
        """For a base model: the two strings as one text."""
        prompt, completion = (message["content"] for message in chat.messages)
        end = self._tokenizer.eos_token
        text = prompt + completion.removesuffix(end) + end
        return Written(text, [(len(prompt), len(text))], is_bare=True)

    def _chats(self, chats: list[Written]) -> Iterator[np.ndarray]:
        """A token is trained if any of it lies in an answer."""
        found = self._ids([chat.text for chat in chats], offsets=True) if chats else {}
        for number, chat in enumerate(chats):
            ids, places = np.array(found["input_ids"][number], np.int32), found["offset_mapping"]
            starts, ends = ([place[side] for place in places[number]] for side in (0, 1))
            given = np.full(len(ids), GIVEN, np.int32)
            for start, end in chat.answers:
                given[bisect_right(ends, start) : bisect_left(starts, end)] = 0
            opening = self.description.opening if chat.is_bare else []
            opening = [] if ids[: len(opening)].tolist() == opening else opening
            yield np.concatenate([np.array(opening, np.int32) | GIVEN, ids | given])

    def _fitted(self, ids: np.ndarray, counts: Counter[str]) -> np.ndarray:
        """Up to its last target that fits. A later piece would be an answer with no question."""
        targets = np.flatnonzero(ids[1:] & GIVEN == 0) + 1
        kept = targets[targets <= self.window]
        counts["chats"] += 1
        counts["cut"] += len(kept) < len(targets)
        counts["answer_tokens_cut"] += len(targets) - len(kept)
        counts["no_answer"] += not len(kept)
        return ids[: kept[-1] + 1] if len(kept) else np.array([GIVEN], np.int32)

    def _ids(self, texts: list[str], offsets: bool = False) -> Any:
        return self._tokenizer(
            texts,
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=offsets,
            verbose=False,
        )

    def marked(self, sample: np.ndarray) -> str:
        """Its first document, with the trained tokens between ⟦ and ⟧."""
        tokens = documents_of(sample)[0].tolist()
        runs = groupby([tokens[0] | GIVEN, *tokens[1:]], lambda token: not token & GIVEN)
        decoded = ((on, self._tokenizer.decode([token & ID for token in run])) for on, run in runs)
        return "".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in decoded)
