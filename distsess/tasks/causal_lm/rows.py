"""What a row of a file holds: a text, a chat, or a prompt with its completion."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from distsess.errors import InputError, suggestion
from distsess.formats.memory import check_room
from distsess.formats.text import Row, composed

CHAT_COLUMNS = ("messages", "prompt", "completion", "tools", "chat_template_kwargs")
_TOKENIZER_COST = 300
"""The bytes that a Hugging Face tokenizer may take for each of UTF-8. It aborts without them."""

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    given: int = 0
    """How many are the prompt, in which not even the assistant's are trained on."""
    variables: dict[str, Any] | None = None
    """For the template, such as `tools`."""
    is_bare: bool = False
    """It was written as two strings, so it needs no template."""

    @property
    def answers(self) -> list[int]:
        turns = range(self.given, len(self.messages))
        return [turn for turn in turns if self.messages[turn]["role"] == "assistant"]

    def up_to(self, turn: int) -> "Chat":
        return self._replace(messages=self.messages[:turn])


def content_of(row: Row, field: str) -> str | Chat:
    """A null counts as absent, since that is how a table holds rows of several kinds."""
    place, record = row
    if isinstance(record, str) or record.get(field) is not None:
        return text_in(row, field)
    present = {key: record[key] for key in CHAT_COLUMNS if record.get(key) is not None}
    if not present.keys() & {"messages", "prompt", "completion"}:
        return text_in(row, field)
    try:
        present = _cleaned(present, place)
    except RecursionError:
        raise InputError(f"{place}: the row is nested too deeply") from None
    return _chat_in(present, place)


def text_in(row: Row, field: str) -> str:
    place, record = row
    if isinstance(record, dict) and field not in record:
        raise InputError(
            f"{place}: neither 'messages' nor a 'prompt' with a 'completion', and no key "
            f"{field!r} (task.field); {suggestion(field, record)}"
        )
    text = record[field] if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise InputError(f"{place}: expected text under {field!r} (got {repr(text)[:80]})")
    return _checked(text, place)


def _chat_in(record: dict[str, Any], place: str) -> Chat:
    variables = _decoded(record, "chat_template_kwargs", dict, place)
    if tools := _decoded(record, "tools", list, place):
        variables = variables | {"tools": tools}
    if "messages" in record:  # published sets often repeat the first turn under `prompt`
        return Chat(_messages(record, "messages", place), 0, variables)
    for key, other in (("prompt", "completion"), ("completion", "prompt")):
        if key not in record:
            raise InputError(f"{place}: the row has a {other!r} and no {key!r}")
    prompt, completion = (
        [{"role": role, "content": record[key]}]
        if isinstance(record[key], str)
        else _messages(record, key, place)
        for key, role in (("prompt", "user"), ("completion", "assistant"))
    )
    is_bare = isinstance(record["prompt"], str) and isinstance(record["completion"], str)
    return Chat([*prompt, *completion], len(prompt), variables, is_bare)


def _messages(record: dict[str, Any], key: str, place: str) -> list[Message]:
    messages = []
    for number, given in enumerate(_decoded(record, key, list, place), 1):
        fields = given.items() if isinstance(given, dict) else ()
        message = {name: value for name, value in fields if value is not None}
        content = message.get("content", "" if message.get("tool_calls") else None)
        if isinstance(content, list) and all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
        if not (isinstance(message.get("role"), str) and isinstance(content, str)):
            raise InputError(
                f"{place}: entry {number} of {key!r} must have a 'role' and a 'content', both "
                f"text (got {repr(given)[:80]})"
            )
        messages.append(message | {"content": content})
    return messages


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _decoded(record: dict[str, Any], key: str, kind: type, place: str) -> Any:
    """Tables often hold such a value as JSON text, since its fields vary from row to row."""
    value = record.get(key)
    if isinstance(value, str):
        with suppress(json.JSONDecodeError, RecursionError):
            value = _cleaned(json.loads(value), place)
    if value is not None and not isinstance(value, kind):
        expected = "a list" if kind is list else "an object"
        raise InputError(f"{place}: expected {expected} under {key!r} (got {repr(value)[:80]})")
    return value or kind()


def _cleaned(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        return {key: _cleaned(item, place) for key, item in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, place) for item in value]
    return composed(_checked(value, place)) if isinstance(value, str) else value


def _checked(text: str, place: str) -> str:
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"{place}: the text holds half of a surrogate pair, as if cut short")
    check_room(_TOKENIZER_COST * len(text.encode()), f"{place}: tokenising so long a text")
    return text
