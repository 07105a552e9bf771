"""Plain readers of one stream of a valid file, written from docs/data.md, to judge ours by.

Each gives the samples, a sample being a list of steps, and a step a list of (index, value).
"""

import io
import struct
from itertools import pairwise


def libsvm(content, name, real):
    samples = []
    for line in _lines(content):
        if words := line.partition("#")[0].split():
            label = "nan" if ":" in words[0] else words.pop(0)
            pairs = words[1:] if words and words[0].startswith("qid:") else words
            samples.append([_step([label] if name == "label" else pairs)])
    return samples


def cntk_text(content, name, real):
    samples, ids = [], []
    for line in _lines(content):
        head, *fields = line.split("|")
        if streams := [field.split() for field in fields if not field.startswith("#")]:
            given = int(head.strip()) if head.strip() else None
            if not ids or ids[0] is None or given not in (None, ids[-1]):
                samples.append([])
                ids.append(given)
            samples[-1] += [_step(words[1:]) for words in streams if words[0] == name]
    return samples


def cntk_binary(content, name, real):
    file, widths, samples = io.BytesIO(content), {}, []
    _, blocks, features, labels = _take(file, "qqii")
    for _ in range(features + labels):
        stream, width = _take(file, f"{_take(file, 'i')[0]}si")
        widths[stream.decode(errors="replace")] = width
    for _ in _take(file, f"{blocks}q"):
        (rows,) = _take(file, "i")
        for at, (stream, width) in enumerate(widths.items()):
            if at < features:
                entries = _entries(file, real)
                steps = [entries[a:b] for a, b in pairwise(_take(file, f"{rows + 1}i"))]
            else:
                steps = [list(enumerate(_take(file, f"{width}{real}"))) for _ in range(rows)]
            samples += [[step] for step in steps if stream == name]
    return samples


def dssm(content, name, real):
    file = io.BytesIO(content)
    rows, _, _ = _take(file, "qiq")
    return [[_entries(file, real)] for _ in _take(file, f"{rows}q")]


def _lines(content):
    return [line.removeprefix("\ufeff") for line in io.StringIO(content.decode(), newline=None)]


def _step(words):
    pairs = (word.rpartition(":") for word in words)
    return [(int(index or at), float(value)) for at, (index, _, value) in enumerate(pairs)]


def _take(file, layout):
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _entries(file, real):
    (count,) = _take(file, "i")
    values = _take(file, f"{count}{real}")
    return list(zip(_take(file, f"{count}i"), values, strict=True))
