"""A chat as the tokenizer's own template writes it, and where the answers stand in that text.

An answer is found by what changes when it does. That needs no generation marks, which few templates
have, and which differ in whether they take in the header, the end token or a line break. It also
lets a template rewrite earlier turns, as those of reasoning models do.
"""

import re
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from distsess.errors import one_line
from distsess.tasks.causal_lm.rows import Chat

Span = tuple[int, int]

_STAND_IN = "\ue000stand-in\ue000"
_TRIAL = Chat(
    [
        {"role": "user", "content": "first question"},
        {"role": "assistant", "content": "first reply"},
        {"role": "user", "content": "second question"},
        {"role": "assistant", "content": "second reply"},
    ]
)
_TODAY = datetime(2025, 1, 1)
"""For templates that tell the date, or a run would read other data after midnight."""
_DATE_FIELDS = ("-d", "-m", *"aAbBcdDeFHIjmMpSTyYzZ")


class TemplateError(Exception):
    """The template cannot write a chat, or hides where its answers are."""


class Written(NamedTuple):
    text: str
    answers: list[Span]
    """Each ends with its end token."""
    is_bare: bool = False
    """No template has written it, so it lacks the tokenizer's start token."""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        controls = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        longest_first = sorted(filter(str.strip, controls), key=len, reverse=True)
        self._control = rf"\s*(?:{'|'.join(map(re.escape, longest_first))})"

    def prompt(self, chat: Chat) -> str:
        """What the model is given when it is to answer."""
        return self._rendered(chat, prompting=True)

    def write(self, chat: Chat) -> Written:
        text = self._closed(chat)
        return Written(text, [self._span(chat, turn, text) for turn in chat.answers])

    def check(self) -> None:
        """Tries it on a chat whose answers are known."""
        if not getattr(self._tokenizer, "is_fast", False):
            raise TemplateError("its tokenizer does not tell where each token stands in a text")
        text, spans, _ = self.write(_TRIAL)
        found = [re.findall(r"\w+ (?:question|reply)", text[start:end]) for start, end in spans]
        if found != [[_TRIAL.messages[turn]["content"]] for turn in _TRIAL.answers]:
            raise TemplateError("it does not write the answers apart from the questions")

    @cached_property
    def ending(self) -> list[str]:
        """What closes an answer: one control token, or several that lead to the end of text."""
        _, after = _around(self._rendered(_with_stand_in(_TRIAL, 1)))
        run = re.match(f"(?:{self._control})*", after)
        tokens = [token.strip() for token in re.findall(self._control, run[0] if run else "")]
        if not tokens:
            raise TemplateError("it puts no end token after an answer, so the model could not stop")
        end = self._tokenizer.eos_token
        return tokens[: tokens.index(end) + 1] if end in tokens else tokens[:1]

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        """A chat's last answer, or a call of a tool, may have an end token of its own."""
        return re.compile(f"(?:{self._control}){{1,{len(self.ending)}}}")

    def _span(self, chat: Chat, turn: int, text: str) -> Span:
        calls, around = chat.messages[turn].get("tool_calls"), None
        try:
            around = _around(self._closed(_with_stand_in(chat, turn)))
        except TemplateError:
            if not calls:  # the tool's result may need its call
                raise
        start = self._end_of_prompt(chat, turn, text) or (around and self._start(text, around[0]))
        end = (around and self._end(text, around[1])) or self._end_of_turn(chat, turn, text)
        if not (start and end and start < end <= self._result_after(chat, turn, end)):
            raise TemplateError(f"it does not show where message {turn + 1} begins and ends")
        if calls and not all(name in text[start:end] for name in _names_in(calls)):
            raise TemplateError(f"it leaves out the tool calls of message {turn + 1}")
        return start, end

    def _start(self, text: str, before: str) -> int | None:
        """Where `text` parts from what stood before the stand-in, unless that is a turn earlier."""
        same = len(commonprefix([before, text]))  # noqa: RUF071  # these are no paths
        return None if self.ending[-1] in before[same:] else same

    def _end(self, text: str, after: str) -> int | None:
        """Counted from the back, if `text` ends as it did after the stand-in's end token."""
        if (closing := self._closing.match(after)) and text.endswith(after[closing.end() :]):
            return len(text) - len(after) + closing.end()
        return None

    def _end_of_turn(self, chat: Chat, turn: int, text: str) -> int | None:
        so_far = self._rendered(chat.up_to(turn + 1)).rstrip()
        return len(so_far) if text.startswith(so_far) else None

    def _end_of_prompt(self, chat: Chat, turn: int, text: str) -> int | None:
        """Where the model would begin to write this answer, if `text` agrees with its prompt."""
        if not (turn and self._announces_answers):
            return None
        prompt = self.prompt(chat.up_to(turn))
        return len(prompt) if text.startswith(prompt) else None

    def _result_after(self, chat: Chat, turn: int, otherwise: int) -> int:
        """Where a tool's result begins, which some templates write inside the assistant's turn."""
        if [message["role"] for message in chat.messages[turn + 1 : turn + 2]] != ["tool"]:
            return otherwise
        messages = [*chat.messages]
        messages[turn + 1] = messages[turn + 1] | {"content": "stand-in-result"}
        at = self._rendered(chat._replace(messages=messages)).find("stand-in-result")
        return otherwise if at < 0 else at

    @cached_property
    def _announces_answers(self) -> bool:
        return self.prompt(_TRIAL.up_to(1)) != self._rendered(_TRIAL.up_to(1))

    def _closed(self, chat: Chat) -> str:
        is_open = chat.messages[-1]["role"] == "assistant" and self._leaves_last_answer_open
        return self._rendered(chat) + ("".join(self.ending) if is_open else "")

    @cached_property
    def _leaves_last_answer_open(self) -> bool:
        """Some take the next speaker's token for the end of an answer."""
        _, after = _around(self._rendered(_with_stand_in(_TRIAL, 3)))
        return not after.strip()

    def _rendered(self, chat: Chat, prompting: bool = False) -> str:
        variables = chat.variables or {}
        try:
            source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            ours = {
                "chat_template": _without_clock(source),
                "add_generation_prompt": prompting,
                "continue_final_message": False,
                "tokenize": False,
            }
            return str(self._tokenizer.apply_chat_template(chat.messages, **variables | ours))
        except Exception as error:  # a template raises what it likes
            raise TemplateError(one_line(error).removeprefix("TemplateError: ")) from None


def _without_clock(source: str) -> str:
    if "strftime_now" not in source:
        return source
    filters = "".join(f"|replace('%{f}', '{_TODAY.strftime(f'%{f}')}')" for f in _DATE_FIELDS)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _with_stand_in(chat: Chat, turn: int) -> Chat:
    messages = [*chat.messages]
    messages[turn] = {"role": "assistant", "content": _STAND_IN}
    return chat._replace(messages=messages)


def _around(text: str) -> tuple[str, str]:
    if text.count(_STAND_IN) != 1:
        raise TemplateError("it does not write each answer once, as it is given")
    before, _, after = text.partition(_STAND_IN)
    return before, after


def _names_in(calls: Any) -> list[str]:
    records = [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    functions = [call.get("function") or call for call in records]
    return [str(each.get("name", "")) for each in functions if isinstance(each, dict)]
