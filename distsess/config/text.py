"""YAML as people write it, and `KEY=VALUE` overrides."""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import yaml

from distsess.errors import InputError, shortened

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
_MAX_DOTTED = 10 * MAX_BYTES
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_REPLACED = {_INT, _FLOAT, "tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value"}


class _Loader(yaml.SafeLoader):
    """Numbers as in YAML 1.2: `1e-3` is one, while `2:50:2` and dates are text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if entry[0] not in _REPLACED]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?|\.inf)$"),
    list("-+.0123456789"),
)
_Loader.add_constructor(_INT, lambda _, node: int(node.value))


class _KubernetesLoader(_Loader):
    """A leading zero means octal, as in a volume's `defaultMode: 0400`."""


_OCTAL = re.compile("0o?[0-7]{1,100}$")  # Python would read a longer one, and fail to write it
_KubernetesLoader.add_implicit_resolver(_INT, _OCTAL, ["0"])
_KubernetesLoader.add_constructor(
    _INT, lambda _, node: int(node.value, 8 if _OCTAL.match(node.value) else 10)
)


def parse_yaml(text: str | bytes, source: str) -> Any:
    return _parse(text, source, lambda: yaml.load(text, _Loader))


def parse_kubernetes_yaml(text: str | bytes, source: str) -> list[Any]:
    """Each document that is not empty."""
    documents = _parse(text, source, lambda: list(yaml.load_all(text, _KubernetesLoader)))
    return [document for document in documents if document is not None]


def _parse(text: str | bytes, source: str, load: Callable[[], Any]) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES:,} bytes")
    try:
        _check_limits(text, source)
        return load()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source}{line}: not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        is_control = error.encoding == "unicode" and not 0xD800 <= error.character <= 0xDFFF
        problem = f"the character U+{error.character:04X}" if is_control else "not UTF-8 text"
        raise InputError(
            f"{source}: not valid YAML: {problem} at position {error.position}"
        ) from None
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise InputError(f"{source}: not valid YAML: {error}") from None
    except (LookupError, TypeError, AttributeError):  # PyYAML trusts a tag, as in `!!bool maybe`
        raise InputError(f"{source}: not valid YAML: a value does not fit its !!tag") from None


def _check_limits(text: str | bytes, source: str) -> None:
    """Measures the text as its aliases would expand, before anything is built."""
    values = size = 0
    anchored: dict[str | None, tuple[int, int, int]] = {}  # values, bytes and levels under each
    opened: list[tuple[str | None, int, int]] = []  # anchors, and the values and bytes before each
    deepest = [0]  # the level reached in the document, and inside each open collection
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = (MAX_VALUES, 0, 0)  # an alias inside its own anchor never ends
            opened.append((event.anchor, values, size))
            deepest.append(len(opened))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, values_before, size_before), level = opened.pop(), deepest.pop()
            anchored[anchor] = (values - values_before, size - size_before, level - len(opened))
            deepest[-1] = max(deepest[-1], level)
        elif isinstance(event, yaml.AliasEvent):
            more_values, more_bytes, levels = anchored.get(event.anchor, (1, 0, 0))
            values, size = values + more_values, size + more_bytes
            deepest[-1] = max(deepest[-1], len(opened) + levels)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = (1, more_bytes := _bytes_in(event.value), 0)
            values, size = values + 1, size + more_bytes
        if deepest[-1] > MAX_DEPTH:
            raise InputError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels")
        _check_totals(values, size, source)


def check_size(data: Any, source: str) -> None:
    """Measures a file together with its overrides, and its keys as they are stored: dotted."""
    values = size = dotted = 0
    pending = [(data, 0)]  # each with the length of its dotted key
    while pending:
        value, key_length = pending.pop()
        values += 1
        if isinstance(value, Mapping):
            for key, item in value.items():
                pending += [(key, 0), (item, key_length + len(str(key)) + 1)]
        elif isinstance(value, list | tuple | set):
            pending += [(item, 0) for item in value]
        elif isinstance(value, str | bytes):
            size += _bytes_in(value)
        _check_totals(values, size, source)
        if (dotted := dotted + key_length) > _MAX_DOTTED:
            raise InputError(
                f"{source}: its keys, written out with dots, pass the limit of "
                f"{_MAX_DOTTED:,} characters"
            )


def _check_totals(values: int, size: int, source: str) -> None:
    if values > MAX_VALUES:
        raise InputError(f"{source}: more than the limit of {MAX_VALUES:,} keys and values")
    if size > MAX_BYTES:
        raise InputError(f"{source}: expands to more than the limit of {MAX_BYTES:,} bytes")


def _bytes_in(text: str | bytes) -> int:
    return len(text.encode(errors="replace") if isinstance(text, str) else text)


def with_override(data: Mapping[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    path = key.strip().split(".")
    if not equals or not all(path):
        raise InputError(f"{shortened(override)!r}: expected KEY=VALUE, such as cluster.workers=2")
    if len(path) > MAX_DEPTH:
        raise InputError(f"{path[0]}: nested deeper than the limit of {MAX_DEPTH} levels")
    result = section = dict(data)
    for name in path[:-1]:
        inner = section.get(name)
        if not isinstance(inner, Mapping | None):
            raise InputError(f"{key}: {name} is a value, not a section")
        section[name] = dict(inner or {})
        section = section[name]
    section[path[-1]] = parse_yaml(text, shortened(key))
    return result


def merged(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """`top` laid over `base`, section by section."""
    result = dict(base)
    for key, value in top.items():
        both = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both else value
    return result


def flattened(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of `data` under their dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, Mapping) and value:
            leaves |= flattened(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves
