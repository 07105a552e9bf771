"""Changes that a fuzzer's edits of single bytes would hardly ever make."""

import json
import math
from random import Random
from zlib import crc32

import yaml

LONGEST = 8192
_ONE_IN = 200
_ODD = [None, True, False, 0, 1, -1, 7, 2**31, 2**63, 10**400, 0.5, -1e-300, 1e11, 1e308]
_ODD += [math.nan, math.inf, "", "/", "\0", "\ud800", "é", [], {}, [None], [[]], [{}]]


def stretched(data):
    """Now and then with a few bytes repeated very often, which shows what takes quadratic time."""
    if len(data) < 2 or (checksum := crc32(data)) % _ONE_IN:
        return data
    draws = Random(checksum)
    at, length = draws.randrange(1, len(data)), draws.choice([1, 1, 1, 2, 3, 5, 8])
    return data[:at] + data[at : at + length] * (100_000 if length == 1 else 2000) + data[at:]


def edited_tree(content, words, draws):
    """JSON or YAML with one value removed, replaced or added. ValueError if it is neither."""
    try:
        tree = json.loads(content if content[:2] == b'{"' else json.dumps(yaml.safe_load(content)))
        places = list(_places(root := [tree]))
    except Exception as error:
        raise ValueError from error
    holder, key = draws.choice(places)
    word = draws.choice(words).decode()
    other, its_key = draws.choice(places)
    copy = json.loads(json.dumps(other[its_key]))
    value = draws.choice([draws.choice(_ODD)] * 3 + [word, copy, [copy], {word: copy}])
    match draws.choice(["replace", "replace", "add", "remove"]):
        case "remove" if holder is not root:
            del holder[key]
        case "add" if isinstance(holder, dict):
            holder[word] = value
        case "add":
            holder.append(value)
        case _:
            holder[key] = value
    return json.dumps(root[0], separators=(",", ":")).encode()


def _places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from _places(tree[key])
