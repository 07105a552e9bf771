"""What a row of a file holds: a text, a chat, or a prompt with its completion."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from distsess.errors import InputError, suggestion
from distsess.formats.memory import check_room
from distsess.formats.text import Row, composed

CHAT_COLUMNS = ("messages", "prompt", "completion", "tools", "chat_template_kwargs")
_NAMES_OF_THE_ASSISTANT = ("assistant", "ai", "bot", "gpt", "model")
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
        """Those that are trained on. A `weight` of 0 is how OpenAI's format leaves one out."""
        return [
            turn
            for turn, message in enumerate(self.messages)
            if turn >= self.given and message["role"] == "assistant" and message.get("weight", 1)
        ]

    def up_to(self, turn: int) -> "Chat":
        return self._replace(messages=self.messages[:turn])


def holds_chat(row: Row) -> bool:
    record = row.value if isinstance(row.value, dict) else {}
    return any(record.get(key) is not None for key in ("messages", "prompt", "completion"))


def content_of(row: Row, field: str) -> str | Chat:
    """A null counts as absent, since that is how a table holds rows of several kinds."""
    place, record = row
    if isinstance(record, str) or record.get(field) is not None or not holds_chat(row):
        return text_in(row, field)
    present = {key: record[key] for key in CHAT_COLUMNS if record.get(key) is not None}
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
        variables = variables | {"tools": [_parsed(tool, place) for tool in tools]}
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
    entries = enumerate(_decoded(record, key, list, place), 1)
    return [_message(entry, f"{place}: entry {number} of {key!r}") for number, entry in entries]


def _message(entry: Any, place: str) -> Message:
    fields = given.items() if isinstance(given := _parsed(entry, place), dict) else ()
    message = {name: value for name, value in fields if value is not None}
    role, calls = message.get("role"), _parsed(message.get("tool_calls"), place)
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(
            f"{place} must have a 'role' and a 'content', both text (got {repr(given)[:80]})"
        )
    if role != "assistant" and role.strip().lower() in _NAMES_OF_THE_ASSISTANT:
        raise InputError(f"{place} has the role {role!r}; an answer's must be 'assistant'")
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"{place} may have a 'weight' of 0 or 1 (got {message['weight']!r:.80})")
    if isinstance(calls, list):
        message["tool_calls"] = [_call(_parsed(call, place), place) for call in calls]
    return message | {"content": content}


def _call(call: Any, place: str) -> Any:
    """OpenAI's format has the arguments as JSON text, which a template would quote again."""
    function = call.get("function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and "arguments" in function):
        return call
    return call | {"function": function | {"arguments": _parsed(function["arguments"], place)}}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _parsed(value: Any, place: str) -> Any:
    """Tables often hold a value as JSON text, since its fields vary from row to row."""
    with suppress(json.JSONDecodeError, RecursionError):
        return _cleaned(json.loads(value), place) if isinstance(value, str) else value
    return value


def _decoded(record: dict[str, Any], key: str, kind: type, place: str) -> Any:
    value = _parsed(record.get(key), place)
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
