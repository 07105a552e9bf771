"""What a row of a file holds."""

import re

from distsess.errors import InputError, suggestion
from distsess.formats.memory import check_room
from distsess.formats.text import Row

_TOKENIZER_COST = 300
"""The bytes that a Hugging Face tokenizer may take for each of UTF-8. It aborts without them."""


def text_in(row: Row, field: str) -> str:
    place, record = row
    if isinstance(record, dict) and field not in record:
        raise InputError(f"{place}: no key {field!r} (task.field); {suggestion(field, record)}")
    text = record[field] if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise InputError(f"{place}: expected text under {field!r} (got {repr(text)[:80]})")
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"{place}: the text holds half of a surrogate pair, as if cut short")
    check_room(_TOKENIZER_COST * len(text.encode()), f"{place}: tokenising so long a text")
    return text
